//! Who was refused lately, and how often, in fixed memory.

use parking_lot::Mutex;

use crate::policy::Name;
use crate::zset::Millis;

const GROUPS: usize = 512;
const GROUP_SIZE: usize = 4;
/// A client that has not been refused for this long is dropped, and its count starts again.
const LATELY: Millis = 10 * 60 * 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Refusals {
    pub log: Name,
    pub count: u64,
    pub last_at: Millis,
}

impl Refusals {
    fn recent_count(&self, now: Millis) -> u64 {
        if self.last_at + LATELY > now { self.count } else { 0 }
    }
}

/// A newcomer takes the place of the least refused client in its group, so heavy offenders stay, and a count is never
/// too high.
pub struct RefusedClients {
    hasher: ahash::RandomState,
    groups: Box<[Mutex<[Refusals; GROUP_SIZE]>]>,
}

impl Default for RefusedClients {
    fn default() -> Self {
        Self { hasher: ahash::RandomState::new(), groups: (0..GROUPS).map(|_| Mutex::default()).collect() }
    }
}

impl RefusedClients {
    pub(super) fn note(&self, log: &[u8], now: Millis) {
        let mut group = self.groups[self.hasher.hash_one(log) as usize % GROUPS].lock();
        if let Some(known) = group.iter_mut().find(|known| *known.log == *log) {
            (known.count, known.last_at) = (known.recent_count(now) + 1, now);
        } else if let Some(least) = group.iter_mut().min_by_key(|known| (known.recent_count(now), known.last_at)) {
            least.log.clear();
            least.log.extend_from_slice(log);
            (least.count, least.last_at) = (1, now);
        }
    }

    /// The most refused first.
    pub fn list(&self, now: Millis) -> Vec<Refusals> {
        let mut all = Vec::new();
        for group in &self.groups {
            all.extend(group.lock().iter().filter(|known| known.recent_count(now) > 0).cloned());
        }
        all.sort_by(|a, b| b.count.cmp(&a.count).then_with(|| a.log.cmp(&b.log)));
        all
    }
}
