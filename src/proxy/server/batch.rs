//! Joining an HTTP/2 connection's frames into few writes.
//!
//! hyper writes and flushes each 16 KiB frame by itself. A system call for each costs 59% more CPU on the benchmark's
//! row `http2-10MiB`, and a new buffer for each batch 6% to 12% more.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::mem::take;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::resets::Resets;
use super::socket::Socket;
use crate::proxy::meters;

const LARGEST_BATCH: usize = 512 * 1024;

thread_local! {
    /// A connection takes this buffer to write and gives it back once it is sent, so an idle one has none.
    static FREE_BUFFER: Cell<BytesMut> = Cell::default();
}

/// Flushing it does nothing: whoever polls the connection must call [`Self::poll_send`] afterwards.
#[derive(Clone)]
pub(super) struct Batched(Rc<RefCell<Batch>>);

struct Batch {
    socket: Socket,
    resets: Resets,
    unsent: BytesMut,
}

impl Batched {
    pub fn new(socket: Socket) -> Self {
        Self(Rc::new(RefCell::new(Batch { socket, resets: Resets::default(), unsent: BytesMut::new() })))
    }

    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Batch { socket, unsent, .. } = &mut *self.0.borrow_mut();
        while !unsent.is_empty() {
            match ready!(Pin::new(&mut *socket).poll_write(cx, unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent if sent == unsent.len() => FREE_BUFFER.set(take(unsent)),
                sent => unsent.advance(sent),
            }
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
        if self.0.borrow().unsent.len() >= LARGEST_BATCH {
            ready!(self.poll_send(cx))?;
        }
        let Batch { socket, resets, unsent } = &mut *self.0.borrow_mut();
        if unsent.capacity() == 0 {
            *unsent = FREE_BUFFER.take();
            unsent.clear();
        }
        for part in parts {
            for _ in 0..resets.count(part) {
                meters::report_malformed_request("syntax", &"HTTP/2 protocol error", socket.client.peer);
            }
            unsent.extend_from_slice(part);
        }
        Poll::Ready(Ok(parts.iter().map(|part| part.len()).sum()))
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
