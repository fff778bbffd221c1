//! What takes need: their work is in another process, which holds an id and no ticket.

use std::sync::Arc;

use super::{Correction, Hold, Limiter, Rules, Settlement, Ticket, Verdict, fresh_id};
use crate::policy::{Bill, Name, Policy};
use crate::zset::EntryId;

impl Limiter {
    /// As [`Self::admit`], for a bill that does not wait and a limiter without a shared store.
    pub fn admit_at_once(self: &Arc<Self>, rules: &Rules, bill: &Bill<'_>) -> (Verdict, Ticket) {
        let verdict = self.local.decide(&bill.charges);
        let ticket = self.issue(rules, bill, &verdict);
        (verdict, ticket)
    }

    /// Settles a take that is still open: its entry counts, or it is in flight. Says whether it was.
    ///
    /// It is then open no longer, since its entry gets another id.
    pub async fn correct(&self, correction: Correction<'_>) -> bool {
        let excess_id = fresh_id(self.local.keyspace().clock().now());
        let was_open = match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => Box::pin(shared.correct_by_id(correction, excess_id)).await,
            _ => self.local.correct(correction, excess_id),
        };
        if was_open && correction.policy.concurrent.is_some() {
            self.slot_queues.slot_freed(correction.log);
        }
        was_open
    }

    /// Takes a take from those in flight, and leaves its cost as it is.
    pub fn end_lease(&self, policy: &Arc<Policy>, log: Name, id: EntryId) {
        let hold = &lease(policy, log, id);
        self.settle(&Settlement { hold, spent: 0, releases_slot: true });
        self.slot_queues.slot_freed(&hold.log);
    }

    /// As [`Self::end_lease`], but a shared store keeps the lease until its time.
    pub fn forget_lease(&self, policy: &Arc<Policy>, log: Name, id: EntryId) {
        self.local.settle(&Settlement { hold: &lease(policy, log, id), spent: 0, releases_slot: true });
    }

    /// Whether any request or take is waiting for quota or for a slot.
    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// Returns once a shared store has been sent the corrections that this thread has made.
    pub async fn flush(&self) {
        #[cfg(feature = "store")]
        if let Some(shared) = &self.shared {
            shared.flush().await;
        }
    }
}

fn lease(policy: &Arc<Policy>, log: Name, id: EntryId) -> Hold {
    let retention = policy.retention();
    Hold { policy: policy.clone(), log, id, reserved: 0, ceiling: 0, retention, settled: true, in_flight: true }
}
