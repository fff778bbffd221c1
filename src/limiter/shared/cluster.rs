//! Which primary of a Cluster holds each slot, and which primaries are in use. Each has a breaker of its own.
//!
//! The client library's Cluster connection is not used, because it holds back every call while it looks for a node that
//! has failed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ahash::AHashMap;
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use redis::Value;
use redis::cluster_routing::Slot;

use crate::limiter::StoreError;

const PAUSE_AFTER_MISS: Duration = Duration::from_secs(60);

/// A host and a port.
pub(super) type Address = (String, u16);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Down,
    /// It is being sent what it has missed. No request asks it yet.
    CatchingUp,
    Up,
}

pub(super) struct Primary {
    pub address: Address,
    state: AtomicU8,
}

impl Primary {
    pub fn is_at_least(&self, state: State) -> bool {
        self.state.load(SeqCst) >= state as u8
    }

    /// Says whether it was in the state `from`.
    pub fn change(&self, from: State, to: State) -> bool {
        self.state.compare_exchange(from as u8, to as u8, SeqCst, SeqCst).is_ok()
    }

    pub fn open_breaker(&self, error: &StoreError) {
        if self.state.swap(State::Down as u8, SeqCst) == State::Up as u8 {
            metrics::gauge!("weirgate_store_up").set(0);
            metrics::counter!("weirgate_store_outages_total").increment(1);
            self.report(error);
        }
    }

    pub fn report(&self, error: &StoreError) {
        let (host, port) = &self.address;
        tracing::warn!(%host, port, %error, "a primary of the Cluster is unavailable: its slots follow `on_failure`");
    }
}

/// The first and the last slot of a range, and its primary.
type Range = (u16, u16, Address);

#[derive(Default)]
struct Table {
    ranges: Vec<Range>,
    by_slot: AHashMap<Slot, usize>,
    /// In order of address.
    primaries: Vec<Arc<Primary>>,
}

pub(super) struct Cluster {
    /// The slot of all keys, if the prefix has a hash tag. The other primaries do not matter then.
    only_slot: Option<Slot>,
    table: ArcSwap<Table>,
    /// A node has redirected a call, so the table is out of date.
    is_stale: AtomicBool,
    /// When a call across slots last did not work: slots were moving, or the store is a proxy in front of hidden shards.
    last_miss_across_slots: Mutex<Option<Instant>>,
}

impl Cluster {
    pub fn new(only_slot: Option<Slot>) -> Self {
        Self { only_slot, table: ArcSwap::default(), is_stale: false.into(), last_miss_across_slots: Mutex::default() }
    }

    /// Sharing a call among a primary's slots halves what a decision costs it.
    pub fn takes_calls_across_slots(&self) -> bool {
        self.last_miss_across_slots.lock().is_none_or(|miss| miss.elapsed() > PAUSE_AFTER_MISS)
    }

    pub fn pause_calls_across_slots(&self) {
        *self.last_miss_across_slots.lock() = Some(Instant::now());
    }

    /// The same number for all slots of one primary.
    pub fn place_of(&self, slot: Slot) -> Option<usize> {
        self.table.load().by_slot.get(&slot).copied()
    }

    pub fn primary_of(&self, slot: Slot) -> Option<Arc<Primary>> {
        let table = self.table.load();
        table.by_slot.get(&slot).map(|&place| table.primaries[place].clone())
    }

    pub fn primaries(&self) -> Vec<Arc<Primary>> {
        self.table.load().primaries.clone()
    }

    pub fn are_all_up(&self) -> bool {
        self.table.load().primaries.iter().all(|primary| primary.is_at_least(State::Up))
    }

    pub fn is_any_up(&self) -> bool {
        self.table.load().primaries.iter().any(|primary| primary.is_at_least(State::Up))
    }

    pub fn note_redirect(&self) {
        self.is_stale.store(true, SeqCst);
    }

    pub fn needs_new_table(&self) -> bool {
        self.is_stale.load(SeqCst) || !self.are_all_up()
    }

    /// Takes the answer that the node at `host` gave to `CLUSTER SLOTS`, and says whether anything has changed.
    pub fn set_slots(&self, slots: Value, host: &str) -> Result<bool, StoreError> {
        self.is_stale.store(false, SeqCst);
        let mut ranges = read_ranges(slots, host).unwrap_or_default();
        ranges.retain(|range| self.only_slot.is_none_or(|only| slots_of(range).any(|slot| slot == only)));
        if ranges.is_empty() {
            return Err(StoreError::Failed("the Cluster has assigned no slots".into()));
        }
        ranges.sort();
        let old = self.table.load_full();
        if ranges == old.ranges {
            return Ok(false);
        }
        // One that takes over from a failed primary must first get what that one missed.
        let state = if self.is_any_up() && self.are_all_up() { State::Up } else { State::Down };
        let mut addresses: Vec<&Address> = ranges.iter().map(|(_, _, address)| address).collect();
        addresses.sort();
        addresses.dedup();
        let primaries = addresses.iter().map(|&address| {
            let known = old.primaries.iter().find(|primary| primary.address == *address).cloned();
            known.unwrap_or_else(|| Arc::new(Primary { address: address.clone(), state: (state as u8).into() }))
        });
        let by_slot = ranges.iter().flat_map(|range @ (_, _, address)| {
            let place = addresses.partition_point(|other| *other < address);
            slots_of(range).map(move |slot| (slot, place))
        });
        self.table.store(Arc::new(Table { primaries: primaries.collect(), by_slot: by_slot.collect(), ranges }));
        Ok(true)
    }
}

fn slots_of(&(first, last, _): &Range) -> impl Iterator<Item = Slot> + use<> {
    (first..=last).map_while(Slot::new)
}

fn read_ranges(slots: Value, asked_host: &str) -> Option<Vec<Range>> {
    let number = |value| redis::from_redis_value_ref::<u16>(value).ok();
    let ranges = slots.as_sequence()?.iter().map(|range| {
        let [first, last, primary] = range.as_sequence()?.first_chunk()?;
        let [host, port] = primary.as_sequence()?.first_chunk()?;
        let host: Option<String> = redis::from_redis_value_ref(host).ok()?;
        let host = host.filter(|host| !host.is_empty()).unwrap_or_else(|| asked_host.into());
        Some((number(first)?, number(last)?, (host, number(port)?)))
    });
    ranges.collect()
}
