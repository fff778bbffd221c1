//! A descriptor: the entries by which Envoy describes a request to its rate limit service.

use std::borrow::Cow;
use std::net::IpAddr;

use super::Window;
use crate::zset::Weight;

/// The entry in which Envoy names the client's address.
pub(super) const REMOTE_ADDRESS: &str = "remote_address";

#[derive(Clone, Debug)]
pub struct Descriptor<'a> {
    pub domain: &'a [u8],
    /// Keys and values. They need not be UTF-8, since Envoy copies them from headers.
    pub entries: Vec<(&'a [u8], &'a [u8])>,
    pub hits: Weight,
    /// Whether the hits are given back, and not spent.
    pub is_refund: bool,
    /// A count and a window that take the place of the policy's limits. A count of 0 admits nothing.
    pub limit: Option<(Weight, Window)>,
}

impl<'a> Descriptor<'a> {
    pub(super) fn values(&self, key: &str) -> impl Iterator<Item = &'a [u8]> {
        self.entries.iter().filter(move |(found, _)| *found == key.as_bytes()).map(|(_, value)| *value)
    }

    /// The values of an entry that is repeated are joined. `None` if it is missing or empty.
    pub(super) fn value(&self, key: &str) -> Option<Cow<'a, [u8]>> {
        let values = self.values(key).filter(|value| !value.is_empty());
        values.map(Cow::Borrowed).reduce(|all, next| [&*all, &*next].join(&b'|').into())
    }

    pub(super) fn address(&self) -> Option<IpAddr> {
        address_in(self.values(REMOTE_ADDRESS).next()?)
    }
}

pub(super) fn address_in(value: &[u8]) -> Option<IpAddr> {
    Some(str::from_utf8(value).ok()?.parse::<IpAddr>().ok()?.to_canonical())
}
