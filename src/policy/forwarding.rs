//! Who sent a request: the client's address behind trusted proxies, and the network that counts as one client.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::header::{FORWARDED, HeaderMap, HeaderName};
use ipnet::{IpNet, Ipv6Net};

use super::text::{split_once, unquote};

pub static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub static CLOUDFRONT_VIEWER_ADDRESS: HeaderName = HeaderName::from_static("cloudfront-viewer-address");

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Forwarding {
    pub trusted_proxies: Vec<IpNet>,
    /// Entries to skip after the trusted ones, for balancers that append their own public address.
    pub trusted_hops: u8,
    pub header: HeaderName,
}

impl Default for Forwarding {
    fn default() -> Self {
        Self { trusted_proxies: Vec::new(), trusted_hops: 0, header: X_FORWARDED_FOR.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender<'h> {
    /// The client's address.
    pub ip: IpAddr,
    /// Whether the peer is a proxy whose forwarding headers are believed.
    pub trusted: bool,
    /// The entry that should have named the client. `ip` is then the proxy that wrote it.
    pub unreadable: Option<&'h [u8]>,
}

impl Forwarding {
    pub fn trusts(&self, ip: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|net| net.contains(&ip))
    }

    /// The client of a request that came over TCP.
    pub fn client_of(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        self.sender(peer, false, headers).ip
    }

    /// Each proxy appends its own peer, so the list is believed from the right, up to the first stranger. If it ends
    /// or turns unreadable before that, the last good address stands.
    pub fn sender<'h>(&self, peer: IpAddr, peer_is_unix_socket: bool, headers: &'h HeaderMap) -> Sender<'h> {
        let mut sender = Sender { ip: peer, trusted: peer_is_unix_socket || self.trusts(peer), unreadable: None };
        if !sender.trusted {
            return sender;
        }
        let mut strangers = 0;
        for entry in addresses_from_right(headers, &self.header) {
            match entry {
                Ok(address) => sender.ip = address,
                Err(text) => return Sender { unreadable: Some(text), ..sender },
            }
            if strangers > 0 || !self.trusts(sender.ip) {
                if strangers == self.trusted_hops {
                    break;
                }
                strangers += 1;
            }
        }
        sender
    }
}

/// The entries in all lines of a forwarding header: each an address, or the text that is not one.
pub fn addresses_from_right<'h>(
    headers: &'h HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Result<IpAddr, &'h [u8]>> + use<'h> {
    let parse: fn(&[u8]) -> Option<IpAddr> = if name == FORWARDED {
        |element| parse_address(parameter_for(element)?)
    } else if name == CLOUDFRONT_VIEWER_ADDRESS {
        // It always has a port and no brackets, so the end of `2001:db8::1:443` is no part of the address.
        |entry| parse_with_port(str::from_utf8(entry).ok()?).or_else(|| parse_address(entry))
    } else {
        parse_address
    };
    let entries = headers.get_all(name).into_iter().rev().flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
    entries.map(<[u8]>::trim_ascii).filter(|entry| !entry.is_empty()).map(move |entry| parse(entry).ok_or(entry))
}

fn parameter_for(element: &[u8]) -> Option<&[u8]> {
    let mut parameters = element.split(|&byte| byte == b';').filter_map(|parameter| split_once(parameter, b'='));
    parameters.find(|(name, _)| name.trim_ascii().eq_ignore_ascii_case(b"for")).map(|(_, value)| value)
}

/// An address, perhaps quoted, in brackets, with a zone or with a port.
pub fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(unquote(text)).ok()?;
    match text.strip_prefix('[') {
        Some(bracketed) => parse_bare(bracketed.split(']').next()?),
        None => parse_bare(text).or_else(|| parse_with_port(text)),
    }
}

/// RFC 7239 lets a proxy hide the port behind a name that starts with `_`.
fn parse_with_port(text: &str) -> Option<IpAddr> {
    let (address, port) = text.rsplit_once(':')?;
    parse_bare(address).filter(|_| port.parse::<u16>().is_ok() || port.starts_with('_'))
}

fn parse_bare(text: &str) -> Option<IpAddr> {
    let with_zone = || text.split_once('%')?.0.parse().ok().map(IpAddr::V6);
    text.parse().ok().or_else(with_zone).map(|ip: IpAddr| ip.to_canonical())
}

/// The addresses that count as one client: an IPv4 address, or an IPv6 network of `ipv6_prefix` bits.
pub fn client_network(ip: IpAddr, ipv6_prefix: u8) -> IpNet {
    match ipv4_inside(ip).map_or(ip, IpAddr::V4) {
        // A local NAT64 prefix (RFC 8215). Where the IPv4 address lies in it is the operator's choice.
        IpAddr::V6(ip) if matches!(ip.segments(), [0x64, 0xff9b, 1, ..]) => IpAddr::V6(ip).into(),
        IpAddr::V6(ip) => Ipv6Net::new(ip, ipv6_prefix).map_or(ip.into(), |net| net.trunc()).into(),
        ip => ip.into(),
    }
}

/// The IPv4 client that a translator or a tunnel presents under this IPv6 address. It is good for counting and for
/// restricting, and never for trust: the sender of a tunnel can write a private address there.
pub(super) fn ipv4_inside(ip: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(ip) = ip else { return None };
    let bits = Ipv6Addr::to_bits(ip);
    let inside = match ip.segments() {
        // NAT64 (RFC 6052); mapped, translated and compatible addresses (RFC 4291, RFC 2765).
        [0x64, 0xff9b, 0, 0, 0, 0, ..] | [0, 0, 0, 0, 0, 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] => bits,
        [0, 0, 0, 0, 0, 0, 0x100..=0xffff, _] => bits,
        // Teredo (RFC 4380), whose /64 names only the server.
        [0x2001, 0, ..] => !bits,
        // 6to4 (RFC 3056), which gives one IPv4 address 65,536 /64s.
        [0x2002, ..] => bits >> 80,
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(inside as u32))
}
