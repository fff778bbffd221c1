//! What the latest takes reserved. Work can outlast its window, and what it cost beyond that must still be charged.

use std::collections::VecDeque;

use crate::zset::{EntryId, Weight};

/// They take 8 MiB.
const MOST_RECEIPTS: usize = 1 << 18;

struct Receipt {
    id: EntryId,
    log_hash: u64,
    /// 0 once it is settled.
    reserved: Weight,
}

#[derive(Default)]
pub struct Receipts {
    hasher: ahash::RandomState,
    /// Sorted by id.
    latest: VecDeque<Receipt>,
}

impl Receipts {
    pub fn insert(&mut self, log: &[u8], id: EntryId, reserved: Weight) {
        if self.latest.len() >= MOST_RECEIPTS {
            self.latest.pop_front();
        }
        let receipt = Receipt { id, log_hash: self.hasher.hash_one(log), reserved };
        if self.latest.back().is_none_or(|last| last.id < id) {
            self.latest.push_back(receipt);
        } else {
            self.latest.insert(self.latest.partition_point(|other| other.id < id), receipt);
        }
    }

    /// Gives what the take reserved, the first time that it is asked.
    pub fn remove(&mut self, log: &[u8], id: EntryId) -> Option<Weight> {
        let at = self.latest.binary_search_by_key(&id, |receipt| receipt.id).ok()?;
        let receipt = Some(&mut self.latest[at]).filter(|receipt| receipt.log_hash == self.hasher.hash_one(log))?;
        Some(std::mem::take(&mut receipt.reserved)).filter(|reserved| *reserved > 0)
    }
}
