//! The bound on requests and takes that wait, and each address's share of it. All takes count as one address.

use std::collections::hash_map::Entry;
use std::net::IpAddr;

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::throttle::Throttle;
use crate::keyspace::{Keyspace, Origin};

const MOST_WAITERS: usize = 40_000;
const MOST_FOR_ONE_ADDRESS: usize = MOST_WAITERS / 4;

#[derive(Default)]
pub(super) struct Waiters {
    counts: Mutex<Counts>,
    reports: Throttle,
}

#[derive(Default)]
struct Counts {
    total: usize,
    by_origin: AHashMap<Option<Origin>, usize>,
}

pub(super) struct WaitPermit<'a> {
    waiters: &'a Waiters,
    origin: Option<Origin>,
    since: Instant,
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.counts.lock().total == 0
    }

    pub fn permit(&self, keyspace: &Keyspace, ip: Option<IpAddr>) -> Option<WaitPermit<'_>> {
        let origin = ip.map(|ip| keyspace.origin(ip));
        let mut counts = self.counts.lock();
        if counts.total < MOST_WAITERS && counts.by_origin.get(&origin).is_none_or(|own| *own < MOST_FOR_ONE_ADDRESS) {
            counts.total += 1;
            *counts.by_origin.entry(origin).or_default() += 1;
            metrics::gauge!("weirgate_waiting").set(counts.total as f64);
            return Some(WaitPermit { waiters: self, origin, since: Instant::now() });
        }
        metrics::counter!("weirgate_waiters_refused_total").increment(1);
        if self.reports.is_due(keyspace.clock().now()) {
            let address = ip.map(tracing::field::display);
            tracing::warn!(address, waiting = counts.total, "too many requests are held by max_wait: refusing more");
        }
        None
    }
}

impl Drop for WaitPermit<'_> {
    fn drop(&mut self) {
        metrics::histogram!("weirgate_wait_duration_seconds").record(self.since.elapsed());
        let mut counts = self.waiters.counts.lock();
        counts.total -= 1;
        metrics::gauge!("weirgate_waiting").set(counts.total as f64);
        match counts.by_origin.entry(self.origin) {
            Entry::Occupied(own) if *own.get() == 1 => _ = own.remove(),
            own => *own.or_default() -= 1,
        }
    }
}
