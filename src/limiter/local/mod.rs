//! The limiter on this process's own keyspace.

mod decide;
mod evict;
mod mirror;
mod operate;
mod window;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

pub(super) use mirror::Marks;
pub use operate::{ClientStatus, LogSize};

use super::{Settlement, fresh_id};
use crate::keyspace::{Companion, Keyspace, LogName, Shards};
use crate::policy::Policies;
use crate::zset::{EntryId, Millis};

pub struct Local {
    keyspace: Arc<Keyspace>,
    /// For work that starts from a key and not from a request.
    policies: ArcSwap<Policies>,
    /// Held while evicting. After a pass that freed too little, it says until when another is pointless.
    next_eviction: Mutex<Millis>,
    /// In tens of seconds: a flood must not flood the log too.
    last_eviction_report: AtomicU64,
}

impl Local {
    pub fn new(keyspace: Arc<Keyspace>) -> Self {
        Self {
            keyspace,
            policies: ArcSwap::default(),
            next_eviction: Mutex::new(0),
            last_eviction_report: AtomicU64::new(0),
        }
    }

    pub fn keyspace(&self) -> &Arc<Keyspace> {
        &self.keyspace
    }

    pub(super) fn policies(&self) -> Arc<Policies> {
        self.policies.load_full()
    }

    /// Takes new policies. Where one's window has grown, its logs now last that long.
    pub fn adopt(&self, policies: Arc<Policies>) {
        let old = self.policies.swap(policies.clone());
        let grown = |name: &[u8]| {
            let retention = policies.named(name)?.retention();
            old.named(name).is_none_or(|old| old.retention() < retention).then_some(retention)
        };
        if !policies.all().iter().any(|policy| grown(policy.name.as_bytes()).is_some()) {
            return;
        }
        self.keyspace.retain(Shards::LOGS, |record, _| {
            if let Some(LogName { policy, companion: None, .. }) = LogName::parse(record.name())
                && let Some(retention) = grown(policy)
            {
                record.set_expiry(record.expires_at().max(window::expiry(&record.set, retention)));
            }
            true
        });
    }

    /// Returns the first of the entries that it adds, for a request that cost more than it reserved.
    pub fn settle(&self, settlement: &Settlement<'_>) -> Option<EntryId> {
        let Settlement { hold, spent, lands } = *settlement;
        let key = self.keyspace.log_key(&hold.log);
        let mut locked = self.keyspace.lock(key.shard().into());
        let now = locked.now();
        // Scored now, because the request's own time may already have left the window.
        let extra = (spent > hold.reserved).then(|| fresh_id(now, spent - hold.reserved));
        if spent != hold.reserved {
            locked.update(key, |log| {
                match extra {
                    Some(first) => log.set.record(first, spent - hold.reserved),
                    None => _ = log.set.forget(hold.id.plus(spent), hold.reserved - spent),
                }
                log.set_expiry(window::expiry(&log.set, hold.retention));
            });
        }
        if lands {
            locked.update(key.companion(Companion::Busy), |busy| busy.set.forget(hold.id, 1));
        }
        extra
    }

    /// Frees expired logs, and evicts ahead of need so that requests seldom have to.
    pub fn upkeep(&self) {
        self.keyspace.clock().follow_wall_clock();
        self.keyspace.sweep(Shards::LOGS);
        self.evict_if_nearly_full();
    }
}
