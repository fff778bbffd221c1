//! The rule: check every log of a request, then add to all of them or to none.

use smallvec::SmallVec;

use super::write::LogWriter;
use super::{Local, companions, window};
use crate::keyspace::{Companion, Key, Locked, Record, Shards, WallOffset};
use crate::limiter::ids::id_for;
use crate::limiter::{BUSY_RETRY, Cause, Decision, Intent, Objection, PolicyResult, Usage, Verdict};
use crate::policy::{Calendar, Charge};
use crate::zset::{Entry, EntryId, Millis, ZSet};

/// The logs of one request, locked.
pub(super) struct Transaction<'a> {
    local: &'a Local,
    pub locked: Locked<'a>,
    wall_offset: WallOffset,
    is_full: bool,
}

pub(super) type Keys<'a> = SmallVec<[Key<'a>; 2]>;

impl Local {
    pub fn decide(&self, charges: &[Charge<'_>]) -> Verdict {
        self.decide_with(Intent::Spend, charges)
    }

    pub(in crate::limiter) fn decide_with(&self, intent: Intent, charges: &[Charge<'_>]) -> Verdict {
        let keys = self.keys_of(charges);
        let mut transaction = self.begin(&keys);
        if let Some(successor) = self.successor.get() {
            drop(transaction);
            return self.decide_in(&*successor, intent, charges);
        }
        let now = transaction.locked.now();

        let mut results = SmallVec::<[PolicyResult; 1]>::with_capacity(charges.len());
        let mut release = now;
        let mut retry_at = None;
        let mut no_room = false;
        for (charge, &key) in charges.iter().zip(&keys) {
            let mut result = PolicyResult::default();
            let (fits_at, has_log) = transaction.check(key, charge, &mut result);
            let needs_room = !has_log && result.objection.is_none() && !result.limits(charge).is_unlimited();
            let has_room = !needs_room || transaction.may_start_key(charge);
            result.recorded = result.objection.is_none() && has_room && intent == Intent::Spend;
            if !charge.policy.shadow {
                release = release.max(fits_at);
                retry_at = retry_at.max(result.objection.map(|objection| objection.retry_at));
                no_room |= !has_room;
            }
            results.push(result);
        }

        let decision = match retry_at {
            Some(retry_at) => Decision::Refused { retry_at },
            None if no_room => Decision::NoRoom,
            None => Decision::Admitted,
        };
        if decision == Decision::NoRoom && !transaction.is_full {
            self.report_share_refusal(&charges[0]);
        }
        let id = id_for(charges, if decision == Decision::Admitted { release } else { now });
        for ((charge, &key), result) in charges.iter().zip(&keys).zip(&mut results) {
            result.recorded &= decision == Decision::Admitted;
            transaction.take_slot(key, charge, id, result);
            result.tightest = transaction.commit(key, charge, id, result);
            if let (false, Some(&longest)) =
                (charge.policy.alert_at.is_empty(), result.limits(charge).as_slice().last())
            {
                let usage = |log| window::usage(log, longest, id.millis(), transaction.calendar(charge));
                result.used_of_longest = transaction.log(key).map_or(0, |log| usage(log).used);
            }
        }
        Verdict { decision, now, wall_offset: transaction.wall_offset, id, results }
    }

    pub(super) fn keys_of<'a>(&self, charges: &'a [Charge<'_>]) -> Keys<'a> {
        charges.iter().map(|charge| self.keyspace.log_key(&charge.log)).collect()
    }

    /// Makes room first if memory has run out, which needs the locks.
    pub(super) fn begin(&self, keys: &[Key<'_>]) -> Transaction<'_> {
        let is_full = self.is_full();
        let locked = self.keyspace.lock(keys.iter().map(|key| key.shard()).collect::<Shards>());
        Transaction { local: self, locked, wall_offset: self.keyspace.clock().wall_offset(), is_full }
    }
}

impl Transaction<'_> {
    pub fn calendar<'p>(&self, charge: &Charge<'p>) -> Calendar<'p> {
        charge.policy.calendar(self.wall_offset.calendar)
    }

    pub fn log(&self, key: Key<'_>) -> Option<&ZSet> {
        self.locked.get(key).map(|log| &log.set)
    }

    /// When the charge fits all of its limits.
    pub fn fits_at(&self, log: Option<&ZSet>, charge: &Charge<'_>, result: &PolicyResult) -> Millis {
        let latest = self.locked.now() + charge.policy.longest_wait().millis();
        let limits = result.limits(charge).as_slice().iter();
        limits.map(|&limit| window::fits_at(log, limit, charge.cost, latest, self.calendar(charge))).max().unwrap_or(0)
    }

    /// Notes the policy's objection, if it has one, and starts a ban that is due. Returns when the charge fits, and
    /// whether its log exists.
    fn check(&mut self, key: Key<'_>, charge: &Charge<'_>, result: &mut PolicyResult) -> (Millis, bool) {
        let policy = charge.policy;
        let now = self.locked.now();
        result.overridden = companions::overridden_until(&self.locked, key).map(|(limits, _)| limits);
        let log = self.log(key);
        let has_log = log.is_some();
        let fits_at = self.fits_at(log, charge, result);
        let limit_allows_at = fits_at.saturating_sub(policy.longest_wait().millis());
        let over_limit = limit_allows_at > now;
        let busy =
            policy.concurrent.is_some_and(|most| self.in_flight(key).map_or(0, ZSet::len) >= most.get() as usize);

        let mut banned_until = companions::banned_until(&self.locked, key);
        if let Some(ban) = policy.ban
            && over_limit
            && banned_until.is_none()
            && !result.never_fits(charge)
            && !self.has_unsettled(key, charge, result)
            && self.may_start_key(charge)
        {
            banned_until = Some(now + ban.millis());
            companions::set_ban(&mut self.locked, key, banned_until, charge.ip);
        }

        result.objection = match banned_until {
            Some(until) => Some(Objection { cause: Cause::Ban, retry_at: until.max(limit_allows_at) }),
            None if over_limit => Some(Objection { cause: Cause::Limit, retry_at: limit_allows_at }),
            None if busy => Some(Objection { cause: Cause::Busy, retry_at: now + BUSY_RETRY }),
            None => None,
        };
        (fits_at, has_log)
    }

    fn in_flight(&self, key: Key<'_>) -> Option<&ZSet> {
        self.locked.get(key.companion(Companion::Busy)).map(|ids| &ids.set)
    }

    /// Whether a request that still counts may yet be given back.
    fn has_unsettled(&self, key: Key<'_>, charge: &Charge<'_>, result: &PolicyResult) -> bool {
        let newest = self.in_flight(key).filter(|_| charge.policy.settles_later()).and_then(ZSet::newest_time);
        let retention = result.limits(charge).retention(Default::default());
        newest.is_some_and(|time| retention.end(time, self.calendar(charge)) > self.locked.now())
    }

    pub fn may_start_key(&self, charge: &Charge<'_>) -> bool {
        !self.is_full && self.local.is_within_share(charge)
    }

    pub fn take_slot(&mut self, key: Key<'_>, charge: &Charge<'_>, id: EntryId, result: &PolicyResult) {
        if result.recorded && charge.policy.tracks_flight() {
            self.locked.update(key.companion(Companion::Busy), |ids| ids.set.record(id.into()));
        }
    }

    /// Trims the log, and adds the request if it is to be recorded. Returns the limit that then has the least left.
    pub fn commit(&mut self, key: Key<'_>, charge: &Charge<'_>, id: EntryId, result: &PolicyResult) -> Option<Usage> {
        let limits = Some(result.limits(charge).as_slice()).filter(|limits| !limits.is_empty())?;
        let adds = result.recorded && charge.cost > 0;
        let calendar = self.calendar(charge);
        let retention = result.retention(charge);
        let writer =
            LogWriter { key, policy: charge.policy, retention, calendar, ip: charge.ip, is_full: self.is_full };
        let add = |log: &mut Record| {
            log.notes.tier = Some(charge.tier);
            if adds {
                log.set.record(Entry::new(id, charge.cost));
            }
            adds
        };
        writer.write(&mut self.locked, add, |log| {
            limits.iter().map(|&limit| window::usage(log, limit, id.millis(), calendar)).min_by_key(Usage::slack)
        })
    }
}
