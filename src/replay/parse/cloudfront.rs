//! CloudFront's standard log: fields between tabs, in the order that the file's `#Fields:` line gives.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use super::entry::{LogEntry, ParseError};
use super::parser::Parser;
use super::text::{number, status, words};
use crate::zset::Millis;

/// The fields that are read, in their usual columns.
const FIELDS: [(&str, usize); 15] = [
    ("date", 0),
    ("time", 1),
    ("c-ip", 4),
    ("cs-method", 5),
    ("cs-uri-stem", 7),
    ("cs-uri-query", 11),
    ("sc-status", 8),
    ("sc-bytes", 3),
    ("time-taken", 18),
    ("x-host-header", 15),
    ("cs(Host)", 6),
    ("cs(Referer)", 9),
    ("cs(User-Agent)", 10),
    ("cs(Cookie)", 12),
    ("x-forwarded-for", 19),
];
const DATE_LENGTH: usize = "2024-03-01".len();

/// The values of [`FIELDS`]. One that is absent is empty.
pub(super) type Values<'a> = [&'a [u8]; FIELDS.len()];

/// For each column of one file, its place in [`FIELDS`].
pub struct Columns(Vec<Option<usize>>);

impl Default for Columns {
    fn default() -> Self {
        let last = FIELDS.iter().map(|(_, column)| *column).max().unwrap_or(0);
        Self((0..=last).map(|column| FIELDS.iter().position(|(_, usual)| *usual == column)).collect())
    }
}

impl Columns {
    /// Says whether the line is one of those that describe the file.
    pub fn read_directive(&mut self, line: &[u8]) -> bool {
        let Some(names) = line.strip_prefix(b"#Fields:") else { return line.starts_with(b"#Version:") };
        self.0 = words(names).map(place_of).collect();
        true
    }
}

pub(super) fn place_of(name: &[u8]) -> Option<usize> {
    FIELDS.iter().position(|(known, _)| known.as_bytes() == name)
}

pub(super) fn parse(parser: &mut Parser, text: &[u8], Columns(columns): &Columns) -> Result<LogEntry, ParseError> {
    let mut values = Values::default();
    for (value, place) in text.split(|byte| *byte == b'\t').zip(columns) {
        if let Some(place) = place.filter(|_| value != b"-") {
            values[place] = value;
        }
    }
    read(parser, values)
}

pub(super) fn read(parser: &mut Parser, values: Values<'_>) -> Result<LogEntry, ParseError> {
    let [date, time, client, method, path, query, code, bytes, seconds, host, own_host, headers @ ..] = values;
    // A prefix joins the first field.
    let time = parser.times.read(&[&date[date.len().saturating_sub(DATE_LENGTH)..], b" ", time].concat())?;
    let peer = parser.address(client)?;
    let target = if query.is_empty() { Cow::from(path) } else { [path, b"?", query].concat().into() };
    parser.method_and_target(method, &with_own_escapes(target))?;
    if parser.request.are_wanted() {
        parser.request.offer("host", if host.is_empty() { own_host } else { host });
        for (name, value) in ["referer", "user-agent", "cookie", "x-forwarded-for"].into_iter().zip(headers) {
            parser.request.offer(name, &Cow::from(percent_decode(value)));
        }
    }
    let duration = number::<f64>(seconds).map(|seconds| (seconds * 1e3).round() as Millis);
    Ok(LogEntry { time, time_is_start: false, peer, status: status(code), duration, bytes: number(bytes) })
}

/// CloudFront escapes the `%` of a target's escapes.
fn with_own_escapes(target: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    if target.contains(&b'%') {
        String::from_utf8_lossy(&target).replace("%25", "%").into_bytes().into()
    } else {
        target
    }
}
