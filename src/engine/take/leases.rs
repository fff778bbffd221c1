//! Takes that are in flight: each holds a `concurrent` slot, or keeps itself open to be settled.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::limiter::Limiter;
use crate::policy::{Name, Policy};
use crate::zset::{EntryId, Millis, Weight};

/// Of one policy. Past it the oldest is forgotten, unless that would free a slot.
const MOST_LEASES: usize = 100_000;

/// By the policy's name, so that one policy's takes do nothing to another's.
#[derive(Default)]
pub struct Leases(BTreeMap<String, OfPolicy>);

struct OfPolicy {
    /// As its latest take had it.
    policy: Arc<Policy>,
    /// The oldest first.
    by_id: BTreeMap<EntryId, Lease>,
}

pub struct Lease {
    pub log: Name,
    /// 0 for a client without limits.
    pub reserved: Weight,
}

impl Leases {
    pub fn insert(&mut self, limiter: &Limiter, policy: &Arc<Policy>, id: EntryId, lease: Lease) {
        let Some(leases) = self.0.get_mut(&policy.name) else {
            self.0.insert(policy.name.clone(), OfPolicy { policy: policy.clone(), by_id: [(id, lease)].into() });
            return;
        };
        leases.policy = policy.clone();
        // A shared store keeps slots itself, and most of these may have been settled through other replicas.
        let may_forget = policy.concurrent.is_none() || limiter.shared().is_some();
        if may_forget
            && leases.by_id.len() >= MOST_LEASES
            && let Some((id, Lease { log, .. })) = leases.by_id.pop_first()
        {
            limiter.forget_lease(policy, log, id);
        }
        leases.by_id.insert(id, lease);
    }

    pub fn reserved(&self, policy: &Policy, id: EntryId) -> Option<Weight> {
        Some(self.0.get(&policy.name)?.by_id.get(&id)?.reserved)
    }

    /// For a take that has been settled.
    pub fn remove(&mut self, policy: &Policy, id: EntryId) {
        if let Some(leases) = self.0.get_mut(&policy.name) {
            leases.by_id.remove(&id);
        }
    }

    pub fn end_through(&mut self, limiter: &Limiter, time: Millis) {
        self.0.retain(|_, OfPolicy { policy, by_id }| {
            let has_ended = |id: &EntryId| id.millis() + policy.lease.millis() <= time;
            while let Some(ended) = by_id.first_entry().filter(|first| has_ended(first.key())) {
                let (id, Lease { log, .. }) = ended.remove_entry();
                limiter.end_lease(policy, log, id);
            }
            !by_id.is_empty()
        });
    }

    pub fn has_slots(&self) -> bool {
        self.0.values().any(|leases| leases.policy.concurrent.is_some() && !leases.by_id.is_empty())
    }
}
