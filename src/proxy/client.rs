//! One client connection: what its requests share, and its socket, which reports what the connection is waiting for.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::batch::Pieces;
use super::upstream::Tunnel;
use super::worker::Worker;
use crate::limiter::Ticket;
use crate::net::Stream;

/// Up to here, copying the parts of a write together costs less than `writev`.
const JOINED_WRITE: usize = 4096;
const LONGEST_KEPT_HEAD: usize = 64 * 1024;
const KEPT_HEAD_CAPACITY: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// Waiting for the first request, or for the rest of a request's head.
    Head,
    Idle,
    /// A request is being handled, under its own timeouts.
    Serving,
    /// The client is not taking what we have for it.
    Blocked,
    Tunnel,
}

pub(super) struct Client {
    pub worker: Rc<Worker>,
    pub peer: IpAddr,
    pub peer_text: String,
    pub over_unix_socket: bool,
    pub over_tls: bool,
    pub http2: Cell<bool>,
    pub pieces: Pieces,
    /// The last request had a body, which may still be on its way.
    pub may_be_sending: Cell<bool>,
    /// The last response's only end is the connection's.
    pub ends_by_closing: Cell<bool>,
    /// Set by a 101 response, and taken once hyper has written it.
    pub upgrade: Cell<Option<Box<(Tunnel, Ticket)>>>,
    pub tunnelling: Cell<bool>,
    /// Goes up whenever the connection gets somewhere.
    pub progress: Cell<u64>,
    /// Every [`InFlight`], and those of them that stand for a request's body.
    requests: Cell<u32>,
    bodies: Cell<u32>,
    blocked_responses: Cell<u32>,
    socket_full: Cell<bool>,
    /// The bytes read since the last request ended.
    head: RefCell<Vec<u8>>,
}

impl Client {
    pub fn new(worker: Rc<Worker>, peer: IpAddr, over_unix_socket: bool, over_tls: bool) -> Rc<Self> {
        let (http2, pieces, may_be_sending, ends_by_closing, upgrade, tunnelling, progress) = Default::default();
        let (requests, bodies, blocked_responses, socket_full, head) = Default::default();
        Rc::new(Self {
            worker,
            peer,
            peer_text: peer.to_string(),
            over_unix_socket,
            over_tls,
            http2,
            pieces,
            may_be_sending,
            ends_by_closing,
            upgrade,
            tunnelling,
            progress,
            requests,
            bodies,
            blocked_responses,
            socket_full,
            head,
        })
    }

    #[inline]
    pub fn phase(&self) -> Phase {
        if self.tunnelling.get() {
            Phase::Tunnel
        } else if self.socket_full.get() || self.blocked_responses.get() > 0 {
            Phase::Blocked
        } else if self.requests.get() > 0 {
            Phase::Serving
        } else if self.progress.get() == 0 || (!self.http2.get() && !self.head.borrow().trim_ascii_start().is_empty()) {
            Phase::Head
        } else {
            Phase::Idle
        }
    }

    /// Whether the request's head, as it was sent, had a `Content-Length`. hyper drops one that comes beside
    /// `Transfer-Encoding`, and such a request must be refused.
    pub fn sent_content_length(&self) -> bool {
        let head = self.head.borrow();
        let mut lines =
            head.trim_ascii_start().split(|&byte| byte == b'\n').take_while(|line| !line.trim_ascii().is_empty());
        lines.any(|line| line.get(..15).is_some_and(|start| start.eq_ignore_ascii_case(b"content-length:")))
    }

    #[inline]
    fn advance(&self) {
        self.progress.set(self.progress.get() + 1);
    }
}

/// Keeps a connection from counting as idle, from a request's head to the end of its response.
pub(super) struct InFlight {
    pub client: Rc<Client>,
    blocked: bool,
    is_body: bool,
}

impl InFlight {
    #[inline]
    pub fn new(client: Rc<Client>) -> Self {
        client.requests.set(client.requests.get() + 1);
        client.advance();
        Self { client, blocked: false, is_body: false }
    }

    /// A request's body can outlast its response.
    pub fn for_body(client: Rc<Client>) -> Self {
        client.bodies.update(|bodies| bodies + 1);
        let mut in_flight = Self::new(client);
        in_flight.is_body = true;
        in_flight
    }

    /// An HTTP/2 client can hold up a response by flow control, while its socket has room.
    #[inline]
    pub fn set_blocked(&mut self, blocked: bool) {
        let count = &self.client.blocked_responses;
        count.set(count.get() + u32::from(blocked) - u32::from(self.blocked));
        self.blocked = blocked;
    }
}

impl Drop for InFlight {
    #[inline]
    fn drop(&mut self) {
        self.set_blocked(false);
        self.client.bodies.update(|bodies| bodies - u32::from(self.is_body));
        self.client.requests.set(self.client.requests.get() - 1);
        if self.client.http2.get() && self.client.requests.get() == 0 {
            return self.client.pieces.clear();
        }
        let mut head = self.client.head.borrow_mut();
        head.clear();
        head.shrink_to(KEPT_HEAD_CAPACITY);
    }
}

pub(super) struct Socket {
    pub stream: Stream,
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
    fn note_write(&self, result: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        self.client.socket_full.set(result.is_pending());
        if result.is_ready() {
            self.client.advance();
        }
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
        let client = &self.client;
        if client.tunnelling.get() {
            client.advance();
        } else if client.requests.get() == 0 && !client.http2.get() {
            let mut head = client.head.borrow_mut();
            if head.len() < LONGEST_KEPT_HEAD {
                head.extend_from_slice(&buffer.filled()[before..]);
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    #[inline]
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let result = Pin::new(&mut self.stream).poll_write(cx, bytes);
        self.note_write(result)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, client, .. } = &mut *self;
        let result = if parts.iter().map(|part| part.len()).sum::<usize>() <= JOINED_WRITE {
            let mut joined = client.worker.outgoing.borrow_mut();
            joined.clear();
            parts.iter().for_each(|part| joined.extend_from_slice(part));
            Pin::new(stream).poll_write(cx, &joined)
        } else {
            Pin::new(stream).poll_write_vectored(cx, parts)
        };
        self.note_write(result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.client.requests.get() > self.client.bodies.get() && self.unread.is_empty() && !self.client.http2.get() {
            self.look_for_departure(cx)?;
        }
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
