//! Settling an entry that is known only by its id. `ops.correct` does the same in a shared store.

use super::Local;
use super::write::LogWriter;
use crate::keyspace::{Companion, Record};
use crate::limiter::Correction;
use crate::zset::{Entry, EntryId, Weight, ZSet};

impl Local {
    /// Any excess is recorded under `excess_id`. Says whether the work was found.
    pub(in crate::limiter) fn correct(&self, correction: Correction<'_>, excess_id: EntryId) -> bool {
        let Correction { policy, log, id, reserved, cost } = correction;
        let is_full = self.is_full();
        let retention = self.retention(policy, log);
        let calendar = self.calendar_of(policy);
        let key = self.keyspace.log_key(log);
        let mut locked = self.keyspace.lock(key.shard().into());

        let busy = key.companion(Companion::Busy);
        let was_in_flight = locked.get(busy).is_some() && locked.update(busy, |ids| ids.set.forget(id.into()));
        let still_counts = id.millis() as i64 > retention.start(locked.now(), calendar);
        let find = |id| locked.get(key).filter(|_| still_counts).and_then(|log| weight_of(&log.set, id));
        let present = find(id);
        let Some(reserved) = present.or_else(|| reserved.filter(|_| find(id.raised()).is_none())) else {
            return was_in_flight;
        };
        if present.is_none() && cost <= reserved {
            return true;
        }
        let writer = LogWriter { key, policy, retention, calendar, ip: None, is_full };
        let edit = |log: &mut Record| {
            let entry = Entry::new(id, reserved);
            if cost < reserved {
                log.set.lighten(entry, cost);
            } else if cost > reserved {
                if present.is_some() && log.set.forget(entry) {
                    log.set.record(Entry::new(id.raised(), reserved));
                }
                log.set.record(Entry::new(excess_id, cost - reserved));
            }
            cost != reserved
        };
        writer.write(&mut locked, edit, |_| ());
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
