//! How many fruitless questions each address may cause.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ipnet::IpNet;

use crate::policy::client_network;
use crate::zset::Millis;

/// An address may miss this often at once...
const BURST: Millis = 100;
/// ...and then once in this time.
const REFILL: Millis = 1000;
/// The usual allocation to one IPv6 site.
const IPV6_PREFIX: u8 = 48;
/// Addresses share these by a keyed hash, so the memory is fixed however many there are.
const SLOTS: usize = 1 << 16;

/// The addresses that count as one with `ip`.
pub(super) fn site_of(ip: IpAddr) -> IpNet {
    client_network(ip, IPV6_PREFIX)
}

pub(super) struct MissBudgets {
    /// When each budget will be whole again.
    whole_at: Box<[AtomicU64]>,
    hasher: ahash::RandomState,
}

impl Default for MissBudgets {
    fn default() -> Self {
        Self { whole_at: (0..SLOTS).map(|_| AtomicU64::new(0)).collect(), hasher: ahash::RandomState::new() }
    }
}

impl MissBudgets {
    pub fn has_room(&self, ip: IpAddr, now: Millis) -> bool {
        self.slot(ip).load(Relaxed) + REFILL <= now + BURST * REFILL
    }

    /// Questions that were under way when the budget ran out leave no debt, so a good key waits one refill at most.
    pub fn spend(&self, ip: IpAddr, now: Millis) {
        let spent = |whole_at: Millis| Some((whole_at.max(now) + REFILL).min(now + BURST * REFILL));
        let _ = self.slot(ip).try_update(Relaxed, Relaxed, spent);
    }

    fn slot(&self, ip: IpAddr) -> &AtomicU64 {
        &self.whole_at[self.hasher.hash_one(site_of(ip)) as usize % SLOTS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_tries_in_ten_minutes_from_one_site_get_the_burst_and_the_refill() {
        let budgets = MissBudgets::default();
        let mut granted = 0;
        for number in 0..1_000_000u64 {
            let ip = IpAddr::from([0x2001, 0xdb8, 1, number as u16, 0, 0, 0, 1]);
            let now = 1_000_000 + number * 6 / 10;
            if budgets.has_room(ip, now) {
                budgets.spend(ip, now);
                granted += 1;
            }
        }
        assert_eq!(granted, 100 + 599);
    }
}
