//! A client's socket as hyper sees it. It reports what happens on it to the connection's state.
//!
//! It also notices a client that leaves while it waits for its response. hyper can do that, but allocates a buffer for
//! each request to do so, which costs 6% more CPU on the benchmark's row `2000-connections`.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;
use crate::proxy::burst::BurstStream;
use crate::proxy::client::Client;

/// This much fits any client's window, so the kernel sends it at once.
const SENT_AT_ONCE: u64 = 16 * 1024;
/// As much as hyper reads at first.
const FIRST_READ: usize = 8192;

pub(super) struct Socket {
    pub stream: BurstStream,
    pub client: Rc<Client>,
    /// Taken from the stream already, and the next to be read.
    unread: Bytes,
    written: u64,
    /// A flush then succeeds while the kernel still waits for the client, and must not report that there is room.
    is_shutting_down: bool,
}

impl Socket {
    pub fn new(stream: Stream, client: Rc<Client>) -> Self {
        Self { stream: BurstStream::new(stream), client, unread: Bytes::new(), written: 0, is_shutting_down: false }
    }

    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    /// Makes these bytes the next to be read.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread].concat().into();
    }

    /// Waits, without a buffer, until there is something to read. False at the end of the stream.
    pub fn poll_readable(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        self.poll_read_ahead::<FIRST_READ>(cx)
    }

    /// Closes with a reset, after sending whatever still fits the socket.
    pub fn reset(self) {
        let _ = self.stream.poll_flush_now(&mut Context::from_waker(Waker::noop()));
        self.stream.get_ref().reset_on_close();
    }

    /// Whether simply dropping it could lose part of a response, or end TLS without notice.
    pub fn needs_shutdown(&self) -> bool {
        self.client.over_tls || self.stream.has_unsent() || self.may_hold_unsent()
    }

    /// After a close, one late byte from the client makes the kernel drop whatever it has not yet sent.
    fn may_hold_unsent(&self) -> bool {
        self.written > SENT_AT_ONCE
    }

    /// Reads up to `MOST` bytes into `unread`, if that is empty. False at the end of the stream.
    fn poll_read_ahead<const MOST: usize>(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        if self.unread.is_empty() {
            let mut room = [MaybeUninit::uninit(); MOST];
            let mut read = ReadBuf::uninit(&mut room);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut read))?;
            self.unread = Bytes::copy_from_slice(read.filled());
        }
        Poll::Ready(Ok(!self.unread.is_empty()))
    }

    /// hyper flushes on every turn, so this runs whenever a connection wakes while it waits for its response.
    fn fail_if_client_left(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        match self.poll_read_ahead::<1>(cx)? {
            Poll::Ready(false) => return Err(io::ErrorKind::ConnectionAborted.into()),
            // hyper may be waiting for the byte that this took.
            Poll::Ready(true) => cx.waker().wake_by_ref(),
            Poll::Pending => {}
        }
        Ok(())
    }

    fn report_if_full<T>(&self, result: Poll<T>) -> Poll<T> {
        self.client.state.set_socket_full(result.is_pending());
        result
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        if self.unread.is_empty() {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        } else {
            let length = self.unread.len().min(buffer.remaining());
            buffer.put_slice(&self.unread[..length]);
            self.unread = self.unread.slice(length..);
            // The byte from `fail_if_client_left` should not become a chunk of its own. An error will come again.
            if length == 1 && buffer.remaining() > 0 {
                let _ = Pin::new(&mut self.stream).poll_read(cx, buffer);
            }
        }
        self.client.state.on_read(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.stream).poll_write_vectored(cx, parts);
        if let Poll::Ready(Ok(length)) = result {
            self.written += length as u64;
            self.client.state.on_write();
        }
        self.report_if_full(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_shutting_down {
            return Poll::Ready(Ok(()));
        }
        if self.unread.is_empty() && self.client.state.awaits_http1_response() {
            self.fail_if_client_left(cx)?;
        }
        let result = Pin::new(&mut self.stream).poll_flush(cx);
        self.report_if_full(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shutting_down = true;
        if self.may_hold_unsent() {
            ready!(self.report_if_full(self.stream.poll_flush_now(cx)))?;
            ready!(self.report_if_full(self.stream.get_ref().poll_all_sent(cx)))?;
        }
        let result = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.report_if_full(result)
    }
}
