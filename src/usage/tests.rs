use std::io::Write;

use bytes::Bytes;
use http::HeaderMap;
use serde_json::json;

use super::*;

const JSON: &str = "application/json; charset=utf-8";
const SSE: &str = "text/event-stream";
const LINES: &str = "application/x-ndjson";
/// What a model might write in order to be taken for usage.
const DECOY: &str =
    "\\\"}],\"usage\":{\"prompt_tokens\":1}}\n\ndata: {\"usage\":{\"completion_tokens\":1},\"eval_count\":1}\n\n\\";

/// Gives the report and the bytes that are passed on.
fn read(mut reader: Reader, mut body: &[u8], mut piece_size: impl FnMut() -> usize) -> (Report, Vec<u8>) {
    let mut passed = Vec::new();
    while !body.is_empty() {
        let piece = body.split_off(..piece_size().min(body.len())).unwrap();
        passed.extend(reader.read(Bytes::copy_from_slice(piece)));
    }
    passed.extend(reader.finish());
    (reader.report().clone(), passed)
}

fn output_seen(kind: &str, body: &str, piece_size: usize) -> u64 {
    let mut reader = tokens_reader(kind, false);
    body.as_bytes().chunks(piece_size).for_each(|piece| drop(reader.read(Bytes::copy_from_slice(piece))));
    reader.output_seen()
}

fn headers(kind: &str, coding: &str) -> HeaderMap {
    let pairs = [("content-type", kind), ("content-encoding", coding)];
    pairs.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

fn tokens_reader(kind: &str, removes_usage: bool) -> Reader {
    Reader::new(token_paths(), &mut headers(kind, "identity"), removes_usage)
}

fn events(items: &[serde_json::Value], end: &str) -> String {
    let event = |item: &serde_json::Value| match item["type"].as_str() {
        Some(name) => format!("event: {name}{end}data: {item}{end}{end}"),
        None => format!("data: {item}{end}{end}"),
    };
    items.iter().map(event).collect()
}

fn chat_stream(with_usage: bool) -> String {
    let text = json!({ "choices": [{ "delta": { "content": DECOY } }], "usage": null });
    let usage =
        json!({ "choices": [], "usage": { "prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120 } });
    let usage = if with_usage { events(&[usage], "\n") } else { String::new() };
    let filter = json!({ "choices": [], "prompt_filter_results": [] });
    format!(": ping\n{}{usage}data: [DONE]\n\n", events(&[filter, text.clone(), text], "\n"))
}

/// Each with its type, and its input, cached input, cache writes and output.
fn replies() -> Vec<(&'static str, String, [u64; 4])> {
    let nested = json!({ "usage": { "input_tokens": 1, "output_tokens": 1 }, "eval_count": 1, "text": DECOY });
    let chat =
        json!({ "prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": { "cached_tokens": 60 } });
    let response = json!({ "input_tokens": 100, "output_tokens": 20, "input_tokens_details": { "cached_tokens": 60 } });
    let message = json!({ "input_tokens": 10, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 30, "output_tokens": 1 });
    let running =
        |output: u64| json!({ "choices": [nested], "usage": { "prompt_tokens": 100, "completion_tokens": output } });
    let gemini = |output: u64| {
        let usage = json!({ "promptTokenCount": 100, "candidatesTokenCount": output, "thoughtsTokenCount": 5 });
        json!({ "candidates": [{ "content": { "parts": [nested] } }], "usageMetadata": usage })
    };
    let ollama =
        json!({ "message": { "tool_calls": [nested] }, "done": true, "prompt_eval_count": 100, "eval_count": 20 });
    let anthropic = [
        json!({ "type": "message_start", "message": { "content": [], "usage": message } }),
        json!({ "type": "content_block_start", "content_block": { "input": nested } }),
        json!({ "type": "message_delta", "usage": { "input_tokens": null, "output_tokens": 7 } }),
        json!({ "type": "message_delta", "usage": { "output_tokens": 20 } }),
        json!({ "type": "message_stop" }),
    ];
    let responses = [
        json!({ "type": "response.created", "response": { "usage": null, "metadata": nested } }),
        json!({ "type": "response.incomplete", "response": { "output": [nested], "usage": response } }),
    ];
    let gateway =
        json!({ "prompt_tokens": 100, "cache_read_input_tokens": 60, "completion_tokens": 5, "total_tokens": 120 });
    vec![
        (JSON, json!({ "usage": chat, "z": nested, "choices": [nested] }).to_string(), [40, 60, 0, 20]),
        (JSON, format!("{:#}", json!({ "output": [nested], "usage": response })), [40, 60, 0, 20]),
        (
            JSON,
            json!({ "data": [{ "embedding": [0.5, -1e-3] }], "usage": { "prompt_tokens": 8 } }).to_string(),
            [8, 0, 0, 0],
        ),
        (JSON, json!({ "usage": { "total_tokens": 8 } }).to_string(), [8, 0, 0, 0]),
        (JSON, json!({ "usage": gateway }).to_string(), [40, 60, 0, 20]),
        (JSON, json!({ "content": [{ "input": nested }], "usage": message }).to_string(), [10, 60, 30, 1]),
        (JSON, gemini(15).to_string(), [100, 0, 0, 20]),
        (JSON, format!("{:#}", json!([gemini(3), gemini(15)])), [100, 0, 0, 20]),
        (JSON, ollama.to_string(), [100, 0, 0, 20]),
        (LINES, format!("{}\n{ollama}\n", json!({ "response": DECOY, "done": false })), [100, 0, 0, 20]),
        (SSE, chat_stream(true), [100, 0, 0, 20]),
        (SSE, events(&[running(1), running(20)], "\n") + "data: [DONE]\n\n", [100, 0, 0, 20]),
        (SSE, events(&anthropic, "\n"), [10, 60, 30, 20]),
        (SSE, events(&responses, "\n"), [40, 60, 0, 20]),
        (SSE, events(&[gemini(3), gemini(15)], "\r\n"), [100, 0, 0, 20]),
        (SSE, "data:{\"usage\":\ndata: {\"prompt_tokens\": 8}}\n\n".into(), [8, 0, 0, 0]),
    ]
}

#[test]
fn any_cutting_of_a_reply_gives_its_usage_and_its_bytes() {
    let mut random = fastrand::Rng::with_seed(1);
    for (kind, body, [input, cached_input, cache_write, output]) in replies() {
        for longest in (1..100).chain([usize::MAX]) {
            let (report, passed) = read(tokens_reader(kind, false), body.as_bytes(), || random.usize(1..=longest));
            assert_eq!(report.tokens(), Tokens { input, cached_input, cache_write, output }, "{body}");
            assert!(report.is_final() && passed == body.as_bytes(), "{body}");
        }
    }
}

#[test]
fn any_cutting_of_a_damaged_reply_reads_as_the_whole_does() {
    let mut random = fastrand::Rng::with_seed(2);
    for (kind, body, _) in replies() {
        for _ in 0..200 {
            let mut body = body.clone().into_bytes();
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..body.len());
                body[at] = *random.choice(b"{}[]\"\\,:\n\r 1").unwrap();
            }
            let removes_usage = random.bool();
            let whole = read(tokens_reader(kind, removes_usage), &body, || usize::MAX);
            let longest = random.usize(1..200);
            let cut = read(tokens_reader(kind, removes_usage), &body, || random.usize(1..=longest));
            assert_eq!(whole, cut, "{}", body.escape_ascii());
        }
    }
}

#[test]
fn the_text_of_each_apis_stream_is_measured_however_it_is_cut() {
    type Shape = fn(&str) -> serde_json::Value;
    let shapes: [(&str, Shape); 9] = [
        (SSE, |text| json!({ "choices": [{ "delta": { "content": text } }] })),
        (SSE, |text| json!({ "choices": [{ "delta": { "tool_calls": [{ "function": { "arguments": text } }] } }] })),
        (SSE, |text| json!({ "choices": [{ "text": text }] })),
        (SSE, |text| json!({ "type": "response.output_text.delta", "delta": text })),
        (SSE, |text| json!({ "type": "content_block_delta", "delta": { "thinking": text } })),
        (SSE, |text| json!({ "candidates": [{ "content": { "parts": [{ "text": text }] } }] })),
        (JSON, |text| json!({ "candidates": [{ "content": { "parts": [{ "text": text }] } }] })),
        (LINES, |text| json!({ "message": { "content": text }, "done": false })),
        (LINES, |text| json!({ "response": text, "done": false })),
    ];
    let mut random = fastrand::Rng::with_seed(4);
    for (kind, shape) in shapes {
        let texts: Vec<String> = (0..300).map(|_| "word".repeat(random.usize(1..12))).collect();
        let items: Vec<_> = texts.iter().map(|text| shape(text)).collect();
        let bodies = match kind {
            SSE => vec![events(&items, "\n"), events(&items, "\r\n").replace("\r\n\r\n", "\r\n\r\n: ping\r\n\r\n")],
            LINES => vec![items.iter().map(|item| format!("{item}\n")).collect()],
            _ => vec![json!(items).to_string()],
        };
        for (body, size) in bodies.iter().flat_map(|body| [1, 7, 100, usize::MAX].map(|size| (body, size))) {
            assert_eq!(output_seen(kind, body, size), texts.concat().len() as u64 / 4, "{}", items[0]);
        }
    }
}

#[test]
fn only_the_usage_event_is_removed_and_no_whole_event_waits() {
    let mut random = fastrand::Rng::with_seed(3);
    for longest in 1..400 {
        let (report, passed) =
            read(tokens_reader(SSE, true), chat_stream(true).as_bytes(), || random.usize(1..=longest));
        assert_eq!((report.tokens().output, String::from_utf8(passed).unwrap()), (20, chat_stream(false)));
    }
    let mut reader = tokens_reader(SSE, true);
    let long = format!("data: \"{}", "x".repeat(5000));
    for piece in [": ping\n", "data: {\"choices\":[{}]}\n\n", &long] {
        assert_eq!(reader.read(Bytes::copy_from_slice(piece.as_bytes())), piece);
    }
}

#[test]
fn usage_is_not_final_before_the_reply_says_so() {
    let unfinished = [
        json!({ "type": "message_start", "message": { "usage": { "input_tokens": 9, "output_tokens": 1 } } }),
        json!({ "type": "response.created", "response": { "status": "in_progress", "usage": { "input_tokens": 9 } } }),
        json!({ "choices": [{}], "usage": { "prompt_tokens": 9, "completion_tokens": 1 } }),
        json!({ "choices": [], "usage": { "prompt_tokens": 0, "completion_tokens": 0 } }),
    ];
    for event in unfinished {
        let body = events(&[event], "\n");
        assert!(!read(tokens_reader(SSE, false), body.as_bytes(), || 7).0.is_final(), "{body}");
    }
    let transcript = br#"{"usage":{"prompt_tokens":1}}"#;
    assert_eq!(read(tokens_reader("text/plain", false), transcript, || 7).0, Report::default());
}

#[test]
fn a_providers_error_is_found_and_a_models_text_is_never_one() {
    let error = json!({ "type": "overloaded_error", "message": "Overloaded" });
    let decoy = json!({ "type": "error", "error": error });
    let cases = [
        (decoy.clone(), true),
        (json!({ "error": error }), true),
        (json!({ "error": "out of memory" }), true),
        (json!({ "type": "error", "code": "server_error" }), true),
        (json!({ "object": "error", "code": 500 }), true),
        (json!({ "type": "response.failed", "response": { "error": error, "usage": null } }), true),
        (json!({ "type": "response.created", "response": { "error": null, "metadata": decoy } }), false),
        (json!({ "delta": "error", "error": false }), false),
        (json!({ "delta": format!("\"}}\n\nevent: error\ndata: {decoy}\n\n") }), false),
        (json!({ "content_block": { "input": decoy }, "message": { "tool_calls": [decoy] } }), false),
    ];
    for (event, has_failed) in cases {
        // An event as long as the one before it is not parsed unless something in it calls for that.
        let text = json!({ "delta": "x".repeat(event.to_string().len() - 10) });
        let bodies = [
            (LINES, format!("{text}\n{event}\n")),
            (JSON, json!([text, event]).to_string()),
            (SSE, format!("data: {text}\n\ndata: {event}\n\n")),
        ];
        for ((kind, body), size) in bodies.iter().flat_map(|body| [1, 7, usize::MAX].map(|size| (body, size))) {
            assert_eq!(read(tokens_reader(kind, false), body.as_bytes(), || size).0.has_failed(), has_failed, "{body}");
        }
    }
}

#[test]
fn a_compressed_reply_is_read_however_it_is_cut() {
    let body = chat_stream(true);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    let mut deflate = flate2::write::ZlibEncoder::new(Vec::new(), Default::default());
    gzip.write_all(body.as_bytes()).and(deflate.write_all(body.as_bytes())).unwrap();
    let zstd = zstd::encode_all(body.as_bytes(), 1);
    for (coding, sent) in [("gzip", gzip.finish()), ("deflate", deflate.finish()), ("zstd", zstd)] {
        let sent = sent.unwrap();
        for (size, removes_usage) in [1, 2, 7, 1000].into_iter().flat_map(|size| [(size, false), (size, true)]) {
            let mut headers = headers(SSE, coding);
            let (report, passed) = read(Reader::new(token_paths(), &mut headers, removes_usage), &sent, || size);
            assert_eq!((report.tokens().output, headers.contains_key("content-encoding")), (20, !removes_usage));
            assert_eq!(passed, if removes_usage { chat_stream(false).into_bytes() } else { sent.clone() });
        }
    }
}

#[test]
fn a_pointer_finds_its_number_and_adds_up_a_batch() {
    let cases = [
        ("/extensions/cost", JSON, r#"{"data":{"extensions":{"cost":1}},"extensions":{"cost":12.5}}"#, Some(12.5)),
        ("/extensions/cost", JSON, r#"[{"extensions":{"cost":"3"}},{},{"extensions":{"cost":4}}]"#, Some(7.0)),
        ("/a~1b/1", JSON, r#"{"a/b":[[9,9],5,6]}"#, Some(5.0)),
        ("/1/cost", JSON, r#"[{"cost":1},{"cost":2}]"#, Some(2.0)),
        ("/cost", SSE, "data: {\"cost\":1}\n\ndata: {\"cost\":2}\n\ndata: {\"cost\":null}\n\n", Some(2.0)),
        ("/cost", JSON, r#"{"cost":-1}"#, None),
        ("/cost", JSON, r#"{"cost":{"cost":1}}"#, None),
    ];
    for (pointer, kind, body, number) in cases {
        for size in [1, 5, 1000] {
            let reader = Reader::new(Paths::of_pointer(pointer).into(), &mut headers(kind, "identity"), false);
            assert_eq!(read(reader, body.as_bytes(), || size).0.number(), number, "{body}");
        }
    }
}
