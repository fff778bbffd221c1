//! The rule, as clients and operators meet it.

use std::thread;

use crate::common::{Gate, eventually, start};

fn in_parallel(count: usize, request: impl Fn() -> u16 + Sync) -> Vec<u16> {
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|_| scope.spawn(&request)).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn decisions(gate: &Gate, policy: &str, outcome: &str) -> f64 {
    gate.metric(&format!("weirgate_decisions_total{{policy=\"{policy}\",outcome=\"{outcome}\"}}"))
}

#[test]
fn requests_are_admitted_then_refused_and_the_log_is_the_operators_to_edit() {
    let (gate, origin) = start("policy.api.limit = '2/h'");
    let first = gate.ask("GET /a", &[]);
    assert_eq!((first.status(), first.text()), (200, "ok"));
    assert_eq!(first.header("ratelimit-policy"), Some(r#""api";q=2;w=3600"#));
    assert_eq!(first.header("ratelimit"), Some(r#""api";r=1;t=3600"#));
    assert_eq!(gate.status("GET /a", &[]), 200);

    let refused = gate.ask("GET /a", &[]);
    assert_eq!((refused.status(), refused.header("content-type")), (429, Some("application/problem+json")));
    assert!((3500..=3600).contains(&refused.header("retry-after").unwrap().parse::<u32>().unwrap()));
    assert!(refused.header("ratelimit").unwrap().starts_with(r#""api";r=0;t=3"#));
    assert_eq!(refused.json()["violated-policies"], serde_json::json!(["api"]));
    assert_eq!(refused.json()["client"], "127.0.0.1");
    assert_eq!((decisions(&gate, "api", "admitted"), decisions(&gate, "api", "refused")), (2.0, 1.0));
    assert_eq!((gate.metric("weirgate_keys"), gate.metric("weirgate_entries")), (1.0, 2.0));
    assert_eq!(gate.metric("weirgate_upstream_responses_total{status=\"200\"}"), 2.0);
    assert_eq!(gate.metric("weirgate_upstream_duration_seconds_count"), 2.0);

    let mut ids: Vec<String> = origin.seen().iter().map(|seen| seen.header("x-request-id").unwrap().into()).collect();
    ids.sort();
    assert_eq!(gate.admin::<Vec<String>>("ZRANGE rate:api:127.0.0.1 0 -1"), ids);
    assert!(gate.admin::<i64>("PTTL rate:api:127.0.0.1") > 3_500_000);
    assert_eq!(gate.admin::<u32>("DEL rate:api:127.0.0.1"), 1);
    assert_eq!(gate.admin::<u32>("ZADD rate:api:127.0.0.1 +inf by-hand"), 1);
    assert_eq!(gate.passes(5, "GET /a", &[]), 1);
}

#[test]
fn parallel_requests_on_several_threads_pass_exactly_to_the_limit() {
    let (gate, origin) = start("threads = 4\n[policy.a]\nlimit = '50/h'\n[policy.b]\nkey = 'global'\nlimit = '70/h'");
    let passed: u16 = in_parallel(20, || gate.passes(10, "GET /", &[]) as u16).iter().sum();
    assert_eq!((passed, origin.seen().len(), gate.admin::<u32>("ZCARD rate:b:all")), (50, 50, 50));
}

#[test]
fn quota_headers_list_every_advertised_limit_and_give_the_tightest() {
    let (gate, _origin) = start(
        "quota_headers = ['ietf', 'x-ratelimit']
        policy.api.limit = ['1000/d', '10/15min']
        policy.hidden = { limit = '3/h', advertise = false }
        policy.trial = { limit = '1/h', shadow = true }",
    );
    let response = gate.ask("GET /", &[]);
    assert_eq!(response.all("ratelimit-policy"), [r#""api-15min";q=10;w=900, "api-1d";q=1000;w=86400"#]);
    assert_eq!(response.all("ratelimit"), [r#""api-15min";r=9;t=900"#]);
    assert_eq!(
        (response.header("x-ratelimit-limit"), response.header("x-ratelimit-remaining")),
        (Some("10"), Some("9"))
    );
    assert!(response.header("x-ratelimit-reset").unwrap().parse::<u64>().unwrap() > 1_700_000_000);

    let response = gate.ask("GET /", &["X-Reply: X-RateLimit-Limit: 77"]);
    assert_eq!(
        (response.status(), response.all("x-ratelimit-limit"), response.header("x-ratelimit-reset")),
        (200, vec!["77"], None)
    );
    assert_eq!(
        (decisions(&gate, "trial", "shadow_refused"), gate.admin::<u32>("ZCARD rate:trial:127.0.0.1")),
        (1.0, 1)
    );

    gate.reload("quota_headers = []\npolicy.api.limit = '2/d'");
    let response = gate.ask("GET /", &[]);
    assert_eq!(
        (response.status(), response.header("ratelimit"), response.header("retry-after").is_some()),
        (429, None, true)
    );
}

const LOGIN: &str = "[policy.login]\nlimit = '5/15min'\ncount_status = [401, '5xx']\nban = '1h'";

#[test]
fn two_hundred_parallel_wrong_passwords_reach_the_upstream_five_times() {
    let (gate, origin) = start(LOGIN);
    let statuses = in_parallel(200, || gate.status("POST /login", &["X-Status: 401"]));
    assert_eq!((origin.seen().len(), statuses.iter().filter(|&&status| status == 429).count()), (5, 195));
    let banned = gate.ask("POST /login", &[]);
    assert!(banned.header("retry-after").unwrap().parse::<u32>().unwrap() > 3500);
}

#[test]
fn parallel_correct_logins_earn_no_ban_and_a_client_that_leaves_keeps_its_entry() {
    let (gate, origin) = start(LOGIN);
    let mut held: Vec<_> = (0..5).map(|_| gate.connect()).collect();
    held.iter_mut().for_each(|wire| _ = wire.send("POST /login", &["X-Hold: 1"], b""));
    origin.wait_for(5);
    assert_eq!(gate.status("POST /login", &[]), 429);
    held.pop();
    eventually("the departure is noticed", || gate.admin::<u32>("ZCARD rate:login:127.0.0.1:busy") == 4);
    origin.release();
    assert!(held.iter_mut().all(|wire| wire.read().unwrap().status() == 200));
    assert_eq!(gate.passes(20, "POST /login", &[]), 20);
    assert_eq!(
        (gate.keys(), gate.admin::<u32>("ZCARD rate:login:127.0.0.1")),
        (vec!["rate:login:127.0.0.1".into()], 1)
    );
}

#[test]
fn a_slot_is_held_by_a_stream_and_freed_however_the_request_ends() {
    let origin = crate::common::Origin::scripted(|mut wire, _| {
        while let Ok(request) = wire.read() {
            match request.target() {
                "/stream" => _ = wire.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"),
                "/crash" => return,
                _ => wire.reply("200", &[], b"ok"),
            }
        }
    });
    let gate = Gate::start("policy.one.concurrent = 1", &origin.address);
    let mut stream = gate.connect();
    assert_eq!(stream.send("GET /stream", &[], b"").head().unwrap().status(), 200);
    assert_eq!(gate.ask("GET /", &[]).header("retry-after"), Some("1"));
    drop(stream);
    eventually("the slot is free", || gate.keys().is_empty());
    assert_eq!(gate.status("POST /crash", &[]), 502);
    assert_eq!(gate.passes(50, "GET /", &[]), 50);
}

#[test]
fn a_request_waits_for_a_slot_in_flight_if_it_may() {
    let (gate, origin) = start("policy.one = { concurrent = 1, max_wait = '1min' }");
    let mut first = gate.connect();
    let mut second = gate.connect();
    first.send("GET /first", &["X-Hold: 1"], b"");
    origin.wait_for(1);
    second.send("GET /second", &[], b"");
    eventually("both are connected", || gate.metric("weirgate_connections") == 2.0);
    assert_eq!(origin.seen().len(), 1);
    origin.release();
    assert_eq!((first.read().unwrap().status(), second.read().unwrap().status()), (200, 200));
}

#[test]
fn a_waiting_request_is_released_at_its_slot_and_one_that_leaves_gives_it_back() {
    let (gate, origin) = start(
        "policy.fast = { match.path = '/fast', limit = '1/200ms', max_wait = '1min' }
        policy.slow = { match.path = '/slow', limit = '1/h', max_wait = '90min' }",
    );
    assert_eq!(gate.passes(3, "GET /fast", &[]), 3);
    let time = |id: &str| u64::from_str_radix(&id.replace('-', "")[..12], 16).unwrap();
    let times: Vec<u64> = origin.seen().iter().map(|seen| time(seen.header("x-request-id").unwrap())).collect();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 200), "{times:?}");

    assert_eq!(gate.status("GET /slow", &[]), 200);
    let mut waiting = gate.connect();
    waiting.send("POST /slow", &[], b"a body");
    eventually("it has reserved", || gate.admin::<u32>("ZCARD rate:slow:127.0.0.1") == 2);
    assert_eq!(gate.status("GET /slow", &[]), 429);
    drop(waiting);
    eventually("it has given back", || gate.admin::<u32>("ZCARD rate:slow:127.0.0.1") == 1);
}

#[test]
fn a_policy_can_style_its_refusal_and_only_listed_pages_can_read_it() {
    let (gate, _origin) = start(
        r#"cors_origins = "https://App.example.com/"
        policy.blocked = { match.path = "/internal/**", deny = true }
        [policy.api]
        limit = "1/10min"
        status = 503
        content_type = "application/json"
        body = '{"wait": {retry_after}}'"#,
    );
    let page = ["Origin: https://app.example.com"];
    let admitted = gate.ask("GET /", &page);
    assert!(admitted.header("access-control-expose-headers").unwrap().contains("RateLimit"));
    assert_eq!(admitted.header("access-control-allow-origin"), None);
    let refused = gate.ask("GET /", &page);
    assert_eq!((refused.status(), refused.header("content-type")), (503, Some("application/json")));
    assert_eq!(refused.json()["wait"].to_string(), refused.header("retry-after").unwrap());
    assert_eq!(refused.header("access-control-allow-origin"), Some("https://app.example.com"));
    let other = gate.ask("GET /", &["Origin: https://app.example.com.evil.test"]);
    assert_eq!((other.header("access-control-allow-origin"), other.header("vary")), (None, Some("Origin")));
    assert_eq!(gate.status("GET /Internal/../internal/x", &[]), 403);
}

#[test]
fn preflights_spend_no_quota_but_a_flood_of_them_is_limited() {
    let (gate, _origin) = start("policy.api = { key = 'bearer', limit = '5/h', on_missing_key = 'reject' }");
    assert_eq!(gate.status("GET /", &[]), 401);
    assert_eq!(gate.passes(100, "OPTIONS /", &["Origin: https://a.test", "Access-Control-Request-Method: GET"]), 20);
    assert_eq!(gate.passes(9, "GET /", &["Authorization: Bearer a"]), 5);
}

#[test]
fn at_max_memory_a_client_at_its_limit_stays_refused_and_memory_stays_bounded() {
    let settings = |limit| {
        format!(
            "max_memory = '256KiB'\ntrusted_proxies = '127.0.0.1'\npolicy.api = {{ key = 'header:K', limit = '{limit}' }}"
        )
    };
    let address = |n: u32| format!("X-Forwarded-For: 10.0.{}.{}", n / 256, n % 256);
    let (gate, _origin) = start(&settings("2/h"));
    assert_eq!(gate.passes(3, "GET /", &["K: spent"]), 2);
    let mut wire = gate.connect();
    assert!((0..8000).all(|n| wire.ask("GET /", &[&format!("K: {n}"), &address(n)], b"").status() == 200));
    assert_eq!(gate.status("GET /", &["K: spent"]), 429);
    assert!(gate.metric("weirgate_memory_bytes") < 260.0 * 1024.0 && gate.metric("weirgate_evictions_total") > 4000.0);
    gate.wait_for_log("max_memory is reached");

    gate.reload(&settings("1/h"));
    assert!((0..4000).any(|n| wire.ask("GET /", &[&format!("K: new{n}"), &address(n)], b"").status() == 503));
    assert_eq!(gate.status("GET /", &["K: spent"]), 429);
}

#[test]
fn a_missing_setting_for_a_balancer_is_pointed_out_once() {
    let cases = [
        ("", "X-Forwarded-For", "add it to `trusted_proxies`"),
        ("trusted_proxies = '127.0.0.1'", "X-Real-IP", "client_ip_header = \"x-real-ip\""),
    ];
    for (settings, header, advice) in cases {
        let (mut gate, _origin) = start(&format!("{settings}\npolicy.api.limit = '9/h'"));
        (1..9).for_each(|n| _ = gate.status("GET /", &[&format!("{header}: 203.0.113.{n}")]));
        gate.stop();
        gate.wait_for_log("shutting down");
        assert_eq!(gate.log().matches(advice).count(), 1);
    }
}

#[test]
fn in_decision_mode_the_described_request_is_what_counts() {
    let settings = "mode = 'decide'\ntrusted_proxies = '127.0.0.1'
        policy.login = { match = { path = '/login', method = 'POST', host = 'shop.test' }, limit = '1/h' }";
    let gate = Gate::start(settings, "");
    let described = [
        "X-Forwarded-Method: POST",
        "X-Forwarded-Uri: /LOGIN?a",
        "X-Forwarded-Host: shop.test",
        "X-Forwarded-For: 192.0.2.1",
    ];
    let first = gate.ask("GET /", &described);
    assert_eq!((first.status(), first.header("ratelimit")), (200, Some(r#""login";r=0;t=3600"#)));
    assert_eq!(gate.status("GET /", &[&described[..], &["Content-Type: application/grpc"]].concat()), 429);
    assert_eq!(gate.status("POST /login", &["Host: shop.test", "X-Forwarded-For: 192.0.2.1"]), 429);
    assert_eq!(gate.status("GET /", &["X-Forwarded-Uri: /", "X-Original-URI: /login"]), 400);
    gate.reload(&settings.replace("127.0.0.1", "10.0.0.1"));
    assert_eq!(gate.status("GET /", &described), 403);
}
