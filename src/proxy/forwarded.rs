//! Which headers pass through the proxy, and which it adds.

use http::Version;
use http::header::{self, HeaderMap, HeaderName};
use http::request::Parts;
use smallvec::SmallVec;

use super::client::Client;
use super::inspect::{Asks, has_token};
use crate::config::Config;
use crate::policy::X_FORWARDED_FOR;
use crate::zset::EntryId;

pub(super) static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
pub(super) static X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Headers about one connection, in either direction. Each side states its own framing, too.
#[inline]
pub(super) fn is_hop_by_hop(name: &HeaderName) -> bool {
    match *name {
        header::CONNECTION
        | header::CONTENT_LENGTH
        | header::PROXY_AUTHENTICATE
        | header::PROXY_AUTHORIZATION
        | header::TE
        | header::TRANSFER_ENCODING
        | header::UPGRADE => true,
        _ => matches!(name.as_str(), "keep-alive" | "proxy-connection" | "http2-settings"),
    }
}

/// A request on its way to the upstream.
pub(super) struct Outbound<'a> {
    pub head: &'a Parts,
    pub asks: &'a Asks,
    pub client: &'a Client,
    pub config: &'a Config,
    pub trusted: bool,
    pub id: EntryId,
}

impl Outbound<'_> {
    #[inline]
    pub fn is_replayable(&self, has_body: bool) -> bool {
        !has_body && self.head.method.is_idempotent()
    }

    /// Always in origin form, so that an upstream which is itself a proxy goes nowhere else.
    #[inline]
    pub fn target(&self) -> [&str; 2] {
        let sent = self.head.uri.path_and_query().map_or("", |target| target.as_str());
        [if sent.starts_with(['/', '*']) { "" } else { "/" }, sent]
    }

    #[inline]
    pub fn host(&self) -> Option<&[u8]> {
        self.config.settings.upstream_host.as_deref().or(self.asks.host.as_ref()).map(|host| host.as_bytes())
    }

    /// Every header but `Host` and those of the connection and its framing.
    #[inline]
    pub fn for_each_header(&self, mut emit: impl FnMut(&HeaderName, &[u8])) {
        let headers = &self.head.headers;
        let split_cookies = self.head.version == Version::HTTP_2;
        let (mut has_id, mut has_host, mut has_proto) = (false, false, false);
        let (mut chain, mut cookies) = (SmallVec::<[u8; 96]>::new(), Vec::new());
        for (name, value) in headers {
            let (text, value) = (name.as_str(), value.as_bytes());
            if matches!(*name, header::HOST | header::EXPECT)
                || is_hop_by_hop(name)
                || (self.asks.names_hop_headers && is_named_by_connection(headers, name))
                || (!self.trusted && self.speaks_for_the_client(name))
            {
                continue;
            }
            match text {
                "x-forwarded-for" | "x-request-id" if value.is_empty() => continue,
                "x-forwarded-for" => {
                    chain.extend_from_slice(value);
                    chain.extend_from_slice(b", ");
                    continue;
                }
                "cookie" if split_cookies => {
                    cookies.push(value);
                    continue;
                }
                "x-request-id" => has_id = true,
                "x-forwarded-host" => has_host = true,
                "x-forwarded-proto" => has_proto = true,
                _ => {}
            }
            emit(name, value);
        }
        if !cookies.is_empty() {
            emit(&header::COOKIE, &cookies.join(&b"; "[..]));
        }
        chain.extend_from_slice(self.client.peer_text.as_bytes());
        emit(&X_FORWARDED_FOR, &chain);
        if !has_proto {
            emit(&X_FORWARDED_PROTO, if self.client.over_tls { b"https" } else { b"http" });
        }
        if let Some(host) = self.asks.host.as_ref().filter(|_| !has_host) {
            emit(&X_FORWARDED_HOST, host.as_bytes());
        }
        if !has_id {
            emit(&X_REQUEST_ID, &self.id.text());
        }
    }

    /// The application trusts us, so it would believe these from anyone whom we pass them on from. CGI-style servers
    /// read `_` as `-`.
    #[inline]
    fn speaks_for_the_client(&self, name: &HeaderName) -> bool {
        match name.as_str().as_bytes() {
            [b'x', b'-' | b'_', rest @ ..]
                if rest.starts_with(b"forwarded") || matches!(rest, b"real-ip" | b"real_ip") =>
            {
                true
            }
            _ => name == header::FORWARDED || name == self.config.forwarding.header,
        }
    }
}

fn is_named_by_connection(headers: &HeaderMap, name: &HeaderName) -> bool {
    headers.get_all(header::CONNECTION).iter().any(|value| has_token(value.as_bytes(), name.as_str()))
}
