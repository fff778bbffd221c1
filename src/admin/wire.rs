//! A connection's bytes. It reads while it writes, since many clients send a whole pipeline before they read any reply.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::resp::{Protocol, Reply};
use super::unread::Share;
use crate::net::Stream;

const USUAL_INPUT: usize = 16 << 10;

pub struct Wire {
    pub stream: Stream,
    pub input: Input,
    pub reply: Reply,
    sent: usize,
    share: Share,
}

#[derive(Default)]
pub struct Input {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Input {
    pub fn unread(&mut self) -> &mut [u8] {
        &mut self.buffer[self.start..self.end]
    }

    pub fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// The buffer grows only when bytes that have really arrived fill it.
    fn space(&mut self) -> &mut [u8] {
        if self.start == self.end && self.buffer.len() > 16 * USUAL_INPUT {
            *self = Self::default();
        } else if self.start > 0 && self.start >= self.end - self.start {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.buffer.len() {
            self.buffer.resize((self.end + self.end / 2).max(USUAL_INPUT), 0);
        }
        &mut self.buffer[self.end..]
    }
}

impl Wire {
    pub fn new(stream: Stream, share: Share) -> Self {
        Self { stream, input: Input::default(), reply: Reply::new(Protocol::Resp2), sent: 0, share }
    }

    /// Tells the other connections what this one holds, and learns what they have left for it.
    pub fn update_share(&mut self) {
        self.share.set(self.reply.bytes().len());
        self.reply.ceiling = self.share.ceiling();
        if self.reply.refusals > 0 {
            self.share.report_refusals(std::mem::take(&mut self.reply.refusals));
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
                self.reply.consume(std::mem::take(&mut self.sent));
                self.update_share();
            }
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    /// Ready with the number of bytes that came, which is zero once the peer has stopped sending.
    pub fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let mut space = ReadBuf::new(self.input.space());
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut space))?;
        let count = space.filled().len();
        self.input.end += count;
        Poll::Ready(Ok(count))
    }

    /// Reads what is there, until `most` bytes are unread. Ready if the peer has stopped sending.
    pub fn poll_read_ahead(&mut self, cx: &mut Context<'_>, most: usize) -> Poll<io::Result<()>> {
        while self.input.unread().len() < most {
            if ready!(self.poll_receive(cx))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        Poll::Pending
    }
}
