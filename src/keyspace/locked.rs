//! Reading and writing keys while their shards are held.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;
use smallvec::SmallVec;

use super::shard::{Observer, Record, Shard};
use super::{Key, Keyspace, ShardId, Shards};
use crate::zset::Millis;

type Guard<'a> = (ShardId, MutexGuard<'a, Shard>);

/// Some shards, held at one instant. Expired keys are invisible here, and an empty set does not exist.
///
/// Using a key whose shard was not locked is a bug in the caller, and panics.
pub struct Locked<'a> {
    keyspace: &'a Keyspace,
    guards: SmallVec<[Guard<'a>; 1]>,
    now: Millis,
}

impl<'a> Locked<'a> {
    pub(super) fn new(keyspace: &'a Keyspace, shards: Shards) -> Self {
        let guards = shards.iter().map(|id| (id, keyspace.shards[id.index()].0.lock())).collect();
        Self { keyspace, guards, now: keyspace.clock.now() }
    }

    pub fn now(&self) -> Millis {
        self.now
    }

    pub fn get(&self, key: Key<'_>) -> Option<&Record> {
        let shard = self.shard(key.shard());
        Some(shard.record(shard.position(key)?)).filter(|record| record.is_live(self.now))
    }

    /// Edits the key's record, an empty one if there is none, and tells the key's observers.
    pub fn update<R>(&mut self, key: Key<'_>, edit: impl FnOnce(&mut Record) -> R) -> R {
        self.touch(key);
        self.edit(key, edit)
    }

    /// As [`Self::update`], for a write that may turn out to change nothing: call [`Self::touch`] if it did.
    pub fn edit<R>(&mut self, key: Key<'_>, edit: impl FnOnce(&mut Record) -> R) -> R {
        self.edit_for(None, key, edit)
    }

    /// As [`Self::edit`]. If the key is new, it counts towards the share of `ip`.
    pub fn edit_for<R>(&mut self, ip: Option<IpAddr>, key: Key<'_>, edit: impl FnOnce(&mut Record) -> R) -> R {
        let now = self.now;
        let keyspace = self.keyspace;
        let origin = || ip.map(|ip| keyspace.origin(ip));
        self.write(key.shard(), |shard| {
            let position = match shard.position(key) {
                Some(position) if shard.record(position).is_live(now) => position,
                Some(expired) => {
                    shard.remove(expired);
                    shard.insert(key, origin())
                }
                None => shard.insert(key, origin()),
            };
            let result = shard.edit(position, edit);
            if shard.record(position).set.is_empty() {
                shard.remove(position);
            }
            result
        })
    }

    /// Tells the key's observers that it changed, and marks the state as needing a save.
    pub fn touch(&mut self, key: Key<'_>) {
        self.shard_mut(key.shard()).announce(key.stem, key.suffix());
    }

    /// Returns the record, so that a large one can be freed after the lock is let go.
    pub fn remove(&mut self, key: Key<'_>) -> Option<Record> {
        let now = self.now;
        let record = self.write(key.shard(), |shard| shard.remove(shard.position(key)?))?;
        self.touch(key);
        record.is_live(now).then_some(record)
    }

    /// Visits the live records among the `count` before `cursor`, and returns the next cursor. A scan starts at
    /// `usize::MAX` and ends at 0; it visits every record that exists throughout, perhaps more than once.
    pub fn scan(&self, shard: ShardId, cursor: usize, count: usize, visit: impl FnMut(&Record)) -> usize {
        let shard = self.shard(shard);
        let end = cursor.min(shard.totals().keys);
        let start = end.saturating_sub(count);
        (start..end).rev().map(|at| shard.record(at)).filter(|record| record.is_live(self.now)).for_each(visit);
        start
    }

    /// As [`Self::scan`], and removes the records that have expired or that `keep` empties or turns down.
    pub fn retain(
        &mut self,
        shard: ShardId,
        cursor: usize,
        count: usize,
        mut keep: impl FnMut(&mut Record, Millis) -> bool,
    ) -> usize {
        let now = self.now;
        self.write(shard, |shard| {
            let end = cursor.min(shard.totals().keys);
            let start = end.saturating_sub(count);
            for at in (start..end).rev() {
                let kept = shard.edit(at, |record| record.is_live(now) && keep(record, now) && !record.set.is_empty());
                if !kept && let Some(record) = shard.remove(at) {
                    shard.announce(record.name(), b"");
                }
            }
            start
        })
    }

    /// The number of records in the shard, expired ones included: the bound of [`Self::scan`]'s cursors.
    pub fn slots(&self, shard: ShardId) -> usize {
        self.shard(shard).totals().keys
    }

    pub fn observe(&mut self, key: Key<'_>, observer: Arc<dyn Observer>) {
        self.write(key.shard(), |shard| shard.observe([key.stem, key.suffix()].concat().into(), observer));
    }

    pub fn stop_observing(&mut self, key: Key<'_>, observer: &Arc<dyn Observer>) {
        self.write(key.shard(), |shard| shard.stop_observing(&[key.stem, key.suffix()].concat(), observer));
    }

    /// Unlocks so that a waiting request goes next, even if this thread locks again at once.
    pub fn hand_over(self) {
        self.guards.into_iter().for_each(|(_, guard)| MutexGuard::unlock_fair(guard));
    }

    fn shard(&self, id: ShardId) -> &Shard {
        &self.guards.iter().find(|(held, _)| *held == id).expect("the key's shard is locked").1
    }

    fn shard_mut(&mut self, id: ShardId) -> &mut Shard {
        &mut self.guards.iter_mut().find(|(held, _)| *held == id).expect("the key's shard is locked").1
    }

    fn write<R>(&mut self, id: ShardId, write: impl FnOnce(&mut Shard) -> R) -> R {
        let shard = self.shard_mut(id);
        let result = write(shard);
        let growth = shard.take_growth();
        if growth != 0 {
            let total = if id == ShardId::OPERATOR { &self.keyspace.operator_bytes } else { &self.keyspace.log_bytes };
            total.fetch_add(growth, Relaxed);
        }
        result
    }
}
