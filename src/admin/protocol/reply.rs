//! Writes replies, in the version of the protocol that the peer chose.

use redis::Value;

use super::format::as_text;
use super::{Error, Result, number, short_entry};
use crate::admin::limits::{MAX_REPLY, SMALL_REPLY};

const KEPT_CAPACITY: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

pub struct Reply {
    pub protocol: Protocol,
    bytes: Vec<u8>,
    /// A string that would end beyond this is left out, and `finish` then replaces the reply with an error.
    limit: usize,
    /// The room that the current reply was given.
    room: usize,
    overflowed: bool,
    /// The most that `bytes` may hold while other connections hold what they do. A small reply always fits.
    pub ceiling: usize,
    /// Replies that did not fit under `ceiling`, and have not been reported.
    pub refusals: u64,
}

impl Reply {
    pub fn new(protocol: Protocol) -> Self {
        Self {
            protocol,
            bytes: Vec::new(),
            limit: MAX_REPLY,
            room: MAX_REPLY,
            overflowed: false,
            ceiling: usize::MAX,
            refusals: 0,
        }
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Forgets bytes that have been sent.
    pub fn consume(&mut self, count: usize) {
        self.bytes.drain(..count);
        self.shrink();
    }

    /// The bound on unread replies counts lengths, so a buffer must not stay much larger than what it holds.
    fn shrink(&mut self) {
        if self.bytes.capacity() > (2 * self.bytes.len()).max(KEPT_CAPACITY) {
            self.bytes.shrink_to(KEPT_CAPACITY);
        }
    }

    /// Starts the reply to the next command that the peer sent.
    pub fn begin(&mut self) {
        self.room = self.ceiling.saturating_sub(self.bytes.len()).clamp(SMALL_REPLY, MAX_REPLY);
        self.limit = self.bytes.len() + self.room;
    }

    /// Replaces what was written from `start` on with the error, if there is one or the reply grew too long.
    pub fn finish(&mut self, start: usize, result: Result) {
        if let Err(error) = result.and_then(|()| self.check_size(0)) {
            self.overflowed = false;
            self.bytes.truncate(start);
            self.shrink();
            self.refusals += u64::from(error == Error::NO_ROOM_FOR_REPLY);
            self.error(&error);
        }
    }

    /// Fails if the reply is too long, or would be with `more` bytes.
    pub fn check_size(&self, more: usize) -> Result {
        if self.overflowed || (more > 0 && self.bytes.len().saturating_add(more) > self.limit) {
            return Err(if self.room == MAX_REPLY { Error::reply_too_long() } else { Error::NO_ROOM_FOR_REPLY });
        }
        Ok(())
    }

    /// Appends whole replies that were written elsewhere.
    pub fn append(&mut self, other: &Self) {
        self.bytes.extend_from_slice(&other.bytes);
    }

    fn line(&mut self, kind: u8, text: &[u8]) {
        self.bytes.push(kind);
        self.bytes.extend_from_slice(text);
        self.bytes.extend_from_slice(b"\r\n");
    }

    /// Most numbers have one or two digits.
    fn header(&mut self, kind: u8, number: usize) {
        let digit = |number: usize| b'0' + (number % 10) as u8;
        match number {
            ..10 => self.bytes.extend_from_slice(&[kind, digit(number), b'\r', b'\n']),
            10..100 => self.bytes.extend_from_slice(&[kind, digit(number / 10), digit(number), b'\r', b'\n']),
            _ => self.line(kind, itoa::Buffer::new().format(number).as_bytes()),
        }
    }

    fn blob(&mut self, kind: u8, text: &[u8]) {
        self.header(kind, text.len());
        self.bytes.extend_from_slice(text);
        self.bytes.extend_from_slice(b"\r\n");
    }

    /// A line break would end the line early, and let the text pose as a further reply.
    fn one_line(&mut self, kind: u8, text: &str) {
        self.line(kind, text.replace(['\r', '\n'], " ").as_bytes());
    }

    pub fn is_resp3(&self) -> bool {
        self.protocol == Protocol::Resp3
    }

    pub fn ok(&mut self) {
        self.line(b'+', b"OK");
    }

    pub fn status(&mut self, text: &str) {
        self.one_line(b'+', text);
    }

    pub fn error(&mut self, error: &Error) {
        self.one_line(b'-', error.text());
    }

    pub fn integer(&mut self, number: i64) {
        match usize::try_from(number) {
            Ok(count) => self.count(count),
            Err(_) => self.line(b':', itoa::Buffer::new().format(number).as_bytes()),
        }
    }

    pub fn count(&mut self, number: usize) {
        self.header(b':', number);
    }

    pub fn bulk(&mut self, text: impl AsRef<[u8]>) {
        let text = text.as_ref();
        if self.bytes.len() + text.len() > self.limit {
            self.overflowed = true;
        } else {
            self.blob(b'$', text);
        }
    }

    /// A member and perhaps its score, as two items or as an array of two.
    pub fn entry(&mut self, member: &[u8], score: Option<f64>, is_pair: bool) {
        if self.bytes.len() > self.limit {
            self.overflowed = true;
            return;
        }
        if is_pair {
            self.array(2);
        }
        if !short_entry::append(&mut self.bytes, member, score, self.protocol == Protocol::Resp3) {
            self.bulk(member);
            score.into_iter().for_each(|score| self.double(score));
        }
    }

    /// An array of strings.
    pub fn bulks(&mut self, texts: &[impl AsRef<[u8]>]) {
        self.array(texts.len());
        texts.iter().for_each(|text| self.bulk(text));
    }

    /// A reply that was built as a tree, or that another server gave.
    pub fn value(&mut self, value: &Value) {
        match value {
            Value::Int(number) => self.integer(*number),
            Value::Double(number) => self.double(*number),
            Value::BulkString(text) => self.bulk(text),
            Value::SimpleString(text) => self.status(text),
            Value::Okay => self.ok(),
            Value::Array(items) => {
                self.array(items.len());
                items.iter().for_each(|item| self.value(item));
            }
            Value::Map(pairs) => {
                self.map(pairs.len());
                pairs.iter().flat_map(|(name, item)| [name, item]).for_each(|part| self.value(part));
            }
            Value::ServerError(_) => self.error(&as_text(value).into()),
            _ => self.null(),
        }
    }

    /// Text for people, which `redis-cli` prints without quotes.
    pub fn verbatim(&mut self, text: &str) {
        if self.is_resp3() { self.blob(b'=', format!("txt:{text}").as_bytes()) } else { self.bulk(text) }
    }

    pub fn double(&mut self, value: f64) {
        number::with_text(value, |text| if self.is_resp3() { self.line(b',', text) } else { self.blob(b'$', text) });
    }

    pub fn optional_double(&mut self, value: Option<f64>) {
        match value {
            Some(value) => self.double(value),
            None => self.null(),
        }
    }

    pub fn null(&mut self) {
        self.bytes.extend_from_slice(if self.is_resp3() { b"_\r\n" } else { b"$-1\r\n" });
    }

    pub fn null_array(&mut self) {
        self.bytes.extend_from_slice(if self.is_resp3() { b"_\r\n" } else { b"*-1\r\n" });
    }

    pub fn array(&mut self, length: usize) {
        self.header(b'*', length);
    }

    pub fn map(&mut self, pairs: usize) {
        if self.is_resp3() { self.header(b'%', pairs) } else { self.array(pairs * 2) }
    }

    pub fn set(&mut self, length: usize) {
        self.header(if self.is_resp3() { b'~' } else { b'*' }, length);
    }
}
