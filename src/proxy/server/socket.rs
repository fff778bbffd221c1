//! A client's socket as hyper sees it. It tells the [`Client`] what happens on it, and notices a client that leaves.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;
use crate::proxy::burst::BurstStream;
use crate::proxy::client::Client;

/// This much fits any client's window, so the kernel sends it at once.
const SENT_AT_ONCE: u64 = 16 * 1024;

pub(super) struct Socket {
    pub stream: BurstStream,
    pub client: Rc<Client>,
    written: u64,
    is_shutting: bool,
}

impl Socket {
    pub fn new(stream: Stream, client: Rc<Client>) -> Self {
        Self { stream: BurstStream::new(stream), client, written: 0, is_shutting: false }
    }

    /// Whether simply dropping it could lose part of a response, or end TLS without notice.
    pub fn needs_shutdown(&self) -> bool {
        self.client.over_tls || self.stream.has_unsent() || self.may_hold_unsent()
    }

    /// After a close, one late byte from the client makes the kernel drop whatever it has not yet sent.
    fn may_hold_unsent(&self) -> bool {
        self.written > SENT_AT_ONCE
    }

    /// hyper flushes on every turn, so this runs whenever a connection wakes while it waits for its response.
    fn look_for_departure(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        match self.stream.poll_read_ahead::<1>(cx)? {
            Poll::Ready(0) => Err(io::ErrorKind::ConnectionAborted.into()),
            _ => Ok(()),
        }
    }

    fn note_room<T>(&self, result: Poll<T>) -> Poll<T> {
        self.client.note_socket_full(result.is_pending());
        result
    }
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        self.client.note_read(&buffer.filled()[before..]);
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
        let result = self.stream.poll_post(cx, parts);
        if let Poll::Ready(Ok(length)) = result {
            self.written += length as u64;
            self.client.note_written();
        }
        self.note_room(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.is_shutting {
            return Poll::Ready(Ok(()));
        }
        if self.client.awaits_http1_response() {
            self.look_for_departure(cx)?;
        }
        let result = Pin::new(&mut self.stream).poll_flush(cx);
        self.note_room(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.is_shutting = true;
        if self.may_hold_unsent() {
            ready!(self.note_room(self.stream.poll_all_sent(cx)))?;
        }
        let result = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.note_room(result)
    }
}
