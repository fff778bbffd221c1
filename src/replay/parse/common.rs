//! Common and Combined Log Format: `ip - user [time] "request" status bytes "referer" "agent" ...`.

use std::borrow::Cow;

use http::StatusCode;
use memchr::memchr2;

use super::{LogEntry, ParseError, Parser};
use crate::policy::parse_address;

const ERROR: ParseError = "is neither Common Log Format nor JSON";
const USUAL_TIME: &str = "[17/May/2015:10:05:03 +0000";
/// The quoted fields after the size. nginx's stock configuration adds the third.
const TRAILING_HEADERS: [&str; 3] = ["referer", "user-agent", "x-forwarded-for"];

pub(super) fn parse(parser: &mut Parser, text: &[u8]) -> Result<LogEntry, ParseError> {
    // The user's name may hold brackets and quotes of its own.
    let is_end_of_time = |at: &usize| text[at + 1..].trim_ascii_start().starts_with(b"\"");
    let (before, rest) = text.split_at(memchr::memchr_iter(b']', text).find(is_end_of_time).ok_or(ERROR)?);
    let usual = before.len().checked_sub(USUAL_TIME.len()).filter(|&at| before[at] == b'[');
    let (who, time) = before.split_at(usual.or_else(|| memchr::memrchr(b'[', before)).ok_or(ERROR)?);
    let (request, after) = quoted(rest).ok_or(ERROR)?;
    let time = parser.times.read(&time[1..])?;

    let mut names = words(who);
    let mut peer = names.next().ok_or(ERROR)?;
    // Apache's vhost_combined starts with the site.
    if let Some(second) = names.next().filter(|word| word.len() > 1)
        && parse_address(second).is_some()
        && !peer.ends_with(b",")
    {
        parser.request.offer("host", peer);
        peer = second;
    }
    // Where X-Forwarded-For is logged in place of the peer, the client comes first.
    let peer = parser.peer(peer.strip_suffix(b",").unwrap_or(peer))?;
    parser.request_line(&request)?;
    let status = after.trim_ascii_start().get(..3).and_then(|digits| StatusCode::from_bytes(digits).ok());

    if parser.request.are_wanted() {
        let mut rest = after;
        for name in TRAILING_HEADERS {
            let Some((value, after)) = quoted(rest) else { break };
            parser.request.offer(name, &value);
            rest = after;
        }
    }
    // Apache writes `-` for none.
    let size = |word: &[u8]| if word == b"-" { Some(0) } else { str::from_utf8(word).ok()?.parse().ok() };
    let bytes = if parser.wants_bytes { words(after).nth(1).and_then(size) } else { None };
    Ok(LogEntry { time, time_is_start: true, peer, status, duration: None, bytes })
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// What is in the first quotes, and what follows them.
fn quoted(text: &[u8]) -> Option<(Cow<'_, [u8]>, &[u8])> {
    let text = &text[text.iter().position(|&byte| byte == b'"')? + 1..];
    let mut end = memchr2(b'"', b'\\', text)?;
    if text[end] == b'"' {
        return Some((text[..end].into(), &text[end + 1..]));
    }
    while text[end] != b'"' {
        end += 2 + memchr2(b'"', b'\\', text.get(end + 2..)?)?;
    }
    Some((unescaped(&text[..end]).into(), &text[end + 1..]))
}

/// Undoes `\"`, `\\` and `\xHH`.
fn unescaped(mut text: &[u8]) -> Vec<u8> {
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let (byte, rest) = match text {
            [b'\\', b'x', high, low, rest @ ..] if let Some((high, low)) = digit(high).zip(digit(low)) => {
                ((high << 4 | low) as u8, rest)
            }
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return plain,
        };
        plain.push(byte);
        text = rest;
    }
}
