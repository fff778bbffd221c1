//! Builds a whole set at once: one sort, in place of a search for each member.

use super::general::General;
use super::log::{Log, as_entry};
use super::members::{Hash, Members};
use super::tree::Item;
use super::{Encoding, Score, ZSet};

pub struct Builder {
    members: Members,
    items: Vec<Item>,
}

impl Builder {
    pub fn with_room_for(members: usize) -> Self {
        Self { members: Members::with_room_for(members), items: Vec::with_capacity(members) }
    }

    /// Adds a member, or if it is there already, gives it the score that `merge` makes of its old one.
    pub fn merge(&mut self, member: &[u8], score: Score, merge: impl FnOnce(f64) -> Score) {
        let hash = Hash::of(member);
        match self.members.find(hash, member) {
            Some(place) => self.members.set_score(place, merge(self.members.score(place)).get()),
            None => self.items.push(Item { score: 0.0, place: self.members.add(hash, member, score.get()) }),
        }
    }

    pub fn insert(&mut self, member: &[u8], score: Score) {
        self.merge(member, score, |_| score);
    }

    pub fn finish(self) -> ZSet {
        ZSet(self.as_log().map_or_else(|| Encoding::General(self.finish_general().into()), Encoding::Log))
    }

    fn as_log(&self) -> Option<Log> {
        let entry_of = |item: &Item| as_entry(self.members.member(item.place), self.members.score(item.place));
        let mut entries: Vec<_> = self.items.iter().map(entry_of).collect::<Option<_>>()?;
        entries.sort_unstable_by_key(|entry| entry.id());
        let mut log = Log::default();
        entries.into_iter().try_for_each(|entry| log.insert(entry)).ok().map(|()| log)
    }

    pub(super) fn finish_general(self) -> General {
        let Self { mut members, mut items } = self;
        items.iter_mut().for_each(|item| item.score = members.score(item.place));
        items.sort_unstable_by(|a, b| {
            { a.score }.total_cmp(&{ b.score }).then_with(|| members.member(a.place).cmp(members.member(b.place)))
        });
        members.fit_index();
        General::from_sorted(members, &items)
    }
}
