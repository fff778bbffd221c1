//! The reader of a reply's usage must never panic, must report the same and pass on the same bytes however the reply is
//! split, and must pass on every byte unless it is asked to remove the usage event.
//!
//!     cargo fuzz run --sanitizer none usage -- -dict=fuzz/usage.dict -max_total_time=300

#![no_main]
#![allow(dead_code, unused_imports, reason = "only a part of each file is fuzzed")]

#[path = "../../src/usage/mod.rs"]
mod usage;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use usage::{Paths, Reader, token_paths};

const TYPES: [&str; 4] = ["application/json", "application/x-ndjson", "text/event-stream", "text/event-stream"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, step, body @ ..] = input else { return };
    let removes_usage = choice & 3 == 3;
    let read = |step: usize| {
        let paths = if choice & 4 == 0 { token_paths() } else { Paths::of_pointer("/usage/1").into() };
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(TYPES[usize::from(choice & 3)]));
        let mut reader = Reader::new(paths, &mut headers, removes_usage);
        let mut passed = Vec::new();
        body.chunks(step.max(1)).for_each(|piece| passed.extend(reader.read(Bytes::copy_from_slice(piece))));
        passed.extend(reader.finish());
        (reader.report().clone(), reader.report().tokens(), reader.output_seen(), passed)
    };
    let at_once = read(body.len());
    assert_eq!(at_once, read(usize::from(*step)));
    assert!(removes_usage || at_once.3 == body);
});
