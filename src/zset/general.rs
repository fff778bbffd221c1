//! The general encoding: any members with any scores, as a member index beside an order-statistic tree.
//!
//! `walk` prefetches members. Without that, reading ten entries of a million takes 43% longer.

use std::hint::black_box;
use std::ops::Range;

use super::footprint::ARC_BYTES;
use super::log::Log;
use super::members::{HASHER, Hash, Members};
use super::records::Place;
use super::score::time_of;
use super::tree::{Item, Tree};
use super::{Entry, EntryId, Order, Score, allocated};

/// A set of up to this size stays in the processor's cache while it is used, and needs no prefetch.
const CACHED_MEMBERS: usize = 4096;

#[derive(Clone)]
pub(super) struct General {
    members: Members,
    tree: Tree,
    /// For each member that weighs more than 1, the rest of its weight at its time. Most sets have none.
    extra_weights: Log,
}

/// The member's entry in [`General::extra_weights`], if it weighs more than 1.
fn extra_weight(member: &[u8], score: f64) -> Option<Entry> {
    if member.get(EntryId::TEXT_LEN) != Some(&b':') {
        return None;
    }
    let weight = Entry::parse(member)?.weight();
    Some(Entry::new(EntryId::new(time_of(score), HASHER.hash_one(member).into()), weight - 1))
}

fn add_extra_weight(extra_weights: &mut Log, member: &[u8], score: f64) {
    if let Some(entry) = extra_weight(member, score) {
        _ = extra_weights.insert(entry);
    }
}

fn remove_extra_weight(extra_weights: &mut Log, member: &[u8], score: f64) {
    if let Some(entry) = extra_weight(member, score) {
        extra_weights.remove(entry);
    }
}

/// True of the items up to and including this entry.
fn through<'a>(members: &'a Members, score: f64, place: Place) -> impl Fn(Item) -> bool + 'a {
    move |item| {
        if item.score == score {
            item.place == place || members.member(item.place) <= members.member(place)
        } else {
            item.score < score
        }
    }
}

impl General {
    pub fn from_sorted(members: Members, items: &[Item]) -> Self {
        let mut extra_weights = Log::default();
        items.iter().for_each(|item| add_extra_weight(&mut extra_weights, members.member(item.place), item.score));
        Self { members, tree: Tree::from_sorted(items), extra_weights }
    }

    pub fn len(&self) -> usize {
        self.members.len()
    }

    pub fn heap_bytes(&self) -> usize {
        allocated(ARC_BYTES + size_of::<Self>())
            + self.members.heap_bytes()
            + self.tree.heap_bytes()
            + self.extra_weights.heap_bytes()
    }

    pub fn has_weights(&self) -> bool {
        self.extra_weights.len() > 0
    }

    /// By how much the members scored after `time` weigh more than their number.
    pub fn extra_weight_after(&self, time: i64) -> u128 {
        self.extra_weights.weight_from(self.extra_weights.partition_point(|id| id.millis() as i64 <= time))
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    pub fn score(&self, member: &[u8]) -> Option<f64> {
        Some(self.members.score(self.members.find(Hash::of(member), member)?))
    }

    pub fn rank(&self, member: &[u8]) -> Option<(usize, f64)> {
        let place = self.members.find(Hash::of(member), member)?;
        let score = self.members.score(place);
        Some((self.tree.rank(place, through(&self.members, score, place))?, score))
    }

    pub fn count_scores(&self, before: impl Fn(f64) -> bool) -> usize {
        self.tree.count_before(|item| before(item.score))
    }

    pub fn count_members(&self, before: impl Fn(&[u8]) -> bool) -> usize {
        self.tree.count_before(|item| before(self.members.member(item.place)))
    }

    pub fn upsert(&mut self, member: &[u8], decide: impl FnOnce(Option<f64>) -> Option<Score>) {
        let hash = Hash::of(member);
        let found = self.members.find(hash, member).map(|place| (place, self.members.score(place)));
        let Some(score) = decide(found.map(|(_, old)| old)).map(Score::get) else { return };
        let place = match found {
            Some((_, old)) if old == score => return,
            Some((place, old)) => {
                self.tree.remove(place, through(&self.members, old, place));
                remove_extra_weight(&mut self.extra_weights, member, old);
                self.members.set_score(place, score);
                place
            }
            None => self.members.add(hash, member, score),
        };
        add_extra_weight(&mut self.extra_weights, member, score);
        self.tree.insert(Item { score, place }, through(&self.members, score, place));
    }

    pub fn remove(&mut self, member: &[u8]) -> bool {
        let hash = Hash::of(member);
        let Some(place) = self.members.find(hash, member) else { return false };
        self.tree.remove(place, through(&self.members, self.members.score(place), place));
        remove_extra_weight(&mut self.extra_weights, member, self.members.score(place));
        self.members.remove(hash, place);
        self.reclaim();
        true
    }

    pub fn remove_ranks(&mut self, ranks: Range<usize>) {
        let members = &mut self.members;
        self.tree.runs(ranks.clone(), Order::Ascending, |run| {
            for item in run {
                remove_extra_weight(&mut self.extra_weights, members.member(item.place), item.score);
                members.remove(Hash::of(members.member(item.place)), item.place);
            }
        });
        self.tree.remove_ranks(ranks);
        self.reclaim();
    }

    /// Rebuilds the set once most of its records are removed ones, which the removals have paid for.
    fn reclaim(&mut self) {
        if self.members.is_mostly_removed() {
            let mut items = Vec::with_capacity(self.len());
            self.tree.runs(0..self.len(), Order::Ascending, |run| items.extend_from_slice(run));
            self.members.repack(items.iter_mut().map(|item| &mut item.place));
            self.tree = Tree::from_sorted(&items);
        }
    }

    pub fn walk(&self, ranks: Range<usize>, order: Order, mut visit: impl FnMut(&[u8], f64)) {
        self.tree.runs(ranks, order, |run| {
            // The prefetch: reading a byte of each member first lets the cache misses overlap.
            if self.len() > CACHED_MEMBERS {
                black_box(run.iter().fold(0, |sum, item| sum ^ self.members.member(item.place).last().unwrap_or(&0)));
            }
            let visit = |item: &Item| visit(self.members.member(item.place), item.score);
            match order {
                Order::Ascending => run.iter().for_each(visit),
                Order::Descending => run.iter().rev().for_each(visit),
            }
        });
    }

    pub fn scan(&self, mut cursor: u32, count: usize, mut visit: impl FnMut(&[u8], f64)) -> u32 {
        let mut seen = 0;
        for _ in 0..count.saturating_mul(10) {
            cursor = self.members.scan_slot(cursor, |place| {
                seen += 1;
                visit(self.members.member(place), self.members.score(place));
            });
            if cursor == 0 || seen >= count {
                break;
            }
        }
        cursor
    }
}
