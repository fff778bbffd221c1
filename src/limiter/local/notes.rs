//! Small facts that outlast a restart. A note is a member of a sorted set, scored by when it ends.
//!
//! The sets are in the operators' shard, whose lock a long command may hold: no request waits for them.

use super::Local;
use crate::keyspace::Shards;
use crate::policy::Name;
use crate::zset::{Millis, Score};

/// The name of a set of notes.
#[derive(Clone)]
pub(in crate::limiter) enum Topic {
    /// The plan of an account, which is spelled as in a log's name.
    Plan(Name),
    /// The alerts that were written for a log.
    Alerts(Name),
    /// The accounts that every replica is to look up again.
    Forgotten,
}

pub(in crate::limiter) struct Note {
    pub text: String,
    pub ends: Millis,
}

impl Topic {
    pub fn key(&self) -> Vec<u8> {
        match self {
            Self::Plan(account) => [b"plan:", &account[..]].concat(),
            Self::Alerts(log) => [b"alerts:", &log[..]].concat(),
            Self::Forgotten => b"forgotten".to_vec(),
        }
    }
}

impl Local {
    /// The notes that end after `time`, the last to end last.
    pub(in crate::limiter) fn notes(&self, topic: &Topic, time: Millis) -> Vec<Note> {
        let mut notes = Vec::new();
        if let Some(record) = self.keyspace.lock(Shards::OPERATOR).get(self.keyspace.key(&topic.key())) {
            let ended = record.set.count_scores(|ends| ends <= time as f64);
            record.set.for_each(ended..record.set.len(), |text, ends| {
                notes.push(Note { text: String::from_utf8_lossy(text).into(), ends: ends as Millis });
            });
        }
        notes
    }

    /// Adds a note if there is room, and returns false if it was there already. Notes that end by `drop_through` go first.
    pub(in crate::limiter) fn add_note(&self, topic: &Topic, note: &Note, drop_through: Millis) -> bool {
        let keyspace = &self.keyspace;
        // Notes are not evicted, so they get only a part of the memory. Clients can cause alerts, which get least.
        let most_memory = keyspace.max_memory() / if matches!(topic, Topic::Alerts(_)) { 16 } else { 4 };
        if keyspace.operator_memory() >= most_memory {
            keyspace.sweep(Shards::OPERATOR);
        }
        let has_room = keyspace.operator_memory() < most_memory;
        keyspace.lock(Shards::OPERATOR).update(keyspace.key(&topic.key()), |record| {
            let dropped = record.set.remove_ranks(0..record.set.count_scores(|ends| ends <= drop_through as f64));
            let is_new = record.set.score(note.text.as_bytes()).is_none();
            if is_new && (has_room || dropped > 0) {
                record.set.insert(note.text.as_bytes(), Score::or_zero(note.ends as f64));
                record.set_expiry(record.expires_at().max(Some(note.ends)));
            }
            is_new
        })
    }
}
