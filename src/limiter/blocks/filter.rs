//! Rules out most IPv4 addresses with one read of memory. Block lists have many prefix lengths, and a lookup for each made
//! a decision 9% slower under 100,000 blocks.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

const WORD: usize = u64::BITS as usize;
const BITS_PER_NETWORK: usize = 32;
/// At its largest it has a bit for each network of this length: 512 KiB in all.
const LONGEST_PREFIX: u32 = 22;

/// A bit is set once any block has touched its network, and is never cleared.
#[derive(Default)]
pub struct Filter(Vec<u64>);

impl Filter {
    pub fn sized_for(networks: usize) -> Self {
        Self(vec![0; words_for(networks)])
    }

    pub fn has_room_for(&self, networks: usize) -> bool {
        self.0.len() >= words_for(networks)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }

    pub fn add(&mut self, network: Ipv4Net) {
        let first = self.bit_of(network.network());
        let last = self.bit_of(network.broadcast());
        // A network is aligned to its size, so it is either part of one word or several whole ones.
        let mask = u64::MAX >> (WORD - 1 - (last - first) % WORD) << (first % WORD);
        self.0[first / WORD..=last / WORD].iter_mut().for_each(|word| *word |= mask);
    }

    pub fn may_cover(&self, ip: Ipv4Addr) -> bool {
        let bit = self.bit_of(ip);
        self.0.get(bit / WORD).is_some_and(|word| word >> (bit % WORD) & 1 == 1)
    }

    fn bit_of(&self, ip: Ipv4Addr) -> usize {
        ((u64::from(ip.to_bits()) * (self.0.len() * WORD) as u64) >> u32::BITS) as usize
    }
}

fn words_for(networks: usize) -> usize {
    (networks * BITS_PER_NETWORK).next_power_of_two().clamp(1 << 16, 1 << LONGEST_PREFIX) / WORD
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_sets_exactly_the_bits_that_it_touches() {
        for (networks, prefix) in [(1, 16), (5000, 18), (1_000_000, LONGEST_PREFIX)] {
            for length in 0..=32 {
                let network = Ipv4Net::new(Ipv4Addr::new(203, 0, 113, 77), length).unwrap();
                let mut filter = Filter::sized_for(networks);
                filter.add(network);
                assert!(
                    [network.network(), network.addr(), network.broadcast()].into_iter().all(|ip| filter.may_cover(ip))
                );
                let set: u32 = filter.0.iter().map(|word| word.count_ones()).sum();
                assert_eq!(set, 1 << prefix.saturating_sub(length.into()), "/{length}");
            }
        }
    }
}
