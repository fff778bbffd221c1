//! Undoing a body's `Content-Encoding`.

use std::borrow::Cow;
use std::io::{self, Read};

use flate2::bufread::{GzDecoder, ZlibDecoder};
use http::header::{CONTENT_ENCODING, HeaderMap};

use super::super::headers::header_values;
use super::super::problem::Problem;
use super::super::text::tokens;

/// RFC 9659 allows a zstd window of 8 MB. The format itself lets a few bytes ask for gigabytes.
const ZSTD_WINDOW_LOG: u32 = 23;
/// Text shrinks to a tenth or so. Without a bound, a few kilobytes could keep a worker from its other clients.
const LARGEST_RATIO: usize = 50;
/// Up to this size, a body may have any ratio.
const SMALL_EXPANSION: usize = 1 << 20;

/// Borrows a body that is not compressed. It never expands more than `most_bytes`.
pub fn expand<'a>(headers: &HeaderMap, body: &'a [u8], most_bytes: usize) -> Result<Cow<'a, [u8]>, Problem> {
    let name = CONTENT_ENCODING;
    let mut codings =
        header_values(headers, &name).flat_map(tokens).filter(|coding| !coding.eq_ignore_ascii_case(b"identity"));
    let Some(coding) = codings.next().filter(|_| !body.is_empty()) else { return Ok(Cow::Borrowed(body)) };
    if codings.next().is_some() {
        return Err(Problem::BodyType);
    }
    let most_bytes = most_bytes.min(body.len().saturating_mul(LARGEST_RATIO).max(SMALL_EXPANSION));
    let mut rest = body;
    let mut expanded = Vec::new();
    let read = match coding.to_ascii_lowercase().as_slice() {
        b"gzip" | b"x-gzip" => read_past(GzDecoder::new(&mut rest), most_bytes, &mut expanded),
        b"deflate" => read_past(ZlibDecoder::new(&mut rest), most_bytes, &mut expanded),
        b"zstd" => zstd::Decoder::with_buffer(&mut rest).and_then(|mut decoder| {
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            read_past(decoder.single_frame(), most_bytes, &mut expanded)
        }),
        _ => return Err(Problem::BodyType),
    };
    if expanded.len() > most_bytes {
        return Err(Problem::BodyTooLarge);
    }
    // Decoders disagree on whether a second stream is part of the body.
    if read.is_ok() && rest.is_empty() { Ok(Cow::Owned(expanded)) } else { Err(Problem::BodyMalformed) }
}

/// Stops one byte past `most_bytes`.
fn read_past(decoder: impl Read, most_bytes: usize, out: &mut Vec<u8>) -> io::Result<usize> {
    decoder.take((most_bytes as u64).saturating_add(1)).read_to_end(out)
}
