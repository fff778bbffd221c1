//! What an admitted request holds in one log, and the correction that ends it.

use std::sync::Arc;

use crate::policy::{Name, Policy, Retention};
use crate::zset::{EntryId, Weight};

/// What a request has in one log, and may yet change.
#[derive(Clone, Debug)]
pub struct Hold {
    pub policy: Arc<Policy>,
    pub log: Name,
    pub id: EntryId,
    /// The weight of its entry, or 0 if it has none.
    pub reserved: Weight,
    /// The most that one request can be made to spend.
    pub ceiling: Weight,
    pub retention: Retention,
    pub(super) settled: bool,
    pub(super) in_flight: bool,
}

/// A correction for the store to make.
#[derive(Clone, Copy, Debug)]
pub struct Settlement<'a> {
    pub hold: &'a Hold,
    /// What the request spends in the end.
    pub spent: Weight,
    /// Whether its id leaves the requests in flight.
    pub releases_slot: bool,
}

/// A settlement without a [`Hold`]: the entry is found by its id.
#[derive(Clone, Copy, Debug)]
pub struct Correction<'a> {
    pub policy: &'a Policy,
    pub log: &'a Name,
    pub id: EntryId,
    /// What the take reserved. It counts only where the entry is gone.
    pub reserved: Weight,
    /// What the work spends in the end.
    pub cost: Weight,
}
