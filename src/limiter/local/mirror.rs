//! With a shared store, the keyspace holds what this replica admitted, and the bans and overrides that it has met.

use smallvec::SmallVec;

use super::{Local, decide, operate, window};
use crate::keyspace::{Companion, Key, Locked, LogName, Shards};
use crate::limiter::{Standing, Verdict};
use crate::policy::{Charge, Limits};
use crate::zset::Millis;

/// A client's ban and override.
#[derive(Clone, Default)]
pub(in crate::limiter) struct Marks {
    pub banned_until: Option<Millis>,
    pub overridden_until: Option<(Limits, Millis)>,
}

impl Marks {
    /// A time of 0 means none.
    #[inline]
    pub fn new(banned_until: Millis, overridden_until: Millis, limits: &[u8]) -> Self {
        let limits = (overridden_until > 0).then(|| String::from_utf8_lossy(limits).parse().ok()).flatten();
        Self {
            banned_until: Some(banned_until).filter(|until| *until > 0),
            overridden_until: limits.map(|limits| (limits, overridden_until)),
        }
    }
}

impl Local {
    /// Copies a verdict that was reached elsewhere. With `doubt`, it declines one that own entries alone rule out.
    pub(in crate::limiter) fn mirror(
        &self,
        charges: &[Charge<'_>],
        verdict: &Verdict,
        marks: &[Marks],
        doubt: bool,
    ) -> bool {
        let full = self.is_full();
        let keys: SmallVec<[Key<'_>; 4]> = charges.iter().map(|charge| self.keyspace.log_key(&charge.log)).collect();
        let mut locked = self.keyspace.lock(keys.iter().map(|key| key.shard()).collect());
        keys.iter().zip(marks).for_each(|(&key, marks)| set_marks(&mut locked, key, marks));
        let recorded = || charges.iter().zip(&verdict.standings).zip(&keys).filter(|((_, it), _)| it.recorded);
        let is_ruled_out = |((charge, standing), &key): ((&Charge<'_>, &Standing), _)| {
            let fits = |set, limit| window::fits_at(set, limit, charge.cost) <= verdict.id.millis();
            let limits = standing.limits(charge).as_slice();
            !charge.policy.shadow
                && locked.get(key).is_some_and(|log| !limits.iter().all(|&limit| fits(&log.set, limit)))
        };
        if doubt && recorded().any(is_ruled_out) {
            return false;
        }
        for ((charge, standing), &key) in recorded() {
            let (id, now, retention) = (standing.id(verdict), locked.now(), standing.retention(charge));
            if charge.policy.tracks_flight() {
                locked.update(key.companion(Companion::Busy), |busy| busy.set.record(id, 1));
            }
            if standing.entries(charge) > 0 && (!full || locked.get(key).is_some()) {
                locked.update(key, |log| {
                    log.set.trim_through(window::start(now, retention));
                    log.set.record(id, charge.cost);
                    log.tier = Some(charge.tier);
                    log.set_expiry(window::expiry(&log.set, retention));
                });
            }
        }
        true
    }

    /// Drops a log's entries before a time, and gives it this ban and override.
    pub(in crate::limiter) fn conform(&self, log: &[u8], before: Millis, marks: &Marks) {
        let key = self.keyspace.log_key(log);
        let mut locked = self.keyspace.lock(key.shard().into());
        if locked.edit(key, |log| log.set.trim_through(before as i64 - 1)) > 0 {
            locked.touch(key);
        }
        set_marks(&mut locked, key, marks);
    }

    pub(in crate::limiter) fn newest_entry(&self) -> Option<Millis> {
        let mut newest = None;
        self.keyspace.for_each(Shards::LOGS, |record, _| {
            if LogName::parse(record.name()).is_some_and(|name| name.companion.is_none()) {
                newest = newest.max(window::time_from_end(&record.set, 0));
            }
        });
        newest
    }
}

#[inline]
fn set_marks(locked: &mut Locked<'_>, key: Key<'_>, marks: &Marks) {
    let now = locked.now();
    if window::in_force_until(locked.get(key.companion(Companion::Ban)), now) != marks.banned_until {
        match marks.banned_until {
            Some(until) => decide::start_ban(locked, key, until),
            None => _ = locked.remove(key.companion(Companion::Ban)),
        }
    }
    if window::override_in(locked.get(key.companion(Companion::Override)), now) != marks.overridden_until {
        operate::put_override(locked, key, marks.overridden_until.as_ref().map(|(limits, until)| (limits, *until)));
    }
}
