//! The keys that one connection watches.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::admin::db::Db;
use crate::admin::limits::MAX_INPUT;
use crate::admin::protocol::Result;
use crate::keyspace::{Keyspace, Observer};

/// What watching a key costs beyond its name.
const BYTES_PER_KEY: usize = 128;

/// Dropping it locks the keys' shards, so no `Db` may be open then.
pub struct Watch {
    keyspace: Arc<Keyspace>,
    changed: Arc<Changed>,
    /// Each key, and whether it existed: expiry is not reported to observers.
    keys: HashMap<Box<[u8]>, bool>,
    bytes: usize,
}

#[derive(Default)]
struct Changed(AtomicBool);

impl Observer for Changed {
    fn changed(&self, _: &[u8]) {
        self.0.store(true, Relaxed);
    }
}

impl Watch {
    pub fn new(keyspace: Arc<Keyspace>) -> Self {
        Self { keyspace, changed: Arc::default(), keys: HashMap::new(), bytes: 0 }
    }

    /// One that makes the next `EXEC` fail.
    pub fn triggered(keyspace: Arc<Keyspace>) -> Self {
        Self { keyspace, changed: Arc::new(Changed(true.into())), keys: HashMap::new(), bytes: 0 }
    }

    pub fn add(&mut self, name: &[u8]) -> Result {
        if self.keys.contains_key(name) {
            return Ok(());
        }
        if self.bytes + name.len() + BYTES_PER_KEY > MAX_INPUT {
            self.changed.0.store(true, Relaxed);
            return Err(format!("ERR a connection may watch {} MiB of keys", MAX_INPUT >> 20).into());
        }
        self.bytes += name.len() + BYTES_PER_KEY;
        let key = self.keyspace.key(name);
        let mut locked = self.keyspace.lock(key.shard().into());
        // This also frees a key that has expired already, whose sweep would look like a change.
        self.keys.insert(name.into(), locked.edit(key, |record| !record.set.is_empty()));
        locked.observe(key, self.changed.clone());
        Ok(())
    }

    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        self.keys.keys().map(|name| &**name)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_changed(&self, db: &Db) -> bool {
        self.changed.0.load(Relaxed) || self.keys.iter().any(|(name, existed)| *existed && !db.exists(name))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let observer: Arc<dyn Observer> = self.changed.clone();
        for key in self.keys().map(|name| self.keyspace.key(name)) {
            self.keyspace.lock(key.shard().into()).stop_observing(key, &observer);
        }
    }
}
