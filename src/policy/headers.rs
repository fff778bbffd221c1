//! Making a request's headers what the upstream will get, so that policies judge nothing else.

use http::header::{self, HeaderMap, HeaderName, HeaderValue};

use super::forwarding::Forwarding;
use super::text::tokens;

/// Where frameworks let a POST name another method: all of them read the first, and OData and Express the others too.
pub(super) static METHOD_OVERRIDES: [HeaderName; 3] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
];

/// CGI-style servers read `X_Api_Key` as `X-Api-Key`. Some do the same with `.`, and some with any punctuation.
pub(super) fn is_same_name(a: &str, b: &str) -> bool {
    let dashed = |byte: u8| if byte.is_ascii_alphanumeric() { byte } else { b'-' };
    a.len() == b.len() && (a == b || a.bytes().map(dashed).eq(b.bytes().map(dashed)))
}

/// Drops the headers that `Connection` names, an `Upgrade` that is not passed on, and what an untrusted peer says
/// about its client. Returns the `Upgrade` that stays.
pub fn clean_headers(
    headers: &mut HeaderMap,
    forwarding: &Forwarding,
    trusted: bool,
    may_upgrade: bool,
) -> Option<HeaderValue> {
    let mut dropped = Vec::new();
    let mut upgrade = None;
    let mut asks_to_upgrade = false;
    for (name, value) in &*headers {
        match *name {
            header::CONNECTION if !value.as_bytes().eq_ignore_ascii_case(b"keep-alive") => {
                for token in tokens(value.as_bytes()) {
                    asks_to_upgrade |= token.eq_ignore_ascii_case(b"upgrade");
                    let named = HeaderName::from_bytes(token).ok().filter(|name| headers.contains_key(name));
                    // A balancer may pass on its client's `Connection`, which must not remove what the balancer says.
                    dropped.extend(
                        named.filter(|name| !is_written_anew(name) && !speaks_for_the_client(name, forwarding)),
                    );
                }
            }
            header::UPGRADE => upgrade = Some(value.clone()),
            _ if !trusted && speaks_for_the_client(name, forwarding) => dropped.push(name.clone()),
            _ => {}
        }
    }
    for name in dropped {
        headers.remove(name);
    }
    let protocols = upgrade?;
    if !(may_upgrade && asks_to_upgrade) || carries_http(&protocols) {
        headers.remove(header::UPGRADE);
        return None;
    }
    headers.insert(header::UPGRADE, protocols.clone());
    Some(protocols)
}

/// The proxy states these to the upstream itself, whatever `Connection` says.
fn is_written_anew(name: &HeaderName) -> bool {
    matches!(
        *name,
        header::HOST
            | header::CONTENT_LENGTH
            | header::TRANSFER_ENCODING
            | header::TE
            | header::EXPECT
            | header::UPGRADE
    )
}

/// Requests inside such a tunnel would reach the upstream uncounted.
fn carries_http(protocols: &HeaderValue) -> bool {
    tokens(protocols.as_bytes()).any(|token| {
        let token = token.to_ascii_lowercase();
        [&b"h2"[..], b"http/", b"tls/"].iter().any(|start| token.starts_with(start))
    })
}

/// The application trusts us, so it would believe these from anyone whom we pass them on from.
fn speaks_for_the_client(name: &HeaderName, forwarding: &Forwarding) -> bool {
    let text = name.as_str();
    let is_usual = match text.as_bytes() {
        [b'x', dash, rest @ ..] if !dash.is_ascii_alphanumeric() => {
            rest.starts_with(b"forwarded") || is_same_name(text, "x-real-ip")
        }
        _ => name == header::FORWARDED,
    };
    is_usual || is_same_name(text, forwarding.header.as_str())
}

/// Drops the trailers that would have mattered as headers: some servers merge the two, and the decision is long made.
/// `read_by_policies` is [`super::Policies::headers_read`].
pub fn clean_trailers(trailers: &mut HeaderMap, forwarding: &Forwarding, read_by_policies: &[HeaderName]) {
    const ONLY_HEADERS: [&str; 7] =
        ["host", "authorization", "cookie", "content-type", "content-encoding", "origin", "x-request-id"];
    let is_only_a_header = |name: &&HeaderName| {
        let named = METHOD_OVERRIDES.iter().chain(read_by_policies).map(HeaderName::as_str);
        speaks_for_the_client(name, forwarding)
            || named.chain(ONLY_HEADERS).any(|other| is_same_name(name.as_str(), other))
    };
    let dropped: Vec<HeaderName> = trailers.keys().filter(is_only_a_header).cloned().collect();
    for name in dropped {
        trailers.remove(name);
    }
}

/// The header's values, with those of its look-alikes.
pub(super) fn header_values<'a>(headers: &'a HeaderMap, name: &'a HeaderName) -> impl Iterator<Item = &'a [u8]> {
    let named = headers.iter().filter(|(found, _)| is_same_name(found.as_str(), name.as_str()));
    named.map(|(_, value)| value.as_bytes().trim_ascii())
}
