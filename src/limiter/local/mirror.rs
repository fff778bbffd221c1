//! With a shared store, the keyspace holds what this replica admitted, and the bans and overrides that it has met.

use std::net::IpAddr;

use super::{BanAndOverride, Local, companions};
use crate::keyspace::{Key, Locked, LogName, Shards};
use crate::limiter::Verdict;
use crate::policy::{Charge, Period, Policy, Retention};
use crate::zset::{Millis, Weight, ZSet};

/// What the store has of a log.
pub(in crate::limiter) struct StoredLog {
    /// `None` if it is empty.
    pub oldest: Option<Millis>,
    /// How much of today's weight is this replica's, for a log with a calendar limit.
    pub own_weight_today: Option<Weight>,
    pub companions: BanAndOverride,
}

impl Local {
    /// Copies a verdict that the store reached, with each charge's ban and override.
    ///
    /// While the store lacks some of this replica's entries, pass `recheck`: if those alone fill a limit, nothing is
    /// recorded and the result is false.
    pub(in crate::limiter) fn mirror(
        &self,
        charges: &[Charge<'_>],
        verdict: &Verdict,
        companions: &[BanAndOverride],
        recheck: bool,
    ) -> bool {
        let keys = self.keys_of(charges);
        let mut transaction = self.begin(&keys);
        for ((charge, &key), stored) in charges.iter().zip(&keys).zip(companions) {
            let known = BanAndOverride::read(&transaction.locked, key);
            if known != *stored && (stored.banned_until.is_none() || transaction.may_start_key(charge)) {
                self.set_companions(&mut transaction.locked, key, stored, charge.ip);
            }
        }
        let recorded = || charges.iter().zip(&keys).zip(&verdict.results).filter(|(_, result)| result.recorded);
        if recheck
            && recorded().any(|((charge, &key), result)| {
                !charge.policy.shadow && transaction.fits_at(transaction.log(key), charge, result) > verdict.id.millis()
            })
        {
            return false;
        }
        for ((charge, &key), result) in recorded() {
            transaction.take_slot(key, charge, result.id(verdict), result);
            if transaction.log(key).is_some() || transaction.may_start_key(charge) {
                transaction.commit(key, charge, result.id(verdict), result);
            }
        }
        true
    }

    /// Whether the request would start a log for an address that has its share of them. The store is spared such logs
    /// too, or one address could fill it.
    pub(in crate::limiter) fn refuses_new_log(&self, charges: &[Charge<'_>]) -> bool {
        let is_new = |charge: &Charge<'_>| {
            let key = self.keyspace.log_key(&charge.log);
            self.keyspace.lock(key.shard().into()).get(key).is_none()
        };
        let enforced = charges.iter().filter(|charge| !charge.policy.shadow && !charge.limits().is_unlimited());
        let refused = enforced.into_iter().find(|charge| !self.is_within_share(charge) && is_new(charge));
        refused.inspect(|charge| self.report_share_refusal(charge)).is_some()
    }

    /// Drops the own entries that an operator has removed from the store, which had seen all those before `seen_before`.
    /// Merged entries are corrected only after a known edit, since requests on their way make the store's share inexact.
    pub(in crate::limiter) fn reconcile(&self, log: &[u8], stored: &StoredLog, seen_before: Millis, was_edited: bool) {
        let policies = self.policies.load();
        let calendar = self.calendar(&policies);
        let key = self.keyspace.log_key(log);
        let mut locked = self.keyspace.lock(key.shard().into());
        let day_start = |time| calendar.period_at(Period::Day, time).start;
        // A merged entry stands for its whole day.
        let oldest =
            stored.oldest.map(|oldest| if stored.own_weight_today.is_some() { day_start(oldest) } else { oldest });
        let today = day_start(locked.now());
        let changed = locked.edit(key, |log| {
            let trimmed = log.set.trim_through(oldest.unwrap_or(Millis::MAX).min(seen_before) as i64 - 1);
            stored.own_weight_today.is_some_and(|weight| was_edited && lighten_to(&mut log.set, today, weight))
                || trimmed > 0
        });
        if changed {
            locked.touch(key);
        }
        if BanAndOverride::read(&locked, key) != stored.companions {
            self.set_companions(&mut locked, key, &stored.companions, None);
            drop(locked);
            self.extend_expiry(log);
        }
    }

    /// How long the log's entries are kept, with any override.
    pub(in crate::limiter) fn retention(&self, policy: &Policy, log: &[u8]) -> Retention {
        let key = self.keyspace.log_key(log);
        BanAndOverride::read(&self.keyspace.lock(key.shard().into()), key)
            .limits(&policy.limits)
            .retention(policy.retention())
    }

    pub(in crate::limiter) fn newest_entry(&self) -> Option<Millis> {
        let mut newest = None;
        self.keyspace.for_each(Shards::LOGS, |record, _| {
            if LogName::parse(record.name()).is_some_and(|name| name.companion.is_none()) {
                newest = newest.max(record.set.newest_time());
            }
        });
        newest
    }

    fn set_companions(&self, locked: &mut Locked<'_>, key: Key<'_>, stored: &BanAndOverride, ip: Option<IpAddr>) {
        companions::set_ban(locked, key, stored.banned_until, ip);
        companions::set_override(locked, key, stored.overridden_until.as_ref());
    }
}

/// Takes weight from the oldest entries since `since` until they weigh no more than `most`. Says whether it took any.
fn lighten_to(log: &mut ZSet, since: Millis, most: Weight) -> bool {
    let after = since as i64 - 1;
    log.take_oldest(after, i64::MAX, log.weight_after(after).saturating_sub(most)) > 0
}
