//! A block as it is stored: the member is the network, then a space and the reason if there is one; the score is its end.

use ipnet::IpNet;

use crate::policy::parse_network;
use crate::zset::Millis;

pub type Member = Box<[u8]>;

/// A member with its new score, or with `None` to remove it.
pub type Change = (Member, Option<f64>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub network: IpNet,
    pub until: Millis,
    pub reason: Option<String>,
}

impl Block {
    pub(super) fn read(member: &[u8], score: f64) -> Option<Self> {
        let reason = parts_of(member).nth(1).map(|text| String::from_utf8_lossy(text).into());
        Some(Self { network: network_of(member)?, until: score as Millis, reason })
    }

    pub(super) fn to_change(&self) -> Change {
        let member = match &self.reason {
            Some(reason) => format!("{} {reason}", self.network),
            None => self.network.to_string(),
        };
        (member.as_bytes().into(), Some(self.until as f64))
    }
}

pub(super) fn network_of(member: &[u8]) -> Option<IpNet> {
    parse_network(parts_of(member).next()?)
}

/// A member may be a line of a list as it was saved: with a byte order mark, tabs or a carriage return.
fn parts_of(member: &[u8]) -> impl Iterator<Item = &[u8]> {
    let text = member.strip_prefix("\u{feff}".as_bytes()).unwrap_or(member);
    text.trim_ascii().splitn(2, u8::is_ascii_whitespace)
}
