//! What an operation would take, for callers that must stay within a time or memory budget.
//!
//! Time is counted in entries: one is about the time of one search.

use std::ops::Range;

use super::log::{RING_LEN, as_entry};
use super::members::Members;
use super::{Encoding, Entry, EntryId, ZSet, allocated};

/// How many entries or chunks of a log can be moved aside in the time of one search.
const MOVED_PER_SEARCH: usize = 32;
/// An entry's share of a tree whose leaves have just split.
const TREE_BYTES: usize = 26;

impl ZSet {
    /// A score that is not known yet may be given as NaN.
    pub fn cost_to_insert(&self, entries: &[(&[u8], f64)]) -> usize {
        let Encoding::Log(log) = &self.0 else { return entries.len() };
        let mut cost = 0;
        for (member, score) in entries {
            // An entry that does not fit converts the set, after which nothing has to move.
            cost += match as_entry(member, *score).map(|entry| (entry, log.find(entry.id()))) {
                Some((_, Err(rank))) => self.cost_to_remove(rank..rank),
                Some((entry, Ok((_, present)))) if present == entry => 1,
                _ => return cost + self.len() + entries.len(),
            };
        }
        cost
    }

    pub fn cost_to_remove(&self, ranks: Range<usize>) -> usize {
        let later = self.len().saturating_sub(ranks.end);
        let moved = if ranks.start == 0 { 0 } else { later.min(RING_LEN) + later.min(ranks.start) / RING_LEN };
        if self.is_log() { 1 + moved / MOVED_PER_SEARCH } else { ranks.len() }
    }

    /// About how many entries this step of [`Self::scan`] visits.
    pub fn scan_size(&self, cursor: u64, count: usize) -> usize {
        match &self.0 {
            Encoding::Log(log) => log.scan(cursor, count).len(),
            Encoding::General(set) => count.min(set.len()),
        }
    }

    /// An estimate, on the high side, that takes all the entries to be new.
    pub fn heap_bytes_after_adding(&self, entries: &[(&[u8], f64)]) -> usize {
        let members = entries.len();
        let bytes = entries.iter().map(|(member, _)| member.len()).sum();
        let as_general = |present: &Members, members, bytes| present.growth(members, bytes) + members * TREE_BYTES;
        match &self.0 {
            Encoding::General(set) => set.heap_bytes() + as_general(set.members(), members, bytes),
            Encoding::Log(log) if entries.iter().all(|(member, score)| as_entry(member, *score).is_some()) => {
                log.heap_bytes() + allocated((log.len().min(RING_LEN) / 2 + members) * size_of::<Entry>())
            }
            Encoding::Log(_) => {
                let bytes = bytes + self.len() * EntryId::TEXT_LEN;
                256 + as_general(&Members::default(), self.len() + members, bytes)
            }
        }
    }
}
