//! Tokens, money and bytes as a reply reports them, through the real binary.

use std::io::Write;
use std::sync::{Mutex, mpsc};
use std::thread;

use rustls::pki_types::PrivatePkcs8KeyDer;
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
                "queues" => wire.reply("200", &[JSON], br#"{"status":"queued","usage":{"input_tokens":0}}"#),
                "writes much" => {
                    _ = wire.write([STREAM, &chunk(&WORD.replace("hi", &"word".repeat(600))).repeat(10)].concat())
                }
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
    assert_eq!(answer.status(), 200, "{request}");
    1_000_000 - answer.header("x-ratelimit-remaining").unwrap().parse::<u64>().unwrap()
}

/// Answers each request with `first` at once, and with `rest` when it is told to. Then it says whether it was hung up on.
struct Paused {
    asked: mpsc::Receiver<()>,
    go_on: mpsc::Sender<()>,
    closed: mpsc::Receiver<bool>,
}

fn paused(first: String, rest: String) -> (Origin, Paused) {
    let ((tell_asked, asked), (go_on, wait), (tell_closed, closed)) =
        (mpsc::channel(), mpsc::channel(), mpsc::channel());
    let wait = Mutex::new(wait);
    let origin = Origin::scripted(move |mut wire, _| {
        if wire.read().is_ok() && tell_asked.send(()).is_ok() {
            wire.write(&first);
            if wait.lock().unwrap().recv().is_ok() {
                _ = tell_closed.send(wire.write(&rest).is_closed());
            }
        }
    });
    (origin, Paused { asked, go_on, closed })
}

/// Returns once weirgate has seen the client go.
fn leave(fleet: &Fleet, wire: Wire) {
    drop(wire);
    eventually("the client has left", || (0..2).all(|_| fleet.gate().metric("weirgate_connections") == 0.0));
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
    fleet.settles_at("rate:tokens:globex", 2100);
    let (cheap, dear) = (1200, 4450);
    let cases = [
        ("/v1beta/models/small-2.5:generateContent", "{}", cheap),
        ("/v1beta/models/big-1:generateContent", r#"{"model":"small"}"#, dear),
        ("/v1/chat/completions", r#"{"model":"org/big-1"}"#, dear),
        // The upstream may read either model, so no token gets the lower of its two rates.
        ("/v1/chat/completions", r#"{"model":"small","model":"big-1"}"#, dear + 200),
    ];
    let mut total = cheap + dear;
    for (path, body, cost) in cases {
        assert_eq!(fleet.ask(&format!("POST {path}"), &[&bearer("demo-globex"), JSON], body).status(), 200);
        total += cost;
        fleet.settles_at("rate:spend:globex", total);
    }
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
    assert_eq!(fleet.ask("POST /invocations", &[JSON], declining[0]).text(), [WORD, DONE].concat());
    let compressed = fleet.gate().connect().ask(CHAT, &[JSON, "Content-Encoding: gzip"], &gzip(declining[0]));
    assert_eq!(compressed.text(), [WORD, DONE].concat());
    let twice = r#"{"stream":true,"stream_options":{"include_usage":true},"stream_options":null}"#;
    assert_eq!(fleet.ask(CHAT, &[JSON], twice).status(), 400);
    let asking = chat(&fleet, json!({ "stream": true, "stream_options": { "include_usage": true } }));
    assert!(asking.text().contains("prompt_tokens"));
    assert_eq!(chat(&fleet, json!({})).header("content-encoding"), None);
    assert_eq!(chat(&fleet, json!({ "mock": "compresses" })).header("content-encoding"), Some("gzip"));
    fleet.settles_at(LOG, 9 * 1050);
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

fn a_stream_that_is_left_pays_for_its_text(store: Option<&str>) {
    let fleet = Fleet::serving(TOKENS, store, model());
    let (mut wire, _) = open(&fleet, json!({ "stream": true, "mock": "writes much", "user": "" }));
    let mut length = 0;
    while length < 10 * 2400 {
        length += wire.chunk().unwrap().len();
    }
    drop(wire);
    fleet.settles_at(LOG, 8 + 6000);
}

fn usage_that_comes_after_the_client_has_left_is_charged(store: Option<&str>) {
    let usage = json!({ "prompt_tokens": 1000, "completion_tokens": 5000 });
    let event = |value: Value| chunk(&format!("data: {value}\n\n"));
    let whole = json!({ "usage": usage }).to_string();
    let whole =
        format!("HTTP/1.1 200 OK\r\n{JSON}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{whole}", whole.len());
    let opening = event(json!({ "message": { "usage": { "input_tokens": 1000, "output_tokens": 1 } } }));
    let gemini = |output: u64| json!({ "promptTokenCount": 1000, "thoughtsTokenCount": output });
    let replies = [
        (String::new(), whole),
        ([STREAM, &chunk(WORD)].concat(), event(json!({ "choices": [{}] })) + &event(json!({ "usage": usage }))),
        ([STREAM, &opening].concat(), event(json!({ "usage": { "output_tokens": 5000 } }))),
        (
            [STREAM, &event(json!({ "delta": "hi" }))].concat(),
            event(json!({ "response": { "usage": { "input_tokens": 1000, "output_tokens": 5000 } } })),
        ),
        (
            [STREAM, &event(json!({ "usageMetadata": gemini(1) }))].concat(),
            event(json!({ "candidates": [{ "finishReason": "STOP" }], "usageMetadata": gemini(5000) })),
        ),
        (
            STREAM.replace("text/event-stream", "application/x-ndjson") + &chunk("{\"response\":\"hi\"}\n"),
            chunk("{\"done\":true,\"prompt_eval_count\":1000,\"eval_count\":5000}\n"),
        ),
    ];
    for (number, (first, rest)) in replies.into_iter().enumerate() {
        let has_head = !first.is_empty();
        let (origin, model) = paused(first, rest);
        let fleet = Fleet::serving(&TOKENS.replace("policy.p", &format!("policy.p{number}")), store, origin);
        let mut wire = fleet.gate().connect();
        wire.send(CHAT, &[JSON], b"{}");
        model.asked.recv().unwrap();
        if has_head {
            wire.head().and_then(|_| wire.chunk()).unwrap();
        }
        leave(&fleet, wire);
        model.go_on.send(()).unwrap();
        fleet.settles_at(&format!("rate:p{number}:127.0.0.1"), 6000);
    }
}

fn work_in_the_background_pays_for_its_cap(store: Option<&str>) {
    let fleet = Fleet::serving(&format!("{TOKENS}\ncost = 5"), store, model());
    let ask = |request: Value| fleet.ask("POST /v1/responses", &[JSON], &request.to_string());
    let refusal = ask(json!({ "background": true, "max_tokens": 1 }));
    assert!(refusal.status() == 400 && refusal.text().contains("max_output_tokens"), "{}", refusal.text());
    assert_eq!(ask(json!({ "background": true, "max_output_tokens": 6000, "mock": "queues" })).status(), 200);
    fleet.settles_at(LOG, 12 + 6000);
}

fn parallel_downloads_stop_at_the_limit(store: Option<&str>) {
    let settings = "threads = 1\n[policy.p]\nlimit = '1MB/h'\nactual_cost = 'bytes'\nconcurrent = 51";
    let fleet = Fleet::serving(settings, store, Origin::echo());
    let gate = fleet.gate();
    let mut write = gate.connect();
    write.send("POST /", &["X-Hold: 1"], b"");
    let mut wires: Vec<Wire> = (0..50).map(|_| gate.connect()).collect();
    wires.iter_mut().for_each(|wire| _ = wire.send("GET /", &["X-Hold: 1"], &[0; 300_000]));
    fleet.origin.wait_for(51);
    fleet.origin.release();
    let (passed, refused): (Vec<_>, Vec<_>) =
        wires.iter_mut().map(|wire| wire.read().unwrap()).partition(|answer| answer.status() == 200);
    assert_eq!(passed.iter().map(|answer| answer.body.len()).collect::<Vec<_>>(), [300_000; 4]);
    assert!(refused.iter().all(|answer| answer.status() == 429 && answer.header("retry-after").is_some()));
    assert_eq!(write.read().unwrap().status(), 200);
    fleet.settles_at(LOG, 1_200_002);
}

fn a_permit_under_a_calendar_limit_can_be_settled_late(store: Option<&str>) {
    let store =
        store.map(|url| format!("[store]\nurl = '{url}'\nprefix = 'test:'\ntimeout = '10s'")).unwrap_or_default();
    let limiter = super::library::limiter(&format!("policy.p.limit = '1000/month'\n{store}"));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let permit = limiter.take("p", "a", 500).await.unwrap();
        // Each write merges the entries of earlier milliseconds.
        for _ in 0..5 {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            limiter.take("p", "a", 10).await.unwrap().settle(10);
        }
        permit.settle(100);
        assert_eq!(limiter.take("p", "a", 1).await.unwrap().remaining, Some(849));
    });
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
    a_stream_that_is_left_pays_for_its_text,
    usage_that_comes_after_the_client_has_left_is_charged,
    work_in_the_background_pays_for_its_cap,
    parallel_downloads_stop_at_the_limit,
    a_permit_under_a_calendar_limit_can_be_settled_late,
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
    let long = "AAAA".repeat(10_000);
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
        ("/v1/responses", json!({ "prompt": { "id": "a", "version": "2" }, "max_output_tokens": 50 }), 50),
        // Only the cap that the path's API obeys lowers the reservation.
        ("/api/chat", json!({ "options": { "num_predict": 5 } }), 5),
        ("/v1beta/models/m-2.5:generateContent", json!({ "generation_config": { "max_output_tokens": 5 } }), 5),
        ("/v1/chat/completions", json!({ "max_tokens": null, "max_completion_tokens": 5 }), 5),
        ("/v1/chat/completions", json!({ "max_output_tokens": 1, "options": { "num_predict": 1 } }), 1024),
        ("/v1/chat/completions", json!({ "MAX_TOKENS": 1, "options": { "max_tokens": 1 } }), 1024),
        ("/v1/chat/completions", json!({ "max_tokens": 1, "n_predict": 7000 }), 7000),
        ("/v1/chat/completions", json!({ "max_tokens": 1, "n_predict": -1 }), 1024),
        ("/v1/responses", json!({ "max_tokens": 1 }), 1024),
        ("/api/generate", json!({ "num_predict": 1 }), 1024),
        ("/models/embed:generateContent", json!({ "maxOutputTokens": 1 }), 1024),
        ("/other", json!({ "max_tokens": 1 }), 1024),
        // Only a file in a file's place is one.
        ("/v1/messages", json!({ "messages": [{ "content": [{ "source": { "data": long } }] }] }), 1024 + 1600),
        ("/api/chat", json!({ "messages": [{ "images": [long, long] }] }), 1024 + 3200),
        ("/m:generateContent", json!({ "contents": [{ "parts": [{ "inlineData": { "data": long } }] }] }), 1024 + 1600),
        ("/v1/messages", json!({ "tools": [{ "source": { "data": long } }] }), 1024 + 30_000),
        ("/v1/messages", json!({ "messages": [{ "content": [{ "input": { "data": long } }] }] }), 1024 + 30_000),
        ("/v1/messages", json!({ "messages": [{ "source": { "data": long, "type": "text" } }] }), 1024 + 30_000),
        ("/v1/messages", json!({ "messages": [{ "source": { "data": format!("{long} a") } }] }), 1024 + 30_000),
        // Encoded text has more tokens than prose, and other scripts do not count as encoded.
        (
            "/v1/messages",
            json!({ "messages": [{ "content": format!("data:image/png;base64,{long}") }] }),
            1024 + 30_000,
        ),
        ("/v1/messages", json!({ "system": "語".repeat(4000) }), 1024 + 3000),
        ("/v1/messages", json!([long]), 1024 + 10_000),
        ("/v1/responses", json!({ "max_output_tokens": 1e300 }), 1_000_000),
    ];
    for (path, request, least) in cases {
        let reserved = reservation(path, &request.to_string());
        assert!((least..least + 20).contains(&reserved), "{path} {:.200}: {reserved}", request.to_string());
    }
}

#[test]
fn a_body_that_could_hide_a_setting_is_refused() {
    let fleet = Fleet::serving(TOKENS, None, Origin::echo());
    let status = |kind: &str, body: &[u8]| fleet.gate().connect().ask(CHAT, &[kind], body).status();
    for text in [r#"{"stream":true}"#, " {}", "\u{feff}{}"] {
        let encodings: [Vec<u8>; 4] = [
            text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            text.chars().map(u32::from).flat_map(u32::to_le_bytes).collect(),
            text.chars().map(u32::from).flat_map(u32::to_be_bytes).collect(),
        ];
        for body in encodings {
            assert_eq!([JSON, "Content-Type: audio/wav"].map(|kind| status(kind, &body)), [415; 2], "{body:?}");
        }
    }
    assert_eq!(status("Content-Type: application/json; charset=utf-7", br#"{"+AG4-":9}"#), 415);
    let cases = [
        ("/**/{}", 415),
        ("\u{feff}\u{feff}{}", 415),
        ("{max_tokens:9000}", 400),
        ("{'max_tokens':9000}", 400),
        (r#"{/*"*/"max_tokens":9000}"#, 400),
        (r#"{"max_tokens":1,"max_t\u006fkens":null}"#, 400),
        (r#"{"options":{"num_predict":1},"options":{}}"#, 400),
        (r#"{"max_tokens":"9_000"}"#, 400),
        (r#"{"n":"\u0039"}"#, 400),
        ("\u{feff}{\"temperature\":NaN,\"top_p\":-1E+2,\"n\":1,\"options\":{\"n\":1}}", 200),
    ];
    for (body, expected) in cases {
        assert_eq!(status(JSON, body.as_bytes()), expected, "{body}");
    }
    assert_eq!(status("Content-Type: audio/mp4", b"\0\0\0 ftypM4A {"), 200);
    assert_eq!(fleet.origin.seen().len(), 2);
}

/// The client leaves while the model is writing. `first` is what it has had by then.
fn leave_a_stream(request: &str, first: &str, last: &str) -> (Fleet, Paused) {
    let (origin, model) = paused([STREAM, &chunk(first)].concat(), chunk(WORD).repeat(5000) + last);
    let fleet = Fleet::serving(TOKENS, None, origin);
    let mut wire = fleet.gate().connect();
    wire.send(CHAT, &[JSON], request.as_bytes()).head().and_then(|_| wire.chunk()).unwrap();
    leave(&fleet, wire);
    model.go_on.send(()).unwrap();
    (fleet, model)
}

#[test]
fn a_model_that_is_still_writing_is_stopped_when_its_client_leaves() {
    let opening = "data: {\"message\":{\"usage\":{\"input_tokens\":1000}}}\n\n";
    let tools = r#"{"tools":[{"type":"function","function":{"parameters":{"properties":{"url":{"type":"string"}}}}}]}"#;
    let cases = [
        (r#"{"stream":true,"previous_response_id":null}"#, WORD),
        (r#"{"messages":[{"content":[{"type":"text","text":"file_id"}]}]}"#, WORD),
        (tools, WORD),
        (r#"{"messages":[{"content":[{"source":{"file_id":"a"}}]}]}"#, opening),
    ];
    for (request, first) in cases {
        let (_fleet, model) = leave_a_stream(request, first, "");
        assert!(model.closed.recv().unwrap(), "{request}");
    }
}

#[test]
fn input_from_outside_the_body_is_charged_after_the_client_has_left() {
    let inline = json!({ "contents": [{ "parts": [{ "inlineData": { "data": "AAAA".repeat(100) } }] }] }).to_string();
    let requests = [
        r#"{"messages":[{"content":[{"file":{"file_id":"a"}}]}]}"#,
        r#"{"messages":[{"content":[{"image_url":{"url":"https://example.com/a"}}]}]}"#,
        r#"{"tools":[{"parameters":{}}],"previous_response_id":"a"}"#,
        r#"{"previous\u005fresponse_id":"a"}"#,
        r#"{"cachedContent":"a"}"#,
        r#"{"prompt":{"id":"a"}}"#,
        r#"{"input":[{"id":"a"}]}"#,
        r#"{"tools":[{"type":"file_search"}]}"#,
        &inline,
    ];
    let usage = chunk("data: {\"usage\":{\"prompt_tokens\":300000,\"completion_tokens\":5001}}\n\n");
    for request in requests {
        let (fleet, _model) = leave_a_stream(request, WORD, &usage);
        eventually(request, || fleet.used(LOG) == 305_001);
    }
}

#[test]
fn a_stream_that_the_provider_fails_pays_for_what_was_seen() {
    let opening = "data: {\"message\":{\"usage\":{\"input_tokens\":1000,\"output_tokens\":1}}}\n\n";
    let error = "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";
    // The request's text is 4 tokens.
    for (before, cost) in [("", 0), (opening, 1001), (&WORD.repeat(30), 4 + 30)] {
        let events = [before, error].concat();
        let (origin, _model) = paused([STREAM, &chunk(&events), &chunk("")].concat(), String::new());
        let fleet = Fleet::serving(TOKENS, None, origin);
        assert_eq!(chat(&fleet, json!({ "max_tokens": 64_000 })).text(), events);
        fleet.settles_at(LOG, cost);
    }
}

#[test]
fn a_body_that_expands_far_more_than_text_does_is_refused() {
    let fleet = Fleet::serving(TOKENS, None, model());
    let status = |text: String| {
        let body = gzip(&json!({ "prompt": text }).to_string());
        fleet.gate().connect().ask(CHAT, &[JSON, "Content-Encoding: gzip"], &body).status()
    };
    assert_eq!(status((0..100_000).map(|line| format!("This is line {line}. ")).collect()), 200);
    assert_eq!([status("a ".repeat(500_000)), status("a ".repeat(2_000_000))], [200, 413]);
}

#[test]
fn a_shutdown_does_not_wait_for_ever_for_a_models_reply() {
    let (origin, model) = paused(String::new(), String::new());
    let mut gate = Gate::start(&format!("shutdown.timeout = '100ms'\n{TOKENS}"), &origin.address);
    let mut wire = gate.connect();
    wire.send(CHAT, &[JSON], b"{}");
    model.asked.recv().unwrap();
    assert!(gate.stop().success() && !gate.log().contains("panic"), "{}", gate.log());
}

#[test]
fn calls_that_run_no_model_pass_when_the_budget_is_spent() {
    let fleet = Fleet::serving("[policy.p]\nlimit = '1000/h'\nactual_cost = 'tokens'", None, model());
    assert_eq!([chat(&fleet, json!({})).status(), chat(&fleet, json!({})).status()], [200, 429]);
    fleet.gate().admin::<()>("RL.OVERRIDE p 127.0.0.1 100/h 1h");
    let calls = [
        ("GET /v1/models", "", 200),
        ("GET /v1/models/small-2.5", "", 200),
        ("POST /v1/messages/count_tokens", "{}", 200),
        ("POST /v1beta/models/small-2.5:countTokens", "{}", 200),
        ("GET /v1beta/models/small:generateContent", "", 429),
        ("POST /v1/models/small", "{}", 429),
        ("POST /v1/completions/tokenize", "{}", 429),
        ("POST /v1/completions;:countTokens", "{}", 429),
        ("POST /anthropic/v1/messages/count_tokens", "{}", 200),
        ("POST /v1/chat/completions/../messages/count_tokens", "{}", 429),
        ("POST /generate/%2e%2e/v1/messages/count_tokens", "{}", 429),
        ("POST /v1/chat/completions/v1/messages/count_tokens", "{}", 429),
        ("POST /v1beta/models/small:generateContent:countTokens", "{}", 429),
        ("GET /generate/../v1/models", "", 429),
        ("GET /generate?prompt=a", "", 429),
    ];
    for (request, body, status) in calls {
        assert_eq!(fleet.ask(request, &[JSON], body).status(), status, "{request}");
    }
}

#[test]
fn one_keys_stalled_uploads_leave_room_for_its_neighbours() {
    const SIZE: usize = 16 << 20;
    let fleet = Fleet::start("llm.toml", None, model());
    let gate = fleet.gate();
    let head =
        format!("{CHAT} HTTP/1.1\r\nHost: a\r\n{}\r\nContent-Length: {}\r\n\r\n", bearer("demo-globex"), SIZE + 1);
    let mut stalled: Vec<Wire> = (0..8).map(|_| gate.connect()).collect();
    let mut upload = |range: std::ops::Range<usize>| {
        stalled[range].iter_mut().for_each(|wire| _ = wire.write(&head).write(vec![b' '; SIZE]))
    };
    upload(0..4);
    eventually("the key has its share", || gate.metric("weirgate_held_body_bytes") == 4.0 * SIZE as f64);
    upload(4..8);
    let ask = |key: &str| fleet.ask(CHAT, &[&bearer(key), JSON], "{}").status();
    assert_eq!([ask("demo-globex"), ask("demo-initech")], [503, 200]);
    drop(stalled);
    eventually("the key has room again", || ask("demo-globex") == 200);
}

/// Streams as [`model`] does, over HTTP/2.
async fn serve_http2(stream: tokio_rustls::server::TlsStream<tokio::net::TcpStream>) {
    let mut connection = h2::server::handshake(stream).await.unwrap();
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        tokio::spawn(async move {
            let (mut body, mut sent) = (request.into_body(), Vec::new());
            while let Some(data) = body.data().await {
                sent.extend(data.unwrap());
            }
            assert_eq!(serde_json::from_slice::<Value>(&sent).unwrap()["stream_options"]["include_usage"], true);
            let head = http::Response::builder().header("content-type", "text/event-stream").header("x-http2", "1");
            let mut reply = respond.send_response(head.body(()).unwrap(), false).unwrap();
            let usage = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":1000,\"completion_tokens\":50}}\n\n";
            [WORD, usage, DONE].into_iter().for_each(|event| reply.send_data(event.into(), event == DONE).unwrap());
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_from_an_https_upstream_is_metered_in_both_versions() {
    for protocol in ["http/1.1", "h2"] {
        let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let folder = Arc::new(tempfile::tempdir().unwrap());
        fs::write(folder.path().join("cert.pem"), made.cert.pem()).unwrap();
        let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
        let builder = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = builder.with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap();
        config.alpn_protocols = vec![protocol.into()];
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let upstream = format!("https://localhost:{}", listener.local_addr().unwrap().port());
        let plain = model().address;
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (Ok(mut stream), plain) = (acceptor.accept(stream).await, plain.clone()) else { continue };
                tokio::spawn(async move {
                    if protocol == "h2" {
                        return serve_http2(stream).await;
                    }
                    let mut plain = tokio::net::TcpStream::connect(plain).await.unwrap();
                    _ = tokio::io::copy_bidirectional(&mut stream, &mut plain).await;
                });
            }
        });
        let gate = Gate::start_in(folder, &format!("upstream_ca_file = 'cert.pem'\n{TOKENS}"), &upstream);
        for _ in 0..3 {
            let answer = gate.connect().ask(CHAT, &[JSON], br#"{"stream":true}"#);
            assert_eq!(
                (answer.text(), answer.header("x-http2").is_some()),
                (&*[WORD, DONE].concat(), protocol == "h2")
            );
        }
        assert_eq!(gate.metric(r#"weirgate_spent_total{policy="p"}"#), 3150.0);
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
    let guide = include_str!("../../docs/guides/budget-a-model.md");
    assert!(guide.contains(&format!("```toml\n{example}```")));
    assert!(guide.contains(&format!("```csv\n{}```", include_str!("../../examples/keys.csv"))));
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
