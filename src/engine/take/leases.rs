//! Takes that are in flight: each holds a `concurrent` slot, or keeps its entry from being merged.

use std::collections::BTreeMap;

use crate::limiter::Ticket;
use crate::policy::Policy;
use crate::zset::{EntryId, Millis};

/// Of each kind. Past it, the lease that would have ended first ends now.
const MOST_LEASES: usize = 50_000;

/// By the end of the lease. Dropping a ticket frees its slot.
type Tickets = BTreeMap<(Millis, EntryId), Ticket>;

/// In two kinds, so that takes which nobody needs to settle cannot push out those that hold a slot.
#[derive(Default)]
pub struct Leases {
    with_slot: Tickets,
    without_slot: Tickets,
}

impl Leases {
    pub fn insert(&mut self, policy: &Policy, id: EntryId, ticket: Ticket) {
        let tickets = self.of(policy);
        if tickets.len() >= MOST_LEASES {
            tickets.pop_first();
        }
        tickets.insert(key(policy, id), ticket);
    }

    pub fn end(&mut self, policy: &Policy, id: EntryId) {
        self.of(policy).remove(&key(policy, id));
    }

    pub fn end_through(&mut self, time: Millis) {
        for tickets in [&mut self.with_slot, &mut self.without_slot] {
            while let Some(expired) = tickets.first_entry().filter(|first| first.key().0 <= time) {
                expired.remove();
            }
        }
    }

    pub fn has_slots(&self) -> bool {
        !self.with_slot.is_empty()
    }

    fn of(&mut self, policy: &Policy) -> &mut Tickets {
        if policy.concurrent.is_some() { &mut self.with_slot } else { &mut self.without_slot }
    }
}

fn key(policy: &Policy, id: EntryId) -> (Millis, EntryId) {
    (id.millis() + policy.lease.millis(), id)
}
