//! A set as the limiter sees it: entries with a time and a weight, whichever the encoding.
//!
//! An entry's time is its score rounded up, since an operator may write fractions. A member that is not spelled as an
//! [`Entry`] weighs 1. Nothing here reads more than a logarithmic number of entries.

use std::ops::Range;

use super::log::gallop;
use super::score::time_of;
use super::{Encoding, Entry, EntryId, Millis, Weight, ZSet};

impl ZSet {
    /// Adds an entry, scored by its id's millisecond. Doing so twice changes nothing.
    pub fn record(&mut self, entry: Entry) {
        let is_done = match &mut self.0 {
            Encoding::Log(log) => log.insert(entry).err().is_none_or(|present| present == entry),
            Encoding::General(_) => false,
        };
        if !is_done {
            self.insert(&entry.member(), entry.id().into());
        }
    }

    /// Says whether the entry was there, with that weight.
    pub fn forget(&mut self, entry: Entry) -> bool {
        match &mut self.0 {
            Encoding::Log(log) => log.remove(entry),
            Encoding::General(_) => self.remove(&entry.member()),
        }
    }

    /// Lowers an entry's weight to `weight`, or removes it for 0. It does nothing if the entry is gone.
    pub fn lighten(&mut self, entry: Entry, weight: Weight) {
        let lighter = (weight > 0).then(|| Entry::new(entry.id(), weight));
        if let Encoding::Log(log) = &mut self.0 {
            log.rank(entry).inspect(|&rank| log.splice(rank..rank + 1, lighter));
        } else if self.forget(entry)
            && let Some(lighter) = lighter
        {
            self.record(lighter);
        }
    }

    /// Takes up to `most` weight from the entries later than `after` and up to `through`, the oldest first. Returns how
    /// much it took.
    pub fn take_oldest(&mut self, after: i64, through: i64, most: Weight) -> Weight {
        let first = self.count_through(after);
        let mut end = first;
        let mut left = most;
        let mut lighter = None;
        for entry in (first..self.count_through(through)).map_while(|rank| self.entry_at(rank)) {
            if left == 0 {
                break;
            }
            lighter = (entry.weight() > left).then(|| Entry::new(entry.id(), entry.weight() - left));
            left = left.saturating_sub(entry.weight());
            end += 1;
        }
        self.remove_ranks(first..end);
        lighter.into_iter().for_each(|entry| self.record(entry));
        most - left
    }

    /// `ZREMRANGEBYSCORE -inf time`
    pub fn trim_through(&mut self, time: i64) -> usize {
        match self.count_through(time) {
            0 => 0,
            old => self.remove_ranks(0..old),
        }
    }

    /// `ZCOUNT -inf time`
    pub fn count_through(&self, time: i64) -> usize {
        match &self.0 {
            Encoding::Log(log) => log.partition_point(|id| id.millis() as i64 <= time),
            Encoding::General(set) => set.count_scores(|score| score <= time as f64),
        }
    }

    /// The weight of the entries later than `time`.
    pub fn weight_after(&self, time: i64) -> Weight {
        self.exact_weight_after(time).try_into().unwrap_or(Weight::MAX)
    }

    fn exact_weight_after(&self, time: i64) -> u128 {
        let older = self.count_through(time);
        match &self.0 {
            Encoding::Log(log) => log.weight_from(older),
            Encoding::General(set) => (set.len() - older) as u128 + set.extra_weight_after(time),
        }
    }

    pub fn time_at(&self, rank: usize) -> Option<Millis> {
        match &self.0 {
            Encoding::Log(log) => log.id(rank).map(EntryId::millis),
            Encoding::General(_) => self.score_at(rank).map(time_of),
        }
    }

    pub fn newest_time(&self) -> Option<Millis> {
        self.time_at(self.len().checked_sub(1)?)
    }

    /// The time of the newest entry that must go so that no more than `weight` stays, if any must.
    pub fn last_time_over(&self, weight: Weight) -> Option<Millis> {
        let rank = match &self.0 {
            Encoding::Log(log) => log.last_rank_over(weight),
            Encoding::General(set) if !set.has_weights() => set.len().checked_sub(1)?.checked_sub(weight as usize),
            Encoding::General(set) => {
                let is_over = |time: Millis| self.exact_weight_after(time as i64 - 1) > weight.into();
                gallop(set.len(), |rank| self.time_at(rank).is_some_and(is_over)).checked_sub(1)
            }
        };
        self.time_at(rank?)
    }

    /// Makes the entries later than `after` and up to `through` one, with their total weight and the newest's time.
    /// Returns how many fewer there are.
    pub fn merge(&mut self, after: i64, through: i64) -> usize {
        let ranks = self.count_through(after)..self.count_through(through);
        let Some(newest) = self.entry_at(ranks.end.wrapping_sub(1)).filter(|_| ranks.len() > 1) else { return 0 };
        let weight = self.exact_weight_after(after) - self.exact_weight_after(through);
        let merged = Entry::new(newest.id().merged(), weight.try_into().unwrap_or(Weight::MAX));
        if let Encoding::Log(log) = &mut self.0 {
            log.splice(ranks.clone(), Some(merged));
        } else {
            self.remove_ranks(ranks.clone());
            self.record(merged);
        }
        ranks.len() - 1
    }

    /// Gives back the room that a short log keeps to spare.
    pub fn shrink_to_fit(&mut self) {
        if let Encoding::Log(log) = &mut self.0 {
            log.shrink_to_fit();
        }
    }

    /// The entries at these ranks, if the set is in the log encoding.
    pub fn log_entries(&self, ranks: Range<usize>) -> Option<impl Iterator<Item = Entry>> {
        match &self.0 {
            Encoding::Log(log) => Some(log.entries(self.clamp(ranks))),
            Encoding::General(_) => None,
        }
    }

    /// The entry at a rank. A member that is not spelled as one gets an id made of its time and its rank.
    fn entry_at(&self, rank: usize) -> Option<Entry> {
        let ranks = rank..rank.saturating_add(1);
        if let Some(mut entries) = self.log_entries(ranks.clone()) {
            return entries.next();
        }
        let mut found = None;
        self.for_each(ranks, |member, score| {
            let spelled = Entry::parse(member).unwrap_or_else(|| EntryId::new(0, rank as u128).into());
            found = Some(Entry::new(spelled.id().at(time_of(score)), spelled.weight()));
        });
        found
    }
}
