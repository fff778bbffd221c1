//! Finds values in JSON that arrives in pieces.
//!
//! serde_json cannot stop at the end of a piece and go on later, and it looks at every byte. This keeps no more than
//! one name or number, and passes over strings and unwanted values with memchr. It does not check that the text is JSON.

use memchr::{memchr, memchr3};
use smallvec::SmallVec;

use super::paths::{Field, Paths};

/// A longer name or value is not one that is wanted.
const LONGEST_TOKEN: usize = 256;

pub(super) enum Found<'a> {
    /// A value other than null. The text is as it was written, without quotes, and empty for an object or a list.
    Value(Field, &'a [u8]),
    /// This many more bytes of a [`Field::Text`].
    Text(usize),
    /// The end of a document that is an object.
    ObjectEnd,
    /// The end of an object in a document that is a list of documents.
    ItemEnd,
    ListEnd,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Between,
    Name,
    Text(Option<Field>),
    /// A number, `true`, `false` or `null`.
    Bare(Field),
    /// Inside an unwanted value that began with `opener`. Only brackets of that kind are counted.
    Skipping {
        opener: u8,
        depth: u64,
        in_text: bool,
    },
}

/// An open object or list that may hold something wanted.
#[derive(Clone, Copy)]
enum Level {
    Object {
        node: usize,
        expects_name: bool,
    },
    List {
        node: usize,
        index: u32,
    },
    /// A list at the top, whose items are each read as a document.
    Documents,
}

#[derive(Default)]
pub(super) struct Scanner {
    state: State,
    levels: SmallVec<[Level; 4]>,
    /// The node of the value that comes next, if it is wanted.
    next: Option<usize>,
    token: SmallVec<[u8; 32]>,
    is_escaped: bool,
}

/// Where the quote is that ends a string. `is_escaped` carries a backslash over from one piece to the next.
pub fn string_end(bytes: &[u8], is_escaped: &mut bool) -> Option<usize> {
    let mut from = usize::from(*is_escaped);
    loop {
        let rest = bytes.get(from..)?;
        let quote = memchr(b'"', rest);
        let before = &rest[..quote.unwrap_or(rest.len())];
        *is_escaped = before.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
        from += quote? + 1;
        if !*is_escaped {
            return Some(from - 1);
        }
    }
}

impl Scanner {
    pub fn feed(&mut self, paths: &Paths, mut bytes: &[u8], found: &mut impl FnMut(Found<'_>)) {
        while let Some(&first) = bytes.first() {
            let used = match self.state {
                State::Between => self.step(paths, first, found),
                State::Name | State::Text(_) => self.read_string(paths, bytes, found),
                State::Bare(field) => self.read_bare(field, bytes, found),
                State::Skipping { opener, depth, in_text } => self.skip(bytes, opener, depth, in_text),
            };
            bytes = &bytes[used..];
        }
    }

    /// Like the functions below, it returns how many bytes it has used.
    fn step(&mut self, paths: &Paths, byte: u8, found: &mut impl FnMut(Found<'_>)) -> usize {
        match (byte, self.levels.last_mut()) {
            (b'{' | b'[', _) => self.open(paths, byte, found),
            (b':' | b' ' | b'\t' | b'\r' | b'\n', _) | (_, None) => {}
            (b'}' | b']', _) => self.close(found),
            (b',', Some(Level::Object { expects_name, .. })) => *expects_name = true,
            (b',', Some(Level::List { node, index })) => {
                *index = index.saturating_add(1);
                self.next = paths.child(*node, itoa::Buffer::new().format(*index).as_bytes());
            }
            (b'"', Some(Level::Object { expects_name: expects_name @ true, .. })) => {
                *expects_name = false;
                self.begin(State::Name);
            }
            _ => match (byte, self.next.take().and_then(|node| paths.field(node))) {
                (b'"', field) => self.begin(State::Text(field)),
                (_, Some(field)) => {
                    self.begin(State::Bare(field));
                    return 0;
                }
                (_, None) => {}
            },
        }
        1
    }

    fn begin(&mut self, state: State) {
        self.state = state;
        self.token.clear();
    }

    fn open(&mut self, paths: &Paths, opener: u8, found: &mut impl FnMut(Found<'_>)) {
        let next = self.next.take();
        let node = match (self.levels.last(), opener) {
            (None, b'[') if !paths.start_with_index() => return self.levels.push(Level::Documents),
            (None, _) | (Some(Level::Documents), b'{') => Some(Paths::ROOT),
            _ => next,
        };
        if let Some(field) = node.and_then(|node| paths.field(node)) {
            found(Found::Value(field, b""));
        }
        match node.filter(|&node| paths.has_children(node)) {
            Some(node) if opener == b'{' => self.levels.push(Level::Object { node, expects_name: true }),
            Some(node) => {
                self.levels.push(Level::List { node, index: 0 });
                self.next = paths.child(node, b"0");
            }
            None => self.state = State::Skipping { opener, depth: 1, in_text: false },
        }
    }

    fn close(&mut self, found: &mut impl FnMut(Found<'_>)) {
        self.next = None;
        match (self.levels.pop(), self.levels.last()) {
            (Some(Level::Documents), _) => found(Found::ListEnd),
            (_, None) => found(Found::ObjectEnd),
            (_, Some(Level::Documents)) => found(Found::ItemEnd),
            _ => {}
        }
    }

    fn read_string(&mut self, paths: &Paths, bytes: &[u8], found: &mut impl FnMut(Found<'_>)) -> usize {
        let end = string_end(bytes, &mut self.is_escaped);
        let text = &bytes[..end.unwrap_or(bytes.len())];
        match self.state {
            State::Text(None) => {}
            State::Text(Some(Field::Text)) => found(Found::Text(text.len())),
            _ => self.keep(text),
        }
        let Some(end) = end else { return bytes.len() };
        match (std::mem::take(&mut self.state), self.levels.last()) {
            _ if self.token.len() > LONGEST_TOKEN => self.next = None,
            (State::Name, Some(Level::Object { node, .. })) => self.next = paths.child(*node, &self.token),
            (State::Text(Some(field)), _) => found(Found::Value(field, &self.token)),
            _ => {}
        }
        end + 1
    }

    fn read_bare(&mut self, field: Field, bytes: &[u8], found: &mut impl FnMut(Found<'_>)) -> usize {
        let end = bytes.iter().position(|byte| matches!(byte, b',' | b'}' | b']') || byte.is_ascii_whitespace());
        self.keep(&bytes[..end.unwrap_or(bytes.len())]);
        let Some(end) = end else { return bytes.len() };
        if self.token.len() <= LONGEST_TOKEN && *self.token != *b"null" {
            found(Found::Value(field, &self.token));
        }
        self.state = State::Between;
        end
    }

    /// Keeps one byte more than is allowed, which marks the token as too long.
    fn keep(&mut self, bytes: &[u8]) {
        let room = LONGEST_TOKEN + 1 - self.token.len();
        self.token.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    fn skip(&mut self, bytes: &[u8], opener: u8, mut depth: u64, mut in_text: bool) -> usize {
        let closer = if opener == b'{' { b'}' } else { b']' };
        let mut at = 0;
        while depth > 0 {
            let rest = &bytes[at..];
            let next =
                if in_text { string_end(rest, &mut self.is_escaped) } else { memchr3(b'"', opener, closer, rest) };
            let Some(next) = next else {
                self.state = State::Skipping { opener, depth, in_text };
                return bytes.len();
            };
            match rest[next] {
                b'"' => in_text = !in_text,
                byte if byte == opener => depth += 1,
                _ => depth -= 1,
            }
            at += next + 1;
        }
        self.state = State::Between;
        at
    }
}
