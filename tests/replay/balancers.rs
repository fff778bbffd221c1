//! The logs of balancers and proxies, and what collectors put around a line.

use serde_json::json;

use super::*;

const POLICY: &str = "trusted_proxies = '10.0.0.0/8'
    [policy.p]\nmatch = { path = '/a', method = 'POST', query = { q = 'a b' } }\nlimit = '1/s'\ncount_status = 401";
const COMBINED: &str = r#"192.0.2.1 - - [01/Mar/2024:00:00:00 +0000] "POST /a?q=a%20b HTTP/1.1" 401 5 "-" "x""#;
const HAPROXY: &str = r#"192.0.2.1:33317 [01/Mar/2024:00:00:00.000] in~ app/s1 10/0/30/69/1500 401 2750 - - ---- 1/1/1/1/0 0/0 {h|x} {} "POST /a?q=a%20b HTTP/1.1""#;
const ALB: &str = r#"h2 2024-03-01T00:00:00.000000Z app/lb/50dc 192.0.2.1:2817 10.0.0.1:80 0.000 1.500 -1 401 401 34 366 "POST https://h:443/a?q=a%20b HTTP/2.0" "x" ECDHE TLSv1.2 arn:aws:x "Root=1-58" "h" "-" 0 2024-02-29T23:59:58.500000Z "forward" "-" "-" "10.0.0.1:80" "401" "-" "-" TID_12ab "-" "-" "-""#;
const CLOUDFRONT: &str = "2024-03-01\t00:00:00\tLAX1\t392\t192.0.2.1\tPOST\td1.cloudfront.net\t/a\t401\t-\tx\tq=a%2520b\t-\tMiss\tid==\th\thttps\t23\t1.500\t-\tTLSv1.3";
const ENVOY: &str = r#"[2024-03-01T00:00:00.000Z] "POST /a?q=a%20b HTTP/2" 401 - 154 0 1500 100 "198.51.100.9, 192.0.2.1" "x" "cc21" "h" "tcp://10.0.2.1:80""#;
const ISTIO: &str = r#"[2024-03-01T00:00:00.000Z] "POST /a?q=a%20b HTTP/1.1" 401 UF,URX via_upstream - "TLS error: 1 2" 0 135 1500 - "192.0.2.1" "x" "84961" "h" "10.44.1.27:80" inbound|8000|| 127.0.0.6:41854 10.44.1.27:80 10.44.1.23:37652 - default"#;
const ISTIO_JSON: &str = r#"{"authority":"h","downstream_remote_address":"10.44.1.23:37652","duration":1500,"method":"POST","path":"/a?q=a%20b","response_code":401,"route_name":null,"start_time":"2024-03-01T00:00:00.000Z","upstream_host":"10.44.1.27:80","user_agent":"x","x_forwarded_for":"192.0.2.1"}"#;
const ENVOY_JSON: &str = r#"{"start_time":"2024-03-01T00:00:00.000Z","method":"POST","x-envoy-origin-path":"/a?q=a%20b","response_code":"401","duration":"1500","x-forwarded-for":"192.0.2.1","user-agent":"x",":authority":"h"}"#;
const CLOUDFRONT_JSON: &str = r#"{"date":"2024-03-01","time":"00:00:00","c-ip":"192.0.2.1","cs-method":"POST","cs(Host)":"h","cs-uri-stem":"/a","sc-status":"401","cs(User-Agent)":"x","cs-uri-query":"q=a%2520b","time-taken":"1.500","x-forwarded-for":"-"}"#;
const TRAEFIK: &str = r#"{"ClientAddr":"10.0.0.2:5000","ClientHost":"198.51.100.9, 192.0.2.1, 10.0.0.1","DownstreamStatus":401,"RequestMethod":"POST","RequestPath":"/a?q=a%20b","StartUTC":"2024-03-01T00:00:00Z"}"#;
const WITH_HEADERS: [&str; 7] = [ALB, CLOUDFRONT, ENVOY, ISTIO, ISTIO_JSON, ENVOY_JSON, CLOUDFRONT_JSON];

pub fn all() -> impl Iterator<Item = &'static str> {
    WITH_HEADERS.into_iter().chain([COMBINED, HAPROXY, TRAEFIK])
}

fn client(found: &Value) -> &str {
    found["policies"][0]["hardest_hit"][0]["client"].as_str().unwrap_or_default()
}

#[test]
fn every_format_gives_the_same_request_whatever_a_collector_puts_around_it() {
    let prefixes = [
        "",
        "Mar  4 10:00:00 web1 nginx[811]: ",
        "Mar  4 10:00:00 198.51.100.5 nginx: ",
        "<190>1 2024-03-04T10:00:00Z web1.example.org nginx 811 - - ",
        "2024-03-04T10:00:00.123456789Z stdout F ",
        "[pod/web-1/proxy] 2024-03-04T10:00:00Z ",
        "web-1  | ",
    ];
    for line in all() {
        let wrapped = [
            json!({ "log": format!("{line}\n"), "stream": "stdout", "time": "2024-03-04T10:00:00Z" }),
            json!({ "MESSAGE": line, "_HOSTNAME": "web1" }),
            json!({ "@timestamp": "2024-03-04T10:00:00Z", "ip": "198.51.100.5", "path": "/var/log/a",
                "log": { "offset": 1 }, "message": json!({ "log": line }).to_string() }),
            json!({ "timestamp": "2024-03-04T10:00:00Z", "jsonPayload": serde_json::from_str(line).unwrap_or(json!(line)) }),
        ];
        let prefixed = prefixes.iter().map(|prefix| format!("{prefix}{line}\n"));
        let found = report(POLICY, &prefixed.chain(wrapped.iter().map(|line| format!("{line}\n"))).collect::<String>());
        assert_eq!((outcome(&found), client(&found)), ((1, 10), "192.0.2.1"), "{line}: {}", found["first_unreadable"]);
        assert_eq!([&found["from"], &found["to"]], ["2024-03-01T00:00:00Z"; 2], "{line}");
    }
}

#[test]
fn hosts_agents_and_durations_are_read() {
    let by_headers = "[policy.p]\nkey = ['host', 'header:User-Agent']\nhash_key = false\nlimit = '1/s'";
    for line in WITH_HEADERS {
        assert_eq!(client(&report(by_headers, &[line, line].join("\n"))), "h|x", "{line}");
    }
    for line in WITH_HEADERS.into_iter().chain([HAPROXY]) {
        let log = ["00", "01", "02"].map(|second| line.replacen("00:00:00", &format!("00:00:{second}"), 1));
        assert_eq!(outcome(&report("[policy.p]\nconcurrent = 1", &log.join("\n"))), (2, 1), "{line}");
    }
}

#[test]
fn sizes_are_read() {
    for (line, size) in [(HAPROXY, 2750), (ALB, 366), (CLOUDFRONT, 392), (ISTIO, 135)] {
        let settings = format!("[policy.p]\nlimit = '{}/h'\nactual_cost = 'bytes'", 2 * size - 1);
        let log = ["00", "10", "20"].map(|second| line.replacen("00:00:00", &format!("00:00:{second}"), 1));
        assert_eq!(outcome(&report(&settings, &log.join("\n"))), (2, 1), "{line}");
    }
}

#[test]
fn addresses_are_read_in_each_formats_own_spelling() {
    for (line, wanted) in [
        (HAPROXY.replace("192.0.2.1:33317", "2001:db8::7:443"), "2001:db8::7"),
        (ALB.replace("192.0.2.1:2817", "2001:db8::7:443"), "2001:db8::7"),
        (ALB.replace("h2 ", "").replace("192.0.2.1", "[2001:db8::7]"), "2001:db8::7"),
        (ISTIO.replace("10.44.1.23", "[2001:db8::7]"), "2001:db8::7"),
        (ENVOY.replace(r#""x""#, r#""a "b" c""#), "192.0.2.1"),
        (TRAEFIK.into(), "198.51.100.9"),
        (format!("access.log:{COMBINED}"), "192.0.2.1"),
        (COMBINED.replace("192.0.2.1", "192.0.2.1, 10.0.0.1"), "192.0.2.1"),
        (COMBINED.replace("- -", "- a b [c]"), "192.0.2.1"),
    ] {
        let found = report("[policy.p]\nipv6_prefix = 128\nlimit = '1/s'", &format!("{line}\n{line}"));
        assert_eq!(client(&found).replace("%3A", ":").trim_end_matches("/128"), wanted, "{line}");
    }
}

#[test]
fn a_line_whose_client_is_in_doubt_is_unreadable() {
    for line in [
        format!("Mar  4 10:00:00 198.51.100.5 nginx: {}", COMBINED.replace("192.0.2.1", "-")),
        format!("Mar  4 10:00:00 web1 {}", COMBINED.replace("192.0.2.1 ", "")),
        format!("198.51.100.5 nginx: {}", COMBINED.replace("192.0.2.1 - - ", "")),
        format!("Mar  4 10:00:00 198.51.100.5 {}", HAPROXY.replace("192.0.2.1:33317 ", "")),
        COMBINED.replace("- -", "- 198.51.100.5 - -"),
        COMBINED.replace("192.0.2.1 - -", "<14>1 2024-03-04T10:00:00Z 198.51.100.5 - - - - unix: - bob"),
        format!("198.51.100.5 - - {}", ENVOY.replace("198.51.100.9, 192.0.2.1", "-")),
        ENVOY.replace(r#""x""#, r#""198.51.100.5" "x""#),
        ISTIO.replace("POST /a?q=a%20b HTTP/1.1", "- - -"),
        json!({ "ip": "198.51.100.5", "time": START, "message": "starting" }).to_string(),
    ] {
        let found = report("[policy.p]\nlimit = '1/s'", &format!("{line}\n{COMBINED}"));
        assert_eq!([&found["requests"], &found["unreadable"], &found["first_unreadable"]["line"]], [1; 3], "{line}");
    }
}

#[test]
fn each_cloudfront_file_has_its_own_columns() {
    let chosen = "#Version: 1.0\n#Fields: c-ip cs-uri-query date time sc-status cs-uri-stem cs-method\n".to_owned()
        + &"192.0.2.1\tq=a+b\t2024-03-01\t00:00:00\t401\t/a\tPOST\n".repeat(2);
    let found = report_of(POLICY, &[chosen.as_bytes(), format!("{CLOUDFRONT}\n").repeat(3).as_bytes()]);
    assert_eq!((outcome(&found), &found["unreadable"]), ((1, 4), &json!(0)));
}
