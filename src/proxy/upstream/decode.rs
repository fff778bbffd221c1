//! Finding the pieces and the end of an HTTP/1 response's body.

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue};
use httparse::Status;
use hyper::body::Frame;

pub const LARGEST_HEAD: usize = 256 * 1024;
const MOST_TRAILERS: usize = 64;
const MALFORMED: Malformed = Malformed("its chunks are malformed");

/// How a response breaks the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

/// What comes next on the wire. `Length(0)` is the end, however it was reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decoder {
    Length(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailers,
}

impl Decoder {
    pub fn is_done(self) -> bool {
        self == Self::Length(0)
    }

    /// The bytes still to come, if the head gave a length.
    pub fn remaining(self) -> Option<u64> {
        if let Self::Length(left) = self { Some(left) } else { None }
    }

    /// `None` if it needs more bytes, or is done.
    pub fn next(&mut self, received: &mut BytesMut) -> Result<Option<Frame<Bytes>>, Malformed> {
        while !received.is_empty() && !self.is_done() {
            let mut take = |most: u64| received.split_to(most.min(received.len() as u64) as usize).freeze();
            match *self {
                Self::UntilClose => return Ok(Some(Frame::data(take(u64::MAX)))),
                Self::Length(left) => {
                    let data = take(left);
                    *self = Self::Length(left - data.len() as u64);
                    return Ok(Some(Frame::data(data)));
                }
                Self::Chunk(left) => {
                    let (data, left) = join_chunks(received, left);
                    *self = if left == 0 { Self::ChunkEnd } else { Self::Chunk(left) };
                    return Ok(Some(Frame::data(data)));
                }
                _ if received.len() < 2 => break,
                Self::ChunkEnd if received.starts_with(b"\r\n") => {
                    received.advance(2);
                    *self = Self::ChunkSize;
                }
                Self::ChunkSize if received[0].is_ascii_hexdigit() => {
                    let Some((length, size)) = whole(httparse::parse_chunk_size(received).ok(), received)? else {
                        break;
                    };
                    require_crlf(&received[..length])?;
                    received.advance(length);
                    *self = if size == 0 { Self::Trailers } else { Self::Chunk(size) };
                }
                Self::ChunkEnd | Self::ChunkSize => return Err(MALFORMED),
                Self::Trailers => {
                    let mut slots = [httparse::EMPTY_HEADER; MOST_TRAILERS];
                    let Some((length, found)) = whole(httparse::parse_headers(received, &mut slots).ok(), received)?
                    else {
                        break;
                    };
                    let field = |found: &httparse::Header<'_>| {
                        Some((found.name.parse::<HeaderName>().ok()?, HeaderValue::from_bytes(found.value).ok()?))
                    };
                    let trailers: HeaderMap = found.iter().map(field).collect::<Option<_>>().ok_or(MALFORMED)?;
                    require_crlf(&received[..length])?;
                    received.advance(length);
                    *self = Self::Length(0);
                    return Ok((!trailers.is_empty()).then(|| Frame::trailers(trailers)));
                }
            }
        }
        Ok(None)
    }
}

/// Takes the `left` bytes of a chunk, and the data of the chunks that came with it, as one piece. Also returns what is
/// left of the last. A stream of small events is then passed on in as few writes as it took reads.
fn join_chunks(received: &mut BytesMut, mut left: u64) -> (Bytes, u64) {
    let mut joined = 0;
    let mut read = 0;
    loop {
        let length = left.min((received.len() - read) as u64) as usize;
        if joined < read {
            received.copy_within(read..read + length, joined);
        }
        joined += length;
        read += length;
        left -= length as u64;
        let Some((framing, size)) = small_chunk(&received[read..]) else { break };
        read += framing;
        left = size;
    }
    let mut data = received.split_to(read);
    data.truncate(joined);
    (data.freeze(), left)
}

/// For bytes that end a chunk and begin one of under 4 KiB: the length of that framing, and the new chunk's size.
fn small_chunk(bytes: &[u8]) -> Option<(usize, u64)> {
    let line = bytes.strip_prefix(b"\r\n")?;
    let digits = line.iter().take(3).map_while(|&byte| char::from(byte).to_digit(16));
    let (count, size) = digits.fold((0, 0), |(count, size), digit| (count + 1, size * 16 + u64::from(digit)));
    (size > 0 && line[count..].starts_with(b"\r\n")).then_some((count + 4, size))
}

/// Parsers disagree on whether a bare line feed ends a line here, and so on where the response ends.
fn require_crlf(lines: &[u8]) -> Result<(), Malformed> {
    lines.split_inclusive(|&byte| byte == b'\n').all(|line| line.ends_with(b"\r\n")).then_some(()).ok_or(MALFORMED)
}

fn whole<T>(parsed: Option<Status<T>>, received: &[u8]) -> Result<Option<T>, Malformed> {
    match parsed {
        Some(Status::Complete(found)) => Ok(Some(found)),
        Some(Status::Partial) if received.len() < LARGEST_HEAD => Ok(None),
        _ => Err(MALFORMED),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(wire: &[u8], step: usize) -> Result<(Vec<u8>, HeaderMap, bool), Malformed> {
        let mut decoder = Decoder::ChunkSize;
        let mut received = BytesMut::new();
        let mut data = Vec::new();
        let mut trailers = HeaderMap::new();
        for part in wire.chunks(step) {
            received.extend_from_slice(part);
            while let Some(frame) = decoder.next(&mut received)? {
                match frame.into_data() {
                    Ok(piece) => data.extend_from_slice(&piece),
                    Err(frame) => trailers = frame.into_trailers().unwrap(),
                }
            }
        }
        Ok((data, trailers, decoder.is_done()))
    }

    #[test]
    fn chunks_decode_the_same_however_they_arrive_and_only_a_whole_body_ends() {
        let wire = b"5;ext=1\r\nhello\r\nB\r\n, 0\r\n\r\nchun\r\n0\r\nX-Sum: 7\r\n\r\n";
        for step in 1..=wire.len() {
            let (data, trailers, done) = decode(wire, step).unwrap();
            assert_eq!(
                (data.as_slice(), trailers["x-sum"].as_bytes(), done),
                (&b"hello, 0\r\n\r\nchun"[..], &b"7"[..], true)
            );
            assert!(!decode(&wire[..step - 1], 3).unwrap().2);
        }
    }

    #[test]
    fn malformed_chunks_are_an_error() {
        for wire in
            ["\r\n\r\n", "-1\r\n", "2\r\nabc\r\n", "2\nab\r\n", "fffffffffffffffff\r\n", "0\r\nno colon\r\n\r\n"]
        {
            assert!(decode(wire.as_bytes(), 100).is_err(), "{wire:?}");
        }
    }
}
