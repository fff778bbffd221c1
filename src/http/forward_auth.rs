//! Decision-only mode: another proxy describes a request, and forwards it if we answer 200.

use bytes::Bytes;
use http::header::{HOST, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Response, Uri};

use super::forwarding::{X_FORWARDED_HOST, X_REQUEST_ID};
use super::header_buf::HeaderBuf;
use crate::zset::EntryId;

static METHOD: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-method"), HeaderName::from_static("x-original-method")];
static TARGET: [HeaderName; 2] =
    [HeaderName::from_static("x-forwarded-uri"), HeaderName::from_static("x-original-uri")];

/// Rewrites `head` as the request that it describes. Envoy describes nothing: it repeats the request itself.
pub fn restore(head: &mut Parts) -> Result<(), &'static str> {
    const UNREADABLE: &str = "the forwarded method or target is malformed";
    if let Some(method) = described(&head.headers, &METHOD)? {
        head.method = Method::from_bytes(method.as_bytes()).map_err(|_| UNREADABLE)?;
    }
    if let Some(target) = described(&head.headers, &TARGET)? {
        head.uri = Uri::try_from(target.as_bytes()).ok().filter(|uri| !uri.path().is_empty()).ok_or(UNREADABLE)?;
    }
    if let Some(host) = head.headers.get(&X_FORWARDED_HOST).cloned() {
        head.headers.insert(HOST, host);
    }
    Ok(())
}

/// A proxy overwrites only the name that it uses itself, so where two disagree, one is the client's.
fn described<'h>(headers: &'h HeaderMap, names: &[HeaderName]) -> Result<Option<&'h HeaderValue>, &'static str> {
    let mut values = names.iter().flat_map(|name| headers.get_all(name));
    let first = values.next();
    if values.all(|other| Some(other) == first) {
        Ok(first)
    } else {
        Err("the X-Forwarded and X-Original headers disagree")
    }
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
