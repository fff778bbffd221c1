//! Keeps a flood of requests from flooding the log too.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::zset::Millis;

const INTERVAL: Millis = 10_000;

#[derive(Default)]
pub(super) struct Throttle {
    last_interval: AtomicU64,
}

impl Throttle {
    /// True once in each ten seconds.
    pub fn is_due(&self, now: Millis) -> bool {
        let interval = now / INTERVAL + 1;
        self.last_interval.swap(interval, Relaxed) != interval
    }
}
