//! A client's socket as hyper sees it. It tells the [`Client`] what happens on it, and notices a client that leaves.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::client::Client;
use super::outlet::Outlet;

pub(super) struct Socket {
    pub stream: Outlet,
    pub client: Rc<Client>,
    /// Read already: ahead, or by a protocol that has since handed the connection on.
    pub unread: Bytes,
}

impl Socket {
    /// hyper flushes on every turn, so this runs whenever a connection wakes while it waits for its response.
    #[inline]
    fn look_for_departure(&mut self, cx: &mut Context<'_>) -> io::Result<()> {
        let mut byte = [0];
        let mut next = ReadBuf::new(&mut byte);
        match Pin::new(&mut self.stream).poll_read(cx, &mut next)? {
            Poll::Pending => {}
            Poll::Ready(()) if next.filled().is_empty() => return Err(io::ErrorKind::ConnectionAborted.into()),
            Poll::Ready(()) => {
                self.unread = Bytes::copy_from_slice(next.filled());
                cx.waker().wake_by_ref();
            }
        }
        Ok(())
    }

    #[inline]
    fn note_room<T>(&self, result: Poll<T>) -> Poll<T> {
        self.client.socket_full.set(result.is_pending());
        result
    }
}

impl AsyncRead for Socket {
    #[inline]
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (before, length) = (buffer.filled().len(), self.unread.len().min(buffer.remaining()));
        if length == 0 {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        } else {
            buffer.put_slice(&self.unread.split_to(length));
            // So that a byte read ahead does not become a piece of its own. An error will come again.
            if buffer.remaining() > 0 {
                let _ = Pin::new(&mut self.stream).poll_read(cx, buffer);
            }
        }
        self.client.note_read(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = self.stream.poll_post(cx, parts);
        if result.is_ready() {
            self.client.advance();
        }
        self.note_room(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.client.is_only_waiting() && self.unread.is_empty() {
            self.look_for_departure(cx)?;
        }
        let result = Pin::new(&mut self.stream).poll_flush(cx);
        self.note_room(result)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = Pin::new(&mut self.stream).poll_shutdown(cx);
        self.note_room(result)
    }
}
