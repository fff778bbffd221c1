//! How the limit on open files is divided.
//!
//! The system always gives out the lowest free number. Connections to clients and to the upstream may not keep one of
//! the highest numbers, so those are always free for health checks, the admin port, the store and saving. The
//! few numbers just below those are for addresses that hold little, so that one address cannot take the last.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Enough for 1,024 connections to the admin port, 256 to the metrics port and 256 files.
const LARGEST_RESERVE: usize = 1536;
/// Half a mebibyte of the kernel's memory.
const LARGEST_TABLE: usize = 65_536;

static ARE_SHORT: AtomicBool = AtomicBool::new(false);

/// Clients and the upstream draw on the same descriptors, since many idle clients need few upstream connections and
/// each WebSocket needs one. So the counts here are not enough: each such socket must also pass [`Self::check`].
#[derive(Clone, Copy, Debug)]
pub struct Descriptors {
    limit: usize,
}

impl Descriptors {
    /// While descriptors [are short](Self::are_short), an address gets no more connections of a kind than this.
    pub const SHARE_WHEN_SHORT: usize = 8;

    /// Whether the last socket that was checked had one of the last few numbers below the reserve.
    pub fn are_short() -> bool {
        ARE_SHORT.load(Relaxed)
    }

    /// The first call raises the limit as far as the system allows.
    pub fn of_process() -> Self {
        static LIMIT: LazyLock<u64> = LazyLock::new(|| rlimit::increase_nofile_limit(1 << 20).unwrap_or(1024));
        Self { limit: (*LIMIT).min(1 << 30) as usize }
    }

    /// Linux doubles a process's table of descriptors as it fills, and with several threads each doubling stalls a
    /// worker for some 10 ms. Call this before any thread starts, when growing it costs nothing.
    pub fn grow_table(self) {
        let highest = self.limit.min(LARGEST_TABLE) - 1;
        _ = rustix::io::fcntl_dupfd_cloexec(io::stderr(), highest as RawFd);
    }

    /// The default bound on clients' connections.
    pub fn clients(self) -> usize {
        self.limit - self.limit / 4
    }

    /// The default bound on connections to the upstream, for all workers together.
    pub fn upstream(self) -> usize {
        (self.limit - self.reserve()) / 2
    }

    /// The bound on connections to the admin port, out of the reserve.
    pub fn admin(self) -> usize {
        self.reserve() * 2 / 3
    }

    /// The bound on connections to the metrics port, out of the reserve.
    pub fn metrics(self) -> usize {
        self.reserve() / 6
    }

    fn reserve(self) -> usize {
        (self.limit / 8).clamp(12, LARGEST_RESERVE).min(self.limit)
    }

    /// Fails if a new socket for a client or for the upstream is in the reserve. The caller must then close it, so
    /// check an outgoing socket before it connects.
    pub fn check(self, socket: &impl AsFd) -> io::Result<()> {
        let usable = self.limit - self.reserve();
        let number = socket.as_fd().as_raw_fd() as usize;
        ARE_SHORT.store(number + (usable / 16).min(128) >= usable, Relaxed);
        if number < usable {
            return Ok(());
        }
        metrics::counter!("weirgate_descriptors_refused_total").increment(1);
        Err(io::Error::new(io::ErrorKind::QuotaExceeded, "the limit on open files is nearly reached"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_limit_leaves_room_for_the_upstream_and_for_files() {
        for limit in [64, 256, 1024, 20_000, 1 << 20] {
            let shares = Descriptors { limit };
            assert!(shares.clients() + shares.reserve() < limit);
            assert!(shares.metrics() > 0 && shares.admin() + shares.metrics() < shares.reserve());
        }
        let large = Descriptors { limit: 20_000 };
        assert_eq!((large.clients(), large.upstream(), large.admin(), large.metrics()), (15_000, 9232, 1024, 256));
    }
}
