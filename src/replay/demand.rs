//! What each client of one policy asked for, refused or not. Its peak in a window is the least limit that admits it all.
//!
//! Every client is followed while it is active. Of the idle ones a bounded number are remembered: an even sample, for
//! the percentiles, and those refused most. Until that bound is reached, every figure is exact.

use std::collections::VecDeque;

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::report::{Hit, Peaks};
use crate::policy::{Limit, Policy, Span};
use crate::zset::Millis;

const MOST_IDLE_CLIENTS: usize = 100_000;
const HARDEST_HIT: usize = 10;
/// For a policy that has no limit yet.
const USUAL_WINDOWS: [Span; 2] = [Span::from_secs(1), Span::from_secs(60)];

#[derive(Clone, Copy, Default)]
struct Window {
    /// How many of the client's newest moments are in it, and what they cost.
    moments: u32,
    cost: u32,
    peak: u32,
}

struct Client {
    hash: u64,
    name: SmallVec<[u8; 24]>,
    requests: u64,
    refused: u64,
    windows: SmallVec<[Window; 2]>,
    /// A time and the cost asked for at it, over the longest window.
    moments: VecDeque<(Millis, u32)>,
}

impl Client {
    /// The table reads the lowest and the highest bits.
    fn is_in_sample(&self, halvings: u32) -> bool {
        (self.hash >> 32).trailing_zeros() >= halvings
    }

    #[inline]
    fn ask(&mut self, spans: &[Span], now: Millis, cost: u32) {
        let is_new = self.moments.back().is_none_or(|last| last.0 != now);
        if is_new {
            self.moments.push_back((now, 0));
        }
        if let Some(last) = self.moments.back_mut() {
            last.1 = last.1.saturating_add(cost);
        }
        for (window, span) in self.windows.iter_mut().zip(spans) {
            window.moments += u32::from(is_new);
            while let (time, cost) = self.moments[self.moments.len() - window.moments as usize]
                && time + span.millis() <= now
            {
                window.moments -= 1;
                window.cost = window.cost.saturating_sub(cost);
            }
            window.cost = window.cost.saturating_add(cost);
            window.peak = window.peak.max(window.cost);
        }
        let kept = self.windows.last().map_or(0, |longest| longest.moments as usize);
        while self.moments.len() > kept {
            self.moments.pop_front();
        }
    }
}

pub(super) struct Demand {
    /// From the shortest to the longest.
    spans: Vec<Span>,
    highest: Vec<u32>,
    clients: HashTable<Client>,
    hasher: ahash::RandomState,
    /// The sample is one client in two to the power of this.
    halvings: u32,
    /// Idle clients outside the sample are forgotten if they were refused no more often than this.
    refusals_forgotten: u64,
}

impl Demand {
    pub fn new(policy: &Policy) -> Self {
        let limits = policy.all_limits().flat_map(|limits| limits.as_slice());
        let mut spans: Vec<Span> = limits.map(|limit| limit.window()).collect();
        spans.sort();
        spans.dedup();
        if spans.is_empty() && !policy.deny {
            spans = USUAL_WINDOWS.into();
        }
        // Fixed seeds, so that a run can be repeated.
        let hasher = ahash::RandomState::with_seeds(1, 2, 3, 4);
        Self {
            highest: vec![0; spans.len()],
            spans,
            clients: HashTable::new(),
            hasher,
            halvings: 0,
            refusals_forgotten: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.clients.len()
    }

    #[inline]
    pub fn note(&mut self, name: &[u8], now: Millis, cost: u32, refused: bool) {
        let hash = self.hasher.hash_one(name);
        let client = self.clients.entry(hash, |client| *client.name == *name, |client| client.hash);
        let client = client.or_insert_with(|| Client {
            hash,
            name: SmallVec::from_slice(name),
            requests: 0,
            refused: 0,
            windows: SmallVec::from_elem(Window::default(), self.spans.len()),
            moments: VecDeque::new(),
        });
        let client = client.into_mut();
        client.requests += 1;
        client.refused += u64::from(refused);
        if cost > 0 {
            client.ask(&self.spans, now, cost);
            self.highest.iter_mut().zip(&client.windows).for_each(|(most, window)| *most = window.peak.max(*most));
        }
    }

    pub fn forget_idle(&mut self, now: Millis) {
        let longest = self.spans.last().map_or(0, |span| span.millis());
        let mut idle = 0;
        for client in &mut self.clients {
            if client.moments.back().is_none_or(|last| last.0 + longest <= now) {
                client.moments = VecDeque::new();
                client
                    .windows
                    .iter_mut()
                    .for_each(|window| *window = Window { peak: window.peak, ..Window::default() });
                idle += 1;
            }
        }
        if idle <= MOST_IDLE_CLIENTS {
            return;
        }
        let idle = || self.clients.iter().filter(|client| client.moments.is_empty());
        while idle().filter(|client| client.is_in_sample(self.halvings)).count() > MOST_IDLE_CLIENTS / 2 {
            self.halvings += 1;
        }
        while idle().filter(|client| client.refused > self.refusals_forgotten).count() > MOST_IDLE_CLIENTS / 4 {
            self.refusals_forgotten = 2 * self.refusals_forgotten + 1;
        }
        self.clients.retain(|client| {
            !client.moments.is_empty() || client.is_in_sample(self.halvings) || client.refused > self.refusals_forgotten
        });
    }

    pub fn is_sampled(&self) -> bool {
        self.halvings > 0
    }

    fn sample(&self) -> impl Iterator<Item = &Client> {
        self.clients.iter().filter(|client| client.is_in_sample(self.halvings))
    }

    pub fn clients(&self) -> u64 {
        (self.sample().count() as u64) << self.halvings
    }

    pub fn clients_refused(&self) -> u64 {
        match self.refusals_forgotten {
            0 => self.clients.iter().filter(|client| client.refused > 0).count() as u64,
            _ => (self.sample().filter(|client| client.refused > 0).count() as u64) << self.halvings,
        }
    }

    pub fn hardest_hit(&self) -> Vec<Hit> {
        let mut refused: Vec<&Client> = self.clients.iter().filter(|client| client.refused > 0).collect();
        refused.sort_unstable_by(|a, b| (b.refused, &a.name).cmp(&(a.refused, &b.name)));
        let hit = |client: &&Client| Hit {
            client: client.name.escape_ascii().to_string(),
            requests: client.requests,
            refused: client.refused,
            peaks: client.windows.iter().map(|window| window.peak).collect(),
        };
        refused.iter().take(HARDEST_HIT).map(hit).collect()
    }

    pub fn peaks(&self, limits: &[Limit]) -> Vec<Peaks> {
        let of_window = |(at, span): (usize, &Span)| {
            let mut peaks: Vec<u32> = self.sample().map(|client| client.windows[at].peak).collect();
            peaks.sort_unstable();
            let per_mille = |share: usize| peaks.get((peaks.len() * share).div_ceil(1000).max(1) - 1).map_or(0, |p| *p);
            Peaks {
                window: span.to_string(),
                limit: limits.iter().find(|limit| limit.window() == *span).map(|limit| limit.count()),
                p50: per_mille(500),
                p99: per_mille(990),
                p999: per_mille(999),
                max: self.highest[at],
            }
        };
        self.spans.iter().enumerate().map(of_window).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demand(limits: &str) -> Demand {
        Demand::new(&Policy::new("p", limits.parse().unwrap()))
    }

    #[test]
    fn a_peak_is_the_most_asked_for_in_any_window() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..200 {
            let (mut demand, mut asked, mut now) = (demand("1/20ms, 1/100ms"), Vec::new(), 1000);
            for _ in 0..60 {
                now += [0, 1, 10, 20, 100][random.usize(..5)];
                asked.push((now, random.u32(0..4)));
                demand.forget_idle(now);
                demand.note(b"c", now, asked[asked.len() - 1].1, false);
            }
            let ending_at =
                |end, span| asked.iter().filter(|a| a.0 <= end && a.0 + span > end).map(|a| a.1).sum::<u32>();
            let expected = [20, 100].map(|span| asked.iter().map(|a| ending_at(a.0, span)).max().unwrap());
            assert_eq!(demand.peaks(&[]).iter().map(|peaks| peaks.max).collect::<Vec<u32>>(), expected);
        }
    }

    #[test]
    fn endless_new_clients_are_sampled_in_bounded_memory() {
        let mut demand = demand("5/s");
        for number in 0..400_000u32 {
            let cost = if number == 5 { 900 } else { 1 + number % 100 };
            demand.note(&number.to_le_bytes(), number.into(), cost, number == 5);
            if number % 50_000 == 0 {
                demand.forget_idle(number.into());
                assert!(demand.len() <= MOST_IDLE_CLIENTS + 1001);
            }
        }
        let peaks = &demand.peaks(&[])[0];
        assert!(demand.is_sampled() && demand.clients().abs_diff(400_000) < 8000);
        assert!(peaks.p50.abs_diff(50) <= 1 && peaks.max == 900);
        assert_eq!((demand.clients_refused(), demand.hardest_hit()[0].peaks[0]), (1, 900));
    }
}
