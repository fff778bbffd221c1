//! Sharing the questions under way among addresses, so that none can keep the others waiting.

use std::net::IpAddr;
use std::sync::{Arc, Weak};

use ahash::AHashMap;
use ipnet::IpNet;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::budget::site_of;

const MOST_AT_ONCE: usize = 16;
const MOST_AT_ONCE_FOR_ONE: usize = 12;
const MOST_QUEUED: usize = 8192;
const MOST_QUEUED_FOR_ONE: usize = 2048;

pub(super) struct Slots {
    queue: Arc<Semaphore>,
    all: Semaphore,
    /// Refreshes have no address, and count as one.
    by_site: Mutex<AHashMap<Option<IpNet>, Weak<Semaphore>>>,
}

/// A question's place in the queue.
pub(super) struct Place {
    of_site: Arc<Semaphore>,
    _queued: OwnedSemaphorePermit,
}

impl Default for Slots {
    fn default() -> Self {
        Self { queue: Semaphore::new(MOST_QUEUED).into(), all: Semaphore::new(MOST_AT_ONCE), by_site: Mutex::default() }
    }
}

impl Slots {
    /// `None` if the queue is full, or this address's part of it.
    pub fn join(&self, ip: Option<IpAddr>) -> Option<Place> {
        let queued = self.queue.clone().try_acquire_owned().ok()?;
        let mut by_site = self.by_site.lock();
        if by_site.len() > 2 * MOST_QUEUED {
            by_site.retain(|_, slots| slots.strong_count() > 0);
        }
        let entry = by_site.entry(ip.map(site_of)).or_default();
        let of_site = entry.upgrade().unwrap_or_else(|| Semaphore::new(MOST_AT_ONCE_FOR_ONE).into());
        *entry = Arc::downgrade(&of_site);
        (entry.strong_count() <= MOST_QUEUED_FOR_ONE).then_some(Place { of_site, _queued: queued })
    }

    /// Waits for a slot, which is free again when the result is dropped.
    pub async fn take<'a>(&'a self, place: &'a Place) -> impl Sized + use<'a> {
        (place.of_site.acquire().await, self.all.acquire().await)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn one_site_fills_neither_the_queue_nor_the_slots() {
        let slots = Slots::default();
        let of_site = |host| slots.join(Some([0x2001, 0xdb8, 1, host, 0, 0, 0, 1].into()));
        let flood: Vec<_> = (0..10_000).filter_map(of_site).collect();
        let taken: Vec<_> = flood.iter().filter_map(|place| slots.take(place).now_or_never()).collect();
        assert_eq!((flood.len(), taken.len()), (MOST_QUEUED_FOR_ONE, MOST_AT_ONCE_FOR_ONE));
        for other in [None, Some([192, 0, 2, 1].into())] {
            assert!(slots.take(&slots.join(other).unwrap()).now_or_never().is_some());
        }
    }
}
