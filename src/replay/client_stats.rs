//! What each client of one policy asked for, refused or not. Its peak in a window is the least limit that admits it all.
//!
//! Every client is followed while it is active. Of the idle ones a bounded number are remembered: an even sample, for
//! the percentiles, and those refused most. Until that bound is reached, every figure is exact.

use std::collections::VecDeque;

use hashbrown::HashTable;
use jiff::tz::TimeZone;

use super::report::{Hit, Peaks};
use crate::policy::{Calendar, Limit, Policy, Span, Window};
use crate::zset::{Millis, Weight};

const MOST_IDLE_CLIENTS: usize = 100_000;
const HARDEST_HIT: usize = 10;
/// For a policy that has no limit yet.
const DEFAULT_WINDOWS: [Span; 2] = [Span::from_secs(1), Span::from_secs(60)];

/// A client's place in the vectors that describe clients.
type ClientIndex = u32;

#[derive(Clone, Copy, Default)]
struct Usage {
    now: Weight,
    peak: Weight,
}

/// Consecutive requests of one cost that leave the window at one time.
#[derive(Clone, Copy)]
struct Run {
    leaves_at: Millis,
    cost: Weight,
    requests: u32,
}

/// One window over all clients. A request raises its client's usage, and lowers it again on leaving.
struct WindowUsage {
    window: Window,
    /// By client index.
    usages: Vec<Usage>,
    highest: Weight,
    runs: VecDeque<Run>,
    indexes: VecDeque<ClientIndex>,
}

impl WindowUsage {
    fn slide_to(&mut self, now: Millis) {
        while let Some(run) = self.runs.pop_front_if(|run| run.leaves_at <= now) {
            for index in self.indexes.drain(..run.requests as usize) {
                let usage = &mut self.usages[index as usize];
                usage.now = usage.now.saturating_sub(run.cost);
            }
        }
    }

    fn add(&mut self, index: ClientIndex, time: Millis, cost: Weight, calendar: Calendar<'_>) {
        self.slide_to(time);
        let leaves_at = self.window.end(time, calendar);
        match self.runs.back_mut() {
            Some(run) if (run.leaves_at, run.cost) == (leaves_at, cost) && run.requests < u32::MAX => run.requests += 1,
            _ => self.runs.push_back(Run { leaves_at, cost, requests: 1 }),
        }
        self.indexes.push_back(index);
        let usage = &mut self.usages[index as usize];
        usage.now = usage.now.saturating_add(cost);
        usage.peak = usage.peak.max(usage.now);
        self.highest = self.highest.max(usage.now);
    }
}

#[derive(Clone, Default)]
struct Client {
    requests: u64,
    refused: u64,
    /// Only a client that has been refused is ever named.
    name: Box<[u8]>,
}

/// Clients are told apart by 64 bits of their name's hash, which saves reading the name for each request.
#[derive(Clone, Copy)]
struct ClientKey {
    hash: u64,
    index: ClientIndex,
}

impl ClientKey {
    /// By the middle bits of the hash, since the hash table uses the lowest and the highest.
    fn is_in_sample(self, halvings: u32) -> bool {
        (self.hash >> 32).trailing_zeros() >= halvings
    }
}

pub(super) struct ClientStats {
    /// From the shortest to the longest.
    windows: Vec<WindowUsage>,
    time_zone: TimeZone,
    known: HashTable<ClientKey>,
    hasher: ahash::RandomState,
    /// By client index.
    clients: Vec<Client>,
    free_indexes: Vec<ClientIndex>,
    /// The sample is one client in two to the power of this.
    halvings: u32,
    /// Idle clients outside the sample are forgotten if they were refused no more often than this.
    refusals_forgotten: u64,
}

impl ClientStats {
    pub fn new(policy: &Policy) -> Self {
        let limits = policy.all_limits().flat_map(|limits| limits.as_slice());
        let mut windows: Vec<Window> = limits.map(|limit| limit.window()).collect();
        windows.sort();
        windows.dedup();
        if windows.is_empty() && !policy.deny {
            windows = DEFAULT_WINDOWS.map(Window::Sliding).into();
        }
        let window = |window| WindowUsage {
            window,
            usages: Vec::new(),
            highest: 0,
            runs: VecDeque::new(),
            indexes: VecDeque::new(),
        };
        Self {
            windows: windows.into_iter().map(window).collect(),
            time_zone: policy.time_zone.clone(),
            known: HashTable::new(),
            // Fixed seeds, so that a run can be repeated.
            hasher: ahash::RandomState::with_seeds(1, 2, 3, 4),
            clients: Vec::new(),
            free_indexes: Vec::new(),
            halvings: 0,
            refusals_forgotten: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.known.len()
    }

    pub fn record(&mut self, name: &[u8], now: Millis, cost: Weight, refused: bool) {
        let hash = self.hasher.hash_one(name);
        let known = self.known.find(hash, |known| known.hash == hash).map(|known| known.index);
        let index = known.unwrap_or_else(|| self.add_client(hash));
        let client = &mut self.clients[index as usize];
        client.requests += 1;
        client.refused += u64::from(refused);
        if refused && client.refused == 1 {
            client.name = name.into();
        }
        if cost > 0 {
            let calendar = Calendar { time_zone: &self.time_zone, offset: 0 };
            self.windows.iter_mut().for_each(|window| window.add(index, now, cost, calendar));
        }
    }

    fn add_client(&mut self, hash: u64) -> ClientIndex {
        let index = self.free_indexes.pop().unwrap_or_else(|| {
            self.clients.push(Client::default());
            self.windows.iter_mut().for_each(|window| window.usages.push(Usage::default()));
            self.clients.len() as ClientIndex - 1
        });
        self.known.insert_unique(hash, ClientKey { hash, index }, |known| known.hash);
        index
    }

    pub fn forget_idle(&mut self, now: Millis) {
        self.windows.iter_mut().for_each(|window| window.slide_to(now));
        if self.known.len() <= MOST_IDLE_CLIENTS {
            return;
        }
        let is_idle =
            |known: &ClientKey| self.windows.iter().all(|window| window.usages[known.index as usize].now == 0);
        let mut idle: Vec<ClientKey> = self.known.iter().copied().filter(is_idle).collect();
        if idle.len() <= MOST_IDLE_CLIENTS {
            return;
        }
        while idle.iter().filter(|known| known.is_in_sample(self.halvings)).count() > MOST_IDLE_CLIENTS / 2 {
            self.halvings += 1;
        }
        idle.retain(|known| !known.is_in_sample(self.halvings));
        let refusals = |known: &ClientKey| self.clients[known.index as usize].refused;
        while idle.iter().filter(|known| refusals(known) > self.refusals_forgotten).count() > MOST_IDLE_CLIENTS / 4 {
            self.refusals_forgotten = 2 * self.refusals_forgotten + 1;
        }
        idle.retain(|known| refusals(known) <= self.refusals_forgotten);
        for ClientKey { hash, index } in idle {
            let _ = self.known.find_entry(hash, |known| known.index == index).map(|entry| entry.remove());
            self.clients[index as usize] = Client::default();
            self.windows.iter_mut().for_each(|window| window.usages[index as usize] = Usage::default());
            self.free_indexes.push(index);
        }
    }

    pub fn is_sampled(&self) -> bool {
        self.halvings > 0
    }

    fn sample(&self) -> impl Iterator<Item = usize> {
        self.known.iter().filter(|known| known.is_in_sample(self.halvings)).map(|known| known.index as usize)
    }

    pub fn count(&self) -> u64 {
        (self.sample().count() as u64) << self.halvings
    }

    pub fn count_refused(&self) -> u64 {
        match self.refusals_forgotten {
            0 => self.clients.iter().filter(|client| client.refused > 0).count() as u64,
            _ => (self.sample().filter(|&index| self.clients[index].refused > 0).count() as u64) << self.halvings,
        }
    }

    pub fn hardest_hit(&self) -> Vec<Hit> {
        let mut refused: Vec<_> = self.clients.iter().enumerate().filter(|(_, client)| client.refused > 0).collect();
        refused.sort_unstable_by(|(_, a), (_, b)| (b.refused, &a.name).cmp(&(a.refused, &b.name)));
        let hit = |&(index, client): &(usize, &Client)| Hit {
            client: client.name.escape_ascii().to_string(),
            requests: client.requests,
            refused: client.refused,
            peaks: self.windows.iter().map(|window| window.usages[index].peak).collect(),
        };
        refused.iter().take(HARDEST_HIT).map(hit).collect()
    }

    pub fn peaks(&self, limits: &[Limit]) -> Vec<Peaks> {
        let of_window = |window: &WindowUsage| {
            let mut peaks: Vec<Weight> = self.sample().map(|index| window.usages[index].peak).collect();
            peaks.sort_unstable();
            let per_mille = |share: usize| peaks.get((peaks.len() * share).div_ceil(1000).max(1) - 1).map_or(0, |p| *p);
            Peaks {
                window: window.window.to_string(),
                limit: limits.iter().find(|limit| limit.window() == window.window).map(|limit| limit.count()),
                p50: per_mille(500),
                p99: per_mille(990),
                p999: per_mille(999),
                max: window.highest,
            }
        };
        self.windows.iter().map(of_window).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stats(limits: &str) -> ClientStats {
        ClientStats::new(&Policy::new("p", limits.parse().unwrap()))
    }

    #[test]
    fn a_peak_is_the_most_asked_for_in_any_window() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let mut stats = stats("1/20ms, 1/100ms");
            let mut asked = Vec::new();
            let mut now = 1000;
            for _ in 0..60 {
                now += [0, 1, 10, 20, 100][random.usize(..5)];
                asked.push((now, random.u64(0..4)));
                stats.forget_idle(now);
                stats.record(b"c", now, asked[asked.len() - 1].1, false);
            }
            let ending_at =
                |end, span| asked.iter().filter(|a| a.0 <= end && a.0 + span > end).map(|a| a.1).sum::<Weight>();
            let expected = [20, 100].map(|span| asked.iter().map(|a| ending_at(a.0, span)).max().unwrap());
            assert_eq!(stats.peaks(&[]).iter().map(|peaks| peaks.max).collect::<Vec<Weight>>(), expected);
        }
    }

    #[test]
    fn endless_new_clients_are_sampled_in_bounded_memory() {
        let mut stats = stats("5/s");
        for number in 0..400_000u32 {
            let cost = if number == 5 { 900 } else { 1 + u64::from(number) % 100 };
            stats.record(&number.to_le_bytes(), number.into(), cost, number == 5);
            if number % 50_000 == 0 {
                stats.forget_idle(number.into());
                assert!(stats.len() <= MOST_IDLE_CLIENTS + 1001);
            }
        }
        let peaks = &stats.peaks(&[])[0];
        assert!(stats.is_sampled() && stats.count().abs_diff(400_000) < 8000);
        assert!(peaks.p50.abs_diff(50) <= 1 && peaks.max == 900);
        assert_eq!((stats.count_refused(), stats.hardest_hit()[0].peaks[0]), (1, 900));
    }
}
