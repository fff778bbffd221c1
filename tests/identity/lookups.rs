//! `accounts.lookup_url`, and the headers that name the account.

use std::time::Instant;

use super::application::Application;
use super::common::{Redis, eventually};
use super::*;

const POLICY: &str = "[policy.api]\nkey = 'account'\non_missing_key = 'reject'\nmatch = { path = '/v1/**' }
    limit = '1000/h'\ntier = [{ name = 'paid', plan = 'pro', limit = '5000/h' }]";
const PATIENT: &str = "lookup_timeout = '30s'";

fn settings(application: &Application, more: &str) -> String {
    format!("{}\n{more}\n{POLICY}", application.section())
}

fn call(gate: &Gate, key: &str) -> u16 {
    gate.status("GET /v1/a", &[&bearer(key)])
}

fn limit_of(gate: &Gate, key: &str) -> String {
    gate.ask("GET /v1/a", &[&bearer(key)]).header("ratelimit-policy").unwrap().into()
}

fn tier(gate: &Gate, account: &str) -> Option<String> {
    let status: Vec<redis::Value> = gate.admin(&format!("RL.STATUS api {account}"));
    redis::from_redis_value(status[1].clone()).unwrap()
}

#[test]
fn a_new_key_works_at_once_and_parallel_requests_share_one_question() {
    let application = Application::start();
    let more = format!("{PATIENT}\nfile = 'keys.csv'");
    let (gate, _origin) = start_with(&settings(&application, &more), &[("keys.csv", "key,account\nlisted,filed\n")]);
    assert_eq!(
        [call(&gate, "listed"), gate.status("GET /v1/a", &[]), gate.status("GET /", &[&bearer("x")])],
        [200, 401, 200]
    );
    assert_eq!(application.questions(), 0, "only a policy's need for a key that the file lacks causes a question");

    application.set("k\"1", "Acme Inc", "pro");
    application.set_held(true);
    let mut wires: Vec<_> = (0..20).map(|_| gate.connect()).collect();
    wires.iter_mut().for_each(|wire| _ = wire.send("GET /v1/a", &[&bearer("k\"1")], b""));
    eventually("the question has come", || application.questions() > 0);
    assert_eq!(call(&gate, "listed"), 200, "others do not wait");
    application.set_held(false);
    assert!(wires.iter_mut().all(|wire| wire.read().unwrap().status() == 200));
    assert!(limit_of(&gate, "k\"1").contains("q=5000"));
    assert_eq!(application.questions(), 1);
    assert_eq!(gate.keys(), ["rate:api:Acme%20Inc", "rate:api:filed"]);

    assert_eq!(call(&gate, "early"), 401);
    application.set("early", "bird", "gold");
    eventually("a key that was tried before it was made works", || call(&gate, "early") == 200);
    gate.wait_for_log("no tier names the plan \"gold\"");
    assert!(!gate.log().contains("early") && !gate.log().contains("s3cret"));
}

#[test]
fn changes_take_effect_by_themselves_and_an_outage_changes_nothing() {
    let application = Application::start();
    let settings = settings(&application, &format!("{PATIENT}\nlookup_ttl = '1s'"));
    let (gate, _origin) = start_with(&settings, &[]);
    application.set("k", "acme", "free");
    assert!(limit_of(&gate, "k").contains("q=1000"));
    application.set("k", "acme", "pro");
    eventually("the plan has changed", || limit_of(&gate, "k").contains("q=5000"));

    application.set_broken(true);
    eventually("refreshes have failed", || {
        assert_eq!(call(&gate, "k"), 200);
        gate.metric("weirgate_account_lookups_total{outcome=\"failed\"}") >= 3.0
    });
    let stranger = gate.ask("GET /v1/a", &[&bearer("new")]);
    assert_eq!((stranger.status(), stranger.header("retry-after")), (503, Some("1")));
    gate.wait_for_log("it answered 500");
    gate.reload(&settings.replace("lookup_ttl = '1s'", "lookup_ttl = '1001ms'"));
    assert_eq!(call(&gate, "k"), 200, "a reload keeps the answers");

    application.revoke("k");
    application.set_broken(false);
    eventually("the key is revoked", || call(&gate, "k") == 401);
}

#[test]
fn an_application_that_hangs_fails_only_new_keys_under_policies_that_enforce() {
    let application = Application::start();
    application.set("known", "acme", "pro");
    let shadow = "lookup_ttl = '1s'\n[policy.trial]\nkey = 'account'\nlimit = '1/h'\nshadow = true";
    let (gate, _origin) = start_with(&settings(&application, &format!("{PATIENT}\n{shadow}")), &[]);
    assert_eq!(call(&gate, "known"), 200);
    gate.reload(&settings(&application, &format!("lookup_timeout = '50ms'\n{shadow}")));
    application.set_held(true);
    eventually("a refresh has timed out", || {
        assert_eq!(call(&gate, "known"), 200);
        gate.log().contains("it did not answer within")
    });
    assert_eq!([call(&gate, "known"), call(&gate, "k"), gate.status("GET /other", &[&bearer("j")])], [200, 503, 200]);
}

#[test]
fn invented_keys_spend_only_their_own_address_budget() {
    let application = Application::start();
    (0..150).for_each(|number| application.set(&format!("good-{number}"), "acme", "pro"));
    let (gate, _origin) =
        start_with(&format!("trusted_proxies = '127.0.0.1'\n{}", settings(&application, PATIENT)), &[]);
    let mut wire = gate.connect();
    let mut from =
        |ip: &str, key: &str| wire.ask("GET /v1/a", &[&bearer(key), &format!("X-Forwarded-For: {ip}")], b"").status();
    assert!((1..150).all(|number| from("192.0.2.1", &format!("good-{number}")) == 200), "good keys spend nothing");

    let started = Instant::now();
    let statuses: Vec<u16> = (0..500).map(|number| from("192.0.2.1", &format!("invented-{number}"))).collect();
    let misses = application.questions() - 149;
    assert!((100..=101 + started.elapsed().as_secs() as usize).contains(&misses), "{misses}");
    assert_eq!(statuses.iter().filter(|status| **status == 401).count(), misses);
    assert_eq!(statuses.iter().filter(|status| **status == 429).count(), 500 - misses);
    assert_eq!([from("192.0.2.1", "good-1"), from("192.0.2.2", "good-0")], [200, 200]);
    assert_eq!(from("192.0.2.2", &"k".repeat(5000)), 401);
    assert_eq!(application.questions(), 150 + misses);
}

#[test]
fn an_address_whose_questions_hang_leaves_slots_for_others() {
    let application = Application::start();
    application.set("new", "acme", "pro");
    let (gate, _origin) =
        start_with(&format!("trusted_proxies = '127.0.0.1'\n{}", settings(&application, PATIENT)), &[]);
    application.set_held(true);
    let send = |ip: &str, key: &str| {
        let mut wire = gate.connect();
        wire.send("GET /v1/a", &[&bearer(key), &format!("X-Forwarded-For: {ip}")], b"");
        wire
    };
    let _flood: Vec<_> = (0..50).map(|number| send("192.0.2.1", &format!("invented-{number}"))).collect();
    eventually("the flood has its slots", || application.questions() == 12);
    let mut customer = send("192.0.2.2", "new");
    eventually("the customer's question has come", || application.was_asked("new"));
    assert_eq!(application.questions(), 13);
    application.set_held(false);
    assert_eq!(customer.read().unwrap().status(), 200);
}

#[test]
fn a_restart_keeps_the_answers_for_an_outage_and_otherwise_asks_again() {
    let application = Application::start();
    let keys: Vec<_> = (0..300).map(|number| format!("key-{number}")).collect();
    keys.iter().for_each(|key| application.set(key, &key.replace("key", "account"), "pro"));
    let settings = format!("state_file = 'state'\n{}", settings(&application, PATIENT));
    let (mut gate, origin) = start_with(&settings, &[]);
    let restart = |gate: &mut Gate, settings: &str| {
        gate.stop();
        *gate = Gate::start_in(gate.folder.clone(), settings, &origin.address);
    };
    assert!(keys.iter().all(|key| call(&gate, key) == 200));
    assert_eq!(gate.admin::<u64>("RL.FORGET account-0"), 1);
    restart(&mut gate, &settings);
    assert!(!fs::read_to_string(gate.path("state.accounts")).unwrap().contains("key-"));
    application.revoke("key-1");
    assert_eq!(call(&gate, "key-1"), 401);
    application.set_broken(true);
    assert!(keys[2..].iter().all(|key| limit_of(&gate, key).contains("q=5000")));
    assert_eq!(call(&gate, "key-0"), 503);

    restart(&mut gate, &settings.replace("http://127.0.0.1", "http://localhost"));
    assert_eq!(call(&gate, "key-2"), 503, "they are another URL's answers");
    gate.stop();
    fs::write(gate.path("state.accounts"), "{\"url\":").unwrap();
    assert!(Gate::start_in(gate.folder.clone(), &settings, &origin.address).log().contains("state.accounts"));
}

#[test]
#[ignore = "needs redis-server"]
fn a_replica_that_was_down_forgets_what_the_others_were_told_to() {
    let redis = Redis::start();
    let application = Application::start();
    application.set("k", "acme", "pro");
    let shared = format!("{}\n{}", settings(&application, PATIENT), redis.section());
    let saving = format!("state_file = 'state'\n{shared}");
    let [(mut first, origin), (second, _b)] = [&saving, &shared].map(|settings| start_with(settings, &[]));
    assert_eq!(call(&first, "k"), 200);
    first.stop();
    second.admin::<u64>("RL.FORGET acme");
    // As if both had happened a minute ago.
    let note: Vec<String> = redis.ask("ZRANGE t:forgotten 0 0");
    redis::cmd("ZINCRBY").arg("t:forgotten").arg(-60_000).arg(&note[0]).exec(&mut redis.connect().unwrap()).unwrap();
    let saved: serde_json::Value = serde_json::from_slice(&fs::read(first.path("state.accounts")).unwrap()).unwrap();
    let as_of = saved["as_of"].as_u64().unwrap();
    let text = fs::read_to_string(first.path("state.accounts")).unwrap();
    fs::write(first.path("state.accounts"), text.replace(&as_of.to_string(), &(as_of - 60_000).to_string())).unwrap();
    application.set_broken(true);
    let first = Gate::start_in(first.folder.clone(), &saving, &origin.address);
    eventually("it has forgotten", || call(&first, "k") == 503);
}

#[test]
fn forget_takes_an_account_in_every_spelling() {
    let application = Application::start();
    let long = "a@b.example ".repeat(9);
    for (more, account) in
        [("", "a@b Inc"), ("", long.trim()), ("hash_key = true", "a@b Inc"), ("fold_case = true", "a@b Inc")]
    {
        let (gate, _origin) = start_with(&format!("{}\n{more}", settings(&application, PATIENT)), &[]);
        application.set("k", account, "");
        application.set("other", "a", "");
        assert_eq!([call(&gate, "other"), call(&gate, "k")], [200, 200]);
        let client: String = gate.admin("RL.CLIENT api k");
        let mut admin = redis::Client::open(format!("redis://{}", gate.admin)).unwrap();
        for name in [&*client, account, &account.replace(' ', "%20")] {
            for (plan, tier_name) in [("pro", Some("paid")), ("free", None)] {
                assert_eq!(call(&gate, "k"), 200);
                eventually("the answer's plan is noted", || tier(&gate, &client).is_some() == (plan == "free"));
                application.set("k", account, plan);
                assert_eq!(redis::cmd("RL.FORGET").arg(name).arg(plan).query(&mut admin), Ok(1), "{name}");
                assert_eq!(tier(&gate, &client).as_deref(), tier_name, "{name}");
            }
        }
    }
}

#[test]
#[ignore = "needs redis-server"]
fn every_replica_reads_the_spelling_that_forget_was_given() {
    let redis = Redis::start();
    let application = Application::start();
    let settings = format!("{}\nhash_key = true\n{}", settings(&application, PATIENT), redis.section());
    let [(first, _a), (second, _b)] = [(); 2].map(|()| start_with(&settings, &[]));
    application.set("k", "a@b", "");
    assert_eq!(call(&first, "k"), 200);
    application.revoke("k");
    second.admin::<u64>(&format!("RL.FORGET {}", first.admin::<String>("RL.CLIENT api k")));
    let asked = application.questions();
    eventually("the key is revoked", || call(&first, "k") == 401);
    assert_eq!(application.questions(), asked + 1);
}

#[test]
fn the_account_headers_refuse_no_request_that_no_policy_meets() {
    let application = Application::start();
    let more = format!("{PATIENT}\naccount_header = 'X-Account'");
    let (gate, origin) = start_with(&settings(&application, &more), &[]);
    let passes_unnamed = |key: &str| {
        gate.status("GET /other", &[&bearer(key), "X-Account: root"]) == 200
            && origin.last().all("x-account").is_empty()
    };
    application.set_broken(true);
    assert!(passes_unnamed("k") && call(&gate, "k") == 503);
    application.set_broken(false);
    assert!((0..300).all(|number| passes_unnamed(&format!("invented-{number}"))));
    assert!(gate.metric("weirgate_account_lookups_total{outcome=\"over_budget\"}") > 0.0);
}

#[test]
fn an_answer_from_before_forget_is_not_kept() {
    let application = Application::start();
    let (gate, _origin) = start_with(&settings(&application, PATIENT), &[]);
    application.set("k", "acme", "pro");
    application.set_held(true);
    let mut wire = gate.connect();
    wire.send("GET /v1/a", &[&bearer("k")], b"");
    eventually("the question has come", || application.questions() > 0);
    application.revoke("k");
    assert_eq!(gate.admin::<u64>("RL.FORGET acme"), 0);
    application.set_held(false);
    assert_eq!([wire.read().unwrap().status(), call(&gate, "k")], [200, 401]);
}

#[test]
#[ignore = "needs redis-server"]
fn forget_reaches_every_replica_and_each_knows_the_plan() {
    let redis = Redis::start();
    let application = Application::start();
    let settings = format!("{}\n{}", settings(&application, PATIENT), redis.section());
    let [(first, _a), (second, _b)] = [(); 2].map(|()| start_with(&settings, &[]));
    application.set("k", "acme", "pro");
    assert_eq!(call(&first, "k"), 200);
    eventually("a replica that saw no request knows the plan", || tier(&second, "acme").as_deref() == Some("paid"));

    application.set("k", "acme", "free");
    assert_eq!(second.admin::<u64>("RL.FORGET acme free"), 0);
    assert_eq!(tier(&first, "acme"), None);
    eventually("the other replica has forgotten", || limit_of(&first, "k").contains("q=1000"));
    assert_eq!(application.questions(), 2);
}

#[test]
fn status_knows_the_plan_after_a_restart_and_after_a_change_of_the_file() {
    let application = Application::start();
    application.set("k", "acme", "pro");
    for hash_key in [false, true] {
        let settings = format!(
            "state_file = 'state'\n{}\nhash_key = {hash_key}",
            settings(&application, &format!("{PATIENT}\nfile = 'keys.csv'"))
        );
        let (mut gate, origin) = start_with(&settings, &[("keys.csv", "key,account,plan\nf,Ünï Inc,\n")]);
        assert_eq!([call(&gate, "k"), call(&gate, "f")], [200, 200]);
        let [asked, filed] = ["k", "f"].map(|key| gate.admin::<String>(&format!("RL.CLIENT api {key}")));
        eventually("the plan is noted", || gate.admin(&format!("EXISTS plan:{asked}")));
        assert_eq!(tier(&gate, &filed), None);
        replace_file(&gate, "keys.csv", "key,account,plan\nf,Ünï Inc,PRO\ng,other,gold\n");
        gate.wait_for_log("no tier names the plan \"gold\"");
        gate.wait_for_log("reloaded the settings");
        assert_eq!(tier(&gate, &filed).as_deref(), Some("paid"));
        gate.stop();
        let gate = Gate::start_in(gate.folder.clone(), &settings, &origin.address);
        assert_eq!([tier(&gate, &asked), tier(&gate, &filed)], ["paid"; 2].map(|name| Some(name.into())));
    }
}

#[test]
fn clients_reach_neither_the_lookup_nor_the_account_headers() {
    let application = Application::start();
    application.set("k", "Ünï\r\nX: 1", "pro");
    application.set("other", "globex", "");
    let more =
        format!("{PATIENT}\nfrom = ['bearer', 'query:key']\naccount_header = 'X-Account'\nplan_header = 'X-Plan'");
    let top = "trusted_proxies = '127.0.0.1'\nexempt = { path = '/internal/**' }";
    let (gate, origin) = start_with(&format!("{top}\n{}", settings(&application, &more)), &[]);
    for path in
        ["/internal/whose-key", "/INTERNAL//whose%2Dkey/", "/v1/../internal/whose-key;a", "/internal/whose-key.json"]
    {
        assert_eq!(gate.status(&format!("POST {path}"), &[]), 403, "{path}");
    }
    for path in ["whose-key.json", "whose-key.a.b/", "WHOSE-KEY%2Exml?a", "whose-key.json;a", "whose-key."] {
        assert_eq!(gate.status(&format!("GET /internal/{path}"), &[]), 403, "{path}");
    }
    assert_eq!(gate.status("POST /index.php/internal/whose-key", &[]), 403);
    assert!(origin.seen().is_empty());
    assert_eq!(gate.status("GET /internal/whose-keys", &[]), 200);

    let look_alikes = ["X.Plan: pro", "X~Plan: pro", "X!Account: root", "X*Plan: pro"];
    assert_eq!(gate.status("GET /", &look_alikes), 200);
    assert!(["x.plan", "x~plan", "x!account", "x*plan"].iter().all(|name| origin.last().all(name).is_empty()));

    let told = |request: &str, headers: &[&str]| {
        let forged = ["X-Account: root", "X_Account: root", "x-plan: pro", "Connection: X-Account"];
        assert_eq!(gate.status(request, &[headers, &forged].concat()), 200);
        ["x-account", "x_account", "x-plan"].map(|name| origin.last().all(name).join(","))
    };
    assert_eq!(told("GET /v1/a", &[&bearer("k")]), ["%C3%9Cn%C3%AF%0D%0AX:%201", "", "pro"]);
    assert_eq!(told("GET /internal/exempt?key=other", &[]), ["globex", "", ""]);
    assert_eq!(told("GET /", &[&bearer("invented")]), ["", "", ""]);
    assert_eq!(gate.status("GET /v1/a?key=other", &[&bearer("k")]), 400, "two accounts");

    let mut wire = gate.connect();
    wire.write("POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nTrailer: X-Plan\r\n\r\n1\r\na\r\n0\r\nX-Plan: pro\r\nX.Plan: pro\r\n\r\n");
    assert_eq!(wire.read().unwrap().status(), 200);
    assert_eq!(origin.last().trailers, []);
}

#[test]
fn punctuation_in_a_headers_name_hides_neither_a_key_nor_a_forged_address() {
    let settings = "policy.api = { key = 'header:X-Api-Key', limit = '1/h' }
        accounts.lookup_url = 'http://127.0.0.1:1/who.json'";
    let (gate, origin) = start_with(settings, &[]);
    assert_eq!(gate.status("GET /", &["X-Api-Key: k", "X.Forwarded.For: 10.0.0.1", "X~Real~Ip: 10.0.0.1"]), 200);
    assert!(["x.forwarded.for", "x~real~ip"].iter().all(|name| origin.last().all(name).is_empty()));
    assert_eq!(gate.status("GET /", &["X.Api.Key: k"]), 429);
    assert_eq!(
        ["/who", "/who.xml", "/who/else"].map(|path| gate.status(&format!("POST {path}"), &[])),
        [403, 403, 200]
    );
}

#[test]
fn decision_mode_looks_up_and_always_answers_with_the_headers() {
    let application = Application::start();
    application.set("k", "acme", "pro");
    let settings = settings(&application, &format!("{PATIENT}\naccount_header = 'X-Account'"));
    let gate = Gate::start(&format!("mode = 'decide'\ntrusted_proxies = '127.0.0.1'\n{settings}"), "");
    let decide = |path: &str, key: &str| {
        gate.ask("GET /", &[&format!("X-Forwarded-Uri: {path}"), &bearer(key), "X-Account: root"])
    };
    assert_eq!(decide("/v1/a", "k").header("x-account"), Some("acme"));
    assert_eq!(decide("/other", "invented").header("x-account"), Some(""));
    assert_eq!([decide("/v1/a", "invented").status(), decide("/internal/whose-key", "k").status()], [401, 403]);
}

#[tokio::test]
async fn the_layer_looks_up_and_tells_the_service() {
    use tower::{Layer, ServiceExt};

    let application = Application::start();
    application.set("k", "acme", "pro");
    let limiter = super::library::limiter(&settings(&application, &format!("{PATIENT}\naccount_header = 'X-Account'")));
    let echo = tower::service_fn(async |request: http::Request<_>| {
        let accounts: Vec<_> = request.headers().get_all("x-account").iter().collect();
        http::Response::builder().header("told", format!("{accounts:?}")).body(String::new())
    });
    let service = limiter.layer(|_| Some([192, 0, 2, 1].into())).layer(echo);
    let ask = |key: &str| {
        let request =
            http::Request::get("/v1/a").header("authorization", format!("Bearer {key}")).header("x-account", "root");
        service.clone().oneshot(request.body(http_body_util::Empty::<bytes::Bytes>::new()).unwrap())
    };
    assert_eq!(ask("k").await.unwrap().headers()["told"], "[\"acme\"]");
    assert_eq!(ask("invented").await.unwrap().status(), 401);
}

#[test]
fn explain_says_what_became_of_each_credential() {
    let application = Application::start();
    application.set("k", "acme", "pro");
    let folder = tempfile::tempdir().unwrap();
    let jwt = format!("{PATIENT}\n[jwt]\nfrom = 'header:X-Token'\nsecret = 'secret'\naudience = 'api'");
    fs::write(folder.path().join("w.toml"), settings(&application, &jwt)).unwrap();
    let explain = |header: &str| {
        let command = ["explain", "--config", "w.toml", "-H", header, "/v1/a"];
        String::from_utf8(common::weirgate().current_dir(&folder).args(command).output().unwrap().stdout).unwrap()
    };
    let token = |secret: &str, claims: serde_json::Value| {
        let key = jsonwebtoken::EncodingKey::from_secret(secret.as_bytes()).unwrap();
        format!("X-Token: {}", jsonwebtoken::encode(&Default::default(), &claims, &key).unwrap())
    };
    for (header, says) in [
        (bearer("k"), "key in bearer: belongs to the account \"acme\", with the plan \"pro\""),
        (bearer("k"), "5000/h (paid)"),
        (bearer("invented"), "the application does not know it"),
        ("X-Api-Key: k".into(), "key: the request has none in bearer"),
        (token("secret", serde_json::json!({ "aud": "api" })), "token in header:x-token: verifies"),
        (token("secret", serde_json::json!({ "aud": "web" })), "`jwt.audience`"),
        (token("secret", serde_json::json!({ "aud": "api", "exp": 1 })), "it has expired"),
        (token("other", serde_json::json!({ "aud": "api" })), "its signature is wrong"),
    ] {
        assert!(explain(&header).contains(says), "{says}: {}", explain(&header));
    }
    application.set_broken(true);
    assert!(explain(&bearer("k")).contains("it answered 500"));
}

#[test]
fn lookup_settings_that_cannot_work_name_their_cause() {
    let url = "lookup_url = 'http://127.0.0.1:1/who'";
    for (lines, cause) in [
        (String::new(), "it needs `file` or `lookup_url`"),
        ("lookup_url = 'http://127.0.0.1:1'".into(), "a path of its own"),
        ("file = 'keys.csv'\nlookup_secret = 'a'".into(), "it needs `lookup_url`"),
        (format!("{url}\nlookup_secret = 'a b'"), "without spaces"),
        (format!("{url}\nlookup_ttl = '0s'"), "at least"),
        (format!("{url}\naccount_header = 'Content_Length'"), "another use"),
        (format!("{url}\nplan_header = 'Authorization'"), "another use"),
    ] {
        let said = complaint(&format!("[accounts]\n{lines}\n{POLICY}"), &[("keys.csv", "key,account,plan\n")]);
        assert!(said.contains(cause), "{said}");
    }
}
