//! The records behind one lock.
//!
//! Records sit in a dense array under a hash index. A removal moves the last record into the gap, so a scan from the
//! end towards the start never misses one, whatever is written between its steps.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;

use hashbrown::HashTable;

use super::name::Name;
use super::origins::{Origin, Origins};
use super::slab::Slab;
use super::{Key, LogName};
use crate::zset::{Millis, ZSet, allocated};

/// Told of every change to a key. It is called under the shard's lock, so it may only set a flag or wake a task.
pub trait Observer: Send + Sync {
    fn changed(&self, name: &[u8]);
}

#[derive(Clone)]
pub struct Record {
    name: Name,
    hash: u32,
    expires_at: Option<NonZeroU64>,
    pub set: ZSet,
    origin: Option<Origin>,
    pub notes: Notes,
}

const _: () = assert!(size_of::<Record>() <= 80);

/// What the limiter remembers of a log. It is not saved.
#[derive(Clone, Copy, Default)]
pub struct Notes {
    /// The tier that it last applied.
    pub tier: Option<u16>,
    /// The days before the one that holds this minute of Unix time have one entry each.
    pub merged_minute: u32,
}

impl Record {
    pub fn name(&self) -> &[u8] {
        self.name.as_bytes()
    }

    /// The first millisecond at which the key is gone.
    pub fn expires_at(&self) -> Option<Millis> {
        self.expires_at.map(NonZeroU64::get)
    }

    pub fn set_expiry(&mut self, at: Option<Millis>) {
        self.expires_at = at.map(|at| NonZeroU64::new(at).unwrap_or(NonZeroU64::MIN));
    }

    /// The memory that this key accounts for.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + self.name.heap_bytes() + self.set.heap_bytes()
    }

    /// The memory that merging cannot take this key below: itself, its place in the index, and two entries.
    fn least_bytes(&self) -> isize {
        (size_of::<Self>() + self.name.heap_bytes() + 80) as isize
    }

    pub(super) fn is_live(&self, now: Millis) -> bool {
        self.expires_at().is_none_or(|at| now < at)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub keys: usize,
    pub entries: usize,
    /// Writes so far: while it stands still, there is nothing new to save.
    pub changes: u64,
}

impl Totals {
    pub(super) fn plus(self, other: Self) -> Self {
        Self {
            keys: self.keys + other.keys,
            entries: self.entries + other.entries,
            changes: self.changes + other.changes,
        }
    }
}

#[derive(Default)]
pub(super) struct Shard {
    index: HashTable<u32>,
    records: Slab<Record>,
    entries: usize,
    /// While there are none, a decision need not look for a ban or an override.
    companions: usize,
    changes: u64,
    /// During an upgrade, the keys that the new process has yet to be sent.
    pub changed_names: Option<ahash::AHashSet<Vec<u8>>>,
    /// Bytes of the records' names and sets.
    record_bytes: usize,
    /// Bytes of `index` and `records` themselves.
    table_bytes: usize,
    /// What the keyspace's total holds for this shard.
    reported_bytes: usize,
    /// No key expires before this.
    next_expiry: Millis,
    observers: HashMap<Box<[u8]>, Vec<Arc<dyn Observer>>>,
    /// `None` for operators' sets.
    origins: Option<Arc<Origins>>,
}

/// hashbrown takes the slot from a hash's low bits and the tag from its top bits.
fn widen(hash: u32) -> u64 {
    (u64::from(hash) << 32) | u64::from(hash)
}

impl Shard {
    pub fn new(origins: Option<Arc<Origins>>) -> Self {
        Self { origins, ..Self::default() }
    }

    pub fn totals(&self) -> Totals {
        Totals { keys: self.records.len(), entries: self.entries, changes: self.changes }
    }

    pub fn record(&self, position: usize) -> &Record {
        &self.records[position]
    }

    pub fn position(&self, key: Key<'_>) -> Option<usize> {
        if key.companion.is_some() && self.companions == 0 {
            return None;
        }
        self.index.iter_hash(widen(key.hash)).map(|&at| at as usize).find(|&at| key.is(self.records[at].name()))
    }

    /// The record that probably has this key, found without reading any.
    pub fn likely_record(&self, key: Key<'_>) -> Option<&Record> {
        self.index.iter_hash(widen(key.hash)).next().map(|&at| self.record(at as usize))
    }

    /// Adds an empty record, which the caller must fill or remove.
    pub fn insert(&mut self, key: Key<'_>, origin: Option<Origin>) -> usize {
        let position = self.records.len();
        let name = Name::of(key);
        self.companions += usize::from(key.companion.is_some());
        self.record_bytes += name.heap_bytes();
        let record =
            Record { name, hash: key.hash, expires_at: None, set: ZSet::new(), origin, notes: Notes::default() };
        self.origins.iter().for_each(|origins| origins.add(origin, record.least_bytes()));
        self.records.push(record);
        self.index.insert_unique(widen(key.hash), position as u32, |&at| widen(self.records[at as usize].hash));
        self.measure_table();
        position
    }

    pub fn edit<R>(&mut self, position: usize, edit: impl FnOnce(&mut Record) -> R) -> R {
        let record = &mut self.records[position];
        let entries = record.set.len();
        let bytes = record.set.heap_bytes();
        let result = edit(record);
        self.entries = self.entries + record.set.len() - entries;
        self.record_bytes = self.record_bytes + record.set.heap_bytes() - bytes;
        self.next_expiry = self.next_expiry.min(record.expires_at().unwrap_or(Millis::MAX));
        result
    }

    pub fn remove(&mut self, position: usize) -> Option<Record> {
        let record = self.records.swap_remove(position)?;
        if let Ok(slot) = self.index.find_entry(widen(record.hash), |&at| at as usize == position) {
            slot.remove();
        }
        let moved_from = self.records.len();
        if position < moved_from
            && let Some(slot) = self.index.find_mut(widen(self.records[position].hash), |&at| at as usize == moved_from)
        {
            *slot = position as u32;
        }
        if self.index.len() <= self.index.capacity() / 8 {
            self.index.shrink_to(self.index.len() * 2, |&at| widen(self.records[at as usize].hash));
        }
        if self.companions > 0 && LogName::parse(record.name()).is_some_and(|name| name.companion.is_some()) {
            self.companions -= 1;
        }
        self.origins.iter().for_each(|origins| origins.add(record.origin, -record.least_bytes()));
        self.entries -= record.set.len();
        self.record_bytes -= record.name.heap_bytes() + record.set.heap_bytes();
        self.measure_table();
        Some(record)
    }

    fn measure_table(&mut self) {
        self.table_bytes = self.records.heap_bytes() + allocated(self.index.allocation_size());
    }

    /// How far the shard's memory has moved since the last call, as a wrapping difference.
    pub fn take_growth(&mut self) -> usize {
        let bytes = self.record_bytes + self.table_bytes;
        bytes.wrapping_sub(std::mem::replace(&mut self.reported_bytes, bytes))
    }

    /// Whether a key may have expired. The caller must then pass every record through [`Self::edit`], which finds the
    /// next expiry anew.
    pub fn take_if_due(&mut self, now: Millis) -> bool {
        let due = self.next_expiry <= now;
        if due {
            self.next_expiry = Millis::MAX;
        }
        due
    }

    pub fn announce(&mut self, stem: &[u8], suffix: &[u8]) {
        self.changes += 1;
        if let Some(names) = &mut self.changed_names {
            names.insert([stem, suffix].concat());
        }
        if !self.observers.is_empty() {
            self.tell_observers(&[stem, suffix].concat());
        }
    }

    #[cold]
    fn tell_observers(&self, name: &[u8]) {
        self.observers.get(name).into_iter().flatten().for_each(|observer| observer.changed(name));
    }

    pub fn observe(&mut self, name: Box<[u8]>, observer: Arc<dyn Observer>) {
        self.observers.entry(name).or_default().push(observer);
    }

    pub fn stop_observing(&mut self, name: &[u8], observer: &Arc<dyn Observer>) {
        if let Some(observers) = self.observers.get_mut(name) {
            observers.retain(|other| !Arc::ptr_eq(other, observer));
            if observers.is_empty() {
                self.observers.remove(name);
            }
        }
    }
}
