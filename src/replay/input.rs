//! The lines of one log, plain or gzip.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

const BUFFER: usize = 64 << 10;
/// The rest of a longer line is passed over, so that a file without line ends does not fill the memory.
const LONGEST_LINE: u64 = 1 << 20;
const GZIP_START: u8 = 0x1f;

pub struct Input<'a> {
    pub(super) name: String,
    pub(super) line_number: u64,
    reader: BufReader<Box<dyn Read + 'a>>,
}

impl<'a> Input<'a> {
    pub fn new(name: String, reader: impl Read + 'a) -> io::Result<Self> {
        let mut reader = BufReader::with_capacity(BUFFER, Box::new(reader) as Box<dyn Read + 'a>);
        if reader.fill_buf().map_err(|error| unreadable(&name, error))?.first() == Some(&GZIP_START) {
            reader = BufReader::with_capacity(BUFFER, Box::new(MultiGzDecoder::new(reader)));
        }
        Ok(Self { name, line_number: 0, reader })
    }

    /// Passes the next line, trimmed, to `read`. `None` at the end.
    #[inline]
    pub(super) fn next_line<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> io::Result<Option<T>> {
        self.line_number += 1;
        if let Some(end) = memchr::memchr(b'\n', self.reader.buffer()) {
            let result = read(trimmed(&self.reader.buffer()[..end]));
            self.reader.consume(end + 1);
            return Ok(Some(result));
        }
        let line = self.line_across_buffers().map_err(|error| unreadable(&self.name, error))?;
        Ok((!line.is_empty()).then(|| read(trimmed(&line))))
    }

    fn line_across_buffers(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        self.reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)?;
        if !line.ends_with(b"\n") {
            self.reader.skip_until(b'\n')?;
        }
        Ok(line)
    }
}

#[inline]
fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii()
}

fn unreadable(name: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {name}: {error}"))
}
