//! How much memory the keys that each address started take, so that one address cannot fill it.
//!
//! A key is counted at the least that it can be merged down to. An address may hold seven times what is still free by
//! that measure: one alone gets seven eighths, and the more there are, the less each gets.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SHARE_OF_FREE: usize = 7;
/// What any address may hold, however little is free: about 64 logs.
const SMALLEST_SHARE: usize = 10 << 10;
/// The usual allocation to one IPv6 site.
const IPV6_PREFIX: u32 = 48;
const COUNTERS: usize = 1 << 14;

/// A hash of the IPv4 address, or the IPv6 network, that started a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin(NonZeroU32);

impl Origin {
    pub(super) fn of(ip: IpAddr, hasher: &ahash::RandomState) -> Self {
        let hash = match ip {
            IpAddr::V4(ip) => hasher.hash_one(ip),
            IpAddr::V6(ip) => hasher.hash_one(ip.to_bits() >> (128 - IPV6_PREFIX)),
        };
        Self(NonZeroU32::new(hash as u32).unwrap_or(NonZeroU32::MIN))
    }

    /// Origins share counters, as in a count-min sketch: each adds to two, and the smaller is believed.
    fn counters(self) -> [usize; 2] {
        [self.0.get(), self.0.get() >> 16].map(|bits| bits as usize % COUNTERS)
    }
}

pub(super) struct Origins {
    total: AtomicUsize,
    counters: Box<[AtomicUsize]>,
}

impl Default for Origins {
    fn default() -> Self {
        Self { total: AtomicUsize::new(0), counters: (0..COUNTERS).map(|_| AtomicUsize::new(0)).collect() }
    }
}

impl Origins {
    /// `None` for a key that no request started. `bytes` is negative for a key that goes.
    pub fn add(&self, origin: Option<Origin>, bytes: isize) {
        self.total.fetch_add(bytes as usize, Relaxed);
        for counter in origin.iter().flat_map(|origin| origin.counters()) {
            self.counters[counter].fetch_add(bytes as usize, Relaxed);
        }
    }

    /// `room` is the memory for all keys together.
    pub fn is_within_share(&self, origin: Origin, room: usize) -> bool {
        let [first, second] = origin.counters().map(|counter| self.counters[counter].load(Relaxed));
        let free = room.saturating_sub(self.total.load(Relaxed));
        first.min(second) < free.saturating_mul(SHARE_OF_FREE).max(SMALLEST_SHARE)
    }
}
