//! A field that a plain parser finds in a form, in multipart or in JSON must be found too, or the body refused.
//! Compressing a body must change nothing, and every spelling of a user name must come to one.
//!
//!     cargo fuzz run --sanitizer none body -- -dict=fuzz/request.dict -max_total_time=300

#![no_main]
#![allow(dead_code, reason = "only a part of each file is fuzzed")]

#[path = "../../src/policy/body/mod.rs"]
mod body;
#[path = "../../src/policy/forwarding.rs"]
mod forwarding;
#[path = "../../src/policy/headers.rs"]
mod headers;
#[path = "../../src/policy/problem.rs"]
mod problem;
#[path = "../../src/policy/text.rs"]
mod text;

use std::io::Write;

use body::{Content, Field};
use http::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap, HeaderValue};
use problem::Problem;
use serde_json::Value;
use text::{Case, normalized_name, trimmed};
use unicode_normalization::UnicodeNormalization;

const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/json";
const MULTIPART: &str = "multipart/form-data; boundary=b";
const MOST_BYTES: usize = 64 * 1024;
/// As the manual states it.
const LONGEST_BATCH: usize = 100;

type Items = Vec<Option<Vec<u8>>>;

/// The field `u` in each item.
fn find(content_type: &'static str, coding: &'static str, body: &[u8]) -> Result<Items, Problem> {
    let headers = [(CONTENT_TYPE, content_type), (CONTENT_ENCODING, coding)];
    let headers: HeaderMap = headers.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))).collect();
    let content = Content::new(&headers, body, MOST_BYTES);
    // It may fail, but not panic.
    let _ = content.method_override();
    let items = content.find(&Field::of_pointer("/u"), b"")?.items;
    assert!((1..=LONGEST_BATCH).contains(&items.len()));
    Ok(items.into_iter().map(|item| item.0).collect())
}

fn check_form(body: &[u8]) {
    let Ok(items) = find(FORM, "", body) else { return };
    let decode = |text: &[u8]| -> Vec<u8> {
        percent_encoding::percent_decode(&text.split(|&byte| byte == b'+').collect::<Vec<_>>().join(&b' ')).collect()
    };
    for pair in body.split(|&byte| byte == b'&') {
        let mut halves = pair.splitn(2, |&byte| byte == b'=').map(decode);
        if halves.next().unwrap() == b"u" {
            let value = halves.next().unwrap_or_default();
            assert!(items.iter().all(|item| item.as_deref() == Some(trimmed(&value))));
        }
    }
}

fn check_json(body: &[u8]) {
    let found = find(JSON, "", body);
    let requests = match serde_json::from_slice(body) {
        Ok(Value::Array(batch)) => batch,
        Ok(one) => vec![one],
        Err(_) => return,
    };
    let Ok(items) = found else { return };
    // In order, so that a value which is given twice must be found twice.
    let mut items = items.iter();
    for value in requests.iter().filter_map(|request| request.get("u")?.as_str()) {
        assert!(items.any(|item| item.as_deref() == Some(trimmed(value.as_bytes()))));
    }
}

/// Whatever comes before a well-formed part cannot hide it.
fn check_multipart(before: &[u8]) {
    let _ = find(MULTIPART, "", before);
    let part = b"\r\n--b\r\nContent-Disposition: form-data; name=\"u\"\r\n\r\nann\r\n--b--\r\n";
    if let Ok(items) = find(MULTIPART, "", &[before, part].concat()) {
        assert!(items.iter().all(|item| item.as_deref() == Some(b"ann")));
    }
}

fn check_codings(body: &[u8]) {
    for coding in ["gzip", "deflate", "zstd"] {
        let _ = find(JSON, coding, body);
    }
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(body).unwrap();
    let expected = if body.len() > MOST_BYTES { Err(Problem::BodyTooLarge) } else { find(JSON, "", body) };
    assert_eq!(find(JSON, "gzip", &gzip.finish().unwrap()), expected);
    assert_eq!(find(JSON, "zstd", &zstd::bulk::compress(body, 1).unwrap()), expected);
}

fn check_name(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    // Short enough to be normalised in every spelling.
    let text: String = text.chars().take(16).collect();
    let name = |text: &str| normalized_name(trimmed(text.as_bytes()), Case::Folded).into_owned();
    let as_django_reads_it: String = str::from_utf8(trimmed(text.as_bytes())).unwrap().nfkc().collect();
    for spelling in [text.nfd().collect(), text.nfc().collect(), text.to_ascii_uppercase(), as_django_reads_it] {
        assert_eq!(name(&spelling), name(&text), "{spelling:?} and {text:?}");
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, body @ ..] = input else { return };
    [check_form, check_json, check_multipart, check_codings, check_name][usize::from(*choice) % 5](body);
});
