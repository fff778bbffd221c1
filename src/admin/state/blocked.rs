//! Clients that wait for a member. They are served in the order in which they came, straight after the write that
//! brought it, so that no later command can take it first.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::SockRef;
use tokio::sync::{Notify, oneshot};

use super::clients::Client;
use crate::admin::db::Db;
use crate::admin::protocol::{Reply, Result};
use crate::keyspace::{Keyspace, Observer};
use crate::limiter::Local;

/// Serves a blocked client from a key that now exists.
type Serve = dyn Fn(&mut Db, &[u8], &mut Reply) -> Result;

/// What a blocking command waits for.
pub struct Wait {
    pub serve: Box<Serve>,
    pub keys: Vec<Box<[u8]>>,
    pub timeout: Duration,
}

pub struct Waiter {
    arrival: u64,
    wait: Wait,
    client: Rc<Client>,
    socket: Option<Rc<OwnedFd>>,
    answer: Cell<Option<oneshot::Sender<Reply>>>,
}

impl Waiter {
    /// Asks the kernel, since the connection's task may not have run since the peer left.
    fn has_hung_up(&self) -> bool {
        self.socket.as_ref().is_some_and(|socket| match SockRef::from(&**socket).peek(&mut [MaybeUninit::uninit()]) {
            Ok(length) => length == 0,
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        })
    }
}

/// The awaited keys that have changed. The limiter's threads write here too.
#[derive(Default)]
struct Changes {
    /// Whether `keys` has any, which is asked after every command.
    any: AtomicBool,
    keys: Mutex<Vec<Box<[u8]>>>,
    wake: Notify,
}

impl Observer for Changes {
    fn changed(&self, name: &[u8]) {
        let mut keys = self.keys.lock();
        if !keys.iter().rev().take(16).any(|key| **key == *name) {
            keys.push(name.into());
        }
        self.any.store(true, Ordering::Release);
        self.wake.notify_one();
    }
}

/// The clients that wait for one key, by their order of arrival.
type WaitQueue = BTreeMap<u64, Rc<Waiter>>;

#[derive(Default)]
pub struct Blocked {
    queues: RefCell<HashMap<Box<[u8]>, WaitQueue>>,
    changes: Arc<Changes>,
    arrivals: Cell<u64>,
}

impl Blocked {
    /// The caller must `leave` when it stops waiting.
    pub fn join(
        &self,
        keyspace: &Keyspace,
        wait: Wait,
        client: Rc<Client>,
        socket: Option<Rc<OwnedFd>>,
    ) -> (Rc<Waiter>, oneshot::Receiver<Reply>) {
        let (sender, answer) = oneshot::channel();
        self.arrivals.update(|arrival| arrival + 1);
        client.is_blocked.set(true);
        let waiter =
            Rc::new(Waiter { arrival: self.arrivals.get(), wait, client, socket, answer: Some(sender).into() });
        for name in &waiter.wait.keys {
            let mut queues = self.queues.borrow_mut();
            let queue = queues.entry(name.clone()).or_default();
            if queue.is_empty() {
                let key = keyspace.key(name);
                let mut locked = keyspace.lock(key.shard().into());
                locked.observe(key, self.changes.clone());
                // The limiter may have written since the command looked.
                if locked.get(key).is_some() {
                    self.changes.changed(name);
                }
            }
            queue.insert(waiter.arrival, waiter.clone());
        }
        (waiter, answer)
    }

    pub fn leave(&self, keyspace: &Keyspace, waiter: &Waiter) {
        waiter.client.is_blocked.set(false);
        let mut queues = self.queues.borrow_mut();
        for name in &waiter.wait.keys {
            if queues.get_mut(name).is_some_and(|queue| queue.remove(&waiter.arrival).is_some() && queue.is_empty()) {
                queues.remove(name);
                let key = keyspace.key(name);
                let observer: Arc<dyn Observer> = self.changes.clone();
                keyspace.lock(key.shard().into()).stop_observing(key, &observer);
            }
        }
    }

    /// Resolves once there may be something to `serve`.
    pub async fn changed(&self) {
        self.changes.wake.notified().await;
    }

    pub fn serve(&self, limiter: &Local) {
        if !self.changes.any.load(Ordering::Acquire) {
            return;
        }
        self.changes.any.store(false, Ordering::SeqCst);
        let keys = std::mem::take(&mut *self.changes.keys.lock());
        keys.iter().for_each(|key| while self.serve_first(limiter, key) {});
    }

    /// Serves or drops the first client that waits for `key`. False if there is none, or nothing for it.
    fn serve_first(&self, limiter: &Local, key: &[u8]) -> bool {
        let first = self.queues.borrow().get(key).and_then(|queue| queue.values().next().cloned());
        let Some(waiter) = first else { return false };
        let mut answer = None;
        if !waiter.has_hung_up() {
            let mut db = Db::open(limiter, [key].into_iter());
            if !db.exists(key) {
                return false;
            }
            db.command = waiter.client.last_command.get();
            let reply = answer.insert(Reply::new(waiter.client.protocol.get()));
            let result = (waiter.wait.serve)(&mut db, key, reply);
            reply.finish(0, result);
            db.close(&waiter.client.peer);
        }
        self.leave(limiter.keyspace(), &waiter);
        if let Some((sender, reply)) = waiter.answer.take().zip(answer) {
            _ = sender.send(reply);
        }
        true
    }
}
