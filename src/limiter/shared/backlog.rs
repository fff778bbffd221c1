//! What the store has missed of this replica's work.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::op::Op;
use crate::zset::Millis;

/// About what a deferred correction takes.
const CORRECTION_BYTES: usize = 512;
const NOTHING: Millis = Millis::MAX;

pub(super) struct Backlog {
    /// Own entries from this time on may be missing from the store. The mirror has them.
    missing_since: AtomicU64,
    /// The same, for those that a resync is adding back.
    resyncing_since: AtomicU64,
    /// The same, for those of a primary of a Cluster that is down. They wait, so that no resync sends them in vain.
    held_back_since: AtomicU64,
    /// Whether a copy of own entries is on its way. It could undo a correction that overtakes it.
    copying: AtomicBool,
    /// Each with the time until which it must be repeated, because the call that it undoes could still run.
    deferred: Mutex<Vec<(Op, Millis)>>,
    /// Corrections beyond these are dropped. Their entries then stay until they leave the window.
    most_deferred: usize,
}

impl Backlog {
    /// Corrections may take a sixteenth as much again as `max_memory`.
    pub fn new(max_memory: usize) -> Self {
        Self {
            missing_since: NOTHING.into(),
            resyncing_since: NOTHING.into(),
            held_back_since: NOTHING.into(),
            copying: false.into(),
            deferred: Mutex::default(),
            most_deferred: (max_memory / 16 / CORRECTION_BYTES).max(1000),
        }
    }

    /// Call it after the entries are in the mirror.
    pub fn add_entries_since(&self, time: Millis) {
        self.missing_since.fetch_min(time, SeqCst);
    }

    pub fn hold_back_entries_since(&self, time: Millis) {
        self.held_back_since.fetch_min(time, SeqCst);
    }

    pub fn release_held_back(&self) {
        self.add_entries_since(self.held_back_since.swap(NOTHING, SeqCst));
    }

    pub fn has_entries(&self) -> bool {
        self.missing_since.load(SeqCst) != NOTHING || self.resyncing_since.load(SeqCst) != NOTHING
    }

    /// The time from which to add entries back. They stay in the backlog until [`Self::finish_resync`].
    pub fn start_resync(&self) -> Option<Millis> {
        // In two steps, so that `has_entries` is never false in between.
        self.resyncing_since.fetch_min(self.missing_since.load(SeqCst), SeqCst);
        self.resyncing_since.fetch_min(self.missing_since.swap(NOTHING, SeqCst), SeqCst);
        Some(self.resyncing_since.load(SeqCst)).filter(|since| *since != NOTHING)
    }

    pub fn finish_resync(&self) {
        self.resyncing_since.store(NOTHING, SeqCst);
    }

    pub fn set_copying(&self, copying: bool) {
        self.copying.store(copying, SeqCst);
    }

    pub fn is_copying(&self) -> bool {
        self.copying.load(SeqCst)
    }

    pub fn defer(&self, op: Op, repeat_until: Millis) {
        if let super::op::Kind::Adds(time) = op.kind {
            return self.add_entries_since(time);
        }
        let mut deferred = self.deferred.lock();
        if deferred.len() < self.most_deferred {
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
        let mut deferred = self.deferred.lock();
        deferred.splice(..0, earlier);
        let dropped = deferred.len().saturating_sub(self.most_deferred);
        deferred.truncate(self.most_deferred);
        metrics::counter!("weirgate_store_dropped_corrections_total").increment(dropped as u64);
    }
}
