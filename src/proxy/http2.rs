//! What a response needs before hyper sends it over HTTP/2.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response};

use super::body::Content;

pub(super) fn adapt(response: &mut Response<Content>, method: &Method) {
    if method == Method::HEAD {
        // hyper leaves the body out only in HTTP/1.
        *response.body_mut() = Content::default();
    }
    detach_values(response.headers_mut());
}

/// A connection keeps recent values for header compression. Each is a slice of a read buffer, and would keep all of it.
fn detach_values(headers: &mut HeaderMap) {
    let mut joined = Vec::with_capacity(headers.values().map(HeaderValue::len).sum());
    headers.values().for_each(|value| joined.extend_from_slice(value.as_bytes()));
    let mut joined = Bytes::from(joined);
    for value in headers.values_mut() {
        if let Ok(mut copy) = HeaderValue::from_maybe_shared(joined.split_to(value.len())) {
            copy.set_sensitive(value.is_sensitive());
            *value = copy;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_adapted_response_has_the_same_headers_and_no_hold_on_their_buffer() {
        let buffer = Bytes::from(b"onetwothree".to_vec());
        let mut response = Response::new(Content::default());
        for (name, place) in [("a", 0..3), ("b", 3..6), ("a", 6..11), ("c", 0..0)] {
            response.headers_mut().append(name, HeaderValue::from_maybe_shared(buffer.slice(place)).unwrap());
        }
        let before = format!("{:?}", response.headers());
        assert!(!buffer.is_unique());
        adapt(&mut response, &Method::GET);
        assert!(buffer.is_unique());
        assert_eq!(format!("{:?}", response.headers()), before);
    }
}
