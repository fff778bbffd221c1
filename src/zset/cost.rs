//! What an operation would take, for callers that must stay within a time or memory budget.
//!
//! Time is counted in entries: one is about the time of one search.

use std::ops::Range;

use super::log::as_id;
use super::members::Members;
use super::{Encoding, EntryId, ZSet, allocated};

/// How many ids of a log can be moved aside in the time of one search.
const MOVED_PER_SEARCH: usize = 128;
/// An entry's share of a tree whose leaves have just split.
const TREE_BYTES: usize = 26;

impl ZSet {
    pub fn cost_to_insert(&self, member: &[u8], score: f64) -> usize {
        let Encoding::Log(log) = &self.0 else { return 1 };
        match as_id(member, score).map(|id| log.ids().binary_search(&id)) {
            Some(Err(rank)) => self.cost_to_remove(rank..rank),
            // It may have to convert itself, if only because the score is an increment.
            Some(Ok(_)) | None => self.len(),
        }
    }

    pub fn cost_to_remove(&self, ranks: Range<usize>) -> usize {
        let moved = ranks.start.min(self.len().saturating_sub(ranks.end));
        if self.is_log() { 1 + moved / MOVED_PER_SEARCH } else { ranks.len() }
    }

    /// About how many entries this step of [`Self::scan`] visits.
    pub fn scan_size(&self, cursor: u64, count: usize) -> usize {
        match &self.0 {
            Encoding::Log(log) => log.scan(cursor, count).len(),
            Encoding::General(set) => count.min(set.len()),
        }
    }

    /// An estimate, on the high side, for this many new members of this many bytes in all.
    pub fn heap_bytes_after_adding(&self, members: usize, bytes: usize) -> usize {
        let as_general = |present: &Members, members, bytes| present.growth(members, bytes) + members * TREE_BYTES;
        match &self.0 {
            Encoding::General(set) => set.heap_bytes() + as_general(set.members(), members, bytes),
            Encoding::Log(_) if bytes == members * EntryId::TEXT_LEN && !self.is_empty() => {
                allocated((self.len() + members) * size_of::<EntryId>())
            }
            Encoding::Log(_) => {
                let bytes = bytes + self.len() * EntryId::TEXT_LEN;
                256 + as_general(&Members::default(), self.len() + members, bytes)
            }
        }
    }
}
