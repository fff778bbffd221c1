//! The figures, and the order in which lines are decided.

use serde_json::json;

use super::*;

#[test]
fn shuffled_files_give_what_the_rule_gives_in_time_order() {
    let mut random = fastrand::Rng::with_seed(8);
    let mut requests: Vec<(u64, u8)> = (0..6000).map(|_| (random.u64(..3000), random.u8(..12))).collect();
    requests.sort();
    let mut admitted: Vec<(u64, u8)> = Vec::new();
    for &(now, client) in &requests {
        let used = |window| admitted.iter().rev().take_while(|a| a.0 + window > now).filter(|a| a.1 == client).count();
        if used(5) < 2 && used(600) < 70 {
            admitted.push((now, client));
        }
    }
    // Each is written up to five minutes late, to one of three files.
    requests.sort_by_cached_key(|request| request.0 + random.u64(..=300));
    let mut files = [String::new(), String::new(), String::new()];
    requests
        .iter()
        .for_each(|(second, client)| files[random.usize(..3)] += &get(*second, &format!("192.0.2.{client}")));
    let found = report_of("[policy.p]\nlimit = ['2/5s', '70/10min']", &files.each_ref().map(String::as_bytes));
    assert_eq!(outcome(&found), (admitted.len() as u64, 6000 - admitted.len() as u64));
    let chart = found["policies"][0]["refusals"]["counts"].as_array().unwrap();
    assert_eq!(chart.iter().map(|count| count.as_u64().unwrap()).sum::<u64>(), found["refused"]);
}

#[test]
fn peaks_count_refused_requests_too() {
    let log: String =
        (1..=200).map(|client| get(client, &format!("192.0.2.{client}")).repeat(client as usize)).collect();
    let policy = &report("[policy.p]\nlimit = '150/min'", &log)["policies"][0];
    assert_eq!(
        policy["peaks"],
        json!([{"window": "1min", "limit": 150, "p50": 100, "p99": 198, "p999": 200, "max": 200}])
    );
    assert_eq!((&policy["clients"], &policy["clients_refused"]), (&json!(200), &json!(50)));
    assert_eq!(
        policy["hardest_hit"][0],
        json!({"client": "192.0.2.200", "requests": 200, "refused": 50, "peaks": [200]})
    );
}

#[test]
fn statuses_bans_denials_shadows_and_exemptions_apply() {
    let settings = "exempt = [{ path = '/health' }]
        [policy.login]\nmatch = { path = '/login' }\nlimit = '2/min'\ncount_status = 401\nban = '1h'
        [policy.admin]\nmatch = { path = '/admin' }\ndeny = true
        [policy.trial]\nlimit = '1/d'\nshadow = true";
    let logins = [(0, 200), (0, 200), (0, 200), (1, 401), (2, 401), (3, 200), (600, 200), (3603, 200)];
    let mut log = line(0, "::1", "GET /health", 200) + &line(0, "::1", "GET /admin", 200);
    log.extend(logins.map(|(second, status)| line(second, "::1", "POST /LOGIN", status)));
    let found = report(settings, &log);
    assert_eq!(outcome(&found), (7, 3));
    assert_eq!([0, 1, 2].map(|at| outcome(&found["policies"][at])), [(0, 1), (6, 2), (1, 7)]);
}

#[test]
fn requests_in_flight_overlap_by_their_durations() {
    let ended =
        |end: u64, took: u64| format!("{}\n", json!({"msec": START + end, "request_time": took, "remote_addr": "::1"}));
    let log = ended(5, 1) + &ended(10, 10) + &ended(12, 2);
    assert_eq!(outcome(&report("[policy.p]\nconcurrent = 1", &log)), (2, 1));
}

#[test]
fn a_wild_date_costs_no_other_line_and_a_joined_file_is_reported() {
    let steady = |from: u64| (from..from + 20).map(|minute| get(minute * 60, "192.0.2.1")).collect::<String>();
    let wild = steady(0) + &get(999_999_999, "192.0.2.1") + &steady(20);
    let found = report_of("[policy.p]\nlimit = '2/min'", &[wild.as_bytes(), (steady(0) + &steady(20)).as_bytes()]);
    assert_eq!(outcome(&found), (81, 0));
    let found = report("[policy.p]\nlimit = '2/min'", &(steady(100) + &steady(0)));
    assert_eq!((&found["requests"], &found["out_of_order"]), (&json!(20), &json!(20)));
    assert_eq!(found["first_out_of_order"]["line"], 21);
}

#[test]
fn the_text_says_what_is_missing_and_cannot_command_a_terminal() {
    let log = get(0, "192.0.2.1").repeat(3) + "\n\u{1b}[2Jjunk\nmore junk\n";
    let output = run("[policy.api]\nkey = 'header:X-Api-Key'\nlimit = '2/s'", &[log.as_bytes()], &[], b"");
    let text = String::from_utf8(output.stdout).unwrap();
    for expected in
        ["2 admitted, 1 (33.3%) refused", "2 lines left out", "0.log:5", r"\x1b[2Jjunk", "header x-api-key", "█"]
    {
        assert!(text.contains(expected), "{expected} in {text}");
    }
    assert!(!text.contains('\u{1b}'));
}

#[test]
fn a_limit_in_bytes_spends_each_lines_size() {
    let common = (0..3).map(|second| get(second, "192.0.2.1"));
    let caddy = (3..6).map(|second| format!("{}\n", json!({ "ts": START + second, "ip": "192.0.2.1", "size": 500 })));
    let found = report("[policy.p]\nlimit = '1KB/h'\nactual_cost = 'bytes'", &common.chain(caddy).collect::<String>());
    assert_eq!((outcome(&found), &found["policies"][0]["peaks"][0]["max"]), ((5, 1), &json!(1536)));
}
