//! Settling an entry that is known only by its id. `ops.correct` does the same in a shared store.

use super::write::LogWriter;
use super::{BanAndOverride, Local};
use crate::keyspace::{Companion, Record};
use crate::limiter::Correction;
use crate::zset::{Entry, EntryId, Weight, ZSet};

impl Local {
    /// Any excess is recorded under `excess_id`. Says whether the take was still open.
    pub(in crate::limiter) fn correct(&self, correction: Correction<'_>, excess_id: EntryId) -> bool {
        let Correction { policy, log, id, reserved, cost } = correction;
        let is_full = self.is_full();
        let calendar = self.calendar_of(policy);
        let key = self.keyspace.log_key(log);
        let mut locked = self.keyspace.lock(key.shard().into());
        let companions = BanAndOverride::read(&locked, key);
        let limits = companions.limits(&policy.limits);
        let retention = limits.retention(policy.retention());

        let busy = key.companion(Companion::Busy);
        let had_lease = locked.get(busy).is_some() && locked.update(busy, |ids| ids.set.forget(id.into()));
        let still_counts = id.millis() as i64 > retention.start(locked.now(), calendar);
        let present = locked.get(key).filter(|_| still_counts).and_then(|log| weight_of(&log.set, id));
        let reserved = present.unwrap_or(reserved);
        // A client without limits has no log.
        if present.is_none() && (!had_lease || reserved == 0) {
            return had_lease;
        }
        let ceiling = limits.as_slice().iter().map(|limit| limit.count()).fold(policy.largest_count(), Weight::max);
        let excess = cost.min(ceiling).saturating_sub(reserved);
        let edit = |log: &mut Record| {
            if present.is_some() && log.set.forget(Entry::new(id, reserved)) && cost > 0 {
                log.set.record(Entry::new(id.settled(), cost.min(reserved)));
            }
            if excess > 0 {
                log.set.record(Entry::new(excess_id, excess));
            }
            true
        };
        LogWriter { key, policy, retention, calendar, ip: None, is_full }.write(&mut locked, edit, |_| ());
        true
    }
}

/// The weight of the entry with this id. Its member is the first of its millisecond that does not sort before the id.
fn weight_of(log: &ZSet, id: EntryId) -> Option<Weight> {
    let text = id.text();
    let time = id.millis() as i64;
    let mut ranks = log.count_through(time - 1)..log.count_through(time);
    let mut found = None;
    while !ranks.is_empty() && found.is_none() {
        let middle = ranks.start.midpoint(ranks.end);
        log.for_each(middle..middle + 1, |member, _| {
            found = Entry::parse(member).filter(|entry| entry.id() == id);
            if member < &text[..] { ranks.start = middle + 1 } else { ranks.end = middle }
        });
    }
    found.map(Entry::weight)
}
