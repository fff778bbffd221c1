//! An old process's connection to the one that serves.

use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;

use super::channel::Channel;
use super::messages::Request;
use crate::limiter::{Answer, Call, CallError, Successor};

/// Longer than the other process can pause for an upgrade of its own.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Link {
    /// `None` after a failure, since a late answer would be taken for the next one.
    channel: Mutex<Option<Channel>>,
    /// What a failed call means. It is known once the upgrade is confirmed or undone.
    failure: OnceLock<CallError>,
}

impl Link {
    /// With the new process's end.
    pub(super) fn new() -> io::Result<(Self, UnixStream)> {
        let (ours, theirs) = UnixStream::pair()?;
        let channel = Channel(ours);
        channel.set_timeout(CALL_TIMEOUT)?;
        Ok((Self { channel: Mutex::new(Some(channel)), failure: OnceLock::new() }, theirs))
    }

    pub(super) fn fail_with(&self, failure: CallError) {
        _ = self.failure.set(failure);
    }

    /// Whether the process that served has gone.
    pub fn is_broken(&self) -> bool {
        // Between calls, there is nothing to read but the end.
        let channel = self.channel.try_lock();
        channel.is_some_and(|channel| channel.as_ref().is_none_or(|channel| channel.is_readable(Duration::ZERO)))
    }

    pub(super) fn pass(&self, request: &Request, descriptor: BorrowedFd<'_>) {
        self.exchange(|channel| channel.send(request, &[descriptor]));
    }

    fn exchange<T>(&self, exchange: impl FnOnce(&Channel) -> io::Result<T>) -> Option<T> {
        let mut channel = self.channel.lock();
        let result = exchange(channel.as_ref()?).ok();
        channel.take_if(|_| result.is_none());
        result
    }
}

impl Successor for Link {
    fn call(&self, call: Call) -> Result<Answer, CallError> {
        let answer = self.exchange(|channel| {
            channel.send(&Request::Limiter(call), &[])?;
            channel.receive()
        });
        answer.ok_or_else(|| *self.failure.wait())
    }
}
