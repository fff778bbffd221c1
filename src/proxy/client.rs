//! What the requests of one client connection share, and what the connection is waiting for.

use std::cell::{Cell, RefCell};
use std::mem::take;
use std::net::IpAddr;
use std::rc::Rc;

use super::spare;
use super::upstream::{Logins, Tunnel};
use super::worker::Worker;
use crate::limiter::Ticket;

const LONGEST_KEPT_HEAD: usize = 64 * 1024;

pub(super) struct Client {
    pub worker: Rc<Worker>,
    pub peer: IpAddr,
    pub peer_text: String,
    pub over_unix_socket: bool,
    pub over_tls: bool,
    pub logins: Logins,
    state: RefCell<State>,
    activity: Cell<Activity>,
}

/// Every connection starts as `Http1`, and changes at most once.
enum State {
    Http1(Http1),
    Http2,
    Tunnel,
}

#[derive(Default)]
struct Http1 {
    /// The bytes read since the last request ended, until the next has been inspected.
    head: Vec<u8>,
    request_had_body: bool,
    response_end: ResponseEnd,
}

/// What the latest HTTP/1 response needs of its connection.
#[derive(Default)]
pub(super) enum ResponseEnd {
    /// Nothing: it is complete, or its framing shows whether it is.
    #[default]
    Framed,
    /// It has no framing and is not complete, so a clean close would pass for its end.
    Unframed,
    /// It is a 101, and the connection becomes a tunnel.
    Upgrade(Box<Upgrade>),
}

pub(super) struct Upgrade {
    pub upstream: Tunnel,
    /// Holds the request's slots while the tunnel lasts.
    pub _ticket: Ticket,
}

#[derive(Clone, Copy, Default)]
struct Activity {
    /// Requests whose response has not ended.
    requests: u32,
    /// Request bodies that are still being read, which can outlast their response.
    bodies: u32,
    socket_is_full: bool,
    progress: u64,
}

impl Activity {
    fn is_serving(self) -> bool {
        self.requests > 0 || self.bodies > 0
    }
}

/// What a connection waits for, which decides its timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The first request, or the rest of a request's head.
    Head,
    Idle,
    /// A request is being handled, under its own timeouts.
    Serving,
    /// The client is not reading its socket.
    Blocked,
    Tunnel,
}

/// A timeout runs for as long as this stays the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Status {
    pub phase: Phase,
    progress: u64,
}

impl Client {
    pub fn new(worker: Rc<Worker>, peer: IpAddr, over_unix_socket: bool, over_tls: bool) -> Rc<Self> {
        Rc::new(Self {
            worker,
            peer,
            peer_text: peer.to_string(),
            over_unix_socket,
            over_tls,
            logins: Logins::default(),
            state: RefCell::new(State::Http1(Http1::default())),
            activity: Cell::default(),
        })
    }

    pub fn status(&self) -> Status {
        let activity = self.activity.get();
        let phase = match &*self.state.borrow() {
            State::Tunnel => Phase::Tunnel,
            _ if activity.socket_is_full => Phase::Blocked,
            _ if activity.is_serving() => Phase::Serving,
            State::Http1(http1) if self.is_new() || !http1.head.trim_ascii_start().is_empty() => Phase::Head,
            State::Http1(_) | State::Http2 => Phase::Idle,
        };
        Status { phase, progress: activity.progress }
    }

    /// Whether it has had neither a request nor an answer.
    pub fn is_new(&self) -> bool {
        self.activity.get().progress == 0
    }

    pub fn become_http2(&self) {
        self.state.replace(State::Http2);
    }

    pub fn become_tunnel(&self) {
        self.state.replace(State::Tunnel);
    }

    /// Whether the request's head, as it was sent, had a `Content-Length`. hyper drops one that comes beside
    /// `Transfer-Encoding`, and such a request must be refused.
    pub fn sent_content_length(&self) -> bool {
        self.with_http1(|http1| {
            let lines = http1.head.trim_ascii_start().split(|&byte| byte == b'\n');
            lines
                .take_while(|line| !line.trim_ascii().is_empty())
                .any(|line| line.get(..15).is_some_and(|start| start.eq_ignore_ascii_case(b"content-length:")))
        })
    }

    /// The head has been inspected, and is no longer kept.
    pub fn begin_request(&self, has_body: bool) {
        self.with_http1(|http1| {
            spare::consume(&mut http1.head, usize::MAX);
            http1.request_had_body = has_body;
            http1.response_end = ResponseEnd::Framed;
        });
    }

    /// The last exchange is over in both directions, so nothing of it need be kept.
    pub fn forget_request(&self) {
        self.with_http1(|http1| *http1 = Http1::default());
    }

    /// Whether the last HTTP/1 request had a body, which may still be on its way.
    pub fn may_be_sending(&self) -> bool {
        self.with_http1(|http1| http1.request_had_body)
    }

    pub fn set_response_end(&self, end: ResponseEnd) {
        self.with_http1(|http1| http1.response_end = end);
    }

    pub fn take_response_end(&self) -> ResponseEnd {
        self.with_http1(|http1| take(&mut http1.response_end))
    }

    pub fn awaits_http1_response(&self) -> bool {
        self.activity.get().requests > 0 && matches!(*self.state.borrow(), State::Http1(_))
    }

    pub fn note_read(&self, bytes: &[u8]) {
        match &mut *self.state.borrow_mut() {
            State::Tunnel => self.update(|activity| activity.progress += 1),
            State::Http1(http1) if !self.activity.get().is_serving() && http1.head.len() < LONGEST_KEPT_HEAD => {
                spare::append(&mut http1.head, bytes);
            }
            State::Http1(_) | State::Http2 => {}
        }
    }

    /// In HTTP/2 a write may be only the answer to a PING, which must not keep an idle connection open.
    pub fn note_written(&self) {
        if self.activity.get().socket_is_full || !matches!(*self.state.borrow(), State::Http2) {
            self.update(|activity| activity.progress += 1);
        }
    }

    pub fn note_socket_full(&self, is_full: bool) {
        self.update(|activity| activity.socket_is_full = is_full);
    }

    fn update(&self, change: impl FnOnce(&mut Activity)) {
        let mut activity = self.activity.get();
        change(&mut activity);
        self.activity.set(activity);
    }

    /// In any other state it does nothing, and gives the default.
    fn with_http1<T: Default>(&self, action: impl FnOnce(&mut Http1) -> T) -> T {
        match &mut *self.state.borrow_mut() {
            State::Http1(http1) => action(http1),
            State::Http2 | State::Tunnel => T::default(),
        }
    }
}

/// Keeps a connection from counting as idle.
pub(super) struct InFlight {
    pub client: Rc<Client>,
    part: Part,
}

#[derive(Clone, Copy)]
enum Part {
    Request,
    Body,
}

impl Part {
    fn count(self, activity: &mut Activity) -> &mut u32 {
        match self {
            Self::Request => &mut activity.requests,
            Self::Body => &mut activity.bodies,
        }
    }
}

impl InFlight {
    /// From a request's head to the end of its response.
    pub fn new(client: Rc<Client>) -> Self {
        Self::of(Part::Request, client)
    }

    pub fn for_body(client: Rc<Client>) -> Self {
        Self::of(Part::Body, client)
    }

    fn of(part: Part, client: Rc<Client>) -> Self {
        client.update(|activity| {
            *part.count(activity) += 1;
            activity.progress += 1;
        });
        Self { client, part }
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.client.update(|activity| *self.part.count(activity) -= 1);
    }
}
