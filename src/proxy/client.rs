//! What the requests of one client connection share, and what the connection is waiting for.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;

use super::batch::Pieces;
use super::burst::BurstStream;
use super::spare;
use super::worker::Worker;
use crate::limiter::Ticket;

const LONGEST_KEPT_HEAD: usize = 64 * 1024;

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
    pub upgrade: Cell<Option<Box<(BurstStream, Ticket)>>>,
    pub tunnelling: Cell<bool>,
    pub socket_full: Cell<bool>,
    /// Goes up whenever the connection gets somewhere.
    pub progress: Cell<u64>,
    /// Every [`InFlight`], and those of them that stand for a request's body.
    requests: Cell<u32>,
    bodies: Cell<u32>,
    blocked_responses: Cell<u32>,
    /// The bytes read since the last request ended, until the next has been inspected.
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
    pub fn forget_head(&self) {
        spare::consume(&mut self.head.borrow_mut(), usize::MAX);
    }

    #[inline]
    pub fn awaits_http1_response(&self) -> bool {
        self.requests.get() > self.bodies.get() && !self.http2.get()
    }

    #[inline]
    pub fn note_read(&self, bytes: &[u8]) {
        if self.tunnelling.get() {
            self.advance();
        } else if self.requests.get() == 0 && !self.http2.get() {
            let mut head = self.head.borrow_mut();
            if head.len() < LONGEST_KEPT_HEAD {
                spare::append(&mut head, bytes);
            }
        }
    }

    #[inline]
    pub fn advance(&self) {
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
            self.client.pieces.clear();
        }
    }
}
