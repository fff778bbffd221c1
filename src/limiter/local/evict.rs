//! What may be forgotten when memory runs out.
//!
//! One pass weighs every log by what forgetting it would lose, and a second drops the lightest. Only logs go: bans,
//! overrides and operators' sets stay, and so does the log of a client that is banned, overridden or at its limit.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ahash::AHashSet;

use super::{Local, window};
use crate::keyspace::{Companion, LogName, Record, Shards};
use crate::policy::{Limits, Policies};
use crate::zset::Millis;

/// Percentages of `max_memory`.
const EVICT_AHEAD_FROM: usize = 96;
const EVICT_DOWN_TO: usize = 90;
/// While another thread evicts, requests go on up to here rather than wait for it.
const OVERDRAFT_TO: usize = 102;
/// How long to leave it after a pass that could not free enough.
const REST: Millis = 1000;
/// Loss 0 is a log that enforces nothing; the others are shares of a quota used, in steps.
const LOSSES: usize = 66;

impl Local {
    /// Whether there is no room for a new log, even after evicting.
    #[inline]
    pub(super) fn is_full(&self) -> bool {
        let over = || self.keyspace.used_memory() >= self.keyspace.max_memory();
        let may_overdraw = || {
            self.next_eviction.is_locked()
                && self.keyspace.used_memory() < self.keyspace.max_memory() / 100 * OVERDRAFT_TO
        };
        over() && !may_overdraw() && {
            self.evict_if_nearly_full();
            over()
        }
    }

    #[cold]
    pub(super) fn evict_if_nearly_full(&self) {
        let mut next_eviction = self.next_eviction.lock();
        let excess_over =
            |percent| self.keyspace.used_memory().saturating_sub(self.keyspace.max_memory() / 100 * percent);
        if excess_over(EVICT_AHEAD_FROM) == 0 || self.keyspace.clock().now() < *next_eviction {
            return;
        }
        let scales = Scales::new(self);
        let mut bytes_by_loss = [0; LOSSES];
        self.keyspace.retain(Shards::LOGS, |record, now| {
            scales.trim(record, now);
            if let Some(loss) = scales.loss(record, now) {
                bytes_by_loss[loss] += record.bytes();
            }
            true
        });

        let mut wanted = excess_over(EVICT_DOWN_TO);
        let mut to_free = bytes_by_loss.map(|bytes| {
            let share = bytes.min(wanted);
            wanted -= share;
            share
        });
        let mut evicted = 0;
        self.keyspace.retain(Shards::LOGS, |record, now| {
            let Some(loss) = scales.loss(record, now).filter(|&loss| to_free[loss] > 0) else { return true };
            to_free[loss] = to_free[loss].saturating_sub(record.bytes());
            evicted += 1;
            false
        });

        metrics::counter!("weirgate_evictions_total").increment(evicted);
        let short = wanted > 0 && excess_over(EVICT_DOWN_TO.midpoint(EVICT_AHEAD_FROM)) > 0;
        let now = self.keyspace.clock().now();
        *next_eviction = if short { now + REST } else { 0 };
        if (evicted > 0 || short) && self.last_eviction_report.swap(now / 10_000, Relaxed) != now / 10_000 {
            let outlook = if short {
                "the rest cannot be forgotten, so new clients may get 503"
            } else {
                "their quota starts afresh"
            };
            tracing::warn!(evicted, "max_memory is reached: evicted the logs with the least to lose; {outlook}");
        }
    }
}

struct Scales {
    policies: Arc<Policies>,
    /// The logs of clients with a ban or an override.
    pinned: AHashSet<Box<[u8]>>,
}

impl Scales {
    fn new(local: &Local) -> Self {
        let mut pinned = AHashSet::new();
        local.keyspace.for_each(Shards::LOGS, |record, _| {
            if let Some(name) = LogName::parse(record.name())
                && matches!(name.companion, Some(Companion::Ban | Companion::Override))
            {
                pinned.insert(name.log.into());
            }
        });
        Self { policies: local.policies.load_full(), pinned }
    }

    fn trim(&self, record: &mut Record, now: Millis) {
        if let Some(LogName { policy, companion: None, log, .. }) = LogName::parse(record.name())
            && let Some(policy) = self.policies.named(policy)
            && !policy.retention().is_zero()
            && !self.pinned.contains(log)
        {
            record.set.trim_through(window::start(now, policy.retention()));
        }
    }

    /// `None` for what must be kept.
    fn loss(&self, record: &Record, now: Millis) -> Option<usize> {
        let name = LogName::parse(record.name())?;
        let Some(policy) = self.policies.named(name.policy) else {
            // A removed policy's log, unless it has no expiry: then an operator made it.
            return (name.companion.is_none() && record.expires_at().is_some()).then_some(0);
        };
        if policy.shadow && matches!(name.companion, None | Some(Companion::Ban)) {
            return Some(0);
        }
        if name.companion.is_some() || self.pinned.contains(name.log) {
            return None;
        }
        let loss_under = |limits: &Limits| {
            limits.as_slice().iter().try_fold(1, |worst, &limit| {
                let usage = window::usage(&record.set, limit, now);
                let share = u64::from(usage.used) * (LOSSES as u64 - 2) / u64::from(limit.count());
                (usage.remaining() >= policy.highest_cost()).then_some(worst.max(1 + share as usize))
            })
        };
        match record.tier {
            Some(tier) => loss_under(policy.limits_of(tier)),
            None => policy.all_limits().try_fold(1, |worst, limits| Some(worst.max(loss_under(limits)?))),
        }
    }
}
