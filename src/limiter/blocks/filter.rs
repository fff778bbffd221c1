//! Rules out most IPv4 addresses with one read of memory. Block lists have many prefix lengths, and a lookup for each made
//! a decision 9% slower under 100,000 blocks.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// There is a bit for each network of this length: 512 KiB in all.
const PREFIX: u32 = 22;
const WORD: usize = u64::BITS as usize;

/// A bit is set once any block has touched its network, and is never cleared.
#[derive(Default)]
pub struct Filter(Vec<u64>);

impl Filter {
    pub fn add(&mut self, network: Ipv4Net) {
        self.0.resize((1 << PREFIX) / WORD, 0);
        let first = bit_of(network.network());
        let last = bit_of(network.broadcast());
        // A network is aligned to its size, so it is either part of one word or several whole ones.
        let mask = u64::MAX >> (WORD - 1 - (last - first) % WORD) << (first % WORD);
        self.0[first / WORD..=last / WORD].iter_mut().for_each(|word| *word |= mask);
    }

    pub fn may_cover(&self, ip: Ipv4Addr) -> bool {
        let bit = bit_of(ip);
        self.0.get(bit / WORD).is_some_and(|word| word >> (bit % WORD) & 1 == 1)
    }
}

fn bit_of(ip: Ipv4Addr) -> usize {
    (ip.to_bits() >> (u32::BITS - PREFIX)) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_sets_exactly_the_bits_that_it_touches() {
        for length in 0..=32 {
            let network = Ipv4Net::new(Ipv4Addr::new(203, 0, 113, 77), length).unwrap();
            let mut filter = Filter::default();
            filter.add(network);
            assert!(
                [network.network(), network.addr(), network.broadcast()].into_iter().all(|ip| filter.may_cover(ip))
            );
            let set: u32 = filter.0.iter().map(|word| word.count_ones()).sum();
            assert_eq!(set, 1 << PREFIX.saturating_sub(length.into()), "/{length}");
        }
    }
}
