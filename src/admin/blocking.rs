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

use super::commands::pop::Pop;
use super::db::Db;
use super::resp::Reply;
use super::session::Client;
use crate::keyspace::{Keyspace, Observer};
use crate::limiter::Local;

/// What a blocking command waits for.
pub struct Wait {
    pub pop: Pop,
    pub keys: Vec<Box<[u8]>>,
    pub timeout: Duration,
}

pub struct Waiter {
    ticket: u64,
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

type Line = BTreeMap<u64, Rc<Waiter>>;

#[derive(Default)]
pub struct Blocked {
    lines: RefCell<HashMap<Box<[u8]>, Line>>,
    changes: Arc<Changes>,
    tickets: Cell<u64>,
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
        self.tickets.update(|ticket| ticket + 1);
        client.is_blocked.set(true);
        let waiter = Rc::new(Waiter { ticket: self.tickets.get(), wait, client, socket, answer: Some(sender).into() });
        for name in &waiter.wait.keys {
            let mut lines = self.lines.borrow_mut();
            let line = lines.entry(name.clone()).or_default();
            if line.is_empty() {
                let key = keyspace.key(name);
                let mut locked = keyspace.lock(key.shard().into());
                locked.observe(key, self.changes.clone());
                // The limiter may have written since the command looked.
                if locked.get(key).is_some() {
                    self.changes.changed(name);
                }
            }
            line.insert(waiter.ticket, waiter.clone());
        }
        (waiter, answer)
    }

    pub fn leave(&self, keyspace: &Keyspace, waiter: &Waiter) {
        waiter.client.is_blocked.set(false);
        let mut lines = self.lines.borrow_mut();
        for name in &waiter.wait.keys {
            if lines.get_mut(name).is_some_and(|line| line.remove(&waiter.ticket).is_some() && line.is_empty()) {
                lines.remove(name);
                let (key, observer): (_, Arc<dyn Observer>) = (keyspace.key(name), self.changes.clone());
                keyspace.lock(key.shard().into()).stop_observing(key, &observer);
            }
        }
    }

    /// Resolves once there may be something to `serve`.
    pub async fn changed(&self) {
        self.changes.wake.notified().await;
    }

    pub fn serve(&self, limiter: &Local) {
        if self.changes.any.load(Ordering::Acquire) {
            self.serve_changed(limiter);
        }
    }

    fn serve_changed(&self, limiter: &Local) {
        self.changes.any.store(false, Ordering::SeqCst);
        let keys = std::mem::take(&mut *self.changes.keys.lock());
        keys.iter().for_each(|key| while self.serve_first(limiter, key) {});
    }

    /// Says whether the line has moved.
    fn serve_first(&self, limiter: &Local, key: &[u8]) -> bool {
        let first = self.lines.borrow().get(key).and_then(|line| line.values().next().cloned());
        let Some(waiter) = first else { return false };
        let mut answer = None;
        if !waiter.has_hung_up() {
            let mut db = Db::open(limiter, [key].into_iter());
            if !db.exists(key) {
                return false;
            }
            db.command = waiter.client.last_command.get();
            let reply = answer.insert(Reply::new(waiter.client.protocol.get()));
            let result = waiter.wait.pop.run(&mut db, key, reply);
            reply.settle(0, result);
            db.close(&waiter.client.peer);
        }
        self.leave(limiter.keyspace(), &waiter);
        if let Some((sender, reply)) = waiter.answer.take().zip(answer) {
            _ = sender.send(reply);
        }
        true
    }
}
