//! Networks as an operator names them, and the grouping of clients by network.

use std::net::IpAddr;

use ipnet::{IpNet, Ipv4Net};

use super::forwarding::client_network;

/// An address, or a network in CIDR notation. Bits past the prefix are dropped, and `::ffff:192.0.2.1` is IPv4.
pub fn parse_network(text: &[u8]) -> Option<IpNet> {
    let text = str::from_utf8(text).ok()?;
    let network = text.parse::<IpNet>().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?.trunc();
    match network.addr().to_canonical() {
        IpAddr::V4(mapped) if network.addr().is_ipv6() => {
            Ipv4Net::new(mapped, network.prefix_len().checked_sub(96)?).ok().map(IpNet::V4)
        }
        _ => Some(network),
    }
}

/// How many leading bits of an address name its network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefixes {
    ipv4: u8,
    ipv6: u8,
}

impl Default for Prefixes {
    /// The smallest networks that are routed across the internet, which usually have one owner.
    fn default() -> Self {
        Self { ipv4: 24, ipv6: 48 }
    }
}

impl Prefixes {
    pub fn new(ipv4: u8, ipv6: u8) -> Option<Self> {
        ((1..=32).contains(&ipv4) && (1..=128).contains(&ipv6)).then_some(Self { ipv4, ipv6 })
    }

    pub fn network_of(self, ip: IpAddr) -> IpNet {
        match client_network(ip, self.ipv6) {
            IpNet::V4(one) => Ipv4Net::new(one.addr(), self.ipv4).map_or(one, |network| network.trunc()).into(),
            network => network,
        }
    }

    /// The network around a client's own. One that is wider already stays whole.
    pub fn widen(self, own: IpNet) -> IpNet {
        std::cmp::min_by_key(self.network_of(own.addr()), own, IpNet::prefix_len)
    }
}

impl std::str::FromStr for Prefixes {
    type Err = String;

    /// `16`, or `16,32` to give IPv6's as well.
    fn from_str(text: &str) -> Result<Self, String> {
        let read = || match text.split_once(',') {
            Some((ipv4, ipv6)) => Self::new(ipv4.parse().ok()?, ipv6.parse().ok()?),
            None => Self::new(text.parse().ok()?, Self::default().ipv6),
        };
        read()
            .ok_or_else(|| "expected prefix lengths for IPv4 (1 to 32) and IPv6 (1 to 128), such as 16 or 16,32".into())
    }
}
