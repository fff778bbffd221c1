//! A ring buffer of entries in one allocation.
//!
//! An entry takes two words, its id. Once any entry weighs more than 1, each takes a third: the running total of the
//! weights up to and including its own. One last word then holds the total before the first entry. Totals wrap
//! around, and only their differences mean anything.

use std::ops::Range;

use smallvec::SmallVec;

use crate::zset::{Entry, EntryId, Weight, allocated};

/// The most entries in a ring. Both layouts then fill an allocator's block, and the weights cannot overflow a word.
pub const MAX_LEN: usize = if cfg!(test) { 15 } else { 1023 };
const WORD_BYTES: usize = size_of::<u64>();

#[derive(Clone, Default)]
pub struct Ring {
    words: Box<[u64]>,
    head: u16,
    len: u16,
    capacity: u16,
    weighted: bool,
}

impl Ring {
    pub fn len(&self) -> usize {
        self.len.into()
    }

    pub fn heap_bytes(&self) -> usize {
        allocated(self.words.len() * WORD_BYTES)
    }

    pub fn id(&self, rank: usize) -> EntryId {
        let at = self.word_of(rank);
        EntryId::from_words([self.words[at], self.words[at + 1]])
    }

    pub fn entry(&self, rank: usize) -> Entry {
        Entry::new(self.id(rank), self.weight_before(rank + 1) - self.weight_before(rank))
    }

    /// The weight of the first `count` entries.
    pub fn weight_before(&self, count: usize) -> Weight {
        if self.weighted { self.total_before(count).wrapping_sub(self.total_before(0)) } else { count as Weight }
    }

    pub fn weight(&self) -> Weight {
        self.weight_before(self.len())
    }

    /// The rank of the entry that takes the weight so far above `weight`, which must be less than the ring's.
    pub fn rank_at_weight(&self, weight: Weight) -> usize {
        if self.weighted { gallop(self.len(), |rank| self.weight_before(rank + 1) <= weight) } else { weight as usize }
    }

    /// How many entries `before` is true of. It must be true of a prefix.
    pub fn partition_point(&self, before: impl Fn(EntryId) -> bool) -> usize {
        gallop(self.len(), |rank| before(self.id(rank)))
    }

    /// The ring must hold fewer than [`MAX_LEN`] entries.
    pub fn push(&mut self, entry: Entry) {
        let is_heavy = entry.weight() > 1;
        if self.len == self.capacity || (is_heavy && !self.weighted) {
            self.reallocate(self.len() + 1, is_heavy);
        }
        let at = self.word_of(self.len());
        self.words[at..at + 2].copy_from_slice(&entry.id().words());
        if self.weighted {
            self.words[at + 2] = self.total_before(self.len()).wrapping_add(entry.weight());
        }
        self.len += 1;
    }

    /// Replaces the entries at `ranks` with `new`. The result must not be longer than [`MAX_LEN`].
    pub fn splice(&mut self, ranks: Range<usize>, new: Option<Entry>) {
        if ranks.start == 0 && new.is_none() {
            self.drop_first(ranks.end);
        } else {
            let later: SmallVec<[Entry; 8]> = (ranks.end..self.len()).map(|rank| self.entry(rank)).collect();
            self.len = ranks.start as u16;
            new.into_iter().chain(later).for_each(|entry| self.push(entry));
        }
        // Shrinking leaves an eighth to spare, so that a log of steady length never reallocates.
        let len = self.len();
        if usize::from(self.capacity) > (len + len * 7 / 16).max(8) {
            self.reallocate(len + len / 8 + 1, false);
        }
    }

    pub fn shrink_to_fit(&mut self) {
        self.reallocate(self.len(), false);
    }

    fn drop_first(&mut self, count: usize) {
        if self.weighted {
            self.words[self.words.len() - 1] = self.total_before(count);
        }
        self.head = self.slot_of(count) as u16;
        self.len -= count as u16;
    }

    /// Moves to a block with room for `entries`. It has totals only if an entry needs them, or `heavy_next` says so.
    #[cold]
    fn reallocate(&mut self, entries: usize, heavy_next: bool) {
        let weighted = heavy_next || self.weight() > self.len() as Weight;
        let stride = 2 + usize::from(weighted);
        let block_words = allocated((entries * stride + usize::from(weighted)) * WORD_BYTES) / WORD_BYTES;
        let capacity = ((block_words - usize::from(weighted)) / stride).min(MAX_LEN);
        if (capacity, weighted) == (self.capacity.into(), self.weighted) {
            return;
        }
        let mut words = vec![0; capacity * stride + usize::from(weighted)];
        for (rank, slot) in words.chunks_exact_mut(stride).take(self.len()).enumerate() {
            slot[..2].copy_from_slice(&self.id(rank).words());
            if weighted {
                slot[2] = self.weight_before(rank + 1);
            }
        }
        *self = Self { words: words.into(), head: 0, len: self.len, capacity: capacity as u16, weighted };
    }

    fn total_before(&self, rank: usize) -> u64 {
        self.words[rank.checked_sub(1).map_or(self.words.len() - 1, |previous| self.word_of(previous) + 2)]
    }

    fn slot_of(&self, rank: usize) -> usize {
        let slot = usize::from(self.head) + rank;
        slot.checked_sub(self.capacity.into()).unwrap_or(slot)
    }

    fn word_of(&self, rank: usize) -> usize {
        self.slot_of(rank) * (2 + usize::from(self.weighted))
    }
}

/// How many of `0..len` satisfy `holds`, which is true of a prefix, in time logarithmic in the answer.
pub fn gallop(len: usize, holds: impl Fn(usize) -> bool) -> usize {
    let mut low = 0;
    let mut probe = 0;
    while probe < len && holds(probe) {
        low = probe + 1;
        probe = probe * 2 + 1;
    }
    let mut high = probe.min(len);
    while low < high {
        let middle = low.midpoint(high);
        if holds(middle) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    low
}
