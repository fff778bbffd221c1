//! The alerts that this process has raised, so that a client's later requests need not ask the notes.

use ahash::AHashMap;
use parking_lot::Mutex;

use crate::zset::Millis;

/// Past this many, all are dropped, and the notes answer for them again.
const MOST_REMEMBERED: usize = 100_000;

#[derive(Default)]
pub(super) struct RaisedAlerts {
    /// When each one's period ends, by a hash of its log, limit and share.
    ends: Mutex<AHashMap<u64, Millis>>,
    hasher: ahash::RandomState,
}

impl RaisedAlerts {
    pub fn is_new(&self, alert: impl std::hash::Hash, now: Millis, ends: Millis) -> bool {
        let alert = self.hasher.hash_one(alert);
        let mut raised = self.ends.lock();
        if raised.get(&alert).is_some_and(|&ends| now < ends) {
            return false;
        }
        if raised.len() >= MOST_REMEMBERED {
            raised.clear();
        }
        raised.insert(alert, ends);
        true
    }
}
