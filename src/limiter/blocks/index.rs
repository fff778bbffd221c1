//! Finds the blocks that cover an address, with one hash lookup for each prefix length in use.

use ahash::AHashMap;
use ipnet::IpNet;
use smallvec::SmallVec;

use super::block::{Member, network_of};
use super::filter::Filter;
use crate::zset::Millis;

#[derive(Default)]
pub struct Index {
    /// Each network's members, with their ends. Raw commands can give a network several.
    networks: AHashMap<IpNet, SmallVec<[(Member, Millis); 1]>>,
    /// For IPv4 and for IPv6, the prefix lengths that have been seen.
    lengths: [Vec<u8>; 2],
    filter: Filter,
}

impl Index {
    pub fn is_empty(&self) -> bool {
        self.networks.is_empty()
    }

    /// `None` removes the member. One that names no network is passed over.
    pub fn set(&mut self, member: &[u8], until: Option<Millis>) {
        let Some(network) = network_of(member) else { return };
        let members = self.networks.entry(network).or_default();
        if let (IpNet::V4(new), true) = (network, members.is_empty() && until.is_some()) {
            self.filter.add(new);
        }
        members.retain(|(other, _)| **other != *member);
        members.extend(until.map(|until| (member.into(), until)));
        let lengths = &mut self.lengths[usize::from(network.addr().is_ipv6())];
        if members.is_empty() {
            self.networks.remove(&network);
        } else if !lengths.contains(&network.prefix_len()) {
            lengths.push(network.prefix_len());
        }
        if self.is_empty() {
            *self = Self::default();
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
