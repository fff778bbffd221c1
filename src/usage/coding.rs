//! Undoing a reply's `Content-Encoding`, a piece at a time.

use std::io::{self, Write};
use std::mem::take;

use flate2::write::{MultiGzDecoder, ZlibDecoder};
use zstd::stream::write::Decoder as ZstdDecoder;

/// RFC 9659 allows a zstd window of 8 MB.
const ZSTD_WINDOW_LOG: u32 = 23;

pub(super) enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>),
    Zstd(ZstdDecoder<'static, Vec<u8>>),
}

impl Decoder {
    /// `None` for a coding that cannot be undone.
    pub fn new(coding: &[u8]) -> Option<Self> {
        Some(match coding.to_ascii_lowercase().as_slice() {
            b"gzip" | b"x-gzip" => Self::Gzip(MultiGzDecoder::new(Vec::new())),
            b"deflate" => Self::Deflate(ZlibDecoder::new(Vec::new())),
            b"zstd" => {
                let mut decoder = ZstdDecoder::new(Vec::new()).ok()?;
                decoder.window_log_max(ZSTD_WINDOW_LOG).ok()?;
                Self::Zstd(decoder)
            }
            _ => return None,
        })
    }

    /// Gives `each` what `bytes` expands to, in parts of a bounded size.
    pub fn expand(&mut self, mut bytes: &[u8], mut each: impl FnMut(Vec<u8>) -> io::Result<()>) -> io::Result<()> {
        while !bytes.is_empty() {
            let used = self.writer().write(bytes)?;
            if used == 0 {
                break;
            }
            bytes = &bytes[used..];
            each(self.take_output())?;
        }
        self.writer().flush()?;
        each(self.take_output())
    }

    fn writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Gzip(decoder) => decoder,
            Self::Deflate(decoder) => decoder,
            Self::Zstd(decoder) => decoder,
        }
    }

    fn take_output(&mut self) -> Vec<u8> {
        take(match self {
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Deflate(decoder) => decoder.get_mut(),
            Self::Zstd(decoder) => decoder.get_mut(),
        })
    }
}
