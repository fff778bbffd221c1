//! The rule: check every log of a request, then add to all of them or to none.

use smallvec::SmallVec;

use super::{Local, window};
use crate::keyspace::{Companion, Key, Locked, Shards};
use crate::limiter::{BUSY_RETRY, Cause, Decision, Objection, Standing, Verdict, fresh_id};
use crate::policy::Charge;
use crate::zset::{EntryId, Millis, ZSet};

impl Local {
    pub fn decide(&self, charges: &[Charge<'_>]) -> Verdict {
        // The same code twice: for the usual single charge, the compiler drops the loops.
        match charges {
            [only] => self.decide_all(std::slice::from_ref(only)),
            _ => self.decide_all(charges),
        }
    }

    #[inline(always)]
    fn decide_all(&self, charges: &[Charge<'_>]) -> Verdict {
        let full = self.is_full();
        let (mut keys, mut shards) = (SmallVec::<[Key<'_>; 4]>::new(), Shards::NONE);
        for charge in charges {
            let key = self.keyspace.log_key(&charge.log);
            shards = shards.with(key.shard());
            keys.push(key);
        }
        let keys = &keys[..charges.len()];
        let mut locked = self.keyspace.lock(shards);
        let now = locked.now();

        let mut standings = SmallVec::with_capacity(charges.len());
        let (mut release, mut retry_at, mut no_room, mut highest_cost) = (now, None, false, 1);
        for (charge, &key) in charges.iter().zip(keys) {
            let mut standing = Standing::default();
            let ready_at = check(&mut locked, key, charge, &mut standing);
            let lacks_room = full && !standing.limits(charge).is_unlimited() && locked.get(key).is_none();
            standing.recorded = standing.objection.is_none() && !lacks_room;
            if !charge.policy.shadow {
                release = release.max(ready_at);
                retry_at = retry_at.max(standing.objection.map(|objection| objection.retry_at));
                no_room |= lacks_room;
            }
            highest_cost = highest_cost.max(charge.cost);
            standings.push(standing);
        }

        let decision = match retry_at {
            Some(retry_at) => Decision::Refused { retry_at },
            None if no_room => Decision::NoRoom,
            None => Decision::Admitted,
        };
        let id = fresh_id(if decision == Decision::Admitted { release } else { now }, highest_cost);
        for ((charge, &key), standing) in charges.iter().zip(keys).zip(&mut standings) {
            let standing: &mut Standing = standing;
            standing.recorded &= decision == Decision::Admitted;
            commit(&mut locked, key, charge, id, standing);
        }
        Verdict { decision, now, id, standings }
    }
}

/// Notes the policy's objection, if it has one, and starts a ban that is due. Returns when it lets the request go.
#[inline(always)]
fn check(locked: &mut Locked<'_>, key: Key<'_>, charge: &Charge<'_>, standing: &mut Standing) -> Millis {
    let (policy, now) = (&**charge.policy, locked.now());
    standing.overridden = window::override_in(locked.get(key.companion(Companion::Override)), now).map(|found| found.0);
    let limits = standing.limits(charge);
    let patience = policy.patience().millis();

    let (mut fits_at, mut ready_at) = (0, now);
    if let Some(log) = locked.get(key) {
        // Both ends will be needed, and asking now lets the two cache misses overlap.
        std::hint::black_box((log.set.id_at(0), window::time_from_end(&log.set, 0)));
        fits_at =
            limits.as_slice().iter().map(|&limit| window::fits_at(&log.set, limit, charge.cost)).max().unwrap_or(0);
        if patience > 0 && !limits.is_unlimited() {
            // Not before the newest entry, so that waiting requests go in the order in which they came.
            ready_at = window::time_from_end(&log.set, 0).unwrap_or(0).clamp(now, now + patience).max(fits_at);
        }
    }
    let over_limit = fits_at > now + patience;
    let in_flight = if policy.tracks_flight() { locked.get(key.companion(Companion::Busy)) } else { None };
    let busy = policy.concurrent.is_some_and(|most| in_flight.is_some_and(|set| set.set.len() >= most.get() as usize));

    let mut banned_until = window::in_force_until(locked.get(key.companion(Companion::Ban)), now);
    if over_limit
        && banned_until.is_none()
        && let Some(ban) = policy.ban
    {
        let newest_unsettled =
            in_flight.filter(|_| policy.settles_later()).and_then(|set| window::time_from_end(&set.set, 0));
        if newest_unsettled.is_none_or(|time| time + limits.longest_window().millis() <= now) {
            banned_until = Some(now + ban.millis());
            start_ban(locked, key, now + ban.millis());
        }
    }

    let limit_allows_at = fits_at.saturating_sub(patience);
    standing.objection = match banned_until {
        Some(until) => Some(Objection { cause: Cause::Ban, retry_at: until.max(limit_allows_at) }),
        None if over_limit => Some(Objection { cause: Cause::Limit, retry_at: limit_allows_at }),
        None if busy => Some(Objection { cause: Cause::Busy, retry_at: now + BUSY_RETRY }),
        None => None,
    };
    ready_at
}

#[cold]
pub(super) fn start_ban(locked: &mut Locked<'_>, log: Key<'_>, until: Millis) {
    locked.update(log.companion(Companion::Ban), |ban| {
        ban.set = ZSet::new();
        ban.set.record(fresh_id(until, 1), 1);
        ban.set_expiry(Some(until));
    });
}

/// Trims the log, adds the request if it is to be recorded, and notes what is left.
#[inline(always)]
fn commit(locked: &mut Locked<'_>, key: Key<'_>, charge: &Charge<'_>, id: EntryId, standing: &mut Standing) {
    let (policy, now, recorded) = (&**charge.policy, locked.now(), standing.recorded);
    if recorded && policy.tracks_flight() {
        locked.update(key.companion(Companion::Busy), |busy| busy.set.record(id, 1));
    }
    let limits = standing.limits(charge);
    if limits.is_unlimited() {
        return;
    }
    let retention = standing.retention(charge);
    let (limits, tightest) =
        (standing.overridden.as_ref().unwrap_or(charge.limits()).as_slice(), &mut standing.tightest);
    let trimmed = locked.edit(key, |log| {
        let trimmed = log.set.trim_through(window::start(now, retention));
        if recorded {
            log.set.record(id, charge.cost);
        }
        log.tier = Some(charge.tier);
        log.set_expiry(window::expiry(&log.set, retention));
        for &limit in limits {
            let usage = window::usage(&log.set, limit, id.millis());
            if tightest.as_ref().is_none_or(|other| usage.slack() < other.slack()) {
                *tightest = Some(usage);
            }
        }
        trimmed
    });
    if recorded || trimmed > 0 {
        locked.touch(key);
    }
}
