//! Reading the head of an HTTP/1 response.

use std::mem::MaybeUninit;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use http::StatusCode;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::ext::ReasonPhrase;
use smallvec::SmallVec;

use super::decode::{Decoder, LARGEST_HEAD, Malformed};
use crate::http::hop_by_hop::is_hop_by_hop;
use crate::policy::tokens;

const MOST_HEADERS: usize = 256;

pub struct Head {
    pub status: StatusCode,
    /// Only if it is not the usual one.
    pub reason: Option<ReasonPhrase>,
    pub decoder: Decoder,
    pub keep_alive: bool,
}

/// Takes a head from the front of `received`, if it is all there, and puts its end-to-end headers into `headers`.
pub fn parse(
    received: &mut BytesMut,
    headers: &mut HeaderMap,
    to_head_request: bool,
) -> Result<Option<Head>, Malformed> {
    let mut slots = [const { MaybeUninit::uninit() }; MOST_HEADERS];
    let mut parsed = httparse::Response::new(&mut []);
    let outcome = httparse::ParserConfig::default()
        .allow_spaces_after_header_name_in_responses(true)
        .parse_response_with_uninit_headers(&mut parsed, received, &mut slots);
    let length = match outcome {
        Ok(httparse::Status::Complete(length)) => length,
        Ok(httparse::Status::Partial) if received.len() < LARGEST_HEAD => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Err(Malformed("its head is too large"));
        }
        Err(_) => return Err(Malformed("its head is malformed")),
    };
    let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok()).ok_or(Malformed("it has no status"))?;
    let reason = parsed.reason.filter(|reason| !reason.is_empty() && Some(*reason) != status.canonical_reason());
    let reason = reason.and_then(|reason| ReasonPhrase::try_from(reason.as_bytes()).ok());

    let is_http_1_0 = parsed.version == Some(0);
    let mut keep_alive = !is_http_1_0;
    let mut closes = false;
    let mut content_length = None;
    let mut chunked = false;
    let mut kept = SmallVec::<[(HeaderName, Range<usize>); 16]>::new();
    let mut named_by_connection = Vec::new();
    for found in &*parsed.headers {
        let name =
            HeaderName::from_bytes(found.name.as_bytes()).map_err(|_| Malformed("a header's name is malformed"))?;
        match name {
            header::CONTENT_LENGTH => {
                let stated =
                    decimal(found.value).filter(|&stated| content_length.is_none_or(|earlier| earlier == stated));
                content_length = Some(stated.ok_or(Malformed("its Content-Length is ambiguous"))?);
            }
            header::TRANSFER_ENCODING if !chunked && found.value.eq_ignore_ascii_case(b"chunked") => chunked = true,
            header::TRANSFER_ENCODING => return Err(Malformed("its Transfer-Encoding is not just chunked")),
            header::CONNECTION => tokens(found.value).for_each(|token| match token {
                _ if token.eq_ignore_ascii_case(b"keep-alive") => keep_alive = true,
                _ if token.eq_ignore_ascii_case(b"close") => closes = true,
                _ if token.eq_ignore_ascii_case(b"upgrade") => {}
                _ => named_by_connection.extend(HeaderName::from_bytes(token)),
            }),
            _ if is_hop_by_hop(&name) && !(name == header::UPGRADE && matches!(status.as_u16(), 101 | 426)) => {}
            _ => {
                let start = found.value.as_ptr().addr().saturating_sub(received.as_ptr().addr()).min(length);
                kept.push((name, start..start + found.value.len()));
            }
        }
    }

    let bytes: Bytes = received.split_to(length).freeze();
    headers.clear();
    for (name, place) in kept.drain(..).filter(|(name, _)| !named_by_connection.contains(name)) {
        let value = HeaderValue::from_maybe_shared(bytes.slice(place));
        headers.append(name, value.map_err(|_| Malformed("a header's value is malformed"))?);
    }
    let decoder = match (content_length, chunked) {
        (Some(_), true) => return Err(Malformed("it has both Content-Length and Transfer-Encoding")),
        (None, true) if is_http_1_0 => return Err(Malformed("it has Transfer-Encoding, which HTTP/1.0 lacks")),
        (Some(length), _) if to_head_request => {
            headers.insert(header::CONTENT_LENGTH, length.into());
            Decoder::Length(0)
        }
        _ if to_head_request || status.is_informational() || matches!(status.as_u16(), 204 | 304) => {
            // A server that sends a body where none belongs would have it read as the next response.
            closes |= status == StatusCode::NO_CONTENT && (chunked || content_length.is_some_and(|length| length > 0));
            Decoder::Length(0)
        }
        (Some(length), _) => Decoder::Length(length),
        (None, true) => Decoder::ChunkSize,
        (None, false) => Decoder::UntilClose,
    };
    Ok(Some(Head { status, reason, keep_alive: keep_alive && !closes && decoder != Decoder::UntilClose, decoder }))
}

/// Digits only: `parse` would also take a sign.
fn decimal(text: &[u8]) -> Option<u64> {
    let is_number = (1..=18).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
    is_number.then(|| text.iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0')))
}
