//! Header values and short bodies, cut one after another from a worker's buffer: that is cheaper than allocating each.

use bytes::BytesMut;
use http::header::{HeaderMap, HeaderName, HeaderValue};

const SCRATCH: usize = 4096;

pub(super) struct Pen<'a>(&'a mut BytesMut);

impl<'a> Pen<'a> {
    pub fn new(scratch: &'a mut BytesMut) -> Self {
        // Asking for all of it rewinds a buffer whose texts have been sent, so the same cache lines serve again.
        if !scratch.try_reclaim(SCRATCH) && scratch.capacity() < SCRATCH / 8 {
            *scratch = BytesMut::with_capacity(SCRATCH);
        }
        Self(scratch)
    }

    pub fn text(&mut self, text: &str) -> &mut Self {
        self.bytes(text.as_bytes())
    }

    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn number(&mut self, number: impl itoa::Integer) -> &mut Self {
        self.text(itoa::Buffer::new().format(number))
    }

    pub fn take(&mut self) -> bytes::Bytes {
        self.0.split().freeze()
    }

    /// Adds what has been written as a header. Names and numbers are all that is ever written, and those are valid.
    pub fn append_to(&mut self, headers: &mut HeaderMap, name: &HeaderName) {
        if let Ok(mut value) = HeaderValue::from_maybe_shared(self.take()) {
            // It is new each time, so keep it out of HTTP/2's table of values that repeat.
            value.set_sensitive(true);
            headers.append(name, value);
        }
    }
}
