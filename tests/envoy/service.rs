//! Calls to the rate limit service.

use rustix::process::Signal;

use crate::client::{Client, SHOULD_RATE_LIMIT, descriptor};
use crate::common::{Gate, Redis, weirgate};
use crate::messages::{HealthCheckRequest, HealthCheckResponse, RateLimitRequest, ServingStatus, Unit};
use crate::response::RateLimitResponse;

const DECIDE: &str = "mode = 'decide'\ntrusted_proxies = '127.0.0.1'\n";
const POLICIES: &str = r"
    exempt = { descriptor = { user = 'probe' } }
    policy.http.limit = '1/h'
    policy.user = { key = 'descriptor:user', limit = '5/h', tier = { clients = 'vip', limit = '50/h' } }
    policy.team = { key = 'descriptor:team', limit = '2/h' }
    policy.tokens = { key = 'descriptor:model', limit = '1000/h', overdraw = true }
    policy.address = { key = 'descriptor:remote_address', limit = '1/h' }
    policy.search = { match = { domain = 'sh*', descriptor = { path = '/search*' } }, limit = '9/h', cost = 3 }
    policy.other = { match = { domain = 'other' }, limit = '1/h' }
    policy.bots = { match = { descriptor = { agent = 'bot' } }, deny = true }
    policy.trial = { key = 'descriptor:trial', limit = '1/h', shadow = true }
";

async fn start(settings: &str) -> (Gate, Client) {
    let gate = Gate::start(&format!("{DECIDE}{settings}"), "");
    let client = Client::of(&gate).await;
    (gate, client)
}

/// Each line is a call's descriptors, and their statuses.
async fn check(client: &mut Client, script: &str) {
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (descriptors, statuses) = line.split_once(" -> ").unwrap();
        assert_eq!(client.ask(descriptors).await, statuses, "{line}");
    }
}

async fn descriptors_are_decided(store: &str) {
    let (gate, mut client) = start(&format!("{store}\n{POLICIES}")).await;
    let script = "
        # No policy, an empty value, and an exempt one.
        nothing=x, user=, user=probe -> ok -, ok -, ok -
        # All or nothing.
        user=a, team=t -> ok 4, ok 1
        user=a, team=t +2 -> ok 4, over 1
        user=a, agent=Bot -> ok -, over -
        user=a +0 -> ok 4
        user=vip +7 -> ok 43
        # Descriptors that name one log add up.
        user=a, user=a page=2 +2 -> ok 1, ok 1
        user=a, user=a -> over 1, over 1
        # Giving back.
        user=a -2 -> ok 3
        user=a -1, team=t +2 -> ok 3, over 1
        user=a -99, user=new -1 -> ok 5, ok 5
        user=a +5 -> ok 0
        user=a -> over 0
        user=a +0, team=t -> over 0, ok 1
        user=a -1 -> ok 1
        user=a -> ok 0
        # A report past the limit, whatever else is in its call.
        model=m +900 -> ok 100
        model=m +50, team=t +2 -> ok 50, over 1
        model=m +5000 -> over 0
        model=m +0 -> over 0
        model=m -5000 -> ok 50
        model=m +0, team=t +0 -> ok 50, ok 1
        # A descriptor's own limit.
        user=b 1/min -> ok 0
        user=b 1/min -> over 0
        user=b -> ok 3
        user=b +4 -> over 3
        user=b +4 100/h -> ok 94
        user=c 3/min +2, user=c 9/min +2 -> over 3, over 3
        user=c 0/min -> over -
        user=d 2/d +2 -> ok 0
        user=d -> ok 4
        user=d 2/d -> over 0
        user=d 2/d -1 -> ok 1
        # An IPv6 client is its network; a cost multiplies; a shadow never refuses.
        remote_address=2001:db8::1 -> ok 0
        remote_address=2001:db8::2 -> over 0
        path=/search?q +2 -> ok 3
        trial=x +2 -> ok -
    ";
    check(&mut client, script).await;
    assert_eq!(gate.admin::<usize>("ZCARD rate:address:2001:db8::/64"), 1);
    assert_eq!(gate.admin::<usize>("ZCARD rate:search:0.0.0.0"), 1);
    gate.admin::<redis::Value>("RL.BAN user d 1h");
    check(&mut client, "user=d 9/d -> over -\nuser=d -> over 0").await;
    // An HTTP request meets only its own policy.
    assert_eq!([(); 2].map(|()| gate.status("GET /search", &[])), [200, 429]);
    assert_eq!(gate.admin::<usize>("ZCARD rate:search:127.0.0.1"), 0);
}

#[tokio::test]
async fn descriptors_are_decided_on_the_embedded_store() {
    descriptors_are_decided("").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn descriptors_are_decided_on_a_shared_store() {
    let redis = Redis::start();
    descriptors_are_decided(&format!(
        "store = {{ url = '{}', prefix = 'a:', timeout = '20s', on_failure = 'deny' }}",
        redis.url()
    ))
    .await;
}

#[tokio::test]
async fn a_response_has_the_limit_the_headers_and_the_body() {
    let (_gate, mut client) = start("policy.api = { key = 'descriptor:user', limit = ['3/h', '9/5d'] }").await;
    let mut ask = async |hits_addend| -> RateLimitResponse {
        let request = RateLimitRequest { domain: "any".into(), descriptors: vec![descriptor("user=a")], hits_addend };
        client.call(SHOULD_RATE_LIMIT, &request).await.unwrap()
    };
    let names = |response: &RateLimitResponse| {
        let mut names: Vec<_> = response.response_headers_to_add.iter().map(|header| header.key.clone()).collect();
        names.sort();
        names
    };
    let admitted = ask(2).await;
    let status = &admitted.statuses[0];
    let limit = status.current_limit.as_ref().unwrap();
    assert_eq!((&*limit.name, limit.requests_per_unit, limit.unit()), ("api", 3, Unit::Hour));
    assert_eq!((status.limit_remaining, status.duration_until_reset.as_ref().unwrap().seconds), (1, 3600));
    assert_eq!(names(&admitted), ["ratelimit", "ratelimit-policy"]);
    let refused = ask(2).await;
    assert_eq!(names(&refused), ["content-type", "ratelimit", "ratelimit-policy", "retry-after"]);
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&refused.raw_body).unwrap()["client"], "a");
}

#[tokio::test]
async fn bad_calls_get_an_error_and_spend_nothing() {
    let (gate, mut client) = start(POLICIES).await;
    for (body, code) in [(&b"\0\0\0\0\x02\x12\x7f"[..], 3), (b"\0\0\0\0\x09", 3), (b"\0", 3), (b"\x01\0\0\0\0", 12)] {
        assert_eq!(client.send(SHOULD_RATE_LIMIT, body.into()).await, Err(Some(code)), "{body:?}");
    }
    assert_eq!(client.send(&SHOULD_RATE_LIMIT.replace("v3", "v2"), vec![0; 5]).await, Err(Some(12)));
    let many = |count, words: fn(usize) -> String| (0..count).map(|number| descriptor(&words(number))).collect();
    assert_eq!(client.try_ask(many(257, |_| "user=a".into())).await.err(), Some(Some(8)));
    assert_eq!(client.try_ask(many(200, |n| format!("user={n} team={n}"))).await.err(), Some(Some(8)));
    assert_eq!(client.try_ask(many(5, |_| format!("user={}", "a".repeat(60_000)))).await.err(), Some(Some(8)));
    assert_eq!(client.try_ask(many(1, |_| "user=a 1/fortnight".into())).await.err(), Some(Some(3)));
    assert_eq!(gate.keys(), [""; 0]);

    // These are good.
    check(&mut client, &format!("user={} -> ok 4\nuser=a +{} -> over 5", "a".repeat(60_000), u64::MAX)).await;
    let mut not_utf8 = descriptor("user=a");
    not_utf8.entries[0].value = vec![0xff].into();
    assert_eq!(client.try_ask(vec![not_utf8]).await.unwrap().statuses[0].limit_remaining, 4);
    // Without a body it is `ext_authz` repeating a client's call, and is counted as a request.
    assert_eq!(client.send(SHOULD_RATE_LIMIT, Vec::new()).await, Err(None));
    assert_eq!(gate.status("GET /", &[]), 429);
}

#[tokio::test]
async fn only_trusted_peers_may_ask() {
    let gate = Gate::start(&format!("mode = 'decide'\ntrusted_proxies = '192.0.2.1'\n{POLICIES}"), "");
    assert_eq!(Client::of(&gate).await.try_ask(vec![descriptor("user=a")]).await.err(), Some(Some(7)));
    assert_eq!(gate.keys(), [""; 0]);
}

#[tokio::test]
async fn health_follows_readiness() {
    let (gate, mut client) = start(&format!("shutdown.delay = '1h'\n{POLICIES}")).await;
    let mut health = async |service: &'static str| {
        let request = HealthCheckRequest { service: service.into() };
        let response = client.call::<HealthCheckResponse>("/grpc.health.v1.Health/Check", &request).await;
        response.map(|response| response.status())
    };
    assert_eq!([health("").await, health("other").await], [Ok(ServingStatus::Serving), Err(Some(5))]);
    gate.signal(Signal::TERM);
    let turns = async { while health("ratelimit").await != Ok(ServingStatus::NotServing) {} };
    tokio::time::timeout(crate::common::PATIENCE, turns).await.unwrap();
}

#[test]
fn policies_that_cannot_work_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weirgate.toml");
    for (top, policy, problem) in [
        ("upstream = '1'\n", "key = 'descriptor:user'", "only in mode"),
        (DECIDE, "match = { domain = 'a', path = '/a' }", "another policy"),
        (DECIDE, "key = ['descriptor:user', 'bearer']", "as entries"),
        (DECIDE, "key = 'descriptor:user', status = 503", "rate_limited_status"),
        (DECIDE, "overdraw = true", "overdraw"),
        ("upstream = '1'\nmargin = '1s'\n", "key = 'ip'", "outbound"),
    ] {
        std::fs::write(&file, format!("{top}policy.p = {{ limit = '1/s', {policy} }}")).unwrap();
        let output = weirgate().args(["check", "--config"]).arg(&file).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && message.contains(problem), "{policy}: {message}");
    }
}

#[tokio::test]
async fn a_call_with_a_blocked_address_is_refused_and_spends_nothing() {
    let (gate, mut client) = start(POLICIES).await;
    gate.admin::<()>("RL.BLOCK 203.0.113.0/24 1h");
    let script = "
        user=a, remote_address=203.0.113.7 -> ok -, over -
        user=probe remote_address=203.0.113.7 -> ok -
        user=a, remote_address=192.0.2.1 -> ok 4, ok 0
    ";
    check(&mut client, script).await;
    assert_eq!(gate.metric(r#"weirgate_refusals_total{policy="",reason="block"}"#), 1.0);
}

#[tokio::test]
async fn long_names_and_large_counts_arrive_whole() {
    let name = "n".repeat(60);
    let limits = "['5G/s', '6G/min', '7G/h', '8G/day']";
    let (_gate, mut client) = start(&format!("policy.{name} = {{ key = 'descriptor:user', limit = {limits} }}")).await;
    let response = client.try_ask(vec![descriptor("user=a")]).await.unwrap();
    let limit = response.statuses[0].current_limit.as_ref().unwrap();
    assert_eq!((&limit.name, limit.requests_per_unit), (&name, u32::MAX));
    let listed = response.response_headers_to_add.iter().find(|header| header.key == "ratelimit-policy").unwrap();
    assert!(listed.value.len() > 300 && listed.value.ends_with(b";q=8000000000;w=86400"));
}

#[tokio::test]
async fn hits_that_can_never_fit_start_no_ban() {
    let (_gate, mut client) = start("policy.p = { key = 'descriptor:user', limit = '5/h', ban = '1h' }").await;
    check(&mut client, "user=a +6 -> over 5\nuser=a -> ok 4").await;
}
