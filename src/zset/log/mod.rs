//! The log encoding: entries in the order of their ids, at 16 bytes each, or 24 where some have weights.

mod chunks;
mod ring;

use std::ops::Range;

use chunks::Chunks;
use ring::Ring;
pub(super) use ring::{MAX_LEN as RING_LEN, gallop};

use super::{Entry, EntryId, Weight};

#[derive(Clone)]
pub(super) enum Log {
    Short(Ring),
    Long(Box<Chunks>),
}

/// The entry that stands for this member and score, if they are a pair that a log can hold.
pub(super) fn as_entry(member: &[u8], score: f64) -> Option<Entry> {
    Entry::parse(member).filter(|entry| score_of(entry.id()) == score)
}

pub(super) fn score_of(id: EntryId) -> f64 {
    id.millis() as i64 as f64
}

impl Default for Log {
    fn default() -> Self {
        Self::Short(Ring::default())
    }
}

impl Log {
    pub fn len(&self) -> usize {
        match self {
            Self::Short(ring) => ring.len(),
            Self::Long(chunks) => chunks.len(),
        }
    }

    pub fn heap_bytes(&self) -> usize {
        match self {
            Self::Short(ring) => ring.heap_bytes(),
            Self::Long(chunks) => chunks.heap_bytes(),
        }
    }

    pub fn id(&self, rank: usize) -> Option<EntryId> {
        let (ring, rank) = self.ring_at(rank);
        (rank < ring.len()).then(|| ring.id(rank))
    }

    /// `ranks` must be within the log.
    pub fn entries(&self, ranks: Range<usize>) -> impl DoubleEndedIterator<Item = Entry> {
        let mut last_ring: Option<(&Ring, usize)> = None;
        ranks.map(move |rank| {
            let known = last_ring.filter(|(ring, first)| (*first..first + ring.len()).contains(&rank));
            let (ring, first) = *last_ring.insert(known.unwrap_or_else(|| {
                let (ring, within) = self.ring_at(rank);
                (ring, rank - within)
            }));
            ring.entry(rank - first)
        })
    }

    fn ring_at(&self, rank: usize) -> (&Ring, usize) {
        match self {
            Self::Short(ring) => (ring, rank),
            Self::Long(chunks) => chunks.ring_at(rank),
        }
    }

    /// How many entries `before` is true of. It must be true of a prefix.
    pub fn partition_point(&self, before: impl Fn(EntryId) -> bool) -> usize {
        match self {
            Self::Short(ring) => ring.partition_point(before),
            Self::Long(chunks) => chunks.partition_point(before),
        }
    }

    /// The rank and the entry with this id, or else the rank that it would have.
    pub fn find(&self, id: EntryId) -> Result<(usize, Entry), usize> {
        let rank = self.partition_point(|other| other < id);
        let (ring, within) = self.ring_at(rank);
        if within < ring.len() && ring.id(within) == id { Ok((rank, ring.entry(within))) } else { Err(rank) }
    }

    pub fn rank(&self, entry: Entry) -> Option<usize> {
        self.find(entry.id()).ok().filter(|(_, found)| *found == entry).map(|(rank, _)| rank)
    }

    /// The weight of the entries from `rank` on.
    pub fn weight_from(&self, rank: usize) -> u128 {
        match self {
            Self::Short(ring) => (ring.weight() - ring.weight_before(rank)).into(),
            Self::Long(chunks) => chunks.weight_before(chunks.len()) - chunks.weight_before(rank),
        }
    }

    /// The rank of the newest entry that must go so that no more than `weight` stays, if any must.
    pub fn last_rank_over(&self, weight: Weight) -> Option<usize> {
        let before = self.weight_from(0).checked_sub(u128::from(weight) + 1)?;
        Some(match self {
            Self::Short(ring) => ring.rank_at_weight(before as Weight),
            Self::Long(chunks) => chunks.rank_at_weight(before),
        })
    }

    /// Adds the entry, or else gives the one that has its id already.
    pub fn insert(&mut self, entry: Entry) -> Result<(), Entry> {
        let last = self.len().checked_sub(1).and_then(|rank| self.id(rank));
        if last.is_none_or(|last| last < entry.id()) {
            match self.with_room() {
                Self::Short(ring) => ring.push(entry),
                Self::Long(chunks) => chunks.push(entry),
            }
            return Ok(());
        }
        match self.find(entry.id()) {
            Ok((_, present)) => return Err(present),
            Err(rank) => self.with_room().splice(rank..rank, Some(entry)),
        }
        Ok(())
    }

    pub fn remove(&mut self, entry: Entry) -> bool {
        self.rank(entry).map(|rank| self.splice(rank..rank + 1, None)).is_some()
    }

    /// Replaces the entries at `ranks` with `new`, which must keep the ids in order.
    pub fn splice(&mut self, ranks: Range<usize>, new: Option<Entry>) {
        match self {
            Self::Short(ring) => ring.splice(ranks, new),
            Self::Long(chunks) => {
                chunks.splice(ranks, new);
                if let Some(ring) = chunks.take_only_ring() {
                    *self = Self::Short(ring);
                }
            }
        }
    }

    pub fn shrink_to_fit(&mut self) {
        if let Self::Short(ring) = self {
            ring.shrink_to_fit();
        }
    }

    /// The ranks of a scan's next step, which ends with a whole millisecond.
    pub fn scan(&self, cursor: u64, count: usize) -> Range<usize> {
        let rank_of = |millis| self.partition_point(|id| id.millis() < millis);
        let start = if cursor & 1 == 1 { rank_of(cursor >> 1) } else { 0 };
        let last = self.id(start.saturating_add(count.saturating_sub(1)));
        start..last.map_or(self.len(), |last| rank_of(last.millis() + 1))
    }

    fn with_room(&mut self) -> &mut Self {
        if let Self::Short(ring) = self
            && ring.len() == RING_LEN
        {
            *self = Self::Long(Box::new(Chunks::new(std::mem::take(ring))));
        }
        self
    }
}
