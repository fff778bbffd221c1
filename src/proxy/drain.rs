//! Telling a worker's tasks that it is shutting down.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use ahash::AHashMap;

#[derive(Default)]
pub(super) struct Drain {
    has_begun: Cell<bool>,
    subscribers: RefCell<AHashMap<u64, Waker>>,
    next_key: Cell<u64>,
}

impl Drain {
    pub fn begin(&self) {
        self.has_begun.set(true);
        self.subscribers.take().into_iter().for_each(|(_, task)| task.wake());
    }

    pub fn has_begun(&self) -> bool {
        self.has_begun.get()
    }

    /// While the subscription lasts, the current task is woken when the drain begins.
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
