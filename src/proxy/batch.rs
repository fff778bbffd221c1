//! Joining an HTTP/2 connection's frames into few writes.
//!
//! hyper writes and flushes each 16 KiB frame by itself, and a system call for each costs far more than a copy.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::client::Socket;

/// Small enough for the copy to stay in the processor's cache.
pub(super) const BATCH: usize = 128 * 1024;

/// Flushing it does nothing: whoever polls the connection must call [`Self::poll_send`] afterwards.
#[derive(Clone)]
pub(super) struct Batched(Rc<RefCell<Batch>>);

struct Batch {
    socket: Socket,
    /// Borrowed from the worker while it holds anything, so that an idle connection has none.
    bytes: Vec<u8>,
    sent: usize,
}

impl Batched {
    pub fn new(socket: Socket) -> Self {
        Self(Rc::new(RefCell::new(Batch { socket, bytes: Vec::new(), sent: 0 })))
    }

    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Batch { socket, bytes, sent } = &mut *self.0.borrow_mut();
        while *sent < bytes.len() {
            match ready!(Pin::new(&mut *socket).poll_write(cx, &bytes[*sent..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => *sent += count,
            }
        }
        if std::mem::take(sent) > 0 {
            bytes.clear();
            socket.client.worker.outgoing.replace(std::mem::take(bytes));
        }
        Pin::new(socket).poll_flush(cx)
    }
}

impl AsyncRead for Batched {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.borrow_mut().socket).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Batched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.0.borrow().bytes.len() >= BATCH {
            ready!(self.poll_send(cx))?;
        }
        let Batch { socket, bytes, .. } = &mut *self.0.borrow_mut();
        if bytes.is_empty() {
            *bytes = socket.client.worker.outgoing.take();
            bytes.clear();
        }
        let before = bytes.len();
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        Poll::Ready(Ok(bytes.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.0.borrow_mut().socket).poll_shutdown(cx)
    }
}
