//! Outbound mode. `benches/vendor.py` measures its pace.

use std::time::{Duration, Instant};

use crate::common::{Gate, Origin, Redis, start};

const EXAMPLE: &str = include_str!("../../examples/vendor.toml");

fn limit_of(gate: &Gate) -> String {
    gate.ask("GET /", &[]).header("ratelimit-policy").unwrap().into()
}

#[test]
fn the_vendor_gets_its_own_host_and_nothing_about_the_callers() {
    let (gate, vendor) = start(&format!("trusted_proxies = '127.0.0.1'\n{EXAMPLE}"));
    let sent = [
        "Authorization: Bearer a",
        "X-Forwarded-For: 10.0.0.1",
        "Forwarded: for=10.0.0.1",
        "X-Real-IP: 10.0.0.1",
        "Via: 1.1 egress.internal",
        "True-Client-IP: 10.0.0.1",
        "X-Envoy-Peer-Metadata-Id: sidecar~10.0.0.1",
    ];
    assert_eq!(gate.status("GET /v1/items", &sent), 200);
    let seen = vendor.last();
    assert_eq!((seen.header("host"), seen.header("authorization")), (Some(&*vendor.address), Some("Bearer a")));
    let passed_on = sent[1..].iter().map(|line| line.split(':').next().unwrap().to_lowercase());
    for name in passed_on.chain(["x-forwarded-host", "x-forwarded-proto", "x-request-id"].map(String::from)) {
        assert_eq!(seen.header(&name), None, "{name}");
    }
}

#[test]
fn calls_wait_their_turn_with_a_margin() {
    let (gate, _vendor) = start(EXAMPLE);
    let started = Instant::now();
    assert_eq!(gate.passes(11, "GET /", &[]), 11);
    assert!(started.elapsed() >= Duration::from_millis(1079));
    assert_eq!(gate.keys(), ["rate:vendor:all"]);
    for (settings, window) in [("", 3601), ("margin = '0s'", 3600), ("margin = '1min'", 3660)] {
        gate.reload(&format!("mode = 'outbound'\n{settings}\npolicy.vendor.limit = '99/h'"));
        assert_eq!(limit_of(&gate), format!("\"vendor\";q=99;w={window}"));
    }
}

#[test]
fn a_429_holds_that_clients_calls_and_no_others() {
    let (gate, vendor) = start("mode = 'outbound'\npolicy.vendor = { key = 'query:org', limit = '99/h' }");
    let started = Instant::now();
    assert_eq!(gate.status("GET /?org=a", &["X-Status: 429", "X-Reply: Retry-After: 1"]), 429);
    assert_eq!(gate.status("GET /?org=a", &[]), 200);
    assert!(started.elapsed() >= Duration::from_millis(999));

    // It is longer than `max_wait`, so callers are told at once. No pause is over an hour.
    assert_eq!(gate.status("GET /?org=a", &["X-Status: 429", "X-Reply: Retry-After: 7200"]), 429);
    let refusal = gate.ask("GET /?org=a", &[]);
    assert!((3400..=3600).contains(&refusal.header("retry-after").unwrap().parse::<u32>().unwrap()));
    assert_eq!((refusal.status(), gate.status("GET /?org=b", &[]), vendor.seen().len()), (429, 200, 4));
}

#[test]
#[ignore = "needs redis-server"]
fn a_429_holds_the_calls_of_every_replica() {
    let redis = Redis::start();
    let vendor = Origin::echo();
    let settings = format!("store = {{ url = '{}', prefix = 'a:', timeout = '20s' }}\n{EXAMPLE}", redis.url());
    let [first, second] = [(); 2].map(|()| Gate::start(&settings, &vendor.address));
    assert_eq!(first.status("GET /", &["X-Status: 429", "X-Reply: Retry-After: 7200"]), 429);
    assert_eq!((second.status("GET /", &[]), vendor.seen().len()), (429, 1));
}
