//! A bound on what one worker has in use at the upstream, with a share for each client address.
//!
//! An address may hold seven eighths of what the others leave, so a newcomer finds room whatever one address does.
//! Requests that find none wait, and their addresses take turns.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::net::IpAddr;
use std::rc::Rc;

use ahash::AHashMap;
use tokio::sync::oneshot::{Receiver, Sender, channel};

use crate::net::{AddressShares, host_of};

/// An address may hold this many for each one that it leaves free.
const HELD_FOR_EACH_FREE: usize = 7;

/// Whose share a permit counts in. `None` is for what all clients use together, which only the bound limits.
pub type Holder = Option<IpAddr>;

#[derive(Default)]
pub struct Permits {
    bound: Cell<usize>,
    in_use: Cell<usize>,
    shares: AddressShares,
    waiters: RefCell<Waiters>,
}

#[derive(Default)]
struct Waiters {
    by_holder: AHashMap<Holder, VecDeque<Sender<Permit>>>,
    /// The keys of `by_holder`, with the next to be served first.
    turns: VecDeque<Holder>,
}

pub struct Permit {
    permits: Rc<Permits>,
    holder: Holder,
}

impl Permits {
    pub fn in_use(&self) -> usize {
        self.in_use.get()
    }

    pub fn held_by(&self, holder: Holder) -> usize {
        holder.map_or(0, |address| self.shares.held_by(address))
    }

    /// Waiters get each permit as it is returned, so this never takes one from a waiter that could have had it.
    pub fn try_acquire(self: &Rc<Self>, bound: usize, holder: Holder) -> Option<Permit> {
        if self.bound.replace(bound) < bound {
            self.serve_waiters();
        }
        self.grant(holder)
    }

    /// Call it after [`Self::try_acquire`] has failed. Dropping the receiver leaves the queue.
    pub fn enqueue(&self, holder: Holder) -> Receiver<Permit> {
        let (sender, receiver) = channel();
        let holder = holder.map(host_of);
        let Waiters { by_holder, turns } = &mut *self.waiters.borrow_mut();
        let queue = by_holder.entry(holder).or_insert_with(|| {
            turns.push_back(holder);
            VecDeque::new()
        });
        queue.push_back(sender);
        receiver
    }

    /// Forgets the waiters that have left.
    pub fn prune(&self) {
        let Waiters { by_holder, turns } = &mut *self.waiters.borrow_mut();
        by_holder.retain(|_, queue| {
            queue.retain(|waiter| !waiter.is_closed());
            !queue.is_empty()
        });
        turns.retain(|holder| by_holder.contains_key(holder));
    }

    fn grant(self: &Rc<Self>, holder: Holder) -> Option<Permit> {
        let left_after = self.bound.get().checked_sub(self.in_use.get() + 1)?;
        let share = left_after.saturating_mul(HELD_FOR_EACH_FREE).saturating_add(1);
        if holder.is_some_and(|address| !self.shares.try_take(address, 1, share)) {
            return None;
        }
        self.in_use.update(|count| count + 1);
        Some(Permit { permits: self.clone(), holder })
    }

    fn serve_waiters(self: &Rc<Self>) {
        let Waiters { by_holder, turns } = &mut *self.waiters.borrow_mut();
        let mut passed_over = 0;
        while passed_over < turns.len()
            && self.in_use.get() < self.bound.get()
            && let Some(holder) = turns.pop_front()
        {
            let queue = by_holder.entry(holder).or_default();
            while queue.pop_front_if(|waiter| waiter.is_closed()).is_some() {}
            if queue.is_empty() {
                by_holder.remove(&holder);
                continue;
            }
            turns.push_back(holder);
            passed_over += 1;
            if let Some(permit) = self.grant(holder)
                && let Some(waiter) = queue.pop_front()
            {
                // This cannot fail: the waiter is on this thread, and was there a moment ago.
                _ = waiter.send(permit);
                passed_over = 0;
            }
        }
    }
}

impl Permit {
    /// From now on it counts towards the bound only.
    pub fn leave_share(&mut self) {
        if let Some(address) = self.holder.take() {
            self.permits.shares.give_back(address, 1);
        }
        self.permits.serve_waiters();
    }

    pub fn holder(&self) -> Holder {
        self.holder
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.permits.in_use.update(|count| count - 1);
        self.leave_share();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(last: u8) -> Holder {
        Some([192, 0, 2, last].into())
    }

    fn take_all(permits: &Rc<Permits>, bound: usize, holder: Holder) -> Vec<Permit> {
        std::iter::from_fn(|| permits.try_acquire(bound, holder)).collect()
    }

    #[test]
    fn each_address_leaves_room_for_the_next_until_the_bound() {
        let permits = Rc::default();
        let held = [1, 2, 3, 4, 5].map(|last| take_all(&permits, 512, address(last)));
        assert_eq!(held.each_ref().map(Vec::len), [448, 56, 7, 1, 0]);
        drop(held);
        assert_eq!(take_all(&permits, 512, None).len(), 512);
    }

    #[test]
    fn addresses_take_turns_and_one_that_has_left_is_passed_over() {
        let permits = Rc::<Permits>::default();
        let first = permits.try_acquire(1, address(1));
        drop(permits.enqueue(address(3)));
        let mut waiters = [1, 1, 1, 2].map(|last| permits.enqueue(address(last)));
        drop(first);
        for turn in [0, 3, 1, 2] {
            let permit = waiters[turn].try_recv().unwrap();
            assert!(permits.try_acquire(1, address(9)).is_none());
            drop(permit);
        }
        assert_eq!(permits.in_use(), 0);
    }

    #[test]
    fn a_higher_bound_goes_to_waiters_first() {
        let permits = Rc::<Permits>::default();
        let _held = permits.try_acquire(1, address(1));
        let mut waiter = permits.enqueue(address(2));
        assert!(permits.try_acquire(2, address(3)).is_none());
        assert!(waiter.try_recv().is_ok());
    }
}
