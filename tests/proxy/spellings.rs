//! Policies judge the request that the application will get, however the client writes it.

use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};

use crate::OPEN;
use crate::common::{Gate, Origin, start, weirgate};

const JSON: &str = "Content-Type: application/json";
const FORM: &str = "Content-Type: application/x-www-form-urlencoded";

fn post(gate: &Gate, target: &str, headers: &[&str], body: impl AsRef<[u8]>) -> u16 {
    gate.connect().ask(&format!("POST {target}"), headers, body.as_ref()).status()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn on_a_unix_socket_trust_follows_the_address_in_the_proxy_header() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let origin = Origin::echo();
    let file = folder.path().join("weirgate.toml");
    std::fs::write(&file, "proxy_protocol = true\ntrusted_proxies = '10.0.0.1'\npolicy.p.limit = '1/h'").unwrap();
    let mut command = weirgate();
    let listen = format!("unix:{}", folder.path().join("gate").display());
    command.arg("--config").arg(file).args(["--listen", &listen, "--upstream", &origin.address]);
    let gate = Gate::spawn(command, folder);
    let ask = |peer: &str, claimed: &str| {
        let mut wire = gate.connect();
        wire.write(format!("PROXY TCP4 {peer} 127.0.0.1 1000 80\r\n"));
        wire.ask("GET /", &[&format!("X-Forwarded-For: {claimed}")], b"").status()
    };
    assert_eq!([ask("192.0.2.1", "1.1.1.1"), ask("192.0.2.1", "2.2.2.2")], [200, 429]);
    assert_eq!(origin.last().header("x-forwarded-for"), Some("192.0.2.1"));
    assert_eq!([ask("127.0.0.1", "3.3.3.3"), ask("10.0.0.1", "4.4.4.4")], [200, 200]);
    assert_eq!(gate.keys(), ["rate:p:127.0.0.1", "rate:p:192.0.2.1", "rate:p:4.4.4.4"]);
}

#[test]
fn a_header_that_the_upstream_will_not_get_earns_nothing() {
    let (gate, origin) = start(
        "exempt = [{ header.X-Forwarded-Proto = 'https' }, { header.Upgrade = true }, { header.Host = 'inside' }]
        policy.p = { match.header.Cookie = false, limit = '1/h' }",
    );
    assert_eq!([gate.status("GET /", &[]), gate.status("GET /", &[])], [200, 429]);
    let cases: [(&str, &[&str]); 6] = [
        ("GET /", &["Cookie: a=1", "Connection: cookie"]),
        ("GET /", &["Connection: keep-alive", "Cookie: a=1", "Connection: a, COOKIE"]),
        ("GET /", &["X-Forwarded-Proto: https"]),
        ("GET /", &["Upgrade: websocket"]),
        ("GET /", &["Upgrade: h2c", "Connection: upgrade"]),
        ("GET http://outside/", &["Host: inside"]),
    ];
    for (request, headers) in cases {
        assert_eq!(gate.status(request, headers), 429, "{headers:?}");
    }
    assert_eq!(origin.seen().len(), 1);
    for headers in [&["Cookie: a=1"][..], &["Upgrade: websocket", "Connection: upgrade"], &["Host: inside"]] {
        assert_eq!(gate.status("GET /", headers), 200, "{headers:?}");
    }
}

#[test]
fn connection_cannot_remove_what_a_trusted_proxy_says() {
    let (gate, origin) = start(&format!("trusted_proxies = '127.0.0.1'{OPEN}"));
    gate.ask("GET /", &["X-Forwarded-For: 192.0.2.1", "Connection: x-forwarded-for, host"]);
    assert_eq!(gate.keys(), ["rate:all:192.0.2.1"]);
    assert_eq!(origin.last().header("x-forwarded-for"), Some("192.0.2.1, 127.0.0.1"));
}

#[test]
fn trailers_that_would_have_mattered_as_headers_are_dropped() {
    let (gate, origin) = start(
        "policy.a = { key = 'header:X-Api-Key', unless.header.X-Inside = true, limit = '9/h' }
        policy.b = { match.path = '/held', key = 'form:user', limit = '9/h' }",
    );
    for request in ["POST /", "POST /held"] {
        let mut wire = gate.connect();
        wire.send(request, &["Transfer-Encoding: chunked"], b"").write(
            "3\r\na=1\r\n0\r\nX-Forwarded-For: 1.1.1.1\r\nHost: other\r\nX-Api-Key: k\r\nX_Api_Key: k\r\nX-Sum: 1\r\n\
             X-Inside: 1\r\nAuthorization: Bearer k\r\nCookie: a=1\r\nX-HTTP-Method-Override: PUT\r\n\r\n",
        );
        assert_eq!(wire.read().unwrap().status(), 200);
        assert_eq!(origin.last().trailers, [("x-sum".into(), "1".into())]);
    }
}

#[test]
fn one_user_name_is_one_client_in_every_unicode_spelling() {
    let (gate, _origin) = start("policy.p = { key = 'form:username', limit = '1/h' }");
    let guess = |name: &str| post(&gate, "/", &[FORM], format!("username={name}"));
    assert_eq!(guess("rené"), 200);
    for name in ["ｒené", "rene\u{301}", "RENE%CC%81", "𝐑ené", "re\u{ad}né", "\u{200b} rené\u{3000}", "ren%E9"]
    {
        assert_eq!(guess(name), 429, "{name}");
    }
    assert_eq!(["rene", "straße", "STRAẞE", "strasse", "í", "ı\u{301}"].map(guess), [200, 200, 429, 429, 200, 429]);
    let client: String = gate.admin("RL.CLIENT p ｒene\u{301}");
    assert!(gate.keys().contains(&format!("rate:p:{client}")));
}

#[test]
fn a_post_that_names_another_method_counts_as_that_method() {
    let (gate, origin) = start("policy.p = { match = { path = '/items/*', method = 'DELETE' }, limit = '1/h' }");
    assert_eq!(gate.status("DELETE /items/1", &[]), 200);
    let parts = "Content-Type: multipart/form-data; boundary=b";
    let part = "--b\r\nContent-Disposition: form-data; name=\"_method\"\r\n\r\ndelete\r\n--b--\r\n";
    let overrides: [(&str, &[&str], &str); 16] = [
        ("", &[parts], &part.replace('"', "'")),
        ("", &[JSON, "Content-Encoding: br"], "\u{1}\0"),
        ("", &["Content-Type: application/json; charset=UTF-16LE"], "{\0}\0"),
        ("?_method=DELETE", &[], ""),
        ("?_method=PUT&%5Fmethod=delete", &[], ""),
        ("?.method=DELETE", &[], ""),
        ("?_method[]=DELETE", &[], ""),
        ("", &["X-HTTP-Method-Override: DELETE, PUT"], ""),
        ("", &["X-HTTP-Method: delete"], ""),
        ("", &["X-Method-Override: DELETE"], ""),
        ("", &[FORM], "a=1&_method=delete"),
        ("", &[FORM], "_method=put&_method=delete"),
        ("", &[], "_method=DELETE"),
        ("", &[parts], part),
        ("", &[parts], &part.replace("\r\n", "\n")),
        ("", &[JSON], r#"{"_method":"DELETE"}"#),
    ];
    for (query, headers, body) in overrides {
        assert_eq!(post(&gate, &format!("/items/2{query}"), headers, body), 429, "{query} {headers:?} {body}");
    }
    let upload = format!("a={}", "x".repeat(5 << 20));
    let others = [
        (FORM, "a=1"),
        (FORM, "_method=PATCH"),
        (FORM, &upload),
        (JSON, r#"{"a":{"_method":"DELETE"}}"#),
        (JSON, "{not json"),
        ("Content-Type: text/plain", "_method=DELETE"),
        ("Content-Encoding: br", "\u{1}\0"),
    ];
    for (header, body) in others {
        assert_eq!(post(&gate, "/items/2", &[header], body), 200, "{header}");
        assert!(origin.last().text() == body);
    }
    assert_eq!(gate.status("GET /items/2?_method=DELETE", &[]), 200);
}

#[test]
fn a_body_is_not_held_where_no_method_in_it_could_matter() {
    let origin = Origin::scripted(|mut wire, _| {
        wire.head().unwrap();
        wire.reply("200", &["Connection: close"], b"early");
        wire.is_closed();
    });
    let settings = "policy.reads = { match = { path = '/api', method = 'GET' }, limit = '9/h' }
        policy.writes = { match.method = ['POST', 'DELETE'], limit = '9/h' }
        policy.deletes = { match = { path = '/items', method = 'DELETE' }, limit = '9/h' }";
    let gate = Gate::start(settings, &origin.address);
    for (request, kind) in [("POST /api", JSON), ("POST /other", FORM), ("POST /items", "Content-Type: image/png")] {
        assert_eq!(gate.ask(request, &[kind, "Content-Length: 100"]).text(), "early", "{request}");
    }
}

#[test]
fn a_format_suffix_is_a_spelling_except_for_get_and_head() {
    let (gate, _origin) = start(
        "exempt.path = ['/free', '/files/*.png']
        policy.login = { match.path = ['/login', '/free*', '/files/*'], limit = '1/h' }
        policy.user = { match.path = '/users/{name}', key = 'path:name', limit = '1/h' }",
    );
    assert_eq!(gate.status("POST /login", &[]), 200);
    for request in ["POST /login.json", "PUT /login.a.b", "POST /login.json/", "POST /login%2Exml", "POST /free.json"] {
        assert_eq!(gate.status(request, &[]), 429, "{request}");
    }
    for request in ["GET /login.css", "HEAD /login.css", "POST /login.d/x", "POST /.login", "PUT /files/a.png"] {
        assert_eq!(gate.status(request, &[]), 200, "{request}");
    }
    let update = |name| gate.status(&format!("PUT /users/{name}"), &[]);
    assert_eq!(["jo", "jo.json", "jo.doe", "jo.roe", "jo.roe.xml"].map(update), [200, 429, 200, 200, 429]);
}

fn batch(users: &[&str]) -> String {
    let items: Vec<String> = users.iter().map(|user| format!(r#"{{"variables":{{"user":"{user}"}}}}"#)).collect();
    format!("[{}]", items.join(","))
}

fn count_each_item_of_a_batch(store: &str) {
    let (gate, origin) =
        start(&format!("policy.p = {{ key = 'json:/variables/user', hash_key = false, limit = '5/h' }}\n{store}"));
    let send = |users: &[&str]| post(&gate, "/", &[JSON], batch(users));
    assert_eq!([send(&["ann"; 50]), send(&["ann"; 101])], [429, 413]);
    assert!(origin.seen().is_empty());
    let answer = gate.connect().ask("POST /", &[JSON], batch(&["ann", "bob", "ANN", "ann"]).as_bytes());
    assert_eq!((answer.status(), answer.header("ratelimit-policy")), (200, Some(r#""p";q=5;w=3600"#)));
    assert!(answer.header("ratelimit").unwrap().starts_with(r#""p";r=2;"#));
    assert_eq!([send(&["bob", "ann", "ann", "ann"]), send(&["ann"; 2]), send(&["ann"])], [429, 200, 429]);
    assert_eq!([send(&["bob"; 4]), send(&["bob"])], [200, 429]);
    let refusal = gate.connect().ask("POST /", &[JSON], batch(&["ann", "bob"]).as_bytes());
    assert_eq!(refusal.json()["violated-policies"], serde_json::json!(["p"]));

    // Items without the field count against the address, as such requests do.
    assert_eq!([post(&gate, "/", &[JSON], "[{},{},{},{},{}]"), post(&gate, "/", &[JSON], "{}")], [200, 429]);
    let names: Vec<String> = (0..100).map(|number| format!("user{number}")).collect();
    assert_eq!(send(&names.iter().map(String::as_str).collect::<Vec<_>>()), 200);
    assert_eq!(send(&["user99"; 5]), 429);
    gate.admin::<()>("RL.OVERRIDE p cy 50/h 1h");
    assert_eq!([send(&["cy"; 50]), send(&["cy"])], [200, 429]);
}

#[test]
fn each_item_of_a_json_batch_counts() {
    count_each_item_of_a_batch("");
}

#[test]
#[ignore = "needs redis-server"]
fn each_item_of_a_json_batch_counts_in_a_shared_store() {
    let redis = crate::common::Redis::start();
    count_each_item_of_a_batch(&format!("store = {{ url = '{}', prefix = 't:', timeout = '10s' }}", redis.url()));
}

#[test]
fn basic_user_counts_one_user_over_many_passwords() {
    let (gate, _origin) = start("policy.p = { key = 'basic_user', on_missing_key = 'reject', limit = '1/h' }");
    let guess = |credential: &str| gate.status("GET /", &[&format!("Authorization: {credential}")]);
    // rené:a
    assert_eq!(guess("Basic cmVuw6k6YQ=="), 200);
    // rené:b; without padding; with strays; RENÉ:c:d; rené:b in Latin-1.
    for credential in
        ["Basic cmVuw6k6Yg==", "basic  cmVuw6k6Yg", "Basic cm.Vu-w6k6Yh", "Basic UkVOw4k6Yzpk", "Basic cmVu6Tpi"]
    {
        assert_eq!(guess(credential), 429, "{credential}");
    }
    // bob:a
    assert_eq!(guess("Basic Ym9iOmE="), 200);
    let anonymous = gate.ask("GET /", &["Authorization: Bearer Ym9iOmE="]);
    assert_eq!(anonymous.status(), 401);
    assert!(anonymous.header("www-authenticate").unwrap().starts_with("Basic realm="));
    assert!(gate.keys().contains(&format!("rate:p:{}", gate.admin::<String>("RL.CLIENT p Bob"))));
    assert!(!gate.keys().concat().contains("bob"));
}

#[test]
fn cloudfronts_address_is_read_and_an_unreadable_one_is_reported() {
    let (gate, _origin) =
        start(&format!("trusted_proxies = '127.0.0.1'\nclient_ip_header = 'CloudFront-Viewer-Address'{OPEN}"));
    for address in ["2001:db8:1:0:5:6:7:8:50001", "2001:db8::5:6:7:8:443", "192.0.2.1:443"] {
        gate.ask("GET /", &[&format!("CloudFront-Viewer-Address: {address}")]);
    }
    assert_eq!(gate.keys(), ["rate:all:192.0.2.1", "rate:all:2001:db8:1::/64", "rate:all:2001:db8::/64"]);
    gate.ask("GET /", &[]);
    assert_eq!(gate.metric("weirgate_unreadable_addresses_total"), 0.0);
    gate.ask("GET /", &["CloudFront-Viewer-Address: who\"\tknows"]);
    assert_eq!(gate.metric("weirgate_unreadable_addresses_total"), 1.0);
    gate.wait_for_log(r#""who\"\tknows" in cloudfront-viewer-address, so its request is counted as 127.0.0.1"#);
}

#[test]
fn a_repeated_cookie_is_served_and_counted_under_each_value() {
    let (gate, origin) = start("policy.p = { key = 'cookie:sid', hash_key = false, limit = '2/h' }");
    let ask = |cookies: &str| gate.status("GET /", &[&format!("Cookie: {cookies}")]);
    assert_eq!(ask("sid=old; sid=new; sid=old; sid="), 200);
    assert_eq!(origin.last().header("cookie"), Some("sid=old; sid=new; sid=old; sid="));
    assert_eq!(gate.keys(), ["rate:p:new", "rate:p:old"]);
    assert_eq!(["sid=new", "sid=fresh; sid=new", "sid=new; sid=fresh", "sid=old"].map(ask), [200, 429, 429, 200]);
    assert_eq!(["sid=1; sid=2; sid=3; sid=4", "sid=1; sid=2; sid=3; sid=4; sid=5"].map(ask), [200, 400]);
}

#[test]
fn a_stale_session_cookie_beside_a_good_one_leaves_the_client_its_account() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    std::fs::write(folder.path().join("keys.csv"), "key,account\na1,acme\na2,acme\ng1,globex\n").unwrap();
    let origin = Origin::echo();
    let settings = "accounts = { from = 'cookie:sid', file = 'keys.csv' }
        policy.p = { key = 'account', on_missing_key = 'reject', limit = '3/h' }";
    let gate = Gate::start_in(folder, settings, &origin.address);
    let ask = |cookies: &str| gate.status("GET /", &[&format!("Cookie: {cookies}")]);
    assert_eq!(["sid=x; sid=a1", "sid=a1; sid=a2", "sid=g1; sid=a2", "sid=x; sid=y"].map(ask), [200, 200, 200, 401]);
    assert_eq!(["sid=g1; sid=a1", "sid=g1"].map(ask), [429, 200]);
    assert_eq!(gate.keys(), ["rate:p:acme", "rate:p:globex"]);
}

#[test]
fn a_compressed_body_is_read_within_the_size_bound_and_passed_on_as_sent() {
    let (gate, origin) = start("bounds.key_body_size = '64KiB'\npolicy.p = { key = 'json:/user', limit = '3/h' }");
    let send = |coding: &str, body: &[u8]| post(&gate, "/", &[JSON, &format!("Content-Encoding: {coding}")], body);
    let padded = |size: usize| format!(r#"{{"pad":"{}","user":"ann"}}"#, "x".repeat(size - 23));
    let zstd = |text: &str| zstd::encode_all(text.as_bytes(), 1).unwrap();
    let largest = padded(64 << 10);
    let mut deflate = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflate.write_all(largest.as_bytes()).unwrap();
    for (coding, body) in [("GZIP", gzip(&largest)), ("zstd", zstd(&largest)), ("deflate", deflate.finish().unwrap())] {
        assert_eq!(send(coding, &body), 200, "{coding}");
        assert_eq!(origin.last().body, body);
    }
    assert_eq!([send("identity", largest.as_bytes()), send("gzip", &gzip(&largest))], [429, 429]);
    assert_eq!([send("gzip", &gzip(&padded((64 << 10) + 1))), send("zstd", &zstd(&padded(16 << 20)))], [413, 413]);
    for (coding, body) in [("gzip", gzip("{}")), ("zstd", zstd("{}"))] {
        assert_eq!([send(coding, &body[..body.len() - 1]), send(coding, &body.repeat(2))], [400, 400], "{coding}");
    }
    assert_eq!([send("br", b"{}"), send("gzip, gzip", b"{}")], [415, 415]);
}

#[test]
fn a_form_hidden_in_a_gzip_header_counts_too() {
    let (gate, _origin) = start("policy.p = { key = 'form:user', limit = '1/h' }");
    assert_eq!(post(&gate, "/", &[FORM], "user=ann"), 200);
    // An application that ignores Content-Encoding reads the comment.
    let mut encoder = flate2::GzBuilder::new().comment("&user=ann&").write(Vec::new(), Compression::best());
    encoder.write_all(format!("user=decoy&a={}", "x".repeat(200)).as_bytes()).unwrap();
    assert_eq!(post(&gate, "/", &[FORM, "Content-Encoding: gzip"], encoder.finish().unwrap()), 429);
}

#[test]
fn a_page_can_read_why_its_grpc_web_call_was_refused() {
    let (gate, _origin) = start("cors_origins = 'https://app.test'\npolicy.p.limit = '1/h'");
    assert_eq!(gate.status("GET /", &[]), 200);
    for kind in ["application/grpc-web+proto", "application/grpc-web-text"] {
        let refusal = gate.ask("POST /a.B/C", &["Origin: https://app.test", &format!("Content-Type: {kind}")]);
        assert_eq!((refusal.header("grpc-status"), refusal.header("content-type")), (Some("8"), Some(kind)));
        assert_eq!(refusal.header("access-control-allow-origin"), Some("https://app.test"));
        let exposed: Vec<&str> = refusal.header("access-control-expose-headers").unwrap().split(", ").collect();
        assert!(["grpc-status", "grpc-message", "Retry-After"].iter().all(|name| exposed.contains(name)));
    }
}

fn refuse_before_the_body(store: &str) {
    let (gate, origin) = start(&format!(
        "trusted_proxies = '127.0.0.1'
        policy.account = {{ key = 'form:username', limit = '99/h' }}
        policy.address = {{ limit = '2/h', ban = '1h' }}\n{store}"
    ));
    let from = |host: u8| format!("X-Forwarded-For: 192.0.2.{host}");
    let login = |host| post(&gate, "/login", &[FORM, &from(host)], "username=ann");
    assert_eq!([login(1), login(1)], [200, 200]);

    // None of them ever sends its body. The first is over the limit, which starts the ban.
    let mut unfinished = Vec::new();
    for _ in 0..65 {
        let mut wire = gate.connect();
        let refusal = wire.ask("POST /login", &[FORM, &from(1), "Content-Length: 4194304"], b"");
        assert_eq!((refusal.status(), refusal.json()["title"].as_str()), (429, Some("Temporarily Banned")));
        assert!(refusal.header("retry-after").is_some());
        unfinished.push(wire);
    }
    let not_invited = gate.ask("POST /login", &[FORM, &from(1), "Content-Length: 12", "Expect: 100-continue"]);
    assert_eq!(not_invited.status(), 429);
    assert_eq!((login(2), origin.seen().len()), (200, 3));
    assert_eq!(gate.admin::<u32>("ZCARD rate:address:192.0.2.2"), 1);
    let decisions =
        |outcome| gate.metric(&format!(r#"weirgate_decisions_total{{policy="address",outcome="{outcome}"}}"#));
    assert_eq!(["admitted", "refused"].map(decisions), [3.0, 66.0]);
}

#[test]
fn a_client_that_is_over_a_limit_or_banned_is_refused_before_its_body_is_read() {
    refuse_before_the_body("");
}

#[test]
#[ignore = "needs redis-server"]
fn a_shared_store_refuses_before_the_body_is_read_too() {
    let redis = crate::common::Redis::start();
    refuse_before_the_body(&format!("store = {{ url = '{}', prefix = 't:', timeout = '10s' }}", redis.url()));
}

#[test]
fn a_request_that_may_wait_for_a_slot_is_not_refused_before_its_body() {
    let (gate, origin) = start(
        "policy.account = { key = 'form:username', limit = '9/h' }
        policy.address = { concurrent = 1, max_wait = '30s' }",
    );
    let mut first = gate.connect();
    first.send("POST /", &[FORM, "X-Hold: 1"], b"username=ann");
    origin.wait_for(1);
    let mut second = gate.connect();
    second.send("POST /", &[FORM, "Content-Length: 12", "Expect: 100-continue"], b"");
    assert_eq!(second.read().unwrap().status(), 100);
    second.write("username=ann");
    origin.release();
    assert_eq!([first.read().unwrap().status(), second.read().unwrap().status()], [200, 200]);
}
