//! Blocked networks.
//!
//! The truth is one sorted set in the keyspace, so it is saved and open to raw commands as any other. Requests read an
//! index of it. [`Blocks::apply`] changes both together; after any other write the index is built again.

mod block;
mod filter;
mod index;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ipnet::IpNet;
use parking_lot::{Mutex, MutexGuard, RwLock};

pub use block::{Block, Change};

use super::successor::{Answer, Call, SuccessorSlot};
use super::throttle::Throttle;
use crate::keyspace::{Keyspace, Observer};
use crate::policy::client_network;
use crate::zset::{Millis, Score, ZSet};
use index::Index;

/// It has no second colon, so it is no policy's log, and is never evicted.
pub const BLOCKS_KEY: &[u8] = b"rate:blocks";
/// So many members take under a millisecond to index, which a request can wait for.
pub const BLOCKS_PER_STEP: usize = 1000;

pub struct Blocks {
    keyspace: Arc<Keyspace>,
    index: RwLock<Index>,
    /// Spares a request the lock while nothing is blocked.
    has_any: AtomicBool,
    stale: Arc<Stale>,
    /// Held by whoever changes the index, so that a rebuild loses no change.
    writer: Mutex<()>,
    warnings: Throttle,
    /// After an upgrade, it is that process's blocks that count.
    pub(super) successor: SuccessorSlot,
}

/// Whether the set has been written since the index last agreed with it. It changes only under the set's lock.
struct Stale(AtomicBool);

impl Observer for Stale {
    fn changed(&self, _: &[u8]) {
        self.0.store(true, Relaxed);
    }
}

impl Blocks {
    pub(super) fn new(keyspace: Arc<Keyspace>) -> Self {
        let stale = Arc::new(Stale(true.into()));
        let key = keyspace.key(BLOCKS_KEY);
        keyspace.lock(key.shard().into()).observe(key, stale.clone());
        let blocks = Self {
            keyspace,
            index: RwLock::default(),
            has_any: false.into(),
            stale,
            writer: Mutex::default(),
            warnings: Throttle::default(),
            successor: SuccessorSlot::default(),
        };
        blocks.rebuild_if_stale();
        blocks
    }

    /// Whether the address is blocked, or the IPv4 address that a translator or tunnel has put inside it.
    pub fn covers(&self, ip: IpAddr) -> bool {
        if let Some(successor) = self.successor.get()
            && let Ok(Answer::IsBlocked(is_blocked)) = successor.call(Call::IsBlocked(ip))
        {
            return is_blocked;
        }
        (self.has_any.load(Relaxed) || self.stale.0.load(Relaxed)) && {
            let inside = client_network(ip, 128);
            self.blocked_until(ip.into()).is_some() || (inside.addr() != ip && self.blocked_until(inside).is_some())
        }
    }

    /// When the last block in force that covers all of `network` ends.
    pub fn blocked_until(&self, network: IpNet) -> Option<Millis> {
        if self.stale.0.load(Relaxed) {
            self.rebuild_if_small();
        }
        self.index.read().blocked_until(network).filter(|until| *until > self.now())
    }

    /// Those in force that end soonest.
    pub fn list(&self, count: usize) -> Vec<Block> {
        let mut blocks = Vec::new();
        self.read(|set, in_force| {
            let ranks = in_force.start..in_force.start + count;
            set.for_each(ranks, |member, until| blocks.extend(Block::read(member, until)));
        });
        blocks
    }

    pub fn count(&self) -> usize {
        self.read(|_, in_force| in_force.len())
    }

    /// What puts `block` in the place of this network's blocks, and whether one of those is in force.
    pub(super) fn replacement(&self, network: IpNet, block: Option<&Block>) -> (Vec<Change>, bool) {
        self.rebuild_if_stale();
        let index = self.index.read();
        let removals = index.members_of(network).map(|(member, _)| (member.clone(), None));
        let was_blocked = index.members_of(network).any(|(_, until)| *until > self.now());
        (removals.chain(block.map(Block::to_change)).collect(), was_blocked)
    }

    pub(super) fn apply(&self, changes: &[Change]) {
        self.write(&self.writer.lock(), changes);
    }

    fn write(&self, _writer: &MutexGuard<'_, ()>, changes: &[Change]) {
        let key = self.keyspace.key(BLOCKS_KEY);
        for step in changes.chunks(BLOCKS_PER_STEP) {
            let mut locked = self.keyspace.lock(key.shard().into());
            let was_stale = self.stale.0.load(Relaxed);
            locked.update(key, |record| {
                for (member, until) in step {
                    match until {
                        Some(until) => record.set.insert(member, Score::or_zero(*until)),
                        None => _ = record.set.remove(member),
                    }
                }
            });
            self.stale.0.store(was_stale, Relaxed);
            locked.hand_over();
            let mut index = self.index.write();
            let before = index.bytes();
            step.iter().for_each(|(member, until)| self.index_member(&mut index, member, *until));
            self.keyspace.note_index_size(before, index.bytes());
            self.has_any.store(!index.is_empty(), Relaxed);
        }
    }

    /// Follows raw commands on a large set, and removes the blocks that have ended.
    pub(super) fn upkeep(&self) {
        self.rebuild_if_stale();
        let writer = self.writer.lock();
        let mut ended = Vec::new();
        self.read(|set, in_force| set.for_each(0..in_force.start, |member, _| ended.push((member.into(), None))));
        self.write(&writer, &ended);
    }

    /// Shows the set under its lock, with the ranks of the blocks that are in force.
    pub(super) fn read<T>(&self, look: impl FnOnce(&ZSet, Range<usize>) -> T) -> T {
        let key = self.keyspace.key(BLOCKS_KEY);
        let locked = self.keyspace.lock(key.shard().into());
        let empty = ZSet::new();
        let set = locked.get(key).map_or(&empty, |record| &record.set);
        look(set, set.count_scores(|until| until <= locked.now() as f64)..set.len())
    }

    pub(super) fn now(&self) -> Millis {
        self.keyspace.clock().now()
    }

    #[cold]
    fn rebuild_if_small(&self) {
        if self.read(|set, _| set.len()) <= BLOCKS_PER_STEP && !self.writer.is_locked() {
            self.rebuild_if_stale();
        }
    }

    fn rebuild_if_stale(&self) {
        let _writer = self.writer.lock();
        let key = self.keyspace.key(BLOCKS_KEY);
        let mut locked = self.keyspace.lock(key.shard().into());
        if !self.stale.0.swap(false, Relaxed) {
            return;
        }
        // A set that was renamed or copied here may have brought one. Only its score ends a block.
        locked.edit(key, |record| record.set_expiry(None));
        let set = locked.get(key).map(|record| record.set.clone()).unwrap_or_default();
        drop(locked);
        let mut index = Index::default();
        set.for_each(0..set.len(), |member, until| self.index_member(&mut index, member, Some(until)));
        self.has_any.store(!index.is_empty(), Relaxed);
        let bytes = index.bytes();
        // Freed once requests have the lock again.
        let old = std::mem::replace(&mut *self.index.write(), index);
        self.keyspace.note_index_size(old.bytes(), bytes);
    }

    fn index_member(&self, index: &mut Index, member: &[u8], until: Option<f64>) {
        let is_network = index.set(member, until.map(|until| until as Millis));
        if !is_network && until.is_some() && !member.trim_ascii().is_empty() && self.warnings.is_due(self.now()) {
            let example = member[..member.len().min(100)].escape_ascii();
            tracing::warn!(%example, "rate:blocks has members that are not networks, and they block nothing");
        }
    }
}
