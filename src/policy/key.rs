//! Spelling a client's name, so that one client has one name and no client can spell another's.

use std::io::Write;
use std::net::IpAddr;

use http::header::AUTHORIZATION;
use ipnet::{IpNet, Ipv4Net};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::authorization::canonical_authorization;
use super::descriptor::{REMOTE_ADDRESS, address_in};
use super::forwarding::client_network;
use super::network::parse_network;
use super::reader::Reader;
use super::text::{Case, fold_case, normalized_name, trimmed};
use super::{Problem, Source};

/// A log's name; the usual ones need no allocation.
pub type Name = SmallVec<[u8; 64]>;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'_').remove(b'-');
const LONGEST_PLAIN_VALUE: usize = 64;
const DIGEST_LEN: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnMissingKey {
    #[default]
    Address,
    Skip,
    Reject,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeySpec {
    pub sources: Vec<Source>,
    /// `None`: only credentials are hashed.
    pub hash: Option<bool>,
    /// `None`: only user names and values from the body are case-folded.
    pub fold_case: Option<bool>,
    pub on_missing: OnMissingKey,
    pub ipv4_prefix: u8,
    pub ipv6_prefix: u8,
}

impl Default for KeySpec {
    fn default() -> Self {
        Self {
            sources: vec![Source::Ip],
            hash: None,
            fold_case: None,
            on_missing: OnMissingKey::Address,
            ipv4_prefix: 32,
            ipv6_prefix: 64,
        }
    }
}

impl KeySpec {
    /// Appends the client's name, and returns the first source that the request lacks.
    pub(super) fn write<'k: 'f, 'f>(
        &'k self,
        reader: Reader<'f, '_>,
        out: &mut Name,
    ) -> Result<Option<&'k Source>, (Problem, &'k Source)> {
        let mut missing = None;
        for (index, source) in self.sources.iter().enumerate() {
            if index > 0 {
                out.push(b'|');
            }
            match source {
                Source::Ip => self.write_address(reader.facts.request.ip, out),
                Source::Global => out.extend_from_slice(b"all"),
                _ => match reader.value(source).map_err(|problem| (problem, source))? {
                    Some(value) => self.write_value(source, &value, out),
                    None => {
                        missing = missing.or(Some(source));
                        out.push(b'@');
                        self.write_address(reader.facts.request.ip, out);
                    }
                },
            }
        }
        Ok(missing)
    }

    /// The name of the client with these raw values, one for each source; `global` takes none.
    pub fn client_of(&self, values: &[&[u8]]) -> Result<String, String> {
        let wanted = self.sources.iter().filter(|source| **source != Source::Global);
        if ![0, values.len()].contains(&wanted.clone().count()) {
            let wanted: Vec<String> = wanted.map(Source::to_string).collect();
            return Err(format!("expected {} value(s), for {}", wanted.len(), wanted.join(" and ")));
        }
        let mut out = Name::new();
        let mut values = values.iter().map(|value| value.trim_ascii());
        for (index, source) in self.sources.iter().enumerate() {
            if index > 0 {
                out.push(b'|');
            }
            if *source == Source::Global {
                out.extend_from_slice(b"all");
                continue;
            }
            let value = values.next().filter(|value| !value.is_empty());
            let value = value.ok_or_else(|| format!("the value for {source} is empty"))?;
            match source {
                Source::Ip => {
                    let text = String::from_utf8_lossy(value);
                    let prefix = |net: &IpNet| if net.addr().is_ipv4() { self.ipv4_prefix } else { self.ipv6_prefix };
                    let net = text.parse::<IpNet>().ok().filter(|net| net.prefix_len() == prefix(net));
                    let ip = text.parse::<IpAddr>().ok().or(net.map(|net| net.addr()));
                    self.write_address(
                        ip.ok_or_else(|| format!("{text:?} is not an address"))?.to_canonical(),
                        &mut out,
                    );
                }
                Source::Host => self.write_value(source, &fold_case(value), &mut out),
                Source::Header(name) if name == AUTHORIZATION => {
                    self.write_value(source, &canonical_authorization(value), &mut out);
                }
                _ if source.is_typed_name() => self.write_value(source, trimmed(value), &mut out),
                _ => self.write_value(source, value, &mut out),
            }
        }
        Ok(String::from_utf8_lossy(&out).into_owned())
    }

    /// An account, as it stands in the name of a client.
    pub fn spell_account(&self, account: &str) -> Name {
        let mut name = Name::new();
        self.write_value(&Source::Account, account.as_bytes(), &mut name);
        name
    }

    /// The names that an entry of a tier's `clients` may stand for: it is raw, a SHA-256, or a name already.
    pub fn clients_meant_by(&self, entry: &str) -> Result<Vec<String>, String> {
        let entry = entry.trim();
        let raw: Vec<&[u8]> = entry.splitn(self.sources.len(), '|').map(str::as_bytes).collect();
        let mut names = vec![entry.to_owned()];
        match self.client_of(&raw) {
            Ok(name) => names.push(name),
            Err(error) if self.sources == [Source::Ip] => {
                return Err(format!("{error}; for a network, use `match = {{ ip = \"...\" }}`"));
            }
            Err(_) => {}
        }
        let is_digest = matches!(entry.len(), DIGEST_LEN | 64) && entry.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_digest && self.sources.iter().all(|source| self.hashes(source)) {
            names.push(entry[..DIGEST_LEN].to_ascii_lowercase());
        }
        Ok(names)
    }

    /// Whether some request could have a client of this name.
    pub fn can_spell(&self, client: &[u8]) -> bool {
        // The usual name of a take. Without this shortcut, a pipelined `RL.TAKE` runs 7% more instructions.
        if matches!(*self.sources, [Source::Account]) && self.hash != Some(true) && is_plain(client) {
            return true;
        }
        let by_address = Self { ipv4_prefix: self.ipv4_prefix, ipv6_prefix: self.ipv6_prefix, ..Self::default() };
        let is_address = |text: &[u8]| by_address.client_of(&[text]).is_ok_and(|name| name.as_bytes() == text);
        let is_digest =
            |text: &[u8]| text.len() == DIGEST_LEN && text.iter().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
        let fits = |(source, part): (&Source, &[u8])| match (source, part) {
            (Source::Ip, address) | (_, [b'@', address @ ..]) => is_address(address),
            (Source::Global, _) => part == b"all",
            _ if self.is_address_entry(source) && is_address(part) => true,
            _ if self.hashes(source) => is_digest(part),
            (_, [b'~', digest @ ..]) => is_digest(digest),
            _ => self.is_spelling(source, part),
        };
        let parts = || client.split(|byte| *byte == b'|');
        client.strip_prefix(b"preflight@").is_some_and(is_address)
            || (parts().count() == self.sources.len() && self.sources.iter().zip(parts()).all(fits))
    }

    /// Whether `part` is the one spelling of the value that it stands for: `a%40b` is, and `a@b` and `%61` are not.
    fn is_spelling(&self, source: &Source, part: &[u8]) -> bool {
        if is_plain(part) {
            return true;
        }
        let value: Vec<u8> = percent_encoding::percent_decode(part).collect();
        let mut spelled = Name::new();
        self.write_value(
            source,
            &if *source == Source::Host { fold_case(&value) } else { value[..].into() },
            &mut spelled,
        );
        !part.is_empty() && *spelled == *part
    }

    /// The address or network in a client's name. A value that merely looks like one is the client's own choice, and
    /// does not count.
    pub fn network_in(&self, client: &[u8]) -> Option<IpNet> {
        self.sources.iter().zip(client.split(|byte| *byte == b'|')).find_map(|(source, part)| {
            match memchr::memchr(b'@', part) {
                Some(at) => parse_network(&part[at + 1..]),
                None => (*source == Source::Ip || self.is_address_entry(source)).then(|| parse_network(part)).flatten(),
            }
        })
    }

    pub fn describe(&self, separator: &str) -> String {
        self.sources.iter().map(Source::to_string).collect::<Vec<_>>().join(separator)
    }

    pub fn hashes(&self, source: &Source) -> bool {
        self.hash.unwrap_or(source.is_credential())
    }

    /// Such a value is spelled as `ip` is, so that an IPv6 client is its network.
    fn is_address_entry(&self, source: &Source) -> bool {
        matches!(source, Source::Descriptor(key) if key == REMOTE_ADDRESS) && !self.hashes(source)
    }

    fn write_value(&self, source: &Source, value: &[u8], out: &mut Name) {
        if self.is_address_entry(source)
            && let Some(ip) = address_in(value)
        {
            return self.write_address(ip, out);
        }
        let value = match (self.fold_case, source.is_typed_name()) {
            (Some(true), _) | (None, true) => normalized_name(value, Case::Folded),
            (Some(false), true) => normalized_name(value, Case::Kept),
            (_, false) => value.into(),
        };
        if self.hashes(source) {
            write_digest(&value, out);
        } else if value.len() > LONGEST_PLAIN_VALUE {
            out.push(b'~');
            write_digest(&value, out);
        } else {
            percent_encoding::percent_encode(&value, ESCAPED).for_each(|text| out.extend_from_slice(text.as_bytes()));
        }
    }

    pub(super) fn write_address(&self, ip: IpAddr, out: &mut Name) {
        match client_network(ip, self.ipv6_prefix) {
            IpNet::V4(one) if self.ipv4_prefix < 32 => {
                let net = Ipv4Net::new(one.addr(), self.ipv4_prefix).map_or(one, |net| net.trunc());
                out.extend_from_slice(net.to_string().as_bytes());
            }
            IpNet::V4(net) => {
                // Without a branch on an octet's length, which no predictor can guess.
                let mut text = [0; 16];
                let mut length = 0;
                for octet in net.addr().octets() {
                    let zeros = usize::from(octet < 100) + usize::from(octet < 10);
                    let padded =
                        u32::from_le_bytes([b'0' + octet / 100, b'0' + octet / 10 % 10, b'0' + octet % 10, b'.']);
                    text[length..length + 4].copy_from_slice(&(padded >> (8 * zeros)).to_le_bytes());
                    length += 4 - zeros;
                }
                out.extend_from_slice(&text[..length - 1]);
            }
            IpNet::V6(net) => {
                let mut text = Vec::with_capacity(48);
                let _ = if net.prefix_len() < 128 { write!(text, "{net}") } else { write!(text, "{}", net.addr()) };
                out.extend_from_slice(&text);
            }
        }
    }
}

/// Whether the value is neither escaped, folded nor shortened.
fn is_plain(value: &[u8]) -> bool {
    const IS_KEPT: [bool; 256] = {
        let mut table = [false; 256];
        let mut byte = 0;
        while byte < 256 {
            table[byte] = matches!(byte as u8, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-');
            byte += 1;
        }
        table
    };
    (1..=LONGEST_PLAIN_VALUE).contains(&value.len()) && value.iter().all(|&byte| IS_KEPT[usize::from(byte)])
}

fn write_digest(value: &[u8], out: &mut Name) {
    let digest = Sha256::digest(value);
    let hex: [u8; DIGEST_LEN] =
        std::array::from_fn(|at| b"0123456789abcdef"[usize::from(digest[at / 2] >> (4 - at % 2 * 4) & 0xf)]);
    out.extend_from_slice(&hex);
}
