//! Decision-only mode: another proxy describes a request, and forwards it if we answer 200.

use bytes::Bytes;
use http::header::{HOST, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::uri::Authority;
use http::{Method, Response, Uri};

use super::forwarding::{X_FORWARDED_HOST, X_REQUEST_ID};
use super::header_buf::HeaderBuf;
use crate::zset::EntryId;

static METHOD: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-method"), HeaderName::from_static("x-original-method")];
static TARGET: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-uri"), HeaderName::from_static("x-original-uri")];
/// The scheme, the host and the target in one, from ingress-nginx.
static URL: HeaderName = HeaderName::from_static("x-original-url");

const UNREADABLE: &str = "the forwarded method, host or target is malformed";
const DISAGREEMENT: &str = "the X-Forwarded and X-Original headers disagree";

/// Rewrites `head` as the request that it describes. Envoy describes nothing: it repeats the request itself.
pub fn restore(head: &mut Parts) -> Result<(), &'static str> {
    let headers = &head.headers;
    let values =
        |names: &'static [HeaderName]| names.iter().flat_map(|name| headers.get_all(name)).map(|it| it.as_bytes());
    if let Some(method) = sole(values(&METHOD))? {
        head.method = Method::from_bytes(method).map_err(|_| UNREADABLE)?;
    }
    let url = sole(values(std::slice::from_ref(&URL)))?.map(split_url).transpose()?;
    let (url_host, url_target) = url.unzip();
    if let Some(target) = sole(values(&TARGET).chain(url_target))? {
        head.uri = Uri::try_from(target).ok().filter(|uri| !uri.path().is_empty()).ok_or(UNREADABLE)?;
    }
    let host = match (headers.get(&X_FORWARDED_HOST), url_host.flatten()) {
        (Some(host), Some(other)) if !is_same_host(host, &other) => return Err(DISAGREEMENT),
        (None, Some(host)) => Some(HeaderValue::from_str(host.as_str()).map_err(|_| UNREADABLE)?),
        (host, _) => host.cloned(),
    };
    if let Some(host) = host {
        head.headers.insert(HOST, host);
    }
    Ok(())
}

/// A proxy overwrites only the name that it uses itself, so where two disagree, one is the client's.
fn sole<'h>(mut values: impl Iterator<Item = &'h [u8]>) -> Result<Option<&'h [u8]>, &'static str> {
    let first = values.next();
    if values.all(|other| Some(other) == first) { Ok(first) } else { Err(DISAGREEMENT) }
}

/// The host, if there is one, and the target. The proxy pastes in the client's `Host`, so a URL parser would let a `?`
/// or `#` there swallow the path.
fn split_url(url: &[u8]) -> Result<(Option<Authority>, &[u8]), &'static str> {
    let rest = [&b"http://"[..], b"https://"].iter().find_map(|scheme| url.strip_prefix(*scheme)).unwrap_or(url);
    let (host, target) = rest.split_at(memchr::memchr(b'/', rest).ok_or(UNREADABLE)?);
    let parse = || Authority::try_from(host).ok().filter(|_| !host.contains(&b'@')).ok_or(UNREADABLE);
    Ok(((!host.is_empty()).then(parse).transpose()?, target))
}

fn is_same_host(header: &HeaderValue, other: &Authority) -> bool {
    Authority::try_from(header.as_bytes()).is_ok_and(|host| host.host().eq_ignore_ascii_case(other.host()))
}

/// The answer that lets the request through. It reuses the memory of the request's `headers`.
pub fn approval(mut headers: HeaderMap, id: EntryId) -> Response<Bytes> {
    let own_id = headers.remove(&X_REQUEST_ID);
    headers.clear();
    match own_id {
        Some(id) => _ = headers.insert(&X_REQUEST_ID, id),
        None => HeaderBuf::new().push(id.text()).append_to(&mut headers, &X_REQUEST_ID),
    }
    let mut response = Response::new(Bytes::new());
    *response.headers_mut() = headers;
    response
}
