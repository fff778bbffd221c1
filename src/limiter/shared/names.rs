//! What the limiter's keys are called in the store.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use redis::cluster_routing::Slot;

use crate::keyspace::{Companion, LOG_PREFIX, LogName};
use crate::limiter::{StoreSettings, Topology};
use crate::policy::Name;

/// One of a log's keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StoreKey {
    Log,
    Companion(Companion),
    /// The script's own cache. It does not start with `rate:`, so the admin port does not show it.
    Sums,
}

pub(super) struct Names {
    prefix: Vec<u8>,
    /// Whether logs are spread over slots. A prefix with a hash tag keeps them all in one.
    spread: AtomicBool,
}

impl Names {
    pub fn new(settings: &StoreSettings) -> Self {
        let spread = settings.url.topology == Topology::Cluster && !settings.has_hash_tag();
        Self { prefix: settings.prefix.clone().into_bytes(), spread: spread.into() }
    }

    /// For a single endpoint that turns out to check slots, as a Cluster does.
    pub fn spread_over_slots(&self) {
        self.spread.store(true, Relaxed);
    }

    pub fn is_spread(&self) -> bool {
        self.spread.load(Relaxed)
    }

    pub fn of_log(&self, log: &[u8]) -> Name {
        self.prefix.iter().chain(log).copied().collect()
    }

    pub fn of(&self, log: &[u8], key: StoreKey) -> Vec<u8> {
        let mut name = Vec::new();
        self.write(log, key, &mut name);
        name
    }

    /// Where logs are spread, each of a log's other keys has the log's whole name as its hash tag, and so shares its slot.
    pub fn write(&self, log: &[u8], key: StoreKey, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.prefix);
        if key == StoreKey::Sums {
            out.extend_from_slice(b"sums:");
        }
        let tagged = self.is_spread() && key != StoreKey::Log;
        if tagged {
            out.push(b'{');
            out.extend_from_slice(&self.prefix);
        }
        out.extend_from_slice(log);
        if tagged {
            out.push(b'}');
        }
        if let StoreKey::Companion(companion) = key {
            out.extend_from_slice(companion.suffix().as_bytes());
        }
    }

    /// The store's name for a key of the admin port.
    pub fn in_store(&self, key: &[u8]) -> Vec<u8> {
        let (log, companion) = LogName::parse(key).map_or((key, None), |name| (name.log, name.companion));
        self.of(log, companion.map_or(StoreKey::Log, StoreKey::Companion))
    }

    /// The reverse of [`Self::in_store`]. `None` for a key that is not the limiter's.
    pub fn in_admin(&self, stored: &[u8]) -> Option<Vec<u8>> {
        let name = stored.strip_prefix(&self.prefix[..])?;
        let name = match name.strip_prefix(b"{").filter(|_| self.is_spread()) {
            Some(tagged) => {
                tagged.strip_prefix(&self.prefix[..])?.iter().copied().filter(|byte| *byte != b'}').collect()
            }
            None => name.to_vec(),
        };
        name.starts_with(LOG_PREFIX.as_bytes()).then_some(name)
    }

    /// A pattern for the keys that start with the prefix and then `start`.
    pub fn pattern(&self, start: &str) -> Vec<u8> {
        let escaped = |&byte: &u8| b"*?[]\\".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
        self.prefix.iter().chain(start.as_bytes()).flat_map(escaped).chain(*b"*").collect()
    }

    /// Logs with equal results can be in one call.
    pub fn slot(&self, log: &[u8]) -> Option<Slot> {
        self.is_spread().then(|| Slot::for_key(self.of_log(log)))
    }
}
