//! Reads one whole response from bytes, as an exchange does from its socket. For tests and for the fuzzer.

use bytes::BytesMut;
use http::HeaderMap;

use super::decode::Decoder;
use super::response;

#[derive(Debug, PartialEq)]
pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub trailers: HeaderMap,
    pub keep_alive: bool,
    /// The bytes that it takes up, with any interim responses.
    pub length: usize,
}

/// `None` if it is malformed or cut short. Bytes arrive in pieces of up to `step`.
pub fn read(wire: &[u8], to_head_request: bool, step: usize) -> Option<Response> {
    let mut pieces = wire.chunks(step);
    let mut received = BytesMut::new();
    let mut headers = HeaderMap::new();
    let head = loop {
        match response::parse(&mut received, &mut headers, to_head_request).ok()? {
            Some(head) if head.status.is_informational() && head.status != 101 => {}
            Some(head) => break head,
            None => received.extend_from_slice(pieces.next()?),
        }
    };
    let mut decoder = head.decoder;
    let mut body = Vec::new();
    let mut trailers = HeaderMap::new();
    while !decoder.is_done() {
        match decoder.next(&mut received).ok()?.map(|frame| frame.into_data()) {
            Some(Ok(data)) => body.extend(data),
            Some(Err(frame)) => trailers = frame.into_trailers().ok()?,
            None if decoder.is_done() => {}
            None => match pieces.next() {
                Some(piece) => received.extend_from_slice(piece),
                None if decoder == Decoder::UntilClose => break,
                None => return None,
            },
        }
    }
    let length = wire.len() - received.len() - pieces.map(<[u8]>::len).sum::<usize>();
    Some(Response { status: head.status.as_u16(), headers, body, trailers, keep_alive: head.keep_alive, length })
}
