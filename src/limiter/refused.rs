//! Who was refused lately, and how often, in fixed memory.

use parking_lot::Mutex;

use crate::policy::Name;
use crate::zset::Millis;

const GROUPS: usize = 683;
const GROUP_SIZE: usize = 3;
/// In a flood of many clients, copying every name would cost more than the decision.
const TAKEOVER_ONE_IN: u8 = 8;
/// A client that has not been refused for this long is dropped, and its count starts again.
const RECENT: Millis = 10 * 60 * 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Refusals {
    pub log: Name,
    pub count: u64,
    pub last_at: Millis,
}

#[derive(Default)]
struct Group {
    tallies: [Tally; GROUP_SIZE],
    /// Seldom touched, so kept apart from what every refusal reads.
    logs: Box<[Name; GROUP_SIZE]>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    tag: u32,
    count: u32,
    last_at: Millis,
}

impl Tally {
    fn recent_count(self, now: Millis) -> u32 {
        if self.last_at + RECENT > now { self.count } else { 0 }
    }
}

/// In a full group a newcomer soon takes the place of the least refused client, so heavy offenders stay, and a count is never
/// too high.
pub struct RefusedClients {
    hasher: ahash::RandomState,
    groups: Box<[Mutex<Group>]>,
}

impl Default for RefusedClients {
    fn default() -> Self {
        Self { hasher: ahash::RandomState::new(), groups: (0..GROUPS).map(|_| Mutex::default()).collect() }
    }
}

impl RefusedClients {
    pub(super) fn note(&self, log: &[u8], now: Millis) {
        let hash = self.hasher.hash_one(log);
        let Group { tallies, logs } = &mut *self.groups[hash as usize % GROUPS].lock();
        let tag = (hash >> 32) as u32;
        if let Some(known) = tallies.iter_mut().find(|tally| tally.tag == tag) {
            *known = Tally { tag, count: known.recent_count(now).saturating_add(1), last_at: now };
        } else if let Some((least, name)) =
            tallies.iter_mut().zip(logs.iter_mut()).min_by_key(|(tally, _)| tally.recent_count(now))
            && (least.recent_count(now) == 0 || fastrand::u8(..).is_multiple_of(TAKEOVER_ONE_IN))
        {
            *least = Tally { tag, count: 1, last_at: now };
            name.clear();
            name.extend_from_slice(log);
        }
    }

    /// The most refused first.
    pub fn list(&self, now: Millis) -> Vec<Refusals> {
        let mut all = Vec::new();
        for group in &self.groups {
            let Group { tallies, logs } = &*group.lock();
            let recent = tallies.iter().zip(logs.iter()).filter(|(tally, _)| tally.recent_count(now) > 0);
            all.extend(recent.map(|(tally, log)| Refusals {
                log: log.clone(),
                count: tally.count.into(),
                last_at: tally.last_at,
            }));
        }
        all.sort_by(|a, b| b.count.cmp(&a.count).then_with(|| a.log.cmp(&b.log)));
        all
    }
}
