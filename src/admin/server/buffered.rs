//! A connection's stream, with its input and its replies. It reads while it writes, since many clients send a whole
//! pipeline before they read any reply.

use std::io::{self, ErrorKind};
use std::mem::take;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncReadExt, AsyncWrite};

use super::budget::Share;
use crate::admin::limits::SMALL_INPUT;
use crate::admin::protocol::{Protocol, Reply};
use crate::net::Stream;

const LEAST_READ: usize = 16 << 10;

pub struct Buffered {
    pub stream: Stream,
    pub input: Input,
    pub reply: Reply,
    sent: usize,
    reply_share: Share,
}

pub struct Input {
    buffer: Vec<u8>,
    consumed: usize,
    /// Input that the connection keeps outside the buffer, such as a transaction's queue.
    held_elsewhere: usize,
    pub share: Share,
}

impl Input {
    pub fn unread(&mut self) -> &mut [u8] {
        &mut self.buffer[self.consumed..]
    }

    /// Puts bytes before those that are unread.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.buffer.splice(self.consumed..self.consumed, bytes.iter().copied());
    }

    pub fn consume(&mut self, count: usize) {
        self.consumed += count;
    }

    /// Frees what has been consumed, once that is half of the buffer, and tells the budget what is left.
    pub fn update_share(&mut self, held_elsewhere: usize) {
        if self.consumed >= self.unread().len() {
            self.buffer.drain(..take(&mut self.consumed));
            self.buffer.shrink_to((2 * self.buffer.len()).max(SMALL_INPUT));
        }
        self.held_elsewhere = held_elsewhere;
        self.share.set(self.held());
    }

    /// Whether the other connections have left this one no room for more.
    pub fn is_full(&self) -> bool {
        self.held() >= self.share.ceiling().max(SMALL_INPUT)
    }

    pub fn clear(&mut self) {
        self.consumed = self.buffer.len();
        self.update_share(0);
    }

    fn held(&self) -> usize {
        self.buffer.len() + self.held_elsewhere
    }
}

impl Buffered {
    pub fn new(stream: Stream, input_share: Share, reply_share: Share) -> Self {
        let input = Input { buffer: Vec::new(), consumed: 0, held_elsewhere: 0, share: input_share };
        Self { stream, input, reply: Reply::new(Protocol::Resp2), sent: 0, reply_share }
    }

    /// Tells the other connections what replies this one holds, and learns what room they have left for it.
    pub fn update_reply_share(&mut self) {
        self.reply_share.set(self.reply.bytes().len());
        self.reply.ceiling = self.reply_share.ceiling();
        if self.reply.refusals > 0 {
            self.reply_share.report_refusals(take(&mut self.reply.refusals));
        }
    }

    pub fn unsent(&self) -> usize {
        self.reply.bytes().len() - self.sent
    }

    /// Ready once every reply is sent.
    pub fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.unsent() > 0 {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.reply.bytes()[self.sent..]))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                count => self.sent += count,
            }
            if self.sent >= self.unsent() {
                self.reply.consume(take(&mut self.sent));
                self.update_reply_share();
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Ready with the number of bytes that came, which is zero once the peer has stopped sending.
    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.input.buffer.reserve(LEAST_READ);
        let count = ready!(pin!(self.stream.read_buf(&mut self.input.buffer)).poll(cx))?;
        self.input.share.set(self.input.held());
        Poll::Ready(Ok(count))
    }

    /// Reads what is there, until `most` bytes are unread or the input is full. Ready if the peer has stopped sending.
    pub fn poll_read_ahead(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<()>> {
        while self.input.unread().len() < most && !self.input.is_full() {
            if ready!(self.poll_receive(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        Poll::Pending
    }
}
