//! Named sorted sets, with expiry and a memory budget.
//!
//! Keys that start with `rate:` are spread over [`LOG_SHARDS`] shards; a log and its companions share one. Every other
//! key is an operator's and lives in one further shard, so that heavy work on those never holds a lock that a request
//! needs.

mod clock;
mod key;
mod locked;
mod name;
mod origins;
mod shard;
mod slab;
pub mod snapshot;
#[cfg(test)]
mod tests;

use std::hint::black_box;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use smallvec::SmallVec;

pub use clock::{Clock, WallOffset};
pub use key::{Companion, Key, LOG_PREFIX, LOG_SHARDS, LogName, ShardId, Shards};
pub use locked::Locked;
pub use origins::Origin;
pub use shard::{Observer, Record, Totals};

use crate::zset::Millis;
use origins::Origins;
use shard::Shard;

/// How many records a background pass visits before it lets requests have the shard.
const RECORDS_PER_HOLD: usize = 128;
/// The percentage of `max_memory` that making room frees down to.
pub const LOW_WATER: usize = 90;

/// On its own cache lines, so that threads on neighbouring shards do not slow each other.
#[repr(align(128))]
struct ShardLock(Mutex<Shard>);

pub struct Keyspace {
    shards: Box<[ShardLock]>,
    /// Randomly keyed, because clients choose the names.
    hasher: ahash::RandomState,
    clock: Clock,
    max_memory: AtomicUsize,
    log_bytes: AtomicUsize,
    operator_bytes: AtomicUsize,
    origins: Arc<Origins>,
    id: AtomicU64,
}

impl Keyspace {
    pub fn new(clock: Clock, max_memory: usize) -> Self {
        let origins = Arc::<Origins>::default();
        let shard = |index| ShardLock(Mutex::new(Shard::new((index < LOG_SHARDS).then(|| origins.clone()))));
        Self {
            shards: (0..=LOG_SHARDS).map(shard).collect(),
            origins,
            id: ahash::RandomState::new().hash_one(0).into(),
            hasher: ahash::RandomState::new(),
            clock,
            max_memory: AtomicUsize::new(max_memory),
            log_bytes: AtomicUsize::new(0),
            operator_bytes: AtomicUsize::new(0),
        }
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// A random number that the state file keeps. A shared store knows this replica's entries by it.
    pub fn id(&self) -> u64 {
        self.id.load(Relaxed)
    }

    pub fn origin(&self, ip: IpAddr) -> Origin {
        Origin::of(ip, &self.hasher)
    }

    /// Whether the keys that an address has started leave enough memory for everyone else.
    pub fn is_within_share(&self, origin: Origin) -> bool {
        let room = (self.max_memory() / 100 * LOW_WATER).saturating_sub(self.operator_memory());
        self.origins.is_within_share(origin, room)
    }

    /// Any key, by its full name.
    pub fn key<'a>(&self, name: &'a [u8]) -> Key<'a> {
        match LogName::parse(name) {
            Some(LogName { log, companion: Some(companion), .. }) => self.log_key(log).companion(companion),
            _ if name.starts_with(LOG_PREFIX.as_bytes()) => self.log_key(name),
            _ => Key::of_operator(name, self.hasher.hash_one(name)),
        }
    }

    /// The same as [`Self::key`] for a name known to be a log's, without parsing it.
    pub fn log_key<'a>(&self, name: &'a [u8]) -> Key<'a> {
        Key::of_log(name, self.hasher.hash_one(name))
    }

    /// Locks the shards in their fixed order, then reads the clock: a time read earlier could be older than a trim
    /// that another thread has made since.
    pub fn lock(&self, shards: Shards) -> Locked<'_> {
        Locked::new(self, shards)
    }

    /// Brings these logs into the processor's cache. It goes in short passes, so that the reads wait for memory together
    /// and not one after another. A log whose shard is held is left out.
    pub fn warm<'a>(&self, logs: impl Iterator<Item = &'a [u8]>) {
        let hold = |key: Key<'a>| Some((self.shards[key.shard().index()].0.try_lock()?, key));
        let held: SmallVec<[_; 16]> = logs.filter_map(|log| hold(self.log_key(log))).collect();
        let records: SmallVec<[_; 16]> = held.iter().filter_map(|(shard, key)| shard.likely_record(*key)).collect();
        records.iter().for_each(|record| _ = black_box((record.name().len(), record.set.len(), record.notes.tier)));
        records.iter().for_each(|record| _ = black_box((record.set.time_at(0), record.set.newest_time())));
    }

    pub fn max_memory(&self) -> usize {
        self.max_memory.load(Relaxed)
    }

    pub fn set_max_memory(&self, bytes: usize) {
        self.max_memory.store(bytes, Relaxed);
    }

    /// Bytes allocated for all sets, their names and their indexes.
    pub fn used_memory(&self) -> usize {
        self.log_bytes.load(Relaxed) + self.operator_memory()
    }

    /// Counts an index of a `rate:` set, which is kept elsewhere, as used memory.
    pub fn note_index_size(&self, before: usize, after: usize) {
        self.log_bytes.fetch_add(after.wrapping_sub(before), Relaxed);
    }

    /// The part of [`Self::used_memory`] that operators' own sets take.
    pub fn operator_memory(&self) -> usize {
        self.operator_bytes.load(Relaxed)
    }

    /// Includes keys that have expired and wait for the next sweep.
    pub fn totals(&self, shards: Shards) -> Totals {
        shards.iter().map(|id| self.shards[id.index()].0.lock().totals()).fold(Totals::default(), Totals::plus)
    }

    /// Visits every live record of the shards, holding one shard briefly at a time. A record that exists throughout
    /// is visited at least once.
    pub fn for_each(&self, shards: Shards, mut visit: impl FnMut(&Record, Millis)) {
        self.in_steps(shards, |locked, shard, cursor| {
            let now = locked.now();
            locked.scan(shard, cursor, RECORDS_PER_HOLD, |record| visit(record, now))
        });
    }

    /// As [`Self::for_each`], but `keep` may edit the record, or drop it by returning false. Expired records go too.
    pub fn retain(&self, shards: Shards, mut keep: impl FnMut(&mut Record, Millis) -> bool) {
        self.in_steps(shards, |locked, shard, cursor| locked.retain(shard, cursor, RECORDS_PER_HOLD, &mut keep));
    }

    /// Copies of the live records that `is_wanted`, a few at a time, for work that is too slow to do under a lock. A copy of a long
    /// set shares its memory. Operators' sets come all at once, so that a member moved between two is in exactly one.
    pub fn copies(&self, shards: Shards, is_wanted: impl Fn(&Record) -> bool + Copy) -> impl Iterator<Item = Record> {
        shards.iter().flat_map(move |shard| {
            let count = if shard == ShardId::OPERATOR { usize::MAX } else { RECORDS_PER_HOLD / 4 };
            let mut cursor = usize::MAX;
            let step = move || {
                let locked = (cursor > 0).then(|| self.lock(shard.into()))?;
                let mut copies = Vec::new();
                cursor = locked
                    .scan(shard, cursor, count, |record| copies.extend(is_wanted(record).then(|| record.clone())));
                locked.hand_over();
                Some(copies)
            };
            std::iter::from_fn(step).flatten()
        })
    }

    /// Frees expired keys. Shards with nothing due cost one lock each.
    pub fn sweep(&self, shards: Shards) {
        let now = self.clock.now();
        let due = shards.iter().filter(|id| self.shards[id.index()].0.lock().take_if_due(now)).collect();
        self.retain(due, |_, _| true);
    }

    fn in_steps(&self, shards: Shards, mut step: impl FnMut(&mut Locked<'_>, ShardId, usize) -> usize) {
        for shard in shards.iter() {
            let mut cursor = usize::MAX;
            while cursor > 0 {
                let mut locked = self.lock(shard.into());
                cursor = step(&mut locked, shard, cursor);
                locked.hand_over();
            }
        }
    }
}
