//! The files in examples/, as they are. With a shared store, requests alternate between two replicas.

use std::cell::Cell;
use std::collections::HashMap;

use super::common::{Message, Wire, eventually};
use super::*;

pub const JSON: &str = "Content-Type: application/json";
const FORM: &str = "Content-Type: application/x-www-form-urlencoded";

pub struct Fleet {
    gates: Vec<Gate>,
    pub origin: Origin,
    turn: Cell<usize>,
}

fn read(name: &str) -> String {
    fs::read_to_string(format!("{}/examples/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

impl Fleet {
    pub fn start(example: &str, store: Option<&str>, origin: Origin) -> Self {
        Self::serving(&read(example), store, origin)
    }

    pub fn serving(settings: &str, store: Option<&str>, origin: Origin) -> Self {
        let section = store.map(|url| format!("[store]\nurl = '{url}'\nprefix = 'test:'\ntimeout = '10s'"));
        let settings = format!("trusted_proxies = '127.0.0.1'\n{settings}\n{}", section.unwrap_or_default());
        let replica = |_| {
            let folder = Arc::new(tempfile::tempdir().unwrap());
            fs::write(folder.path().join("keys.csv"), read("keys.csv")).unwrap();
            Gate::start_in(folder, &settings, &origin.address)
        };
        Self { gates: (0..1 + store.iter().len()).map(replica).collect(), origin, turn: Cell::new(0) }
    }

    pub fn gate(&self) -> &Gate {
        &self.gates[self.turn.replace(self.turn.get() + 1) % self.gates.len()]
    }

    pub fn ask(&self, request: &str, headers: &[&str], body: &str) -> Message {
        self.gate().connect().ask(request, headers, body.as_bytes())
    }

    fn passes(&self, count: usize, request: &str, headers: &[&str]) -> usize {
        (0..count).filter(|_| self.ask(request, headers, "").status() != 429).count()
    }

    pub fn used(&self, log: &str) -> u64 {
        let weight = |member: &String| member.split_once(':').map_or(1, |(_, weight)| weight.parse().unwrap());
        self.gate().admin::<Vec<String>>(&format!("ZRANGE {log} 0 -1")).iter().map(weight).sum()
    }

    /// A shared store is corrected just after the response.
    #[track_caller]
    pub fn settles_at(&self, log: &str, total: u64) {
        eventually(&format!("{log} has {total}"), || self.used(log) == total);
    }

    fn guess(&self, from: u8, request: &str, kind: &str, body: &str) -> u16 {
        self.ask(request, &[kind, "X-Status: 401", &format!("X-Forwarded-For: 192.0.2.{from}")], body).status()
    }
}

fn github_like(store: Option<&str>) {
    let fleet = Fleet::start("github-like.toml", store, Origin::echo());
    let [ci, laptop, globex] = ["demo-acme-ci", "demo-acme-laptop", "demo-globex"].map(bearer);
    let invented: usize = (0..35).map(|number| fleet.passes(1, "GET /", &[&bearer(&format!("junk{number}"))])).sum();
    assert_eq!(invented + fleet.passes(35, "GET /", &[]), 60);
    assert_eq!(fleet.passes(1, "GET /healthz", &[]), 1);

    let quota = |key: &str| {
        let answer = fleet.ask("GET /repos", &[key], "");
        ["x-ratelimit-limit", "x-ratelimit-remaining"].map(|name| answer.header(name).unwrap().parse::<u32>().unwrap())
    };
    assert_eq!(
        [quota(&ci), quota(&laptop), quota(&bearer("demo-initech"))],
        [[5000, 4999], [5000, 4998], [15000, 14999]]
    );
    assert_eq!(fleet.passes(185, "POST /repos", &[&ci]), 179);
    assert_eq!(fleet.passes(5, "GET /repos", &[&laptop]), 3);
    fleet.settles_at("rate:core:acme", 184);

    let before = fleet.origin.seen().len();
    let mut held: Vec<Wire> = (0..100).map(|_| fleet.gate().connect()).collect();
    held.iter_mut().for_each(|wire| _ = wire.send("GET /slow", &[&globex, "X-Hold: 1"], b""));
    fleet.origin.wait_for(before + 100);
    assert_eq!(fleet.ask("GET /", &[&globex], "").json()["violated-policies"][0], "points");
    fleet.origin.release();
    assert!(held.iter_mut().all(|wire| wire.read().unwrap().status() == 200));
    fleet.settles_at("rate:points:globex:busy", 0);

    // An operator raises one client's limit.
    let client = fleet.ask("GET /", &[], "").json()["client"].as_str().unwrap().to_owned();
    let status = |field: &str| {
        let fields: HashMap<String, redis::Value> = fleet.gate().admin(&format!("RL.STATUS core {client}"));
        redis::from_redis_value_ref::<String>(&fields[field]).unwrap()
    };
    assert_eq!(status("tier"), "anonymous");
    fleet.gate().admin::<()>(&format!("RL.OVERRIDE core {client} 63/h 2d"));
    assert_eq!((status("override"), fleet.passes(6, "GET /", &[])), ("63/h".into(), 3));
}

fn cost_in_a_header(store: Option<&str>) {
    // Reports the tokens that the request's X-Use names: in a trailer if the path is /v1/stream.
    let origin = Origin::scripted(|mut wire, _| {
        while let Ok(request) = wire.read() {
            let used = format!("X-Tokens: {}", request.header("x-use").unwrap_or_default());
            if request.target() == "/v1/stream" {
                let head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTrailer: X-Tokens";
                wire.write(format!("{head}\r\n\r\n2\r\nhi\r\n0\r\n{used}\r\n\r\n"));
            } else {
                wire.reply("200", &[&used], &request.body);
            }
        }
    });
    let settings = r#"
        accounts = { from = "bearer", file = "keys.csv" }
        policy.requests = { key = "account", on_missing_key = "reject", limit = "60/min" }
        [policy.tokens]
        match = { method = "POST" }
        key = ["account", "json:/model"]
        hash_key = false
        limit = "40k/min"
        cost = 1000
        actual_cost = { header = "X-Tokens" }"#;
    let fleet = Fleet::serving(settings, store, origin);
    let globex = bearer("demo-globex");
    let chat = |path: &str, model: &str, tokens: &str| {
        let body = format!("{{ \"messages\": [{{\"model\": \"x\"}}],\n\"model\":\"{model}\" }}");
        let answer = fleet.ask(&format!("POST /v1/{path}"), &[&globex, JSON, &format!("X-Use: {tokens}")], &body);
        assert!(answer.status() != 200 || path == "stream" || answer.text() == body);
        answer
    };
    assert_eq!(fleet.ask("POST /v1/chat", &[&bearer("junk"), JSON], "{}").status(), 401);
    let steps = [
        ("chat", "201", 201),
        ("chat", "0", 201),
        ("chat", "?", 1201),
        ("stream", "2500", 3701),
        ("stream", "100", 3801),
    ];
    for (path, tokens, total) in steps {
        assert_eq!(chat(path, " Small", tokens).status(), 200);
        fleet.settles_at("rate:tokens:globex|small", total);
    }
    assert_eq!(chat("chat", "small", "99999999999999").status(), 200);
    fleet.settles_at("rate:tokens:globex|small", 43_801);
    assert_eq!(chat("chat", "small", "1").json()["violated-policies"][0], "tokens");
    assert_eq!(chat("chat", "large", "1").status(), 200);
    assert_eq!(fleet.passes(60, "GET /v1/models", &[&globex]), 53);
}

fn login(store: Option<&str>) {
    let fleet = Fleet::start("login.toml", store, Origin::echo());
    let multipart = "--b\r\nContent-Disposition: form-data; name=\"username\"\r\n\r\nalice\r\n--b--\r\n";
    let spellings = [
        ("POST /login", FORM, "username=alice&password=1"),
        ("POST /LOGIN/", FORM, "password=1&user%6Eame=+ALICE%20"),
        ("POST /login", JSON, r#"{"username":"\u0041lice"}"#),
        ("POST /login", "Content-Type: text/plain", r#"{"username":"alice"}"#),
        ("POST /login", "Content-Type: multipart/form-data; boundary=b", multipart),
        ("POST /login?username=alice", FORM, "password=1"),
    ];
    for (from, (request, kind, body)) in (0..16).zip(spellings.iter().cycle()) {
        assert_eq!(fleet.guess(from, request, kind, body), if from < 10 { 401 } else { 429 }, "{body}");
        assert!(from >= 10 || fleet.origin.last().text() == *body);
    }
    let oversized = format!("pad={}&username=alice", "x".repeat(4 << 20));
    for (kind, body, status) in [
        (FORM, "username=bob&username=alice", 400),
        (JSON, r#"{"username":"bob","username":"alice"}"#, 400),
        (JSON, r#"{"username":["alice"]}"#, 400),
        (JSON, r#"{"username":"alice",}"#, 400),
        ("Content-Encoding: br", "username=alice", 415),
        ("Content-Type: application/xml", "<username>alice</username>", 415),
        ("Content-Type: application/json; charset=utf-16", "{\0}\0", 415),
        (FORM, &oversized, 413),
    ] {
        assert_eq!(fleet.guess(50, "POST /login", kind, body), status, "{kind}");
    }
    assert_eq!(fleet.origin.seen().len(), 10);
    assert_eq!(fleet.ask("POST /upload", &[FORM], &oversized).status(), 200);

    for _ in 0..12 {
        assert_eq!(fleet.ask("POST /login", &[FORM], "username=bob").status(), 200);
        fleet.settles_at("rate:login-address:127.0.0.1", 0);
    }
    for user in 0..5 {
        assert_eq!(fleet.guess(99, "POST /login", FORM, &format!("username=u{user}")), 401);
    }
    fleet.settles_at("rate:login-address:192.0.2.99:busy", 0);
    assert_eq!(fleet.guess(99, "POST /login", FORM, "username=carol"), 429);
    fleet.settles_at("rate:login-address:192.0.2.99:ban", 1);

    let alice: String = fleet.gate().admin("RL.CLIENT login-account alice");
    fleet.gate().admin::<()>(&format!("RL.RESET login-account {alice}"));
    assert_eq!(fleet.ask("POST /login", &[FORM], "username=alice").status(), 200);
}

/// Django shows the form again after a wrong password, and redirects after the right one.
fn django_login(store: Option<&str>) {
    let fleet = Fleet::start("login.toml", store, Origin::echo());
    let attempt = |from: u8, path: &str, user: &str, status: u16| {
        let headers = [FORM, &format!("X-Status: {status}"), &format!("X-Forwarded-For: 192.0.2.{from}")];
        let body = format!("csrfmiddlewaretoken=t&username={user}&password=p&next=%2F");
        let status = fleet.ask(&format!("POST {path}"), &headers, &body).status();
        fleet.settles_at(&format!("rate:django-address:192.0.2.{from}:busy"), 0);
        status
    };
    assert!((0..12).all(|_| attempt(1, "/accounts/login/", "alice", 302) == 302));
    fleet.settles_at("rate:django-address:192.0.2.1", 0);
    assert_eq!(fleet.passes(12, "GET /accounts/login/", &[]), 12);

    let from_one_address = [(); 6].map(|()| attempt(2, "/accounts/login/?next=/", "alice", 200));
    assert_eq!(from_one_address, [200, 200, 200, 200, 200, 429]);
    fleet.settles_at("rate:django-address:192.0.2.2:ban", 1);
    assert_eq!(attempt(1, "/accounts/login/", "alice", 302), 302, "one address cannot lock the owner out");

    let from_many = [3, 4, 5, 6, 7, 8].map(|from| attempt(from, "/admin/login/", "Alice", 200));
    assert_eq!(from_many, [200, 200, 200, 200, 200, 429]);
    assert_eq!(attempt(8, "/accounts/login/", "bob", 302), 302);
}

fn public_api(store: Option<&str>) {
    let fleet = Fleet::start("public-api.toml", store, Origin::echo());
    let limits = |key: &str| fleet.ask("GET /api/search", &[key], "").header("ratelimit-policy").unwrap().to_owned();
    assert_eq!(limits("X-Api-Key: key-of-acme"), r#""api-1s";q=200;w=1, "api-1h";q=100000;w=3600"#);
    assert_eq!(limits("X-Api-Key: key-of-globex"), r#""api-1s";q=10;w=1, "api-1h";q=1000;w=3600"#);
    assert_eq!([fleet.passes(11, "GET /api/search", &[]), fleet.passes(11, "GET /api/items", &[])], [11, 5]);
    assert_eq!(fleet.passes(1, "GET /healthz", &[]), 1);
    let refusal = fleet.ask("GET /api/items", &["Origin: https://app.example.com"], "");
    assert_eq!(
        (refusal.status(), refusal.header("access-control-allow-origin")),
        (429, Some("https://app.example.com"))
    );

    let globex: String = fleet.gate().admin("RL.CLIENT api key-of-globex");
    assert_eq!(fleet.used(&format!("rate:api:{globex}")), 5);
    fleet.gate().admin::<()>(&format!("RL.OVERRIDE api {globex} 50/s,5000/h 2d"));
    assert_eq!(limits("X-Api-Key: key-of-globex"), r#""api-1s";q=50;w=1, "api-1h";q=5000;w=3600"#);
}

fn multi_tenant(store: Option<&str>) {
    let fleet = Fleet::start("multi-tenant.toml", store, Origin::echo());
    let exports = ["acme", "initech"].map(|tenant| fleet.passes(12, &format!("POST /tenants/{tenant}/export"), &[]));
    assert_eq!((exports, fleet.used("rate:tenant:initech")), ([10, 10], 10));
    let internal = |from: &str| fleet.ask("GET /internal/x", &[&format!("X-Forwarded-For: {from}")], "").status();
    assert_eq!(["10.1.2.3", "192.0.2.1"].map(internal), [200, 403]);
}

macro_rules! on_both_stores {
    ($($example:ident),*) => {$(
        mod $example {
            #[test]
            fn embedded() {
                super::$example(None);
            }

            #[test]
            #[ignore = "needs redis-server"]
            fn shared() {
                let redis = crate::common::Redis::start();
                super::$example(Some(&redis.url()));
            }
        }
    )*};
}

pub(super) use on_both_stores;

on_both_stores!(github_like, cost_in_a_header, login, django_login, public_api, multi_tenant);
