//! What the parsers of all formats share: the parts of a request, and which of them the logs have had.

use std::net::{IpAddr, Ipv6Addr};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use percent_encoding::{AsciiSet, CONTROLS};
use sha2::{Digest, Sha256};

use super::entry::ParseError;
use super::time;
use crate::policy::parse_address;
use crate::replay::needs::Field;

const NOT_IN_TARGETS: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// Keeps those of a line's headers that something reads.
#[derive(Default)]
pub struct Headers {
    /// Each name, and whether any line has had it.
    wanted: Vec<(HeaderName, bool)>,
    pub values: HeaderMap,
}

impl Headers {
    pub fn are_wanted(&self) -> bool {
        !self.wanted.is_empty()
    }

    fn want(&mut self, name: &HeaderName) {
        if self.position(name.as_str()).is_none() {
            self.wanted.push((name.clone(), false));
        }
    }

    /// Logs write `X-Api-Key` as `x_api_key` too.
    pub(super) fn position(&self, name: &str) -> Option<usize> {
        let plain = |byte: u8| if byte == b'_' { b'-' } else { byte.to_ascii_lowercase() };
        let is_same =
            |wanted: &str| wanted.len() == name.len() && wanted.bytes().map(plain).eq(name.bytes().map(plain));
        self.wanted.iter().position(|(wanted, _)| is_same(wanted.as_str()))
    }

    /// Caddy and Traefik put `REDACTED` in place of credentials, which would make all their holders one client.
    pub(super) fn offer(&mut self, name: &str, value: &[u8]) {
        if let Some(at) = self.position(name)
            && !matches!(value, b"" | b"-" | b"REDACTED")
            && let Ok(value) = HeaderValue::from_bytes(value)
        {
            self.wanted[at].1 = true;
            let _ = self.values.try_append(&self.wanted[at].0, value);
        }
    }

    fn has_seen(&self, name: &HeaderName) -> bool {
        self.position(name.as_str()).is_some_and(|at| self.wanted[at].1)
    }
}

#[derive(Default)]
pub struct Parser {
    /// These two stay `GET /` unless something reads them.
    pub method: Method,
    pub uri: Uri,
    /// From weirgate's own log: a policy, and the client that it saw. Otherwise empty.
    pub client: (String, String),
    pub request: Headers,
    pub response: Headers,
    pub(super) times: time::Times,
    wants_target: bool,
    seen_path: bool,
    seen_query: bool,
    pub(super) seen_status: bool,
    pub(super) seen_duration: bool,
    pub(super) seen_bytes: bool,
    pub(super) wants_bytes: bool,
    pub seen_host_names: bool,
}

impl Parser {
    pub fn want(&mut self, field: &Field) {
        match field {
            Field::Header(name) => self.request.want(name),
            Field::ResponseHeader(name) => self.response.want(name),
            Field::Path | Field::Query => self.wants_target = true,
            Field::Bytes => self.wants_bytes = true,
            _ => {}
        }
    }

    /// Whether the last line has nothing else that a policy reads.
    pub fn gave_only_an_address(&self) -> bool {
        !self.wants_target && self.request.values.is_empty() && self.client.0.is_empty()
    }

    /// Whether any line so far has had the field.
    pub fn has_seen(&self, field: &Field) -> bool {
        match field {
            Field::Path => self.seen_path,
            Field::Query => self.seen_query,
            Field::Body | Field::ResponseBody => false,
            Field::Bytes => self.seen_bytes,
            Field::Status => self.seen_status,
            Field::Duration => self.seen_duration,
            Field::Header(name) => self.request.has_seen(name),
            Field::ResponseHeader(name) => self.response.has_seen(name),
        }
    }

    pub(super) fn address(&self, text: &[u8]) -> Result<IpAddr, ParseError> {
        dotted_quad(text).map(IpAddr::from).or_else(|| parse_address(text)).ok_or(NO_CLIENT)
    }

    /// For a peer in whose place `X-Forwarded-For` may be logged. `trusted_proxies` finds the client in such a list, and
    /// without them it is the first.
    pub(super) fn peer_or_list(&mut self, text: &[u8]) -> Result<IpAddr, ParseError> {
        match text.iter().position(|byte| *byte == b',') {
            None => self.peer(text),
            Some(_) if self.request.position(FORWARDED).is_some() => self.peer_or_last_forwarded(None, text),
            Some(comma) => self.address(text[..comma].trim_ascii()),
        }
    }

    /// For a log that may have no peer but the one that its proxy has added to `X-Forwarded-For`.
    pub(super) fn peer_or_last_forwarded(&mut self, peer: Option<&[u8]>, list: &[u8]) -> Result<IpAddr, ParseError> {
        self.request.offer(FORWARDED, list);
        let last = || list.rsplit(|byte| *byte == b',').next().unwrap_or_default().trim_ascii();
        self.address(peer.unwrap_or_else(last))
    }

    /// A host name stands for a private IPv6 network of its own, so that it is still one client.
    fn peer(&mut self, text: &[u8]) -> Result<IpAddr, ParseError> {
        if let Ok(address) = self.address(text) {
            return Ok(address);
        }
        let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b".-_".contains(byte);
        if !text.iter().all(is_name) || !text.iter().any(u8::is_ascii_alphabetic) {
            return Err(NO_CLIENT);
        }
        self.seen_host_names = true;
        let digest = Sha256::digest(text.to_ascii_lowercase());
        Ok(Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|at| if at == 0 { 0xfd } else { digest[at] })).into())
    }

    /// `GET /path HTTP/1.1`. The version may be missing, and the target may hold spaces.
    pub(super) fn request_line(&mut self, text: &[u8]) -> Result<(), ParseError> {
        let (method, rest) = text.split_at(text.iter().position(|&byte| byte == b' ').ok_or(NO_REQUEST)?);
        let version = rest.iter().rposition(|&byte| byte == b' ').filter(|&at| rest[at..].starts_with(b" HTTP/"));
        self.method_and_target(method, rest[..version.unwrap_or(rest.len())].trim_ascii())
    }

    pub(super) fn method_and_target(&mut self, method: &[u8], target: &[u8]) -> Result<(), ParseError> {
        let method = Method::from_bytes(method).ok().filter(|_| method != b"-").ok_or(NO_REQUEST)?;
        self.seen_path = true;
        if !self.wants_target && target.starts_with(b"/") {
            return Ok(());
        }
        let encoded = || percent_encoding::percent_encode(target, NOT_IN_TARGETS).to_string();
        let uri = Uri::try_from(target).or_else(|_| Uri::try_from(encoded())).map_err(|_| NO_REQUEST)?;
        if self.wants_target {
            self.seen_query |= uri.query().is_some();
            self.method = method;
            self.uri = uri;
        }
        Ok(())
    }
}

const FORWARDED: &str = "x-forwarded-for";
pub(super) const NO_CLIENT: ParseError = "has no client address";
pub(super) const NO_REQUEST: ParseError = "holds no HTTP request";

/// An IPv4 address. The standard library's parser takes 5% of a whole replay.
fn dotted_quad(text: &[u8]) -> Option<[u8; 4]> {
    let mut octets = [0u8; 4];
    let mut at = 0;
    let mut after_digit = false;
    for &byte in text {
        match byte {
            b'0'..=b'9' => octets[at] = octets[at].checked_mul(10)?.checked_add(byte - b'0')?,
            b'.' if at < 3 && after_digit => at += 1,
            _ => return None,
        }
        after_digit = byte != b'.';
    }
    (at == 3 && after_digit).then_some(octets)
}
