//! The log encoding: a ring of ids in ascending order, 16 bytes an entry.

use std::collections::VecDeque;
use std::ops::Range;

use super::{EntryId, allocated};

const ID_BYTES: usize = size_of::<EntryId>();

#[derive(Clone, Default)]
pub(super) struct Log(VecDeque<EntryId>);

/// The id that stands for this entry, if it is one that a log can hold.
pub(super) fn as_id(member: &[u8], score: f64) -> Option<EntryId> {
    EntryId::parse(member).filter(|id| score_of(*id) == score)
}

#[inline]
pub(super) fn score_of(id: EntryId) -> f64 {
    id.millis() as i64 as f64
}

/// The capacity that fills the allocator's block for `entries`.
fn block_for(entries: usize) -> usize {
    allocated(entries * ID_BYTES) / ID_BYTES
}

impl Log {
    pub const fn new() -> Self {
        Self(VecDeque::new())
    }

    pub fn from_sorted(ids: Vec<EntryId>) -> Self {
        Self(ids.into())
    }

    #[inline]
    pub fn ids(&self) -> &VecDeque<EntryId> {
        &self.0
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        allocated(self.0.capacity() * ID_BYTES)
    }

    pub fn rank(&self, id: EntryId) -> Option<usize> {
        self.0.binary_search(&id).ok()
    }

    /// Adds `count` consecutive ids.
    #[inline(always)]
    pub fn record(&mut self, first: EntryId, count: u32) {
        if count == 1 && self.0.back().is_none_or(|last| *last < first) {
            self.make_room(1);
            return self.0.push_back(first);
        }
        self.record_anywhere(first, count);
    }

    fn record_anywhere(&mut self, first: EntryId, count: u32) {
        let mut rest = count;
        while rest > 0 {
            let (start, run) = run_at(first, count - rest, rest);
            let present = self.ranks_of_run(start, run);
            if present.len() < run as usize {
                self.replace_with_run(present, start, run);
            }
            rest -= run;
        }
    }

    fn replace_with_run(&mut self, present: Range<usize>, start: EntryId, run: u32) {
        self.make_room(run as usize - present.len());
        if run == 1 {
            return self.0.insert(present.start, start);
        }
        let later = self.0.len() - present.end;
        self.0.drain(present);
        // Rotating the later ids out of the way moves each of them twice, however long the run is.
        self.0.rotate_right(later);
        self.0.extend((0..run).map(|step| start.plus(step)));
        self.0.rotate_left(later);
    }

    pub fn forget(&mut self, first: EntryId, count: u32) -> usize {
        let before = self.0.len();
        let mut rest = count;
        while rest > 0 {
            let (start, run) = run_at(first, count - rest, rest);
            self.remove_ranks(self.ranks_of_run(start, run));
            rest -= run;
        }
        before - self.0.len()
    }

    /// Where the ids of a run are, or would be. Runs are nearly always recent, so this gallops from the back.
    fn ranks_of_run(&self, start: EntryId, run: u32) -> Range<usize> {
        let (len, last) = (self.0.len(), start.plus(run - 1));
        let from_back = |back: usize| self.0[len - 1 - back];
        len - gallop(len, |back| from_back(back) >= start)..len - gallop(len, |back| from_back(back) > last)
    }

    #[inline(always)]
    pub fn trim_through(&mut self, millis: i64) -> usize {
        let is_old = |id: &EntryId| id.millis() as i64 <= millis;
        if !self.0.front().is_some_and(is_old) {
            return 0;
        }
        let old = gallop(self.0.len(), |rank| is_old(&self.0[rank]));
        if old == 1 {
            self.0.pop_front();
        } else {
            self.0.drain(..old);
        }
        self.release_room();
        old
    }

    #[inline(always)]
    pub fn count_after(&self, millis: i64) -> usize {
        let is_old = |id: &EntryId| id.millis() as i64 <= millis;
        if self.0.back().is_none_or(is_old) {
            0
        } else if self.0.front().is_some_and(is_old) {
            self.0.len() - self.0.partition_point(is_old)
        } else {
            self.0.len()
        }
    }

    /// The ranks of a scan's next step, which ends with a whole millisecond.
    pub fn scan(&self, cursor: u64, count: usize) -> Range<usize> {
        let rank_of = |millis| self.0.partition_point(|id| id.millis() < millis);
        let start = if cursor & 1 == 1 { rank_of(cursor >> 1) } else { 0 };
        let last = self.0.get(start.saturating_add(count.saturating_sub(1)));
        start..last.map_or(self.0.len(), |last| rank_of(last.millis() + 1))
    }

    pub fn remove_ranks(&mut self, ranks: Range<usize>) {
        self.0.drain(ranks);
        self.release_room();
    }

    #[inline]
    fn make_room(&mut self, more: usize) {
        let len = self.0.len();
        if len + more > self.0.capacity() {
            self.0.reserve_exact(block_for(len + more) - len);
        }
    }

    /// Shrinks at five eighths full, to a size with an eighth to spare, so that a steady log never reallocates.
    #[inline]
    fn release_room(&mut self) {
        let len = self.0.len();
        if self.0.capacity() > (len + len / 2 + len / 16).max(8) {
            self.shrink();
        }
    }

    #[cold]
    fn shrink(&mut self) {
        // A fresh block: an allocator may answer a shrinking `realloc` by keeping the old one.
        let mut smaller = VecDeque::with_capacity(block_for(self.0.len() + self.0.len() / 8 + 1));
        smaller.append(&mut self.0);
        self.0 = smaller;
    }
}

/// The first id and length of the ascending run that starts `skip` ids after `first`: sequences wrap around.
fn run_at(first: EntryId, skip: u32, most: u32) -> (EntryId, u32) {
    let start = first.plus(skip);
    let until_wrap = EntryId::new(0, u128::MAX).sequence() - start.sequence() + 1;
    (start, until_wrap.min(most.into()) as u32)
}

/// How many of `0..len` satisfy `holds`, which is true of a prefix, in time logarithmic in the answer.
#[inline]
fn gallop(len: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut probe) = (0, 0);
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
