//! What servers write, and how it is stored.

use flate2::write::GzEncoder;

use super::*;

const BY_AGENT: &str = "trusted_proxies = '10.0.0.0/8'
    [policy.p]\nmatch = { path = '/a', method = 'POST', query = { q = '1' } }
    key = ['ip', 'header:User-Agent']\nhash_key = false\nlimit = '1/s'";

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_format_gives_the_same_request() {
    let lines = [
        r#"192.0.2.1 - - [01/Mar/2024:00:00:00 +0000] "POST /a?q=1 HTTP/1.1" 200 5 "-" "b\"t""#,
        r#"10.0.0.1 - j [x] d [01/Mar/2024:01:00:00 +0100] "POST /a?q=1&r=a b HTTP/2.0" 200 - "" "b\x22t" "192.0.2.1" rt=1"#,
        r#"site.example:443 ::ffff:192.0.2.1 - "" [29/Feb/2024:19:00:00 -0500] "POST /a?q=1" 200 5 "-" "b\"t""#,
        r#"{"time_iso8601":"2024-03-01T00:00:00+00:00","remote_addr":"192.0.2.1","request":"POST /a?q=1 HTTP/1.1","status":"200","http_user_agent":"b\"t"}"#,
        r#"{"msec":"1709251200.000","remote_addr":"10.0.0.1","http_x_forwarded_for":"192.0.2.1","request_method":"POST","uri":"/a","args":"q=1","http_user_agent":"b\"t"}"#,
        r#"{"level":"info","ts":1709251200.0001,"request":{"remote_ip":"198.51.100.1","client_ip":"192.0.2.1","method":"POST","host":"h","uri":"/a?q=1","headers":{"User-Agent":["b\"t"]},"tls":{"resumed":false}},"duration":0.1,"status":200}"#,
        r#"{"ClientAddr":"192.0.2.1:5000","DownstreamStatus":200,"Duration":1000,"RequestMethod":"POST","RequestPath":"/a?q=1","StartUTC":"2024-03-01T00:00:00.000000001Z","request_User-Agent":"b\"t","time":"2024-03-01T00:00:09Z"}"#,
    ];
    for line in lines {
        let found = report(BY_AGENT, &format!("\u{feff}{line}\r\n\r\n{line}"));
        assert_eq!(outcome(&found), (1, 1), "{line}");
        assert_eq!(found["from"], "2024-03-01T00:00:00Z", "{line}");
        assert_eq!(found["policies"][0]["hardest_hit"][0]["client"], "192.0.2.1|b%22t", "{line}");
        assert_eq!(found["policies"][0]["warnings"], serde_json::json!([]), "{line}");
    }
}

#[test]
fn our_own_log_replays_as_it_was_served() {
    let policy = "[policy.api]\nmatch = { path = '/api/**' }\nkey = 'header:X-Api-Key'\nlimit = '2/h'";
    let (mut gate, _origin) = common::start(&format!("log.access = 'access.log'\n{policy}"));
    let passed = ["X-Api-Key: a", "X-Api-Key: b", "X-Other: c"].map(|key| gate.passes(3, "GET /api/x", &[key]));
    assert_eq!((passed, gate.passes(3, "GET /", &[])), ([2; 3], 3));
    gate.stop();
    let found = report_of(policy, &[&std::fs::read(gate.path("access.log")).unwrap()]);
    assert_eq!(outcome(&found), (9, 3));
    assert_eq!(found["policies"][0]["warnings"], serde_json::json!([]));
}

#[test]
fn a_redacted_credential_is_no_client() {
    let caddy =
        |ip| format!(r#"{{"ts":{START},"request":{{"remote_ip":"{ip}","headers":{{"Authorization":["REDACTED"]}}}}}}"#);
    let settings = "[policy.p]\nkey = 'header:Authorization'\non_missing_key = 'reject'\nlimit = '1/s'";
    let found = report(settings, &[caddy("192.0.2.1"), caddy("192.0.2.2")].join("\n"));
    assert_eq!(outcome(&found), (2, 0));
    assert!(found["policies"][0]["warnings"][0].as_str().unwrap().contains("authorization"));
}

#[test]
fn host_names_are_clients() {
    let log = get(0, "a.example.org") + &get(0, "b.example.org") + &get(0, "A.example.org");
    assert_eq!(outcome(&report("[policy.p]\nlimit = '1/s'", &log)), (2, 1));
}

#[test]
fn gzip_and_standard_input_need_no_flag_and_no_file_of_settings() {
    let log = get(0, "192.0.2.1").repeat(3);
    let joined = [gzip(&log), gzip(&log)].concat();
    for flags in [&["--json", "--limit", "4/s"][..], &["--json", "--limit", "4/s", "-"]] {
        assert_eq!(outcome(&serde_json::from_slice(&run("", &[], flags, &joined).stdout).unwrap()), (4, 2));
    }
}

#[test]
fn input_that_cannot_be_used_fails_and_names_the_file() {
    let whole = gzip(&get(0, "192.0.2.1").repeat(100));
    for content in [&whole[..whole.len() - 12], b"not a log\n", &[b'x'; 3 << 20]] {
        let output = run("", &[content], &["--limit", "1/s"], b"");
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).contains("0.log"));
    }
}

#[test]
fn damaged_lines_are_counted_and_never_fatal() {
    let mut random = fastrand::Rng::with_seed(3);
    let json = format!(r#"{{"ts":{START}.5,"ip":"::1","request":"GET /a HTTP/1.1","duration":1e3,"status":200}}"#);
    let mut sources = vec![get(0, "192.0.2.1").replace('\n', r#" "-" "\x22""#), json];
    sources.extend(balancers::all().map(String::from));
    let mut log = Vec::new();
    for number in 0..20_000 {
        let mut line = sources[number % sources.len()].clone().into_bytes();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(1..line.len());
            line[at] = *random.choice(b"\"\\[]{}:/ \t,-+.09e\xff\0").unwrap();
        }
        log.extend(line.into_iter().chain([b'\n']));
    }
    let found = report_of(&format!("{BY_AGENT}\n[policy.q]\nconcurrent = 1"), &[&log]);
    assert_eq!(
        ["requests", "unreadable", "out_of_order"].map(|name| found[name].as_u64().unwrap()).iter().sum::<u64>(),
        20_000
    );
}
