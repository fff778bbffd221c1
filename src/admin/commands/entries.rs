//! How a list of entries is laid out in a reply.

use std::ops::Range;

use crate::admin::protocol::Reply;
use crate::zset::{Order, ZSet};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Members,
    /// Member, score, member, score.
    Flat,
    /// An array of two for each entry.
    Pairs,
}

impl Layout {
    pub fn of(with_scores: bool, reply: &Reply) -> Self {
        match (with_scores, reply.is_resp3()) {
            (false, _) => Self::Members,
            (true, false) => Self::Flat,
            (true, true) => Self::Pairs,
        }
    }

    pub fn begin(self, reply: &mut Reply, entries: usize) {
        reply.array(if self == Self::Flat { entries * 2 } else { entries });
    }

    pub fn entry(self, reply: &mut Reply, member: &[u8], score: f64) {
        reply.entry(member, (self != Self::Members).then_some(score), self == Self::Pairs);
    }

    /// The ranks must be within the set.
    pub fn write(self, reply: &mut Reply, set: &ZSet, ranks: Range<usize>, order: Order) {
        self.begin(reply, ranks.len());
        set.walk(ranks, order, |member, score| self.entry(reply, member, score));
    }
}
