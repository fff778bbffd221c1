//! Which networks sent most, in bounded memory. Up to [`MOST_NETWORKS`] networks, every figure is exact.

use std::net::IpAddr;

use ahash::AHashMap;
use ipnet::IpNet;

use super::report::{NetworkReport, Networks};
use crate::policy::Prefixes;

const MOST_NETWORKS: usize = 400_000;
const BUSIEST: usize = 10;

#[derive(Clone, Copy, Default)]
struct Tally {
    requests: u64,
    refused: u64,
}

pub(super) struct NetworkStats {
    prefixes: Prefixes,
    tallies: AHashMap<IpNet, Tally>,
    has_forgotten: bool,
}

impl NetworkStats {
    pub fn new(prefixes: Prefixes) -> Self {
        Self { prefixes, tallies: AHashMap::new(), has_forgotten: false }
    }

    pub fn record(&mut self, ip: IpAddr, refused: bool) {
        let tally = self.tallies.entry(self.prefixes.network_of(ip)).or_default();
        tally.requests += 1;
        tally.refused += u64::from(refused);
        if self.tallies.len() > MOST_NETWORKS {
            self.forget_quieter_half();
        }
    }

    fn forget_quieter_half(&mut self) {
        let mut counts: Vec<u64> = self.tallies.values().map(|tally| tally.requests).collect();
        let median = *counts.select_nth_unstable(MOST_NETWORKS / 2).1;
        self.tallies.retain(|_, tally| tally.requests > median);
        self.has_forgotten = true;
    }

    pub fn finish(self) -> Networks {
        let mut all: Vec<_> = self.tallies.into_iter().collect();
        all.sort_unstable_by_key(|(network, tally)| (std::cmp::Reverse(tally.requests), *network));
        let busiest = all.into_iter().take(BUSIEST).map(|(network, Tally { requests, refused })| NetworkReport {
            network: network.to_string(),
            requests,
            refused,
        });
        Networks { estimated: self.has_forgotten, busiest: busiest.collect() }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_busy_network_outlasts_endless_quiet_ones() {
        let mut stats = NetworkStats::new(Prefixes::default());
        for number in 0..MOST_NETWORKS as u32 + 10_000 {
            stats.record(Ipv4Addr::from_bits(number << 8).into(), false);
            if number % 100 == 0 {
                stats.record(Ipv4Addr::new(203, 0, 113, number as u8).into(), true);
            }
        }
        assert!(stats.tallies.len() < MOST_NETWORKS / 2);
        let Networks { estimated, busiest } = stats.finish();
        assert_eq!((estimated, &*busiest[0].network, busiest[0].refused), (true, "203.0.113.0/24", 4100));
    }
}
