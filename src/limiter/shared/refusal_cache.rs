//! Refusals that need not be asked for again yet, so that a refused client costs the store nothing.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ahash::AHashMap;
use smallvec::SmallVec;

use crate::limiter::{Cause, Decision, Verdict, fresh_id};
use crate::policy::{Charge, Name, OWN_TIER};
use crate::zset::{Millis, Weight};

/// By then a reset, or quota that another replica gave back, takes effect.
const RECHECK: Millis = 1000;
/// A slot is usually free long before the retry time, which is only a hint.
const RECHECK_BUSY: Millis = 40;
/// About what one takes. Each thread's may take a sixteenth as much again as `max_memory`.
const REFUSAL_BYTES: usize = 512;
const COUNTERS: usize = 4096;

/// Counts the changes that may lift a refusal. Logs share counters, which at worst costs a call.
pub(super) struct Changes {
    hasher: ahash::RandomState,
    counters: Box<[AtomicU64]>,
}

impl Default for Changes {
    fn default() -> Self {
        Self { hasher: ahash::RandomState::new(), counters: (0..COUNTERS).map(|_| AtomicU64::new(0)).collect() }
    }
}

/// A request's charges, and the changes to their logs so far.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CacheKey {
    hash: u64,
    changes: u64,
}

impl Changes {
    pub fn note(&self, log: &[u8]) {
        self.counters[self.hasher.hash_one(log) as usize % COUNTERS].fetch_add(1, Relaxed);
    }

    pub fn note_all(&self) {
        self.counters.iter().for_each(|counter| _ = counter.fetch_add(1, Relaxed));
    }

    pub fn cache_key(&self, charges: &[Charge<'_>]) -> CacheKey {
        charges.iter().fold(CacheKey { hash: 0, changes: 0 }, |cache_key, charge| {
            let hash = self.hasher.hash_one(&charge.log[..]);
            // These differ among the takes and looks on one log.
            let of_take = (charge.policy.max_wait, charge.policy.ban.is_some());
            CacheKey {
                hash: self.hasher.hash_one((cache_key.hash, hash, charge.tier, charge.cost, of_take)),
                changes: cache_key.changes + self.counters[hash as usize % COUNTERS].load(Relaxed),
            }
        })
    }
}

struct Refusal {
    charges: SmallVec<[(Name, u16, Weight); 1]>,
    changes: u64,
    verdict: Verdict,
    answered_at: Millis,
    good_until: Millis,
}

pub(super) struct RefusalCache {
    capacity: usize,
    by_hash: AHashMap<u64, Box<Refusal>>,
    next_sweep: Millis,
}

impl RefusalCache {
    pub fn new(max_memory: usize) -> Self {
        Self { capacity: (max_memory / 16 / REFUSAL_BYTES).max(1000), by_hash: AHashMap::new(), next_sweep: 0 }
    }

    pub fn get(&self, charges: &[Charge<'_>], cache_key: CacheKey, now: Millis) -> Option<Verdict> {
        let known =
            self.by_hash.get(&cache_key.hash).filter(|it| now < it.good_until && it.changes == cache_key.changes)?;
        let asked = charges.iter().map(|charge| (&charge.log, charge.tier, charge.cost));
        let now = known.verdict.now + now.checked_sub(known.answered_at)?;
        asked.eq(known.charges.iter().map(|(log, tier, cost)| (log, *tier, *cost))).then(|| Verdict {
            now,
            id: fresh_id(now),
            ..known.verdict.clone()
        })
    }

    /// `cache_key` is from before the store was asked. The times are this replica's.
    pub fn insert(
        &mut self,
        charges: &[Charge<'_>],
        cache_key: CacheKey,
        verdict: &Verdict,
        asked_at: Millis,
        now: Millis,
    ) {
        if now >= self.next_sweep {
            self.by_hash.retain(|_, known| now < known.good_until);
            self.next_sweep = now + 2 * RECHECK;
        }
        let is_full = self.by_hash.len() >= self.capacity && !self.by_hash.contains_key(&cache_key.hash);
        let has_own_limits = charges.iter().any(|charge| charge.tier == OWN_TIER);
        if is_full || has_own_limits || !matches!(verdict.decision, Decision::Refused { .. }) {
            return;
        }
        let enforcing = charges.iter().zip(&verdict.results).filter(|(charge, _)| !charge.policy.shadow);
        let lasts = enforcing.filter_map(|(_, result)| result.objection).map(|objection| match objection.cause {
            Cause::Busy => RECHECK_BUSY,
            Cause::Limit | Cause::Ban => objection.retry_at.saturating_sub(verdict.now).min(RECHECK),
        });
        let refusal = Refusal {
            charges: charges.iter().map(|charge| (charge.log.clone(), charge.tier, charge.cost)).collect(),
            changes: cache_key.changes,
            verdict: verdict.clone(),
            answered_at: now,
            good_until: asked_at + lasts.max().unwrap_or(0),
        };
        self.by_hash.insert(cache_key.hash, Box::new(refusal));
    }
}
