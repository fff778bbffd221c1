//! The sorted set: members ordered by score, then by their bytes.
//!
//! It has two encodings. A *log* holds only members that are spelled as an [`Entry`] and scored by their id's
//! millisecond. A *general* set holds anything. A set converts itself when a write does not fit, and is a log again
//! once it is empty. Ranges by score or by member resolve to ranks first, so that reading, counting and removing are
//! each written once.

mod builder;
mod cost;
mod entry;
mod footprint;
mod general;
mod id;
mod log;
mod members;
mod records;
mod score;
mod tree;
mod weights;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use builder::Builder;
pub use entry::{Entry, MAX_WEIGHT, Weight};
pub use footprint::allocated;
use general::General;
pub use id::{EntryId, Millis};
use log::{Log, as_entry, gallop, score_of};
pub use score::{Order, Score};

#[derive(Clone)]
pub struct ZSet(Encoding);

#[derive(Clone)]
enum Encoding {
    Log(Log),
    /// Shared until it is written, so that a copy of a large set holds nobody up.
    General(Arc<General>),
}

const _: () = assert!(size_of::<ZSet>() <= 24);

impl ZSet {
    /// Callers must not let `heap_bytes` pass this: a general set has no addresses for much more.
    pub const MAX_BYTES: u64 = 6 << 30;

    pub fn new() -> Self {
        Self(Encoding::Log(Log::default()))
    }

    pub fn len(&self) -> usize {
        match &self.0 {
            Encoding::Log(log) => log.len(),
            Encoding::General(set) => set.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn is_log(&self) -> bool {
        matches!(self.0, Encoding::Log(_))
    }

    /// The bytes that the allocator has handed out for this set, in constant time.
    pub fn heap_bytes(&self) -> usize {
        match &self.0 {
            Encoding::Log(log) => log.heap_bytes(),
            Encoding::General(set) => set.heap_bytes(),
        }
    }

    /// The score at an ascending rank.
    pub fn score_at(&self, rank: usize) -> Option<f64> {
        match &self.0 {
            Encoding::Log(log) => log.id(rank).map(score_of),
            Encoding::General(_) => self.score_by_walking(rank),
        }
    }

    #[cold]
    fn score_by_walking(&self, rank: usize) -> Option<f64> {
        let mut found = None;
        self.for_each(rank..rank.saturating_add(1), |_, score| found = Some(score));
        found
    }

    pub fn score(&self, member: &[u8]) -> Option<f64> {
        match &self.0 {
            Encoding::Log(_) => self.rank(member).map(|(_, score)| score),
            Encoding::General(set) => set.score(member),
        }
    }

    /// A member's ascending rank, and its score.
    pub fn rank(&self, member: &[u8]) -> Option<(usize, f64)> {
        match &self.0 {
            Encoding::Log(log) => Entry::parse(member).and_then(|entry| Some((log.rank(entry)?, score_of(entry.id())))),
            Encoding::General(set) => set.rank(member),
        }
    }

    /// How many entries have a score that is `before` some bound: the rank of that bound.
    pub fn count_scores(&self, before: impl Fn(f64) -> bool) -> usize {
        match &self.0 {
            Encoding::Log(log) => log.partition_point(|id| before(score_of(id))),
            Encoding::General(set) => set.count_scores(before),
        }
    }

    /// As `count_scores`, by member. It is meaningful only where members ascend, as they do when all scores are equal.
    pub fn count_members(&self, before: impl Fn(&[u8]) -> bool) -> usize {
        match &self.0 {
            Encoding::Log(log) => {
                gallop(log.len(), |rank| log.entries(rank..rank + 1).all(|entry| before(&entry.member())))
            }
            Encoding::General(set) => set.count_members(before),
        }
    }

    /// Adds a member or changes its score.
    pub fn insert(&mut self, member: &[u8], score: Score) {
        self.upsert(member, |_| Some(score));
    }

    /// Shows `decide` the member's score, if it has one, and sets the score that it answers, if any.
    pub fn upsert(&mut self, member: &[u8], decide: impl FnOnce(Option<f64>) -> Option<Score>) {
        match &mut self.0 {
            Encoding::General(set) => Arc::make_mut(set).upsert(member, decide),
            Encoding::Log(_) => {
                if let Some(score) = decide(self.score(member)) {
                    self.insert_in_log(member, score);
                }
            }
        }
    }

    fn insert_in_log(&mut self, member: &[u8], score: Score) {
        let Encoding::Log(log) = &mut self.0 else { return };
        if as_entry(member, score.get()).is_none_or(|entry| log.insert(entry).is_err_and(|present| present != entry)) {
            let mut builder = Builder::with_room_for(log.len());
            log.entries(0..log.len()).for_each(|entry| builder.insert(&entry.member(), entry.id().into()));
            let mut set = builder.finish_general();
            set.upsert(member, |_| Some(score));
            self.0 = Encoding::General(Arc::new(set));
        }
    }

    pub fn remove(&mut self, member: &[u8]) -> bool {
        match &mut self.0 {
            Encoding::Log(log) => Entry::parse(member).is_some_and(|entry| log.remove(entry)),
            Encoding::General(set) => {
                let removed = Arc::make_mut(set).remove(member);
                if set.len() == 0 {
                    *self = Self::new();
                }
                removed
            }
        }
    }

    /// Removes the entries at these ascending ranks, and says how many there were.
    pub fn remove_ranks(&mut self, ranks: Range<usize>) -> usize {
        let ranks = self.clamp(ranks);
        let removed = ranks.len();
        match &mut self.0 {
            _ if removed == 0 => {}
            Encoding::Log(log) => log.splice(ranks, None),
            Encoding::General(set) if removed < set.len() => Arc::make_mut(set).remove_ranks(ranks),
            Encoding::General(_) => *self = Self::new(),
        }
        removed
    }

    /// Visits the entries at these ascending ranks, lowest first. Ranks past the end are ignored.
    pub fn for_each(&self, ranks: Range<usize>, visit: impl FnMut(&[u8], f64)) {
        self.walk(ranks, Order::Ascending, visit);
    }

    /// As `for_each`, from either end of the same ranks.
    pub fn walk(&self, ranks: Range<usize>, order: Order, mut visit: impl FnMut(&[u8], f64)) {
        let ranks = self.clamp(ranks);
        match &self.0 {
            Encoding::General(set) => set.walk(ranks, order, visit),
            Encoding::Log(log) => {
                let visit = |entry: Entry| visit(&entry.member(), score_of(entry.id()));
                match order {
                    Order::Ascending => log.entries(ranks).for_each(visit),
                    Order::Descending => log.entries(ranks).rev().for_each(visit),
                }
            }
        }
    }

    /// Visits about `count` entries and gives the next cursor; a scan starts and ends at zero. A member that is
    /// present throughout a scan is visited at least once, whatever is written in between.
    ///
    /// A log's cursor is a millisecond, and odd; a general set's is a hash, and even. A cursor of the other
    /// encoding starts again.
    pub fn scan(&self, cursor: u64, count: usize, visit: impl FnMut(&[u8], f64)) -> u64 {
        match &self.0 {
            Encoding::General(set) => {
                let position = if cursor & 1 == 0 { cursor >> 1 } else { 0 };
                u64::from(set.scan(position as u32, count.max(1), visit)) << 1
            }
            Encoding::Log(log) => {
                let ranks = log.scan(cursor, count);
                self.for_each(ranks.clone(), visit);
                log.id(ranks.end).map_or(0, |next| next.millis() << 1 | 1)
            }
        }
    }

    fn clamp(&self, ranks: Range<usize>) -> Range<usize> {
        let end = ranks.end.min(self.len());
        ranks.start.min(end)..end
    }
}

impl Default for ZSet {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ZSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut map = f.debug_map();
        self.for_each(0..self.len(), |member, score| {
            map.entry(&String::from_utf8_lossy(member), &score);
        });
        map.finish()
    }
}

#[cfg(test)]
mod tests;
