//! Reading one reply in the way that its headers call for.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE};

use super::coding::Decoder;
use super::events::{Events, Framing};
use super::output::Output;
use super::paths::Paths;
use super::report::Report;
use super::scanner::{Found, Scanner};

/// Bounds what one piece may expand to, where it is passed on expanded.
const LARGEST_EXPANSION: usize = 16 << 20;

enum Format {
    Json(Scanner),
    Events(Events),
    /// Another type, whose text may be a model's own, or a compression that cannot be undone.
    Unreadable,
}

pub struct Reader {
    paths: Arc<Paths>,
    decoder: Option<Box<Decoder>>,
    format: Format,
    removes_usage: bool,
    report: Report,
    output: Output,
}

impl Reader {
    /// With `removes_usage`, a server-sent event with only usage in it is not passed on, and `headers` are changed to fit.
    pub fn new(paths: Arc<Paths>, headers: &mut HeaderMap, removes_usage: bool) -> Self {
        let kind = headers.get(CONTENT_TYPE).map_or(&b"json"[..], |kind| kind.as_bytes());
        let kind = kind.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii();
        let ends_with = |ending: &str| {
            kind.len().checked_sub(ending.len()).is_some_and(|at| kind[at..].eq_ignore_ascii_case(ending.as_bytes()))
        };
        let mut format = if ends_with("/event-stream") {
            Format::Events(Events::new(Framing::ServerSent, removes_usage))
        } else if ["ndjson", "jsonl", "jsonlines"].into_iter().any(ends_with) {
            Format::Events(Events::new(Framing::JsonLines, removes_usage))
        } else if ends_with("json") {
            Format::Json(Scanner::default())
        } else {
            Format::Unreadable
        };
        let mut decoder = None;
        if let Some(coding) = headers.get(CONTENT_ENCODING).filter(|coding| *coding != "identity") {
            decoder = Decoder::new(coding.as_bytes()).map(Box::new);
            if decoder.is_none() {
                format = Format::Unreadable;
            }
        }
        let removes_usage = matches!(&format, Format::Events(events) if events.removes_usage);
        if removes_usage {
            headers.remove(CONTENT_LENGTH);
            headers.remove(CONTENT_ENCODING);
        }
        Self { paths, decoder, format, removes_usage, report: Report::default(), output: Output::default() }
    }

    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Whether the bytes that are passed on may differ from those that are read.
    pub fn changes_body(&self) -> bool {
        self.removes_usage
    }

    /// Whether more of the reply may yet say what it cost.
    pub fn awaits_usage(&self) -> bool {
        !matches!(self.format, Format::Unreadable) && !self.report.is_final()
    }

    /// Whether the reply is sent while it is being written, as far as can be told yet.
    pub fn is_stream(&self) -> bool {
        matches!(self.format, Format::Events(_)) || self.report.is_running()
    }

    /// About how many tokens of output have passed in a stream.
    pub fn output_seen(&self) -> u64 {
        self.output.tokens()
    }

    /// Returns the bytes to pass on, which may be none.
    pub fn read(&mut self, piece: Bytes) -> Bytes {
        if matches!(self.format, Format::Unreadable) {
            return if self.removes_usage { Bytes::new() } else { piece };
        }
        let Some(mut decoder) = self.decoder.take() else { return self.read_plain(piece) };
        let mut expanded = Vec::new();
        let outcome = decoder.expand(&piece, |part| {
            let part = self.read_plain(part.into());
            if self.removes_usage {
                expanded.extend_from_slice(&part);
            }
            if expanded.len() > LARGEST_EXPANSION { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
        });
        match outcome {
            Ok(()) => self.decoder = Some(decoder),
            Err(_) => self.format = Format::Unreadable,
        }
        if self.removes_usage { expanded.into() } else { piece }
    }

    /// The reply has come whole. Returns the last bytes to pass on.
    pub fn finish(&mut self) -> Bytes {
        self.report.end_reply();
        if let Format::Events(events) = &mut self.format { events.take_withheld().into() } else { Bytes::new() }
    }

    fn read_plain(&mut self, piece: Bytes) -> Bytes {
        match &mut self.format {
            Format::Events(events) => return events.read(&self.paths, &mut self.report, &mut self.output, piece),
            Format::Json(scanner) => scanner.feed(&self.paths, &piece, &mut |found| match found {
                Found::Text(length) => self.output.add_text(length),
                found => self.report.note(found, false),
            }),
            Format::Unreadable => {}
        }
        piece
    }
}
