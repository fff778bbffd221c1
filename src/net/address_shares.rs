//! How much of a shared resource each client address holds.

use std::collections::hash_map::Entry;
use std::net::IpAddr;

use ahash::AHashMap;
use parking_lot::Mutex;

use crate::policy::client_network;

#[derive(Default)]
pub struct AddressShares(Mutex<AHashMap<IpAddr, usize>>);

impl AddressShares {
    /// Adds `amount` to what `ip` holds, unless that would make it more than `most`.
    pub fn try_take(&self, ip: IpAddr, amount: usize, most: usize) -> bool {
        match self.0.lock().entry(host_of(ip)) {
            Entry::Occupied(held) if held.get() + amount <= most => *held.into_mut() += amount,
            Entry::Vacant(_) if amount == 0 => {}
            Entry::Vacant(none) if amount <= most => _ = none.insert(amount),
            _ => return false,
        }
        true
    }

    pub fn held_by(&self, ip: IpAddr) -> usize {
        self.0.lock().get(&host_of(ip)).copied().unwrap_or(0)
    }

    pub fn give_back(&self, ip: IpAddr, amount: usize) {
        if let Entry::Occupied(mut held) = self.0.lock().entry(host_of(ip)) {
            *held.get_mut() -= amount;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

/// One IPv6 host has a whole /64.
pub fn host_of(ip: IpAddr) -> IpAddr {
    client_network(ip, 64).addr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_has_one_share_under_all_its_addresses_and_leaves_nothing_behind() {
        let shares = AddressShares::default();
        let take = |ip: &str| shares.try_take(ip.parse().unwrap(), 2, 3);
        let hosts = ["2001:db8::1", "2001:db8:0:1::1", "64:ff9b::c000:201", "64:ff9b::c000:202"];
        assert_eq!(hosts.map(take), [true; 4]);
        assert_eq!(["2001:db8::2", "192.0.2.1"].map(take), [false; 2]);
        hosts.iter().for_each(|ip| shares.give_back(ip.parse().unwrap(), 2));
        assert!(shares.0.lock().is_empty());
    }
}
