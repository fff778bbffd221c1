//! What an exchange with the upstream yields, and how long it may take.

use std::time::Duration;

use bytes::Bytes;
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
    /// What came in the same read as the 101.
    pub unread: Bytes,
    _permit: Permit,
}

impl Tunnel {
    pub(super) fn new(stream: BurstStream, unread: &[u8], mut permit: Permit) -> Self {
        // Loopback is often a proxy that speaks for everyone, and a tunnel may last for days.
        if permit.holder().is_some_and(|address| address.is_loopback()) {
            permit.leave_share();
        }
        Self { stream, unread: Bytes::copy_from_slice(unread), _permit: permit }
    }
}

/// A body of unknown length may be a stream of events, which is quiet for as long as nothing happens.
pub fn body_timeout(timeouts: &Timeouts, length: Option<u64>) -> Duration {
    if length.is_some() { timeouts.response } else { timeouts.stream }.duration()
}
