//! A log that has outgrown one ring, as a queue of rings. It grows without moving its entries, an edit touches one or
//! two rings, and a copy shares them until either side writes.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::ring::{MAX_LEN, Ring, gallop};
use crate::zset::footprint::ARC_BYTES;
use crate::zset::{Entry, EntryId, Weight, allocated};

#[derive(Clone)]
struct Chunk {
    ring: Arc<Ring>,
    /// The ring's length and weight, repeated so that renumbering reads no ring.
    len: i64,
    weight: Weight,
    /// The entries and the weight before this chunk. They count from anywhere, so trimming changes only the first's.
    start_rank: i64,
    start_weight: i128,
}

/// There is always at least one chunk.
#[derive(Clone)]
pub struct Chunks {
    chunks: VecDeque<Chunk>,
    ring_bytes: usize,
}

impl Chunk {
    fn new(ring: Ring) -> Self {
        Self { len: ring.len() as i64, weight: ring.weight(), ring: Arc::new(ring), start_rank: 0, start_weight: 0 }
    }

    fn heap_bytes(&self) -> usize {
        allocated(ARC_BYTES + size_of::<Ring>()) + self.ring.heap_bytes()
    }
}

impl Chunks {
    pub fn new(ring: Ring) -> Self {
        let chunk = Chunk::new(ring);
        Self { ring_bytes: chunk.heap_bytes(), chunks: [chunk].into() }
    }

    /// The only ring, if there is just one.
    pub fn take_only_ring(&mut self) -> Option<Ring> {
        (self.chunks.len() == 1).then(|| std::mem::take(Arc::make_mut(&mut self.chunks[0].ring)))
    }

    pub fn len(&self) -> usize {
        let last = self.chunks.len() - 1;
        self.first_rank_of(last) + self.chunks[last].len as usize
    }

    pub fn heap_bytes(&self) -> usize {
        allocated(size_of::<Self>()) + allocated(self.chunks.capacity() * size_of::<Chunk>()) + self.ring_bytes
    }

    /// The ring that holds `rank`, and the rank within it.
    pub fn ring_at(&self, rank: usize) -> (&Ring, usize) {
        let (index, rank) = self.locate(rank);
        (&self.chunks[index].ring, rank)
    }

    pub fn weight_before(&self, count: usize) -> u128 {
        let (index, count) = self.locate(count);
        self.first_weight_of(index) + u128::from(self.chunks[index].ring.weight_before(count))
    }

    pub fn rank_at_weight(&self, weight: u128) -> usize {
        let index = self.last_chunk_where(|index| self.first_weight_of(index) <= weight);
        let within = (weight - self.first_weight_of(index)) as Weight;
        self.first_rank_of(index) + self.chunks[index].ring.rank_at_weight(within)
    }

    pub fn partition_point(&self, before: impl Fn(EntryId) -> bool) -> usize {
        let index = self.last_chunk_where(|index| before(self.chunks[index].ring.id(0)));
        self.first_rank_of(index) + self.chunks[index].ring.partition_point(before)
    }

    pub fn push(&mut self, entry: Entry) {
        let last = self.chunks.len() - 1;
        if self.chunks[last].len as usize == MAX_LEN {
            self.insert_chunk(last + 1, Ring::default());
            self.renumber_after(last);
        }
        self.edit(self.chunks.len() - 1, |ring| ring.push(entry));
    }

    /// Replaces the entries at `ranks` with `new`.
    pub fn splice(&mut self, ranks: Range<usize>, new: Option<Entry>) {
        let (first, from) = self.locate(ranks.start);
        let (last, to) = self.locate(ranks.end);
        if first < last {
            self.edit(last, |ring| ring.splice(0..to, None));
            self.edit(first, |ring| ring.splice(from..ring.len(), new));
            self.remove_chunks(first + 1..last);
        } else if from == to && self.chunks[first].len as usize == MAX_LEN {
            self.split(first);
            return self.splice(ranks, new);
        } else {
            self.edit(first, |ring| ring.splice(from..to, new));
        }
        for left in (first.saturating_sub(1)..=first + 1).rev() {
            self.join_if_sparse(left);
        }
        // From whichever end is nearer, starting at a chunk that has not changed.
        if first < self.chunks.len() / 2 {
            self.renumber_before((first + 3).min(self.chunks.len() - 1));
        } else {
            self.renumber_after(first.saturating_sub(1));
        }
    }

    fn split(&mut self, index: usize) {
        let mut second_half = Ring::clone(&self.chunks[index].ring);
        second_half.splice(0..MAX_LEN / 2, None);
        self.edit(index, |ring| ring.splice(MAX_LEN / 2..MAX_LEN, None));
        self.insert_chunk(index + 1, second_half);
        self.renumber_after(index);
    }

    /// Joins a chunk with the next if either is empty, or if both would fit in half a ring.
    fn join_if_sparse(&mut self, index: usize) {
        let (Some(left), Some(right)) = (self.chunks.get(index), self.chunks.get(index + 1)) else { return };
        if left.len == 0 {
            self.remove_chunks(index..index + 1);
        } else if right.len == 0 || (left.len + right.len) as usize <= MAX_LEN / 2 {
            let right = right.ring.clone();
            self.edit(index, |left| (0..right.len()).for_each(|rank| left.push(right.entry(rank))));
            self.remove_chunks(index + 1..index + 2);
        }
    }

    fn edit(&mut self, index: usize, edit: impl FnOnce(&mut Ring)) {
        let chunk = &mut self.chunks[index];
        let ring = Arc::make_mut(&mut chunk.ring);
        self.ring_bytes -= ring.heap_bytes();
        edit(ring);
        self.ring_bytes += ring.heap_bytes();
        chunk.len = ring.len() as i64;
        chunk.weight = ring.weight();
    }

    fn insert_chunk(&mut self, index: usize, ring: Ring) {
        let chunk = Chunk::new(ring);
        self.ring_bytes += chunk.heap_bytes();
        self.chunks.insert(index, chunk);
    }

    fn remove_chunks(&mut self, indexes: Range<usize>) {
        self.ring_bytes -= self.chunks.drain(indexes).map(|chunk| chunk.heap_bytes()).sum::<usize>();
        if self.chunks.len() < self.chunks.capacity() / 4 {
            self.chunks.shrink_to_fit();
        }
    }

    fn renumber_after(&mut self, index: usize) {
        for next in index + 1..self.chunks.len() {
            let Chunk { len, weight, start_rank, start_weight, .. } = self.chunks[next - 1];
            self.chunks[next].start_rank = start_rank + len;
            self.chunks[next].start_weight = start_weight + i128::from(weight);
        }
    }

    fn renumber_before(&mut self, index: usize) {
        for previous in (0..index).rev() {
            let Chunk { start_rank, start_weight, .. } = self.chunks[previous + 1];
            let chunk = &mut self.chunks[previous];
            chunk.start_rank = start_rank - chunk.len;
            chunk.start_weight = start_weight - i128::from(chunk.weight);
        }
    }

    /// The chunk that holds `rank`, and the rank within it. The rank just past the end is in the last chunk.
    fn locate(&self, rank: usize) -> (usize, usize) {
        let index = self.last_chunk_where(|index| self.first_rank_of(index) <= rank);
        (index, rank - self.first_rank_of(index))
    }

    /// The first chunk if `holds` is true of no other. Both ends are found at once, since most work is there.
    fn last_chunk_where(&self, holds: impl Fn(usize) -> bool) -> usize {
        let last = self.chunks.len() - 1;
        if last == 0 || holds(last) { last } else { gallop(last, |index| holds(index + 1)) }
    }

    fn first_rank_of(&self, index: usize) -> usize {
        (self.chunks[index].start_rank - self.chunks[0].start_rank) as usize
    }

    fn first_weight_of(&self, index: usize) -> u128 {
        (self.chunks[index].start_weight - self.chunks[0].start_weight) as u128
    }
}
