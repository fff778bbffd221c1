//! Tokens, money and bytes as a reply reports them, through the real binary.

use std::io::Write;
use std::thread;

use serde_json::{Value, json};
use weirgate::config::{Config, Purpose, Sources, Watched};

use super::common::{Message, Wire, eventually};
use super::examples::{Fleet, JSON, on_both_stores};
use super::*;

const CHAT: &str = "POST /v1/chat/completions";
const LOG: &str = "rate:p:127.0.0.1";
const TOKENS: &str = "[policy.p]\nlimit = ['1M/h', '9M/month']\nactual_cost = 'tokens'";
const STREAM: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
const WORD: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"hi\"}}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Like OpenAI, it streams usage only if it is asked to. It always reports 1,000 input tokens, of which 400 are cached,
/// and 50 of output. The request's `mock` makes it misbehave.
fn model() -> Origin {
    Origin::scripted(|mut wire, _| {
        while let Ok(sent) = wire.read() {
            let request: Value = serde_json::from_slice(&sent.body).unwrap_or_default();
            let cached = json!({ "cached_tokens": 400 });
            let usage = json!({ "prompt_tokens": 1000, "prompt_tokens_details": cached, "completion_tokens": 50 });
            let whole = json!({ "choices": [{}], "usage": usage }).to_string();
            let last = match request["stream_options"]["include_usage"] == true {
                true => format!("data: {}\n\n{DONE}", json!({ "choices": [], "usage": usage })),
                false => DONE.into(),
            };
            match request["mock"].as_str().unwrap_or_default() {
                _ if sent.body.is_empty() => wire.reply("200", &[JSON], b"{}"),
                "fails" => wire.reply("500", &[JSON], br#"{"error":{}}"#),
                "closes" => return,
                "forgets" => wire.reply("200", &[JSON], b"{}"),
                "compresses" => wire.reply("200", &[JSON, "Content-Encoding: gzip"], &gzip(&whole)),
                "never ends" => _ = wire.write(format!("{STREAM}{}", chunk(&format!("{WORD}{last}")))),
                "pauses" => _ = wire.write(format!("{STREAM}{}", chunk(WORD).repeat(3000))),
                "is silent" => _ = wire.write(STREAM),
                "is long" => {
                    let body = format!(r#"{{"text":"{}","usage":{usage}}}"#, "x".repeat(20 << 20));
                    wire.reply("200", &[JSON], body.as_bytes());
                }
                _ if sent.header("accept-encoding").is_some_and(|codings| codings.contains("br")) => {
                    wire.reply("200", &[JSON, "Content-Encoding: br"], b"unreadable");
                }
                _ if request["stream"] == true => {
                    _ = wire.write([STREAM, &chunk(WORD), &chunk(&last), &chunk("")].concat())
                }
                _ => wire.reply("200", &[JSON], whole.as_bytes()),
            }
        }
    })
}

fn chat(fleet: &Fleet, request: Value) -> Message {
    fleet.ask(CHAT, &[JSON, "Accept-Encoding: br"], &request.to_string())
}

/// Returns once the response's head has come.
fn open(fleet: &Fleet, request: Value) -> (Wire, Message) {
    let mut wire = fleet.gate().connect();
    let head = wire.send(CHAT, &[JSON], request.to_string().as_bytes()).head().unwrap();
    (wire, head)
}

/// What the request reserves, by the quota headers of a client that has spent nothing.
fn reservation(path: &str, request: &str) -> u64 {
    let (gate, _origin) =
        common::start("quota_headers = 'x-ratelimit'\n[policy.p]\nlimit = '1M/h'\nactual_cost = 'tokens'");
    let answer = gate.connect().ask(&format!("POST {path}"), &[JSON], request.as_bytes());
    1_000_000 - answer.header("x-ratelimit-remaining").unwrap().parse::<u64>().unwrap()
}

fn the_example_meters_tokens_and_money(store: Option<&str>) {
    let fleet = Fleet::start("llm.toml", store, model());
    let ask = |key: &str, request: Value| fleet.ask(CHAT, &[key, JSON], &request.to_string());
    assert_eq!(ask(&bearer("demo-globex"), json!({ "model": "small" })).status(), 200);
    fleet.settles_at("rate:spend:globex", 1200);
    assert_eq!(
        ask("X-Api-Key: demo-globex", json!({ "model": "BIG-1", "stream": true })).text(),
        [WORD, DONE].concat()
    );
    fleet.settles_at("rate:spend:globex", 1200 + 600 * 5 + 200 + 50 * 25);
    assert_eq!(fleet.ask("GET /v1/models", &[&bearer("demo-globex")], "").status(), 200);
    fleet.settles_at("rate:tokens:globex", 2100);
    let unknown = ask(&bearer("junk"), json!({}));
    assert_eq!((unknown.status(), &unknown.json()["error"]["type"]), (401, &json!("authentication_error")));
}

fn a_client_cannot_hide_its_usage(store: Option<&str>) {
    let fleet = Fleet::serving(TOKENS, store, model());
    let declining = [
        r#"{"stream":true}"#,
        r#"{"stream":true,"stream_options":null}"#,
        r#" { "stream_options" : { "include_usage" : false } , "stream" : true }"#,
        r#"{"stream":true,"stream\u005foptions":{"include_usage":true,"include_usage":0}}"#,
    ];
    for body in declining {
        assert_eq!(fleet.ask(CHAT, &[JSON], body).text(), [WORD, DONE].concat(), "{body}");
    }
    let compressed = fleet.gate().connect().ask(CHAT, &[JSON, "Content-Encoding: gzip"], &gzip(declining[0]));
    assert_eq!(compressed.text(), [WORD, DONE].concat());
    let twice = r#"{"stream":true,"stream_options":{"include_usage":true},"stream_options":null}"#;
    assert_eq!(fleet.ask(CHAT, &[JSON], twice).status(), 400);
    let asking = chat(&fleet, json!({ "stream": true, "stream_options": { "include_usage": true } }));
    assert!(asking.text().contains("prompt_tokens"));
    assert_eq!(chat(&fleet, json!({})).header("content-encoding"), None);
    assert_eq!(chat(&fleet, json!({ "mock": "compresses" })).header("content-encoding"), Some("gzip"));
    fleet.settles_at(LOG, 8 * 1050);
}

fn leaving_early_saves_nothing(store: Option<&str>) {
    let fleet = Fleet::serving(TOKENS, store, model());
    let (mut wire, _) = open(&fleet, json!({ "stream": true, "max_tokens": 9000, "mock": "never ends" }));
    assert_eq!(wire.chunk().unwrap(), [WORD, DONE].concat().as_bytes());
    fleet.settles_at(LOG, 1050);

    drop(open(&fleet, json!({ "max_tokens": 1, "mock": "is long" })));
    fleet.settles_at(LOG, 2100);

    // The text of each request below is 8 tokens.
    let (mut wire, _) = open(&fleet, json!({ "stream": true, "mock": "pauses", "user": "abcde" }));
    let mut length = 0;
    while length < 3000 * WORD.len() {
        length += wire.chunk().unwrap().len();
    }
    drop(wire);
    fleet.settles_at(LOG, 2100 + 8 + 3000);
    drop(open(&fleet, json!({ "max_tokens": 700, "mock": "is silent", "n": 2 })));
    fleet.settles_at(LOG, 5108 + 8 + 1400);
}

fn parallel_calls_stay_within_the_budget(store: Option<&str>) {
    let fleet = Fleet::serving("[policy.p]\nlimit = '21k/h'\nactual_cost = 'tokens'", store, model());
    let request = json!({ "prompt": "word ".repeat(800), "max_tokens": 1000, "mock": "is silent" }).to_string();
    let wires: Vec<Wire> = (0..50).map(|_| fleet.gate().connect()).collect();
    let calls: Vec<(u16, Wire)> = thread::scope(|scope| {
        let call = |mut wire: Wire| (wire.send(CHAT, &[JSON], request.as_bytes()).head().unwrap().status(), wire);
        let threads: Vec<_> = wires.into_iter().map(|wire| scope.spawn(move || call(wire))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(calls.iter().filter(|(status, _)| *status == 200).count(), 10);
}

fn bytes_cost_what_was_passed_on(store: Option<&str>) {
    const LONG: usize = 40 << 20;
    let origin = Origin::scripted(|mut wire, _| {
        while let Ok(request) = wire.read() {
            match request.line.split(" HTTP").next().unwrap() {
                "HEAD /" => _ = wire.write("HTTP/1.1 200 OK\r\nContent-Length: 5000\r\n\r\n"),
                "GET /" => wire.reply("200", &[], &[0; 5000]),
                "GET /large" => wire.reply("200", &[], &vec![0; 1 << 20]),
                "GET /stalls" => _ = wire.write(format!("HTTP/1.1 200 OK\r\nContent-Length: {LONG}\r\n\r\n0123456789")),
                _ => _ = wire.write([STREAM, &chunk(&"x".repeat(3 << 20))].concat()),
            }
        }
    });
    let fleet = Fleet::serving("[policy.p]\nlimit = '100MiB/h'\nactual_cost.header = 'Content-Length'", store, origin);
    for request in ["HEAD /", "GET /", "GET /large"] {
        assert_eq!(fleet.ask(request, &[], "").status(), 200);
    }
    let mut total = 5000 + (1 << 20);
    fleet.settles_at(LOG, total);

    let mut wire = fleet.gate().connect();
    wire.send("GET /stalls", &[], b"").head().and(wire.bytes(10)).unwrap();
    fleet.settles_at(LOG, total + LONG as u64);
    drop(wire);
    total += 10;
    fleet.settles_at(LOG, total);

    let mut wire = fleet.gate().connect();
    wire.send("GET /endless", &[], b"").head().unwrap();
    let mut length = 0;
    while length < 3 << 20 {
        length += wire.chunk().unwrap().len();
    }
    eventually("most of it is charged while it is open", || fleet.used(LOG) > total + (1 << 20));
    drop(wire);
    fleet.settles_at(LOG, total + (3 << 20));
}

on_both_stores!(
    the_example_meters_tokens_and_money,
    a_client_cannot_hide_its_usage,
    leaving_early_saves_nothing,
    parallel_calls_stay_within_the_budget,
    bytes_cost_what_was_passed_on
);

#[test]
fn errors_are_free_and_missing_usage_is_reported() {
    let fleet = Fleet::serving(&format!("log.access = 'access.log'\n{TOKENS}\ncost = 300"), None, model());
    let steps = [("fails", 500), ("closes", 502), ("forgets", 200), ("forgets", 200), ("", 200)];
    for (mock, status) in steps {
        assert_eq!(chat(&fleet, json!({ "mock": mock, "stream": true })).status(), status);
    }
    let gate = fleet.gate();
    gate.wait_for_log("did not report its usage");
    assert_eq!(gate.log().matches("did not report its usage").count(), 1);
    assert_eq!(gate.metric(r#"weirgate_usage_missing_total{policy="p"}"#), 2.0);
    assert_eq!((fleet.used(LOG), gate.metric(r#"weirgate_spent_total{policy="p"}"#)), (1650, 1650.0));
    let lines = || fs::read_to_string(gate.path("access.log")).unwrap();
    eventually("every request is logged", || lines().matches('\n').count() == steps.len());
    let costs: Vec<Value> = lines().lines().map(|line| line.parse::<Value>().unwrap()["cost"].take()).collect();
    assert_eq!(costs, [0, 0, 300, 300, 1050]);
}

#[test]
fn a_request_reserves_its_text_its_images_and_its_cap() {
    let image = format!("data:image/png;base64,{}", "AAAA".repeat(7_500_000));
    let cases = [
        ("/v1/messages", json!({ "system": "word ".repeat(800), "max_tokens": 500 }), 1500),
        (
            "/v1/chat/completions",
            json!({ "messages": [{ "image_url": { "url": image } }], "max_completion_tokens": 9 }),
            1609,
        ),
        ("/v1/completions", json!({ "prompt": ["a", "b", "c"], "n": 2, "max_tokens": "1000" }), 6000),
        ("/m:generateContent", json!({ "generationConfig": { "maxOutputTokens": 100, "candidateCount": 3 } }), 300),
        ("/api/chat", json!({ "options": { "num_predict": -1 }, "tools": [{ "max_tokens": 1 }] }), 1024),
        ("/v1/embeddings", json!({ "input": "word ".repeat(80) }), 100),
        ("/v1/messages/count_tokens", json!({ "system": "word ".repeat(800) }), 0),
        ("/v1/responses", json!({ "max_output_tokens": 1e300 }), 1_000_000),
    ];
    for (path, request, least) in cases {
        let reserved = reservation(path, &request.to_string());
        assert!((least..least + 20).contains(&reserved), "{path}: {reserved}");
    }
}

#[test]
fn a_refusal_tells_an_sdk_why_and_whether_to_wait() {
    let settings = "[policy.p]\nlimit = '1000/50s'\nactual_cost = 'tokens'";
    let fleet = Fleet::serving(settings, None, model());
    assert_eq!(chat(&fleet, json!({})).status(), 200);
    let refusal = chat(&fleet, json!({ "max_tokens": 10 }));
    let wait: u64 = refusal.header("retry-after-ms").unwrap().parse().unwrap();
    assert_eq!(refusal.header("retry-after").unwrap(), wait.div_ceil(1000).to_string());
    assert_eq!(refusal.header("x-should-retry"), Some("true"));
    assert!(
        refusal.json()["error"]["message"]
            .as_str()
            .unwrap()
            .contains("0 of 1000/50s is left, and this request needs 14")
    );

    fleet.gate().admin::<()>("RL.RESET p 127.0.0.1");
    fleet.gate().admin::<()>("RL.OVERRIDE p 127.0.0.1 100/h 1h");
    assert_eq!(chat(&fleet, json!({})).status(), 200);
    assert_eq!(chat(&fleet, json!({})).header("x-should-retry"), Some("false"));
}

#[test]
fn a_number_in_the_reply_is_the_cost() {
    let settings = "[policy.p]\nlimit = '5000/h'\ncost = 7\nactual_cost = { json = '/extensions/cost', per = 10 }";
    let fleet = Fleet::serving(settings, None, Origin::echo());
    let steps = [(r#"{"extensions":{"cost":201}}"#, 200, 21), ("{}", 200, 28), ("{}", 400, 28)];
    for (reply, status, total) in steps {
        let answer = fleet.ask("POST /", &[&format!("X-Status: {status}"), "Accept-Encoding: br, gzip"], reply);
        assert_eq!((answer.text(), fleet.used(LOG)), (reply, total));
    }
    assert_eq!(fleet.origin.last().header("accept-encoding"), Some("gzip"));
}

#[test]
fn a_json_matcher_is_read_against_the_client() {
    let settings = "[policy.p]\ndeny = true\nmatch.json.'/model' = 'big-*'\nunless.json.'/dry' = true";
    let fleet = Fleet::serving(settings, None, Origin::echo());
    let cases = [
        ("/", "", 200),
        ("/", r#"{"model":"small","x":{"model":"big-1"}}"#, 200),
        ("/", r#"{"model":"big-1","dry":true}"#, 200),
        ("/?dry=true", r#"{"model":"big-1"}"#, 403),
        ("/", r#"{"MODEL":"Big-1","dry":false}"#, 403),
        ("/", r#"{"model":"small","model":"big-1"}"#, 403),
        ("/", r#"{"x":NaN,"model":"big-1"}"#, 403),
    ];
    for (target, body, status) in cases {
        assert_eq!(fleet.ask(&format!("POST {target}"), &[JSON], body).status(), status, "{body}");
    }
}

#[test]
fn a_hosted_model_gets_its_own_name_as_the_host() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("weirgate.toml");
    fs::write(&file, format!("upstream = 'https://models.example'\n{TOKENS}")).unwrap();
    let sources = Sources { file: Some(file), ..Sources::default() };
    let config = Config::load(&sources, Purpose::Inspect, &mut Watched::default()).unwrap();
    assert_eq!(config.settings.upstream_host.as_deref().unwrap(), "models.example");
}

#[test]
fn the_guide_shows_the_example() {
    let example = include_str!("../../examples/llm.toml");
    assert!(include_str!("../../docs/guides/budget-a-model.md").contains(&format!("```toml\n{example}```")));
}

#[test]
fn a_wrong_actual_cost_is_explained() {
    let cases = [
        ("'token'", "did you mean `tokens`"),
        ("{ json = 'cost' }", "starts with a slash"),
        ("{ json = '/a', header = 'b' }", "exactly one of"),
        ("{ tokens = { input = -1, output = 1 } }", "tokens.input"),
        ("{ tokens = { input = 1 } }", "output"),
        ("['bytes', 'tokens']", "each item of a list"),
    ];
    for (value, wanted) in cases {
        let said = complaint(&format!("[policy.p]\nlimit = '9/h'\nactual_cost = {value}"), &[]);
        assert!(said.contains(wanted), "{said}");
    }
}
