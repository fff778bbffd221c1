//! What the requests of one client connection share.

use std::cell::Cell;
use std::net::IpAddr;
use std::rc::Rc;

use super::connection_state::ConnectionState;
use super::upstream::{Logins, Tunnel};
use super::worker::Worker;
use crate::limiter::Ticket;
use crate::net::Peer;

pub(super) struct Client {
    pub worker: Rc<Worker>,
    pub peer: IpAddr,
    pub peer_text: String,
    pub over_unix_socket: bool,
    pub over_tls: bool,
    pub logins: Logins,
    pub state: Rc<ConnectionState>,
    /// Left here by a request that got a 101, for the connection to take once that response is written.
    pub upgrade: Cell<Option<Box<Upgrade>>>,
}

pub(super) struct Upgrade {
    pub upstream: Tunnel,
    /// Holds the request's slots while the tunnel lasts.
    pub _ticket: Ticket,
}

impl Client {
    pub fn new(worker: Rc<Worker>, peer: Peer, over_tls: bool) -> Rc<Self> {
        Rc::new(Self {
            worker,
            peer: peer.ip(),
            peer_text: peer.ip().to_string(),
            over_unix_socket: peer == Peer::Unix,
            over_tls,
            logins: Logins::default(),
            state: Rc::default(),
            upgrade: Cell::default(),
        })
    }
}
