//! Words, quotes and numbers in the formats that are plain text.

use std::borrow::Cow;
use std::str::FromStr;

use http::StatusCode;
use memchr::memchr2;

const LONGEST_TIME: usize = 48;

pub(super) fn words(text: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> + Clone {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

pub(super) fn number<T: FromStr>(word: &[u8]) -> Option<T> {
    str::from_utf8(word).ok()?.parse().ok()
}

pub(super) fn status(word: &[u8]) -> Option<StatusCode> {
    StatusCode::from_bytes(word).ok()
}

/// Splits text that ends in `[` and perhaps a time, at the bracket.
pub(super) fn bracketed_time(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let from = text.len().saturating_sub(LONGEST_TIME);
    let (before, time) = text.split_at(from + memchr::memrchr(b'[', &text[from..])?);
    Some((before, &time[1..]))
}

/// What is in the first quotes, and what follows them.
pub(super) fn quoted(text: &[u8]) -> Option<(Cow<'_, [u8]>, &[u8])> {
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
