//! The default text formats of Envoy and of Istio, which adds the fields in angle brackets:
//! `[time] "request" status flags <details> bytes bytes duration upstream_time "forwarded" "agent" "id" "host" "upstream"
//! <cluster local local peer name route>`.

use super::entry::{LogEntry, ParseError};
use super::parser::Parser;
use super::text::{number, quoted, status, words};
use crate::zset::Millis;

const BETWEEN_QUOTED: &[u8] = b"\" \"";

/// `None` if the line is of another format.
pub(super) fn parse(parser: &mut Parser, time: &[u8], rest: &[u8]) -> Option<Result<LogEntry, ParseError>> {
    if !time.ends_with(b"Z") {
        return None;
    }
    let (request, after) = quoted(rest)?;
    let (bytes, duration, headers) = find_headers(after)?;
    let (mut headers, tail) = headers.split_at(memchr::memrchr(b'"', headers)?);
    let mut last_quoted = || {
        let at = last_gap(headers)?;
        let field = &headers[at + BETWEEN_QUOTED.len()..];
        headers = &headers[..at];
        Some(field)
    };
    let [_upstream, host, id, agent] = [last_quoted()?, last_quoted()?, last_quoted()?, last_quoted()?];
    let mut read = || {
        // Envoy escapes nothing.
        if last_gap(headers).is_some() {
            return Err("has quotes in a header, which hide where the client is");
        }
        let time = parser.times.read(time)?;
        let peer = parser.peer_or_last_forwarded(words(&tail[1..]).nth(3), headers)?;
        parser.request_line(&request)?;
        for (name, value) in [("host", host), ("x-request-id", id), ("user-agent", agent)] {
            parser.request.offer(name, value);
        }
        let status = words(after).next().and_then(status);
        Ok(LogEntry { time, time_is_start: true, peer, status, duration: Some(duration), bytes: Some(bytes) })
    };
    Some(read())
}

/// Where the last but one of some quoted fields ends.
fn last_gap(fields: &[u8]) -> Option<usize> {
    memchr::memrchr_iter(b'"', fields).find(|&at| fields[at..].starts_with(BETWEEN_QUOTED))
}

/// The bytes sent, the duration, and what follows the quote that opens the first header.
fn find_headers(text: &[u8]) -> Option<(u64, Millis, &[u8])> {
    let mut start = 0;
    memchr::memchr_iter(b'"', text).find_map(|quote| {
        let mut numbers = words(&text[std::mem::replace(&mut start, quote + 1)..quote]).rev().skip(1).map(number);
        let [duration, sent, _received] = [numbers.next()??, numbers.next()??, numbers.next()??];
        Some((sent, duration, &text[quote + 1..]))
    })
}
