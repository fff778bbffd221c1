//! What an exchange with the upstream yields, and how long it may take.

use std::time::Duration;

use http::Response;
use tokio::time::Instant;

use super::permits::Permit;
use crate::config::Timeouts;
use crate::proxy::body::Content;
use crate::proxy::burst::BurstStream;

pub struct Answer {
    pub response: Response<Content>,
    /// When its head was read.
    pub at: Instant,
    pub tunnel: Option<Tunnel>,
}

/// The upstream's side of a connection that has switched protocols.
pub struct Tunnel {
    pub stream: BurstStream,
    _permit: Permit,
}

impl Tunnel {
    pub(super) fn new(stream: BurstStream, mut permit: Permit) -> Self {
        // Loopback is often a proxy that speaks for everyone, and a tunnel may last for days.
        if permit.holder().is_some_and(|address| address.is_loopback()) {
            permit.leave_share();
        }
        Self { stream, _permit: permit }
    }
}

/// A body of unknown length may be a stream of events, which is quiet for as long as nothing happens.
pub fn patience_for_body(timeouts: &Timeouts, length: Option<u64>) -> Duration {
    if length.is_some() { timeouts.response } else { timeouts.stream }.duration()
}
