//! Which headers pass through the proxy, and which it adds.

use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;
use http::{HeaderValue, Version};
use smallvec::SmallVec;

use super::hop_by_hop::is_hop_by_hop;
use super::request_info::RequestInfo;
use crate::config::Config;
use crate::policy::{self, X_FORWARDED_FOR};
use crate::zset::EntryId;

pub static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
pub static X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Leaves in `head` only what the upstream will get, beside the headers of the connection itself. Policies run after
/// this, and nothing that they could have read is changed later. Returns the `Upgrade` that is passed on.
pub fn clean_head(head: &mut Parts, config: &Config, trusted: bool) -> Option<HeaderValue> {
    if head.version == Version::HTTP_2 {
        join_cookies(&mut head.headers);
    }
    // A vendor is told nothing of the network that a call comes from.
    let trusted = trusted && !config.settings.is_outbound();
    policy::clean_headers(&mut head.headers, &config.forwarding, trusted, head.version == Version::HTTP_11)
}

/// HTTP/2 clients send each cookie as a header of its own, and applications expect one.
fn join_cookies(headers: &mut HeaderMap) {
    let cookies = headers.get_all(header::COOKIE);
    if cookies.iter().nth(1).is_some() {
        let values: Vec<&[u8]> = cookies.iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&values.join(&b"; "[..])) {
            headers.insert(header::COOKIE, joined);
        }
    }
}

pub fn clean_trailers(trailers: &mut HeaderMap, config: &Config) {
    policy::clean_trailers(trailers, &config.forwarding, config.policies.headers_read());
}

/// A cleaned request on its way to the upstream.
pub struct Outbound<'a> {
    pub head: &'a Parts,
    pub info: &'a RequestInfo,
    /// The address of the connection's other end.
    pub peer_text: &'a str,
    pub over_tls: bool,
    pub config: &'a Config,
    pub id: EntryId,
}

impl Outbound<'_> {
    /// Always in origin form, so that an upstream which is itself a proxy goes nowhere else.
    pub fn target(&self) -> [&str; 2] {
        let sent = self.head.uri.path_and_query().map_or("", |target| target.as_str());
        [if sent.starts_with(['/', '*']) { "" } else { "/" }, sent]
    }

    pub fn host(&self) -> Option<&[u8]> {
        self.config.settings.upstream_host.as_deref().or(self.info.host.as_ref()).map(|host| host.as_bytes())
    }

    /// Every header but `Host` and those of the connection and its framing.
    pub fn for_each_header(&self, mut emit: impl FnMut(&HeaderName, &[u8])) {
        let headers = &self.head.headers;
        let is_outbound = self.config.settings.is_outbound();
        let mut has_id = false;
        let mut has_host = false;
        let mut has_proto = false;
        let mut chain = SmallVec::<[u8; 96]>::new();
        for (name, value) in headers {
            let value = value.as_bytes();
            if matches!(*name, header::HOST | header::EXPECT) || is_hop_by_hop(name) {
                continue;
            }
            match name.as_str() {
                "x-forwarded-for" | "x-request-id" if value.is_empty() => continue,
                "x-forwarded-for" => {
                    chain.extend_from_slice(value);
                    chain.extend_from_slice(b", ");
                    continue;
                }
                _ if is_outbound && tells_of_network(name) => continue,
                "x-request-id" => has_id = true,
                "x-forwarded-host" => has_host = true,
                "x-forwarded-proto" => has_proto = true,
                _ => {}
            }
            emit(name, value);
        }
        if is_outbound {
            return;
        }
        chain.extend_from_slice(self.peer_text.as_bytes());
        emit(&X_FORWARDED_FOR, &chain);
        if !has_proto {
            emit(&X_FORWARDED_PROTO, if self.over_tls { b"https" } else { b"http" });
        }
        if let Some(host) = self.info.host.as_ref().filter(|_| !has_host) {
            emit(&X_FORWARDED_HOST, host.as_bytes());
        }
        if !has_id {
            emit(&X_REQUEST_ID, &self.id.text());
        }
    }
}

/// What proxies on the way add, beside the forwarding headers. A vendor is not told of them.
fn tells_of_network(name: &HeaderName) -> bool {
    matches!(name.as_str(), "via" | "cdn-loop" | "true-client-ip" | "cf-connecting-ip" | "x-original-forwarded-for")
        || name.as_str().starts_with("x-envoy-")
}
