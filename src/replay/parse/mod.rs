//! One line of an access log into one request. Each line is read on its own, so formats may be mixed.
//!
//! A log collector may put anything before a line. So each format is found by a mark of its own, and its fields are
//! counted from there, never from the start of the line.

mod alb;
mod cloudfront;
mod common;
mod entry;
mod envoy;
mod haproxy;
mod json;
mod parser;
mod text;
mod time;

pub(super) use cloudfront::Columns;
pub(super) use entry::{LogEntry, ParseError};
use json::Content;
pub(super) use parser::Parser;

const MOST_WRAPPERS: usize = 4;
const UNKNOWN: ParseError = "is in none of the formats that replay knows";

impl Parser {
    /// The rest of what the line says is left in the public fields.
    pub fn parse(&mut self, text: &[u8], columns: &Columns) -> Result<LogEntry, ParseError> {
        self.parse_within(0, text, columns)
    }

    fn parse_within(&mut self, wrappers: usize, text: &[u8], columns: &Columns) -> Result<LogEntry, ParseError> {
        for headers in [&mut self.request.values, &mut self.response.values] {
            if !headers.is_empty() {
                headers.clear();
            }
        }
        self.client.0.clear();
        let line = match memchr::memchr(b'"', text).map(|quote| text.split_at(quote)) {
            None if text.contains(&b'\t') => cloudfront::parse(self, text, columns),
            None => Err(UNKNOWN),
            Some((before, rest)) => match before.trim_ascii_end() {
                [prefix @ .., b'{'] => match json::parse(self, &text[prefix.len()..])? {
                    Content::Request(line) => Ok(line),
                    Content::Wrapped(_) if wrappers == MOST_WRAPPERS => Err(UNKNOWN),
                    Content::Wrapped(line) => self.parse_within(wrappers + 1, line.trim().as_bytes(), columns),
                },
                [.., b']'] => self.parse_around_time(text),
                _ => alb::parse(self, before, rest).unwrap_or_else(|| self.parse_around_time(text)),
            },
        }?;
        self.seen_status |= line.status.is_some();
        self.seen_duration |= line.duration.is_some();
        self.seen_bytes |= line.bytes.is_some();
        Ok(line)
    }

    /// The formats that have their time in brackets. A prefix, or a user's name, may hold brackets too.
    fn parse_around_time(&mut self, text: &[u8]) -> Result<LogEntry, ParseError> {
        for end in memchr::memchr_iter(b']', text) {
            let Some((before, time)) = text::bracketed_time(&text[..end]) else { continue };
            let after = text[end + 1..].trim_ascii_start();
            let found = match after.starts_with(b"\"") {
                true => envoy::parse(self, time, after).or_else(|| Some(common::parse(self, before, time, after))),
                false => haproxy::parse(self, before, time, after),
            };
            if let Some(found) = found {
                return found;
            }
        }
        Err(UNKNOWN)
    }
}
