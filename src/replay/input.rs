//! The lines of one log, plain or gzip.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;

const BUFFER: usize = 64 << 10;
/// The rest of a longer line is passed over, so that a file without line ends does not fill the memory.
const LONGEST_LINE: usize = 1 << 20;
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
    pub(super) fn next_line<T>(&mut self, read: impl FnOnce(&[u8]) -> T) -> io::Result<Option<T>> {
        self.line_number += 1;
        if let Some((end, next)) = line_end(self.reader.buffer()) {
            let result = read(trimmed(&self.reader.buffer()[..end]));
            self.reader.consume(next);
            return Ok(Some(result));
        }
        let line = self.line_across_buffers().map_err(|error| unreadable(&self.name, error))?;
        Ok((!line.is_empty()).then(|| read(trimmed(&line))))
    }

    fn line_across_buffers(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        let mut after_return = false;
        loop {
            let buffer = self.reader.fill_buf()?;
            let next = match after_return {
                true => Some(usize::from(buffer.starts_with(b"\n"))),
                false => line_end(buffer).map(|(_, next)| next),
            };
            let taken = &buffer[..next.unwrap_or(buffer.len())];
            line.extend_from_slice(&taken[..taken.len().min(LONGEST_LINE - line.len())]);
            after_return = taken.ends_with(b"\r");
            let taken = taken.len();
            self.reader.consume(taken);
            if next.is_some() || taken == 0 {
                return Ok(line);
            }
        }
    }
}

/// Where the first line ends, with LF, CRLF or CR, and where the next starts.
fn line_end(buffer: &[u8]) -> Option<(usize, usize)> {
    let end = memchr::memchr2(b'\n', b'\r', buffer)?;
    let is_pair = buffer[end] == b'\r' && *buffer.get(end + 1)? == b'\n';
    Some((end, end + 1 + usize::from(is_pair)))
}

fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line).trim_ascii()
}

fn unreadable(name: &str, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {name}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_the_same_wherever_a_read_ends() {
        let text = b"a\r\nbb\rc\n\r\n\rd";
        for split in 1..text.len() {
            let mut input = Input::new(String::new(), text[..split].chain(&text[split..])).unwrap();
            let lines: Vec<_> = std::iter::from_fn(|| input.next_line(<[u8]>::to_vec).unwrap()).collect();
            assert_eq!(lines, ["a", "bb", "c", "", "", "d"].map(str::as_bytes), "{split}");
        }
    }
}
