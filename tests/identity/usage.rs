//! `usage_path`, `alert_at`, and the warning about a policy that has gone.

use serde_json::json;

use super::common::Redis;
use super::*;

const KEYS: [(&str, &str); 1] = [("keys.csv", "key,account,plan\nk1,acme,pro\nk2,globex,\n")];
const SETTINGS: &str = "usage_path = '/rate_limit'
    cors_origins = 'https://app.example'
    accounts.file = 'keys.csv'
    [policy.api]
    match = { path = '/v1/**', method = 'POST' }
    key = 'account'
    on_missing_key = 'reject'
    limit = ['5/h', '10/30d']
    tier = [{ plan = 'pro', limit = '100/30d' }]
    [policy.hidden]
    limit = '1000/h'
    advertise = false
    [policy.trial]
    limit = '1000/h'
    shadow = true
    [policy.login]
    key = 'basic_user'
    limit = '1000/h'
    [policy.office]
    match = { ip = '10.0.0.0/8' }
    limit = '1000/h'";

fn use_of(gate: &Gate, key: &str) -> Vec<serde_json::Value> {
    let page = gate.ask("GET /rate_limit", &[&bearer(key)]).json();
    let row =
        |quota: &serde_json::Value| json!(["policy", "window", "limit", "used", "remaining"].map(|name| &quota[name]));
    page["quotas"].as_array().unwrap().iter().map(row).collect()
}

#[test]
fn the_page_shows_the_callers_own_advertised_quotas_and_spends_nothing() {
    let (gate, origin) = start_with(SETTINGS, &KEYS);
    assert_eq!(use_of(&gate, "k1"), [json!(["api", "30d", 100, 0, 100])]);
    assert!(gate.keys().is_empty());
    assert_eq!(gate.passes(7, "POST /v1/a", &[&bearer("k2")]), 5);
    assert_eq!(use_of(&gate, "k2"), [json!(["api", "1h", 5, 5, 0]), json!(["api", "30d", 10, 5, 5])]);
    gate.admin::<()>("RL.OVERRIDE api globex 7/h 1h");
    assert_eq!(use_of(&gate, "k2"), [json!(["api", "1h", 7, 5, 2])]);

    let page = gate.ask("GET /rate_limit?account=globex", &[&bearer("k1")]);
    assert_eq!([&page.json()["account"], &page.json()["plan"]], ["acme", "pro"]);
    assert_eq!(page.header("cache-control"), Some("no-store"));
    assert_eq!([gate.status("GET /rate_limit", &[&bearer("k3")]), gate.status("POST /rate_limit", &[])], [401, 405]);
    assert_eq!(origin.seen().len(), 5);
    assert!(complaint(&SETTINGS.replace("'/rate_limit'", "'rate_limit'"), &KEYS).contains("usage_path"));
    let deciding = weirgate::RateLimiter::builder().limit("api", "1/h").set("mode", "decide");
    let said = deciding.set("trusted_proxies", "127.0.0.1").set("usage_path", "/u").build().unwrap_err().to_string();
    assert!(said.contains("usage_path") && said.contains("decide"), "{said}");
}

#[test]
fn the_page_shows_a_budget_of_tokens_for_one_model() {
    let settings = "usage_path = '/u'\naccounts.file = 'keys.csv'
        [policy.big]\nkey = 'account'\nmatch.json = { '/model' = 'big-*' }\nlimit = '1M/30d'\nactual_cost = 'tokens'";
    let (gate, _origin) = start_with(settings, &KEYS);
    assert_eq!(gate.ask("GET /u", &[&bearer("k2")]).json()["quotas"][0]["remaining"], 1_000_000);
}

#[test]
fn only_a_listed_origin_can_read_the_page() {
    let (gate, _origin) = start_with(SETTINGS, &KEYS);
    let asks = ["Access-Control-Request-Method: GET", "Access-Control-Request-Headers: authorization"];
    for (origin, allowed) in [("https://app.example", Some("https://app.example")), ("https://other.example", None)] {
        let origin = format!("Origin: {origin}");
        let preflight = gate.ask("OPTIONS /rate_limit", &[&origin, asks[0], asks[1]]);
        assert_eq!(
            (preflight.status(), preflight.header("access-control-allow-headers")),
            (204, Some("authorization"))
        );
        assert_eq!(preflight.header("access-control-allow-origin"), allowed);
        assert_eq!(
            gate.ask("GET /rate_limit", &[&origin, &bearer("k1")]).header("access-control-allow-origin"),
            allowed
        );
    }
}

/// The short limit is the tighter one throughout, and the cost never lands on a share exactly.
const ALERTING: &str = "log.format = 'json'\nstate_file = 'state'
    [policy.api]\nkey = 'header:X-Id'\nhash_key = false\nlimit = '100/30d'\ncost = 9\nalert_at = ['50%', '100%']
    tier = [{ clients = 'tight', limit = ['60/h', '100/30d'] }]";

/// The client, share and use of each alert, once the last that is due has come.
fn alerts(gates: &[&Gate], last_client: &str) -> Vec<String> {
    let all = || {
        let lines: String = gates.iter().map(|gate| gate.log()).collect();
        let lines = lines.lines().filter(|line| line.contains("quota alert"));
        let lines = lines.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
        let mut alerts: Vec<_> =
            lines.map(|line| format!("{} {}", line["client"].as_str().unwrap(), line["share"])).collect();
        alerts.sort();
        alerts
    };
    common::eventually("the last alert has come", || all().iter().any(|alert| alert.starts_with(last_client)));
    all()
}

#[test]
fn each_share_of_the_longest_limit_alerts_once_even_over_a_restart() {
    let (mut gate, origin) = start_with(ALERTING, &[]);
    assert_eq!([gate.passes(5, "GET /", &["X-Id: low"]), gate.passes(20, "GET /", &["X-Id: acme"])], [5, 11]);
    gate.wait_for_log("\"share\":100");
    gate.wait_for_log("\"share\":50");
    assert_eq!(gate.passes(20, "GET /", &["X-Id: tight"]), 6);
    assert_eq!(alerts(&[&gate], "tight"), ["acme 100", "acme 50", "tight 50"]);
    gate.stop();
    let gate = Gate::start_in(gate.folder.clone(), ALERTING, &origin.address);
    assert_eq!([gate.passes(1, "GET /", &["X-Id: acme"]), gate.passes(1, "GET /", &["X-Id: low"])], [0, 1]);
    assert_eq!(alerts(&[&gate], "low"), ["low 50"]);
}

#[test]
#[ignore = "needs redis-server"]
fn replicas_alert_once_between_them() {
    let redis = Redis::start();
    let [(first, _a), (second, _b)] = [(); 2].map(|()| start_with(&format!("{ALERTING}\n{}", redis.section()), &[]));
    for client in ["acme", "tight"] {
        for _ in 0..4 {
            for gate in [&first, &second] {
                gate.status("GET /", &[&format!("X-Id: {client}")]);
            }
        }
        alerts(&[&first, &second], client);
    }
    assert_eq!(alerts(&[&first, &second], "tight"), ["acme 50", "tight 50"]);
}

#[test]
fn a_reload_warns_of_a_policy_that_goes_while_it_has_logs() {
    let settings = "[policy.api]\nlimit = '5/h'\n[policy.idle]\nmatch.path = '/idle'\nlimit = '5/h'";
    let (gate, _origin) = start_with(settings, &[]);
    gate.status("GET /", &[]);
    gate.reload("[policy.renamed]\nlimit = '5/h'");
    assert!(gate.log().contains("policy.api is gone") && !gate.log().contains("policy.idle"), "{}", gate.log());
    assert_eq!(gate.passes(9, "GET /", &[]), 5);
    gate.reload(settings);
    assert_eq!(gate.passes(9, "GET /", &[]), 4, "restoring the name brings the log back");
}

#[test]
fn a_start_warns_of_saved_logs_whose_policy_is_gone() {
    let settings = |name: &str| format!("state_file = 'state'\npolicy.kept.limit = '5/h'\npolicy.{name}.limit = '5/h'");
    let (mut first, origin) = start_with(&settings("old"), &[]);
    first.status("GET /", &[]);
    first.stop();
    let second = Gate::start_in(first.folder.clone(), &settings("new"), &origin.address);
    second.wait_for_log("policy.old is gone");
    assert_eq!(second.log().matches("is gone").count(), 1);
}
