//! What this replica owes the store.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::op::Op;
use crate::zset::Millis;

/// Corrections beyond these are dropped. Their entries then stay until they leave the window.
const MOST_DEFERRED: usize = 50_000;
const NOTHING: Millis = Millis::MAX;

pub(super) struct Debts {
    /// Own entries from this time on may be missing from the store.
    missing_since: AtomicU64,
    /// The same, for those that are being added back.
    repaying_since: AtomicU64,
    /// Whether a copy of own entries is on its way. It could undo a correction that overtakes it.
    copying: AtomicBool,
    /// Each with the time until which it must be repeated, because the call that it undoes could still run.
    deferred: Mutex<Vec<(Op, Millis)>>,
}

impl Default for Debts {
    fn default() -> Self {
        let (copying, deferred) = Default::default();
        Self { missing_since: NOTHING.into(), repaying_since: NOTHING.into(), copying, deferred }
    }
}

impl Debts {
    /// Call it after the entries are recorded.
    pub fn owe_since(&self, time: Millis) {
        self.missing_since.fetch_min(time, SeqCst);
    }

    #[inline]
    pub fn owes_entries(&self) -> bool {
        self.missing_since.load(SeqCst) != NOTHING || self.repaying_since.load(SeqCst) != NOTHING
    }

    /// The time from which to add entries back. It stays owed until [`Self::repaid`].
    pub fn start_repaying(&self) -> Option<Millis> {
        // In two steps, so that `owes_entries` is never false in between.
        self.repaying_since.fetch_min(self.missing_since.load(SeqCst), SeqCst);
        self.repaying_since.fetch_min(self.missing_since.swap(NOTHING, SeqCst), SeqCst);
        Some(self.repaying_since.load(SeqCst)).filter(|since| *since != NOTHING)
    }

    pub fn repaid(&self) {
        self.repaying_since.store(NOTHING, SeqCst);
    }

    pub fn set_copying(&self, copying: bool) {
        self.copying.store(copying, SeqCst);
    }

    pub fn is_copying(&self) -> bool {
        self.copying.load(SeqCst)
    }

    pub fn defer(&self, op: Op, repeat_until: Millis) {
        let mut deferred = self.deferred.lock();
        if deferred.len() < MOST_DEFERRED {
            deferred.push((op, repeat_until));
        } else {
            metrics::counter!("weirgate_store_dropped_corrections_total").increment(1);
        }
    }

    pub fn take_deferred(&self) -> Vec<(Op, Millis)> {
        std::mem::take(&mut self.deferred.lock())
    }

    /// They keep their place before those deferred since.
    pub fn put_back(&self, earlier: Vec<(Op, Millis)>) {
        self.deferred.lock().splice(..0, earlier);
    }
}
