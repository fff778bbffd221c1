//! Joining an HTTP/2 connection's frames into few writes.
//!
//! hyper writes and flushes each 16 KiB frame by itself, and a system call for each would double the cost of a large
//! body.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem::take;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use smallvec::SmallVec;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::resets::Resets;
use super::socket::Socket;

const BATCH: usize = 512 * 1024;
const MOST_PARTS: usize = 128;
/// Anything shorter is cheaper to copy than to share.
const SHARED_PIECE: usize = 4096;
const MOST_SHARED: usize = 16;

/// The large pieces of bodies that hyper has been given. It shows them to the socket only as borrowed slices, which
/// would have to be copied into a batch; with the piece at hand, a slice can be kept as it is.
#[derive(Default)]
pub(super) struct Pieces(RefCell<VecDeque<Bytes>>);

impl Pieces {
    pub fn remember(&self, piece: &Bytes) {
        let mut pieces = self.0.borrow_mut();
        if piece.len() >= SHARED_PIECE {
            // Those of a stream that was reset are never asked for.
            if pieces.len() == MOST_SHARED {
                pieces.pop_front();
            }
            pieces.push_back(piece.clone());
        }
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }

    fn share(&self, slice: &[u8]) -> Option<Bytes> {
        let (mut pieces, wanted) = (self.0.borrow_mut(), slice.as_ptr_range());
        let holds = |piece: &Bytes| piece.as_ptr() <= wanted.start && wanted.end <= piece.as_ptr_range().end;
        let at = pieces.iter().position(holds).filter(|_| !slice.is_empty())?;
        let shared = pieces[at].slice_ref(slice);
        if wanted.end == pieces[at].as_ptr_range().end {
            pieces.remove(at);
        }
        Some(shared)
    }
}

/// Flushing it does nothing: whoever polls the connection must call [`Self::poll_send`] afterwards.
#[derive(Clone)]
pub(super) struct Batched(Rc<RefCell<Batch>>);

struct Batch {
    socket: Socket,
    pieces: Rc<Pieces>,
    resets: Resets,
    parts: VecDeque<Bytes>,
    /// What was copied since the last part. It is the worker's, borrowed, so that an idle connection has none.
    copied: BytesMut,
    length: usize,
}

impl Batch {
    fn end_copied_part(&mut self) {
        if !self.copied.is_empty() {
            self.parts.push_back(self.copied.split().freeze());
        }
    }
}

impl Batched {
    pub fn new(socket: Socket, pieces: Rc<Pieces>) -> Self {
        Self(Rc::new(RefCell::new(Batch {
            socket,
            pieces,
            resets: Resets::default(),
            parts: VecDeque::new(),
            copied: BytesMut::new(),
            length: 0,
        })))
    }

    pub fn poll_send(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let batch = &mut *self.0.borrow_mut();
        batch.end_copied_part();
        if batch.copied.capacity() > 0 {
            batch.socket.client.worker.spare_batch.set(take(&mut batch.copied));
        }
        while batch.length > 0 {
            let slices: SmallVec<[_; 8]> = batch.parts.iter().take(MOST_PARTS).map(|part| IoSlice::new(part)).collect();
            let mut sent = ready!(Pin::new(&mut batch.socket).poll_write_vectored(cx, &slices))?;
            drop(slices);
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            batch.length -= sent;
            while let Some(part) = batch.parts.pop_front_if(|part| part.len() <= sent) {
                sent -= part.len();
            }
            batch.parts.iter_mut().take(1).for_each(|part| part.advance(sent));
        }
        Pin::new(&mut batch.socket).poll_flush(cx)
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
        if self.0.borrow().length >= BATCH {
            ready!(self.poll_send(cx))?;
        }
        let batch = &mut *self.0.borrow_mut();
        if batch.copied.capacity() == 0 {
            batch.copied = batch.socket.client.worker.spare_batch.take();
            batch.copied.reserve(SHARED_PIECE);
        }
        for part in parts {
            for _ in 0..batch.resets.count(part) {
                let client = &batch.socket.client;
                client.worker.meters.malformed_request("syntax", &"HTTP/2 protocol error", client.peer);
            }
            match batch.pieces.share(part) {
                Some(shared) => {
                    batch.end_copied_part();
                    batch.parts.push_back(shared);
                }
                None => batch.copied.extend_from_slice(part),
            }
        }
        let added = parts.iter().map(|part| part.len()).sum();
        batch.length += added;
        Poll::Ready(Ok(added))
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
