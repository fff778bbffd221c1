//! Common and Combined Log Format: `ip - user [time] "request" status bytes "referer" "agent" ...`.

use std::borrow::Cow;

use http::StatusCode;
use memchr::{memchr, memchr2};

use super::{Fault, Line, Parser, address};

const FAULT: Fault = "is neither Common Log Format nor JSON";
/// The quoted fields after the size. nginx's stock configuration adds the third.
const TRAILING_HEADERS: [&str; 3] = ["referer", "user-agent", "x-forwarded-for"];

#[inline]
pub(super) fn parse(parser: &mut Parser, text: &[u8]) -> Result<Line, Fault> {
    // The user's name may hold brackets and quotes of its own.
    let mut time_ends =
        memchr::memchr_iter(b']', text).filter(|&at| text[at + 1..].trim_ascii_start().starts_with(b"\""));
    let (before, rest) = text.split_at(time_ends.next().ok_or(FAULT)?);
    let (who, time) = before.split_at(memchr::memrchr(b'[', before).ok_or(FAULT)?);
    let (request, after) = quoted(rest).ok_or(FAULT)?;
    let time = parser.times.read(&time[1..])?;

    let mut names = words(who);
    let mut peer = names.next().ok_or(FAULT)?;
    // Apache's vhost_combined starts with the site.
    if let Some(second) = names.next().filter(|word| word.len() > 1)
        && std::str::from_utf8(second).ok().and_then(address).is_some()
        && !peer.ends_with(b",")
    {
        parser.request.offer("host", peer);
        peer = second;
    }
    // Where X-Forwarded-For is logged in place of the peer, the client comes first.
    let peer = parser.peer(peer.strip_suffix(b",").unwrap_or(peer))?;
    let (method, uri) = parser.request_line(&unescaped(request))?;
    let status = words(after).next().and_then(|word| StatusCode::from_bytes(word).ok());

    if parser.request.are_wanted() {
        let mut rest = after;
        for name in TRAILING_HEADERS {
            let Some((value, after)) = quoted(rest) else { break };
            parser.request.offer(name, &unescaped(value));
            rest = after;
        }
    }
    Ok(Line { time, time_is_start: true, peer, method, uri, status, duration: None, client: None })
}

#[inline]
fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// What is in the first quotes, and what follows them.
#[inline]
fn quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let open = memchr(b'"', text)?;
    let mut at = open + 1;
    loop {
        at += memchr2(b'"', b'\\', text.get(at..)?)?;
        if text[at] == b'"' {
            return Some((&text[open + 1..at], &text[at + 1..]));
        }
        at += 2;
    }
}

/// Undoes `\"`, `\\` and `\xHH`.
#[inline]
fn unescaped(mut text: &[u8]) -> Cow<'_, [u8]> {
    if memchr(b'\\', text).is_none() {
        return text.into();
    }
    let mut plain = Vec::with_capacity(text.len());
    loop {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        let (byte, rest) = match text {
            [b'\\', b'x', high, low, rest @ ..] if let Some((high, low)) = digit(high).zip(digit(low)) => {
                ((high << 4 | low) as u8, rest)
            }
            [b'\\', byte @ (b'"' | b'\\'), rest @ ..] | [byte, rest @ ..] => (*byte, rest),
            [] => return plain.into(),
        };
        plain.push(byte);
        text = rest;
    }
}
