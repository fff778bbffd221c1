//! Reading a stream of server-sent events or of JSON lines.
//!
//! Few events have usage in them. A search for the ends of the wanted names finds those. Of the rest, only those
//! that [`Output`] cannot measure by their length are parsed.

use bytes::Bytes;
use memchr::memchr;
use smallvec::{SmallVec, smallvec};

use super::output::Output;
use super::paths::Paths;
use super::report::Report;
use super::scanner::{Found, Scanner};

const DATA: &[u8] = b"data:";
/// An event with only usage in it has a few hundred bytes. A longer one than this is never removed.
const LONGEST_REMOVED: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    ServerSent,
    JsonLines,
}

/// How far a line of a server-sent event has been read.
#[derive(Clone, Copy)]
enum Line {
    /// So far it has this many bytes of `data:`.
    Start(usize),
    /// So far it has only a carriage return.
    Return,
    Data,
    /// A comment between events, which keeps the connection alive and so must not wait for the next one.
    Comment,
    Other,
}

pub(super) struct Events {
    framing: Framing,
    scanner: Scanner,
    line: Line,
    /// The bytes so far of the event that is being read.
    length: usize,
    /// The start of an event that may have to be removed. A client can do nothing with it until the rest has come.
    withheld: Vec<u8>,
    pub removes_usage: bool,
    /// The length of the text in the event that is being read. `None` until it has data.
    text: Option<usize>,
}

impl Events {
    pub fn new(framing: Framing, removes_usage: bool) -> Self {
        Self {
            framing,
            scanner: Scanner::default(),
            line: Line::Start(0),
            length: 0,
            withheld: Vec::new(),
            removes_usage: removes_usage && framing == Framing::ServerSent,
            text: None,
        }
    }

    /// Returns the bytes to pass on.
    pub fn read(&mut self, paths: &Paths, report: &mut Report, output: &mut Output, mut piece: Bytes) -> Bytes {
        let mut at = self.withheld.len();
        if at > 0 {
            piece = [&self.take_withheld()[..], &piece].concat().into();
        }
        let mut needles: SmallVec<[Option<usize>; 3]> = smallvec![None; paths.needles.len()];
        // What is passed on is `kept`, and then the piece from `kept_to`.
        let mut kept = Vec::new();
        let mut kept_to = 0;
        while at < piece.len() {
            if self.length == 0 && !report.is_running() {
                let plain = &piece[..next_needle(paths, &piece, at, &mut needles)];
                while let Some(length) = self.event_length(&plain[at..])
                    && output.add_unparsed(length)
                {
                    at += length;
                }
            }
            let end = self.read_event(paths, report, &piece[at..]);
            let used = end.unwrap_or(piece.len() - at);
            at += used;
            self.length = self.length.saturating_add(used);
            if end.is_some() {
                if report.end_event() && self.may_remove() {
                    kept.extend_from_slice(&piece[kept_to..at - self.length]);
                    kept_to = at;
                }
                let is_output = self.text.is_some_and(|length| length > 0 || !report.has_failed());
                output.add_parsed(self.length, self.text.unwrap_or(0), is_output);
                self.text = None;
                self.scanner = Scanner::default();
                self.length = 0;
            }
        }
        if self.may_remove() && self.length > 0 {
            self.withheld = piece.split_off(piece.len() - self.length).to_vec();
        }
        if kept_to == 0 {
            return piece;
        }
        kept.extend_from_slice(&piece[kept_to..]);
        kept.into()
    }

    pub fn take_withheld(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.withheld)
    }

    fn may_remove(&self) -> bool {
        self.removes_usage && self.length <= LONGEST_REMOVED
    }

    /// The length of the event that `bytes` begins with, if all of it is there.
    fn event_length(&self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        loop {
            match bytes[at..] {
                [b'\n', ..] => return Some(at + 1),
                [b'\r', b'\n', ..] => return Some(at + 2),
                _ => at += memchr(b'\n', &bytes[at..])? + 1,
            }
            if self.framing == Framing::JsonLines || bytes[0] == b':' {
                return Some(at);
            }
        }
    }

    /// Reads up to the end of one event, and returns where that is.
    fn read_event(&mut self, paths: &Paths, report: &mut Report, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        loop {
            let rest = &bytes[at..];
            let line = if self.framing == Framing::JsonLines { Line::Data } else { self.line };
            if let Line::Start(_) | Line::Return = line {
                let byte = *rest.first()?;
                self.line = match (line, byte) {
                    (Line::Start(0) | Line::Return, b'\n') => break,
                    (_, b'\n') => Line::Start(0),
                    (Line::Start(0), b'\r') => Line::Return,
                    (Line::Start(0), b':') if self.length + at == 0 => Line::Comment,
                    (Line::Start(matched), b':') if matched + 1 == DATA.len() => Line::Data,
                    (Line::Start(matched), _) if byte == DATA[matched] => Line::Start(matched + 1),
                    _ => Line::Other,
                };
            } else {
                let end = memchr(b'\n', rest);
                if let Line::Data = line {
                    let text = end.map_or(rest, |end| &rest[..=end]);
                    let written = self.text.get_or_insert(0);
                    self.scanner.feed(paths, text, &mut |found| match found {
                        Found::Text(length) => *written += length,
                        found => report.note(found, true),
                    });
                }
                at += end?;
                if self.framing == Framing::JsonLines || matches!(line, Line::Comment) {
                    break;
                }
                self.line = Line::Start(0);
            }
            at += 1;
        }
        self.line = Line::Start(0);
        Some(at + 1)
    }
}

/// Where the first needle from `at` on is, or else the end. `known` keeps each one's place, so no byte is searched twice.
fn next_needle(paths: &Paths, piece: &[u8], at: usize, known: &mut [Option<usize>]) -> usize {
    let places = paths.needles.iter().zip(known).map(|(needle, known)| {
        known.take_if(|place| *place < at);
        *known.get_or_insert_with(|| needle.find(&piece[at..]).map_or(piece.len(), |place| at + place))
    });
    places.min().unwrap_or(at)
}
