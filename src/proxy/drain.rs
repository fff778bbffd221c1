//! Telling a worker's tasks that the process is shutting down, or has been replaced.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use ahash::AHashMap;
use tokio::sync::watch;

use crate::net::Stage;

#[derive(Default)]
pub(super) struct Drain {
    stage: Cell<Stage>,
    subscribers: RefCell<AHashMap<u64, Waker>>,
    next_key: Cell<u64>,
}

impl Drain {
    /// Returns when the time for a shutdown has run out.
    pub async fn follow(&self, mut stages: watch::Receiver<Stage>) {
        loop {
            self.stage.set(*stages.borrow_and_update());
            self.subscribers.borrow().values().for_each(Waker::wake_by_ref);
            if let Stage::ShuttingDown { timeout } = self.stage.get() {
                return tokio::time::sleep(timeout).await;
            }
            if stages.changed().await.is_err() {
                return;
            }
        }
    }

    pub fn stage(&self) -> Stage {
        self.stage.get()
    }

    /// Whether the process is shutting down.
    pub fn has_begun(&self) -> bool {
        matches!(self.stage(), Stage::ShuttingDown { .. })
    }

    /// While the subscription lasts, the current task is woken at each new stage.
    pub async fn subscribe(self: &Rc<Self>) -> Subscription {
        let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        let key = self.next_key.replace(self.next_key.get() + 1);
        self.subscribers.borrow_mut().insert(key, task);
        Subscription { drain: self.clone(), key }
    }

    pub async fn begun(self: &Rc<Self>) {
        let _subscription = self.subscribe().await;
        poll_fn(|_| if self.has_begun() { Poll::Ready(()) } else { Poll::Pending }).await;
    }
}

pub(super) struct Subscription {
    drain: Rc<Drain>,
    key: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.drain.subscribers.borrow_mut().remove(&self.key);
    }
}
