//! Requests that `max_wait` holds until the time for which they have reserved quota.
//!
//! Requests with the same charges share a queue, and its reservations belong to the queue: whoever is first takes the
//! earliest, and whoever leaves gives back the latest. So when some leave, the rest move up. Takes and requests
//! never exchange reservations, since a take's id is a secret and a request's is not.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::{Ticket, Verdict};
use crate::policy::{Charge, Name};
use crate::zset::Weight;

/// How soon a ban reaches requests that are already waiting.
const RECHECK: Duration = Duration::from_millis(100);

type QueueKey = SmallVec<[(Name, u16, Weight, bool); 1]>;

struct Reservation {
    due: Instant,
    verdict: Verdict,
    ticket: Ticket,
}

#[derive(Default)]
struct Queue {
    /// Fair, so that holding it means being first.
    front: tokio::sync::Mutex<()>,
    /// One for each request in the queue, the earliest first.
    reservations: Mutex<VecDeque<Reservation>>,
    earlier_arrived: Notify,
}

#[derive(Default)]
pub(super) struct Reservations(Mutex<AHashMap<QueueKey, Arc<Queue>>>);

/// One request's place in its queue.
struct Place<'a> {
    all: &'a Reservations,
    key: QueueKey,
    queue: Arc<Queue>,
    has_taken: bool,
}

impl Reservations {
    /// Waits for a reservation to be due. It ends early, and gives one back, if `refusal` has a verdict.
    pub async fn wait(
        &self,
        charges: &[Charge<'_>],
        verdict: Verdict,
        ticket: Ticket,
        refusal: impl Fn() -> Option<Verdict>,
    ) -> Result<(Verdict, Ticket), Verdict> {
        let due = Instant::now() + Duration::from_millis(verdict.delay());
        let mut place = self.join(charges, Reservation { due, verdict, ticket });
        let queue = place.queue.clone();
        let _first = queue.front.lock().await;
        loop {
            if let Some(refusal) = refusal() {
                return Err(refusal);
            }
            let now = Instant::now();
            let next_look = {
                let mut reservations = queue.reservations.lock();
                if let Some(Reservation { verdict, mut ticket, .. }) =
                    reservations.pop_front_if(|first| first.due <= now)
                {
                    place.has_taken = true;
                    ticket.end_wait();
                    return Ok((verdict, ticket));
                }
                reservations.front().map_or(now, |first| first.due).min(now + RECHECK)
            };
            let _ = timeout_at(next_look, queue.earlier_arrived.notified()).await;
        }
    }

    fn join(&self, charges: &[Charge<'_>], reservation: Reservation) -> Place<'_> {
        let terms = |charge: &Charge<'_>| (charge.log.clone(), charge.tier, charge.cost, charge.policy.is_for_take);
        let key: QueueKey = charges.iter().map(terms).collect();
        let mut queues = self.0.lock();
        let queue = queues.entry(key.clone()).or_default().clone();
        let mut reservations = queue.reservations.lock();
        let rank = reservations.partition_point(|other| other.verdict.id.millis() <= reservation.verdict.id.millis());
        reservations.insert(rank, reservation);
        if rank == 0 {
            queue.earlier_arrived.notify_one();
        }
        drop(reservations);
        Place { all: self, key, queue, has_taken: false }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        // Dropped last, since giving it back takes other locks.
        let _latest = (!self.has_taken).then(|| self.queue.reservations.lock().pop_back());
        let mut queues = self.all.0.lock();
        let is_empty = |queue: &Arc<Queue>| queue.reservations.lock().is_empty();
        if queues.get(&self.key).is_some_and(is_empty) {
            queues.remove(&self.key);
        }
    }
}
