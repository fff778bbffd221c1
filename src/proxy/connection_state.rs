//! What a client's connection is doing, which decides its timeout. Its socket, requests and bodies all report here.

use std::cell::RefCell;
use std::rc::Rc;

const LONGEST_KEPT_HEAD: usize = 64 * 1024;
/// A busy connection keeps room for this much.
const USUAL_HEAD: usize = 512;

#[derive(Default)]
pub(super) struct ConnectionState(RefCell<State>);

#[derive(Default)]
struct State {
    protocol: Protocol,
    /// Requests whose response has not ended.
    requests: u32,
    /// Request bodies that are still being read, which can outlast their response.
    bodies: u32,
    socket_is_full: bool,
    /// Counts the events that restart a timeout.
    progress: u64,
}

impl State {
    fn is_serving(&self) -> bool {
        self.requests > 0 || self.bodies > 0
    }

    fn count_of(&mut self, part: Part) -> &mut u32 {
        match part {
            Part::Request => &mut self.requests,
            Part::Body => &mut self.bodies,
        }
    }
}

/// Every connection starts as `Http1`, and changes at most once.
enum Protocol {
    Http1(Http1),
    Http2,
    Tunnel,
}

impl Default for Protocol {
    fn default() -> Self {
        Self::Http1(Http1::default())
    }
}

#[derive(Default)]
struct Http1 {
    /// The bytes read since the last request ended, until the next one begins.
    head: Vec<u8>,
    request_had_body: bool,
    close_would_end_response: bool,
}

/// What a connection waits for.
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

impl ConnectionState {
    pub fn status(&self) -> Status {
        let state = self.0.borrow();
        let phase = match &state.protocol {
            Protocol::Tunnel => Phase::Tunnel,
            _ if state.socket_is_full => Phase::Blocked,
            _ if state.is_serving() => Phase::Serving,
            Protocol::Http1(http1) if self.is_new() || !http1.head.trim_ascii_start().is_empty() => Phase::Head,
            Protocol::Http1(_) | Protocol::Http2 => Phase::Idle,
        };
        Status { phase, progress: state.progress }
    }

    /// Whether it has had neither a request nor a response.
    pub fn is_new(&self) -> bool {
        self.0.borrow().progress == 0
    }

    pub fn become_http2(&self) {
        self.0.borrow_mut().protocol = Protocol::Http2;
    }

    pub fn become_tunnel(&self) {
        self.0.borrow_mut().protocol = Protocol::Tunnel;
    }

    /// The connection does not count as idle while the guard lives.
    pub fn in_flight(self: &Rc<Self>, part: Part) -> InFlight {
        let mut state = self.0.borrow_mut();
        *state.count_of(part) += 1;
        state.progress += 1;
        InFlight { connection: self.clone(), part }
    }

    /// Whether the request's head, as it was sent, had a `Content-Length`. hyper drops one that comes beside
    /// `Transfer-Encoding`, and such a request must be refused. Ask before [`Self::begin_request`].
    pub fn sent_content_length(&self) -> bool {
        self.with_http1(|http1| {
            let lines = http1.head.trim_ascii_start().split(|&byte| byte == b'\n');
            lines
                .take_while(|line| !line.trim_ascii().is_empty())
                .any(|line| line.get(..15).is_some_and(|start| start.eq_ignore_ascii_case(b"content-length:")))
        })
    }

    pub fn begin_request(&self, has_body: bool) {
        self.with_http1(|http1| {
            http1.head.clear();
            http1.head.shrink_to(USUAL_HEAD);
            http1.request_had_body = has_body;
            http1.close_would_end_response = false;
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

    /// True during a response that has neither a length nor chunks. The client would take a clean close for its end.
    pub fn close_would_end_response(&self) -> bool {
        self.with_http1(|http1| http1.close_would_end_response)
    }

    pub fn set_close_would_end_response(&self, would_end: bool) {
        self.with_http1(|http1| http1.close_would_end_response = would_end);
    }

    pub fn awaits_http1_response(&self) -> bool {
        let state = self.0.borrow();
        state.requests > 0 && matches!(state.protocol, Protocol::Http1(_))
    }

    pub fn on_read(&self, bytes: &[u8]) {
        let state = &mut *self.0.borrow_mut();
        let is_serving = state.is_serving();
        match &mut state.protocol {
            Protocol::Tunnel => state.progress += 1,
            Protocol::Http1(http1) if !is_serving && http1.head.len() < LONGEST_KEPT_HEAD => {
                http1.head.extend_from_slice(bytes);
            }
            Protocol::Http1(_) | Protocol::Http2 => {}
        }
    }

    /// In HTTP/2 a write may be only the answer to a PING, which must not keep an idle connection open.
    pub fn on_write(&self) {
        let mut state = self.0.borrow_mut();
        if state.socket_is_full || !matches!(state.protocol, Protocol::Http2) {
            state.progress += 1;
        }
    }

    pub fn set_socket_full(&self, is_full: bool) {
        self.0.borrow_mut().socket_is_full = is_full;
    }

    /// In any other protocol it does nothing, and gives the default.
    fn with_http1<T: Default>(&self, action: impl FnOnce(&mut Http1) -> T) -> T {
        match &mut self.0.borrow_mut().protocol {
            Protocol::Http1(http1) => action(http1),
            Protocol::Http2 | Protocol::Tunnel => T::default(),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Part {
    /// From a request's head to the end of its response.
    Request,
    Body,
}

pub(super) struct InFlight {
    pub connection: Rc<ConnectionState>,
    part: Part,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        *self.connection.0.borrow_mut().count_of(self.part) -= 1;
    }
}
