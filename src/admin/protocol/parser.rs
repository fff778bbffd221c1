//! Splits a peer's bytes into commands, in RESP arrays or inline. It keeps its place between reads, so a command that
//! arrives in pieces is read once, and it allocates only for arguments that have really arrived.
//!
//! The fuzz target includes this file by path, so it uses nothing else of the crate.

use std::ops::Range;

/// The longest inline command.
pub const MAX_INLINE: usize = 64 << 10;
/// A type byte, a sign, 19 digits and CRLF.
const MAX_HEADER: usize = 23;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub arguments: usize,
    pub argument_bytes: usize,
    pub command_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    ArrayLength,
    BulkLength,
    NotBulk(u8),
    BulkEnd,
    Quotes,
    TooManyArguments,
    ArgumentTooLong,
    CommandTooLong,
    InlineTooLong,
    /// A browser or another HTTP client was pointed here, perhaps by a page that means harm.
    Http,
}

#[derive(Default)]
pub struct Parser {
    spans: Vec<Range<usize>>,
    /// How far into the current command it has read.
    offset: usize,
    /// Arguments of the current array still to come.
    missing: usize,
    has_seen_command: bool,
}

/// A decimal integer as Redis accepts it: no plus sign, leading zero or space.
pub fn integer(text: &[u8]) -> Option<i64> {
    let (negative, digits) = match text {
        b"0" => return Some(0),
        [b'-', digits @ ..] => (true, digits),
        digits => (false, digits),
    };
    if !matches!(digits, [b'1'..=b'9', ..]) || digits.len() > 19 {
        return None;
    }
    let size =
        digits.iter().try_fold(0, |sum, byte| byte.is_ascii_digit().then(|| sum * 10 + u64::from(byte - b'0')))?;
    if negative { 0i64.checked_sub_unsigned(size) } else { size.try_into().ok() }
}

/// The number on the line that starts at `at` with a type byte, and where the next line starts.
fn header(input: &[u8], at: usize, invalid: Malformed) -> Result<Option<(i64, usize)>, Malformed> {
    let line = &input[at + 1..];
    // Most lengths have one or two digits. Without this shortcut a pipelined ZSCORE takes 6% longer.
    match *line {
        [ones @ b'0'..=b'9', b'\r', b'\n', ..] => return Ok(Some((i64::from(ones - b'0'), at + 4))),
        [tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            return Ok(Some((i64::from((tens - b'0') * 10 + (ones - b'0')), at + 5)));
        }
        _ => {}
    }
    match line.iter().take(MAX_HEADER).position(|byte| *byte == b'\n') {
        Some(end) => Ok(Some((line[..end].strip_suffix(b"\r").and_then(integer).ok_or(invalid)?, at + end + 2))),
        None if line.len() < MAX_HEADER => Ok(None),
        None => Err(invalid),
    }
}

impl Parser {
    /// Reads on in the command that starts `input`, and gives its length once it is whole. An empty command has no
    /// arguments. Inline arguments are unquoted in place.
    pub fn parse(&mut self, input: &mut [u8], limits: &Limits) -> Result<Option<usize>, Malformed> {
        let length = match input.first() {
            None => None,
            Some(b'*') => self.array(input, limits)?,
            Some(_) => self.inline(input, limits)?,
        };
        if length.is_some() {
            self.offset = 0;
            self.has_seen_command |= !self.spans.is_empty();
        }
        Ok(length)
    }

    /// The arguments of the command that `parse` has just found in this same input.
    pub fn arguments<'a>(&self, input: &'a [u8]) -> impl ExactSizeIterator<Item = &'a [u8]> {
        self.spans.iter().map(|span| &input[span.clone()])
    }

    /// What it holds to remember the arguments so far.
    pub fn held_bytes(&self) -> usize {
        size_of_val(&self.spans[..])
    }

    /// Gives back what a large command took. Call it between commands.
    pub fn shrink(&mut self) {
        self.spans.clear();
        self.spans.shrink_to(1024);
    }

    fn array(&mut self, input: &[u8], limits: &Limits) -> Result<Option<usize>, Malformed> {
        if self.offset == 0 {
            let Some((count, next)) = header(input, 0, Malformed::ArrayLength)? else { return Ok(None) };
            if count > limits.arguments as i64 {
                return Err(Malformed::TooManyArguments);
            }
            self.spans.clear();
            self.missing = count.max(0) as usize;
            self.offset = next;
        }
        while self.missing > 0 {
            match input.get(self.offset) {
                None => return Ok(None),
                Some(b'$') => {}
                Some(other) => return Err(Malformed::NotBulk(*other)),
            }
            let Some((length, start)) = header(input, self.offset, Malformed::BulkLength)? else { return Ok(None) };
            let length = usize::try_from(length).map_err(|_| Malformed::BulkLength)?;
            if length > limits.argument_bytes {
                return Err(Malformed::ArgumentTooLong);
            }
            let end = start + length;
            if end + 2 > limits.command_bytes {
                return Err(Malformed::CommandTooLong);
            }
            match input.get(end..end + 2) {
                None => return Ok(None),
                Some(b"\r\n") => self.spans.push(start..end),
                Some(_) => return Err(Malformed::BulkEnd),
            }
            self.missing -= 1;
            self.offset = end + 2;
        }
        Ok(Some(self.offset))
    }

    fn inline(&mut self, input: &mut [u8], limits: &Limits) -> Result<Option<usize>, Malformed> {
        let searchable = input.len().min(MAX_INLINE);
        let Some(end) = memchr::memchr(b'\n', &input[self.offset..searchable]).map(|at| self.offset + at) else {
            self.offset = searchable;
            return if searchable == MAX_INLINE { Err(Malformed::InlineTooLong) } else { Ok(None) };
        };
        let line = &mut input[..end];
        if self.is_http(line) {
            return Err(Malformed::Http);
        }
        self.spans.clear();
        let mut at = 0;
        while let Some(skip) = line[at..].iter().position(|byte| !byte.is_ascii_whitespace()) {
            let start = at + skip;
            let (length, used) = unquote(&mut line[start..]).ok_or(Malformed::Quotes)?;
            if length > limits.argument_bytes {
                return Err(Malformed::ArgumentTooLong);
            }
            self.spans.push(start..start + length);
            at = start + used;
        }
        if self.spans.len() > limits.arguments { Err(Malformed::TooManyArguments) } else { Ok(Some(end + 1)) }
    }

    fn is_http(&self, line: &[u8]) -> bool {
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let is_header = words.next().is_some_and(|first| first.eq_ignore_ascii_case(b"host:"));
        is_header || (!self.has_seen_command && words.next_back().is_some_and(|last| last.starts_with(b"HTTP/")))
    }
}

/// Rewrites the first word of `text` without its quotes and escapes. Gives its new length, and its old one.
fn unquote(text: &mut [u8]) -> Option<(usize, usize)> {
    let hex = |digit: u8| char::from(digit).to_digit(16).unwrap_or(0) as u8;
    let mut read = 0;
    let mut written = 0;
    let mut quote = None;
    loop {
        let (byte, width) = match (quote, &text[read..]) {
            (None, []) => return Some((written, read)),
            (None, [space, ..]) if space.is_ascii_whitespace() => return Some((written, read)),
            (None, [opening @ (b'"' | b'\''), ..]) => {
                quote = Some(*opening);
                read += 1;
                continue;
            }
            (Some(_), []) => return None,
            (Some(quote), [closing, rest @ ..]) if *closing == quote => {
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some((written, read + 1));
            }
            (Some(b'"'), [b'\\', b'x', high, low, ..]) if high.is_ascii_hexdigit() && low.is_ascii_hexdigit() => {
                (hex(*high) << 4 | hex(*low), 4)
            }
            (Some(b'"'), [b'\\', escaped, ..]) => {
                let named = b"nrtba".iter().position(|name| name == escaped);
                (named.map_or(*escaped, |at| b"\n\r\t\x08\x07"[at]), 2)
            }
            (Some(b'\''), [b'\\', b'\'', ..]) => (b'\'', 2),
            (_, [byte, ..]) => (*byte, 1),
        };
        text[written] = byte;
        read += width;
        written += 1;
    }
}
