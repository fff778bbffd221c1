//! Requests waiting, in order of arrival, for one of a client's requests in flight to end.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::policy::Name;

/// More than this for one client are refused at once.
const LONGEST: usize = 1000;
/// A slot that an operator or another replica frees wakes nobody here.
const RECHECK: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Queue {
    /// Fair, so that holding it means being first.
    front: tokio::sync::Mutex<()>,
    freed: Notify,
}

#[derive(Default)]
pub(super) struct SlotQueues(Mutex<AHashMap<Name, (Arc<Queue>, usize)>>);

pub(super) struct Place<'a> {
    queues: &'a SlotQueues,
    log: &'a Name,
    queue: Arc<Queue>,
}

impl SlotQueues {
    pub fn has_waiters(&self, log: &Name) -> bool {
        self.0.lock().contains_key(log)
    }

    pub fn join<'a>(&'a self, log: &'a Name) -> Option<Place<'a>> {
        let mut queues = self.0.lock();
        let (queue, length) = queues.entry(log.clone()).or_default();
        (*length < LONGEST).then(|| {
            *length += 1;
            Place { queues: self, log, queue: queue.clone() }
        })
    }

    pub fn slot_freed(&self, log: &Name) {
        if let Some((queue, _)) = self.0.lock().get(log) {
            queue.freed.notify_one();
        }
    }
}

impl Place<'_> {
    /// The caller is first for as long as it keeps the result.
    pub async fn reach_front(&self) -> impl Sized {
        self.queue.front.lock().await
    }

    pub async fn slot_may_be_free(&self) {
        let _ = tokio::time::timeout(RECHECK, self.queue.freed.notified()).await;
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut queues = self.queues.0.lock();
        match queues.get_mut(self.log) {
            Some((_, length)) if *length > 1 => *length -= 1,
            _ => _ = queues.remove(self.log),
        }
    }
}
