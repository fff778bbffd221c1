//! One line of an access log into one request. Each line is read on its own, so formats may be mixed.

mod common;
mod entry;
mod json;
mod parser;
mod time;

pub(super) use entry::{LogEntry, ParseError};
use parser::Headers;
pub(super) use parser::Parser;

impl Parser {
    /// The rest of what the line says is left in the public fields.
    pub fn parse(&mut self, text: &[u8]) -> Result<LogEntry, ParseError> {
        for headers in [&mut self.request.values, &mut self.response.values] {
            if !headers.is_empty() {
                headers.clear();
            }
        }
        self.client.0.clear();
        let line = if text.starts_with(b"{") { json::parse(self, text) } else { common::parse(self, text) }?;
        self.seen_status |= line.status.is_some();
        self.seen_duration |= line.duration.is_some();
        self.seen_bytes |= line.bytes.is_some();
        Ok(line)
    }
}
