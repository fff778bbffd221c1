//! An HTTP/1 connection to the upstream, and its buffers.

use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::time::Instant;

use crate::net::{Stall, Stream};
use crate::proxy::burst::BurstStream;

const SMALL_READ: usize = 32 * 1024;
const LARGE_READ: usize = 256 * 1024;

pub struct Connection {
    pub stream: BurstStream,
    pub received: BytesMut,
    pub outgoing: Vec<u8>,
    pub stall: Stall,
    /// `None` until it has carried a request.
    pub idle_since: Option<Instant>,
    pub retire_at: Option<Instant>,
}

impl Connection {
    pub fn new(stream: Stream, retire_at: Option<Instant>) -> Box<Self> {
        Box::new(Self {
            stream: BurstStream::new(stream),
            received: BytesMut::new(),
            outgoing: Vec::new(),
            stall: Stall::default(),
            idle_since: None,
            retire_at,
        })
    }

    pub fn go_idle(&mut self, now: Instant) {
        self.idle_since = Some(now);
        self.release_buffer();
    }

    /// Reads more into `received`; false at the end of the stream. `expected` is how much is known to be coming.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, expected: u64) -> Poll<std::io::Result<bool>> {
        let wanted = expected.min(LARGE_READ as u64) as usize;
        if wanted <= SMALL_READ {
            return self.poll_fill_exactly(cx);
        }
        if !self.received.try_reclaim(wanted) && self.received.capacity() - self.received.len() < wanted / 4 {
            let mut fresh = BytesMut::with_capacity(self.received.len() + wanted);
            fresh.extend_from_slice(&self.received);
            self.received = fresh;
        }
        std::pin::pin!(self.stream.read_buf(&mut self.received)).poll(cx).map_ok(|read| read > 0)
    }

    /// Reads through the stack, so that a short response or event takes only its own size of the heap.
    fn poll_fill_exactly(&mut self, cx: &mut Context<'_>) -> Poll<std::io::Result<bool>> {
        let mut stack = [MaybeUninit::uninit(); SMALL_READ];
        let mut buffer = ReadBuf::uninit(&mut stack);
        self.release_buffer();
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
        self.received.extend_from_slice(buffer.filled());
        Poll::Ready(Ok(!buffer.filled().is_empty()))
    }

    /// A connection that is idle, or waiting for a slow upstream, holds no buffer.
    pub fn release_buffer(&mut self) {
        if self.received.is_empty() {
            self.received = BytesMut::new();
        }
    }

    /// False if the runtime has seen a close or stray bytes. It costs no system call, and may be out of date.
    pub fn seems_open(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        Pin::new(&mut self.stream).poll_read(&mut cx, &mut ReadBuf::new(&mut [0])).is_pending()
    }

    pub fn idle_for(&self, now: Instant) -> Duration {
        self.idle_since.map_or(Duration::ZERO, |since| now - since)
    }
}
