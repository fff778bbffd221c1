//! Finds the blocks that cover an address, with one hash lookup for each prefix length in use.

use ahash::AHashMap;
use ipnet::IpNet;
use smallvec::SmallVec;

use super::block::{Member, network_of};
use super::filter::Filter;
use crate::zset::{Millis, allocated};

type Members = SmallVec<[(Member, Millis); 1]>;

#[derive(Default)]
pub struct Index {
    /// Each network's members, with their ends. Raw commands can give a network several.
    networks: AHashMap<IpNet, Members>,
    /// For IPv4 and for IPv6, the prefix lengths that have been seen.
    lengths: [Vec<u8>; 2],
    filter: Filter,
    member_bytes: usize,
}

impl Index {
    pub fn is_empty(&self) -> bool {
        self.networks.is_empty()
    }

    pub fn bytes(&self) -> usize {
        // A hash table keeps an eighth of its places free, and a byte for each.
        let table = self.networks.capacity() / 7 * 8 * (size_of::<(IpNet, Members)>() + 1);
        table + self.member_bytes + self.filter.bytes()
    }

    /// `None` removes the member. Returns false, and does nothing, for one that names no network.
    pub fn set(&mut self, member: &[u8], until: Option<Millis>) -> bool {
        let Some(network) = network_of(member) else { return false };
        if !self.filter.has_room_for(self.networks.len()) {
            self.rebuild_filter();
        }
        let members = self.networks.entry(network).or_default();
        if let (IpNet::V4(new), true) = (network, members.is_empty() && until.is_some()) {
            self.filter.add(new);
        }
        if let Some(at) = members.iter().position(|(other, _)| **other == *member) {
            members.swap_remove(at);
            self.member_bytes -= allocated(member.len());
        }
        if let Some(until) = until {
            members.push((member.into(), until));
            self.member_bytes += allocated(member.len());
        }
        let lengths = &mut self.lengths[usize::from(network.addr().is_ipv6())];
        if members.is_empty() {
            self.networks.remove(&network);
        } else if !lengths.contains(&network.prefix_len()) {
            lengths.push(network.prefix_len());
        }
        if self.is_empty() {
            *self = Self::default();
        } else if self.networks.len() < self.networks.capacity() / 8 {
            self.networks.shrink_to_fit();
            self.rebuild_filter();
        }
        true
    }

    fn rebuild_filter(&mut self) {
        self.filter = Filter::sized_for(self.networks.len());
        for network in self.networks.keys() {
            if let IpNet::V4(network) = network {
                self.filter.add(*network);
            }
        }
    }

    pub fn members_of(&self, network: IpNet) -> impl Iterator<Item = &(Member, Millis)> {
        self.networks.get(&network).into_iter().flatten()
    }

    /// When the last block that covers all of `network` ends.
    pub fn blocked_until(&self, network: IpNet) -> Option<Millis> {
        if matches!(network, IpNet::V4(network) if !self.filter.may_cover(network.addr())) {
            return None;
        }
        let lengths = self.lengths[usize::from(network.addr().is_ipv6())].iter();
        let wider = lengths.filter(|&&length| length <= network.prefix_len());
        let wider = wider.filter_map(|&length| IpNet::new(network.addr(), length).ok());
        wider.flat_map(|wider| self.members_of(wider.trunc())).map(|(_, until)| *until).max()
    }
}
