//! Finding the client's address behind trusted proxies.

use std::net::{IpAddr, SocketAddr};

use http::header::{FORWARDED, HeaderMap, HeaderName};
use ipnet::IpNet;

use super::request::{split_once, unquote};

pub static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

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

impl Forwarding {
    #[inline]
    pub fn trusts(&self, ip: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|net| net.contains(&ip))
    }

    /// The client of a request from any peer.
    #[inline]
    pub fn client_of(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        if self.trusts(peer) { self.client_behind(peer, headers) } else { peer }
    }

    /// The client of a request that came from the trusted proxy `peer`.
    ///
    /// Each proxy appends its own peer, so the list is believed from the right, up to the first stranger. If it ends
    /// or turns unreadable before that, the last good address stands.
    pub fn client_behind(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        let (mut client, mut strangers) = (peer, 0);
        for address in addresses_from_right(headers, &self.header) {
            client = address;
            if strangers > 0 || !self.trusts(address) {
                if strangers == self.trusted_hops {
                    break;
                }
                strangers += 1;
            }
        }
        client
    }
}

/// The addresses in all lines of a forwarding header, up to the first entry that is not one.
pub fn addresses_from_right<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = IpAddr> + use<'a> {
    let has_parameters = name == FORWARDED;
    let entries = headers.get_all(name).into_iter().rev().flat_map(|line| line.as_bytes().rsplit(|&byte| byte == b','));
    entries
        .filter(|entry| !entry.trim_ascii().is_empty())
        .map_while(move |entry| parse_address(if has_parameters { parameter_for(entry)? } else { entry }))
}

fn parameter_for(element: &[u8]) -> Option<&[u8]> {
    let mut parameters = element.split(|&byte| byte == b';').filter_map(|parameter| split_once(parameter, b'='));
    parameters.find(|(name, _)| name.trim_ascii().eq_ignore_ascii_case(b"for")).map(|(_, value)| value)
}

/// An address, perhaps quoted, in brackets or with a port.
pub fn parse_address(text: &[u8]) -> Option<IpAddr> {
    let text = std::str::from_utf8(unquote(text)).ok()?;
    let address = text.parse::<IpAddr>().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|socket| socket.ip()));
    let bracketed = || text.strip_prefix('[')?.split(']').next()?.parse().ok();
    Some(address.or_else(bracketed)?.to_canonical())
}
