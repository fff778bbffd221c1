//! What happens when memory runs short: expire first, then merge the longest logs, and evict only if that is not enough.
//!
//! Only logs are evicted, those with the least to lose first. Bans, overrides and operators' sets stay, and so does the
//! log of a client that is banned, overridden or at its limit.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use metrics::counter;
use parking_lot::Mutex;

use super::merge::{Grid, Resolution};
use super::{Local, companions, window};
use crate::keyspace::{Companion, LOW_WATER, LogName, Record, Shards};
use crate::limiter::throttle::Throttle;
use crate::policy::{Calendar, Charge, Limits, Policies, Policy, window_in_name};
use crate::zset::{Millis, ZSet};

/// The percentage of `max_memory` from which room is made.
const HIGH_WATER: usize = 96;
/// While another thread makes room, requests go on up to this percentage rather than wait for it.
const OVERDRAFT: usize = 102;
/// How long to leave it after an attempt that could not free enough.
const REST: Millis = 1000;
/// Merging cannot make a shorter log any smaller.
const SHORTEST_TO_MERGE: usize = 3;
/// Loss 0 is a log that enforces nothing; the others are shares of a quota used, in steps.
const LOSSES: usize = 66;

#[derive(Default)]
pub(super) struct Pressure {
    /// Held while making room. After an attempt that freed too little, it says until when another is pointless.
    next_attempt: Mutex<Millis>,
    merge_reports: Throttle,
    eviction_reports: Throttle,
    share_reports: Throttle,
}

impl Local {
    /// Whether memory has run out, even after making room.
    pub(super) fn is_full(&self) -> bool {
        let is_over = || self.keyspace.used_memory() >= self.keyspace.max_memory();
        let may_overdraw = || self.pressure.next_attempt.is_locked() && self.excess_over(OVERDRAFT) == 0;
        is_over() && !may_overdraw() && {
            self.make_room();
            is_over()
        }
    }

    /// Whether the charge's address may start another key.
    pub(super) fn is_within_share(&self, charge: &Charge<'_>) -> bool {
        charge.ip.is_none_or(|ip| self.keyspace.is_within_share(self.keyspace.origin(ip)))
    }

    pub(super) fn report_share_refusal(&self, charge: &Charge<'_>) {
        counter!("weirgate_memory_share_refusals_total").increment(1);
        if self.pressure.share_reports.is_due(self.keyspace.clock().now()) {
            let address = charge.ip.map(tracing::field::display);
            tracing::warn!(address, "one address has started logs for most of max_memory: refusing it new ones");
        }
    }

    #[cold]
    pub(super) fn make_room(&self) {
        let mut next_attempt = self.pressure.next_attempt.lock();
        if self.excess_over(HIGH_WATER) == 0 || self.keyspace.clock().now() < *next_attempt {
            return;
        }
        let survey = Survey::new(self);
        let (longest, mut evicted) = self.expire(&survey);
        self.merge_longest(&survey, longest);
        evicted += self.evict(&survey);

        counter!("weirgate_evictions_total").increment(evicted);
        let is_short = self.excess_over(LOW_WATER.midpoint(HIGH_WATER)) > 0;
        let now = self.keyspace.clock().now();
        *next_attempt = if is_short { now + REST } else { 0 };
        if (evicted > 0 || is_short) && self.pressure.eviction_reports.is_due(now) {
            let outlook = match is_short {
                true => "the rest cannot be forgotten, so new clients may get 503",
                false => "their quota starts afresh",
            };
            tracing::warn!(evicted, "max_memory is reached: evicted the logs with the least to lose; {outlook}");
        }
    }

    /// Merges every log as the first pressure on memory would merge the longest.
    pub fn merge_all(&self) -> usize {
        let survey = Survey::new(self);
        let mut merged = 0;
        self.keyspace.retain(Shards::LOGS, |record, _| {
            merged += survey.merge(record, Resolution::FINEST);
            true
        });
        merged
    }

    fn excess_over(&self, percent: usize) -> usize {
        self.keyspace.used_memory().saturating_sub((self.keyspace.max_memory() / 100).saturating_mul(percent))
    }

    /// Drops what counts for nothing: entries outside every window, and the logs of removed policies. Returns the length
    /// of the longest log that stays, and the number of logs dropped.
    fn expire(&self, survey: &Survey) -> (usize, u64) {
        let mut longest = 0;
        let mut dropped = 0;
        self.keyspace.retain(Shards::LOGS, |record, now| {
            let Some(LogName { policy, log, companion: None, .. }) = LogName::parse(record.name()) else { return true };
            let Some(policy) = survey.policies.named(policy) else {
                // Without an expiry, an operator made it.
                let is_dropped = record.expires_at().is_some() && self.excess_over(LOW_WATER) > 0;
                dropped += u64::from(is_dropped);
                return !is_dropped;
            };
            let overridden = survey.other_limits(log);
            let retention = overridden.map_or(policy.retention(), |limits| limits.retention(policy.retention()));
            if !retention.is_none() {
                record.set.trim_through(retention.start(now, survey.calendar(policy)));
            }
            longest = longest.max(record.set.len());
            true
        });
        (longest, dropped)
    }

    /// Every log is merged at one resolution, the longest first, before any is merged at the next.
    fn merge_longest(&self, survey: &Survey, longest: usize) {
        let mut merged = 0;
        let mut coarsest = Resolution::FINEST;
        for resolution in Resolution::ALL {
            let shorter = |&length: &usize| (length > SHORTEST_TO_MERGE).then(|| (length / 8).max(SHORTEST_TO_MERGE));
            for shortest in
                std::iter::successors(Some(longest), shorter).skip(usize::from(longest != SHORTEST_TO_MERGE))
            {
                if self.excess_over(LOW_WATER) == 0 {
                    break;
                }
                coarsest = resolution;
                self.keyspace.retain(Shards::LOGS, |record, _| {
                    if record.set.len() >= shortest && self.excess_over(LOW_WATER) > 0 {
                        merged += survey.merge(record, resolution);
                    }
                    true
                });
            }
        }
        counter!("weirgate_merged_entries_total").increment(merged as u64);
        if merged > 0 && self.pressure.merge_reports.is_due(survey.started) {
            let percent = 100 / coarsest.0;
            tracing::warn!(
                merged,
                "max_memory is reached: merging entries, so quota may free up to {percent}% of a window late"
            );
        }
    }

    /// One pass weighs every log by what forgetting it would lose, and a second drops the lightest.
    fn evict(&self, survey: &Survey) -> u64 {
        let mut wanted = self.excess_over(LOW_WATER);
        if wanted == 0 {
            return 0;
        }
        let mut bytes_by_loss = [0; LOSSES];
        self.keyspace.for_each(Shards::LOGS, |record, now| {
            if let Some(loss) = survey.loss(record, now) {
                bytes_by_loss[loss] += record.bytes();
            }
        });
        let mut to_free = bytes_by_loss.map(|bytes| {
            let share = bytes.min(wanted);
            wanted -= share;
            share
        });
        let mut evicted = 0;
        self.keyspace.retain(Shards::LOGS, |record, now| {
            let Some(loss) = survey.loss(record, now).filter(|&loss| to_free[loss] > 0) else { return true };
            to_free[loss] = to_free[loss].saturating_sub(record.bytes());
            evicted += 1;
            false
        });
        evicted
    }
}

/// What a pass over the logs needs to know of their companions, which it cannot look up on the way.
struct Survey {
    policies: Arc<Policies>,
    calendar_offset: i64,
    /// A request admitted since then may be in flight without being listed here.
    started: Millis,
    /// Hashes of the logs' names, since a flood can bring as many bans as logs.
    banned: AHashSet<u64>,
    hasher: ahash::RandomState,
    overrides: AHashMap<Box<[u8]>, Limits>,
    in_flight: AHashMap<Box<[u8]>, ZSet>,
}

impl Survey {
    fn new(local: &Local) -> Self {
        let clock = local.keyspace.clock();
        let mut survey = Self {
            policies: local.policies(),
            calendar_offset: clock.wall_offset().calendar,
            started: clock.now(),
            banned: AHashSet::new(),
            hasher: ahash::RandomState::new(),
            overrides: AHashMap::new(),
            in_flight: AHashMap::new(),
        };
        local.keyspace.for_each(Shards::LOGS, |record, now| {
            let Some(LogName { log, companion: Some(companion), .. }) = LogName::parse(record.name()) else { return };
            match companion {
                Companion::Ban => _ = survey.banned.insert(survey.hasher.hash_one(log)),
                Companion::Busy => _ = survey.in_flight.insert(log.into(), record.set.clone()),
                Companion::Override => {
                    survey
                        .overrides
                        .extend(companions::override_in(record, now).map(|(limits, _)| (log.into(), limits)));
                }
            }
        });
        survey
    }

    fn calendar<'p>(&self, policy: &'p Policy) -> Calendar<'p> {
        policy.calendar(self.calendar_offset)
    }

    /// Those that the log is kept for, beside its policy's.
    fn other_limits(&self, log: &[u8]) -> Option<Limits> {
        self.overrides.get(log).cloned().or_else(|| window_in_name(log))
    }

    fn merge(&self, record: &mut Record, resolution: Resolution) -> usize {
        let Some(LogName { policy, log, companion: None, .. }) = LogName::parse(record.name()) else { return 0 };
        let Some(policy) = self.policies.named(policy) else { return 0 };
        let grid = Grid::new(policy, self.other_limits(log).as_ref(), self.calendar(policy), resolution, self.started);
        let in_flight = self.in_flight.get(log);
        grid.merge(&mut record.set, in_flight)
    }

    /// `None` for what must be kept.
    fn loss(&self, record: &Record, now: Millis) -> Option<usize> {
        let name = LogName::parse(record.name())?;
        let policy = self.policies.named(name.policy)?;
        if policy.shadow && matches!(name.companion, None | Some(Companion::Ban)) {
            return Some(0);
        }
        let is_banned = self.banned.contains(&self.hasher.hash_one(name.log));
        if name.companion.is_some() || is_banned || self.overrides.contains_key(name.log) {
            return None;
        }
        let loss_under = |limits: &Limits| {
            limits.as_slice().iter().try_fold(1, |worst, &limit| {
                let usage = window::usage(&record.set, limit, now, self.calendar(policy));
                let share = usage.used.min(limit.count()) * (LOSSES as u64 - 2) / limit.count();
                (usage.remaining() >= policy.lowest_cost()).then_some(worst.max(1 + share as usize))
            })
        };
        match record.notes.tier {
            Some(tier) => loss_under(policy.limits_of(tier)),
            None => policy.all_limits().try_fold(1, |worst, limits| Some(worst.max(loss_under(limits)?))),
        }
    }
}
