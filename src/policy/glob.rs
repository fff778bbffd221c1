//! Text with `*` in it, and the two ways of reading a request against a pattern.

use std::borrow::Cow;

/// An application may read a request in several ways, and the client picks the spelling. So the doubt goes against
/// the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    /// For what restricts a client: one spelling that fits is enough, in any letter case.
    Any,
    /// For what favours a client: every spelling must fit, to the letter.
    All,
}

impl Reading {
    /// False if there are no spellings.
    pub(super) fn holds<T>(self, spellings: impl IntoIterator<Item = T>, fits: impl FnMut(T) -> bool) -> bool {
        let mut spellings = spellings.into_iter().peekable();
        match self {
            Self::Any => spellings.any(fits),
            Self::All => spellings.peek().is_some() && spellings.all(fits),
        }
    }
}

/// Lower case, by Unicode's rules if the text is UTF-8. Going through upper case joins `ſ` with `s`, and `ı` with `i`.
pub(super) fn fold_case(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return Cow::Borrowed(text);
    }
    Cow::Owned(match std::str::from_utf8(text) {
        Ok(text) if !text.is_ascii() => text.to_uppercase().to_lowercase().into_bytes(),
        _ => text.to_ascii_lowercase(),
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glob {
    exact: Box<[u8]>,
    folded: Box<[u8]>,
}

impl Glob {
    pub fn new(pattern: &[u8]) -> Self {
        Self { exact: pattern.into(), folded: fold_case(pattern).into() }
    }

    pub(super) fn fits(&self, text: &[u8], reading: Reading) -> bool {
        match reading {
            Reading::Any => fits(&self.folded, &fold_case(text)),
            Reading::All => fits(&self.exact, text),
        }
    }

    /// The one text that fits, case-folded, if there is no `*`.
    pub(super) fn literal(&self) -> Option<&[u8]> {
        (!self.folded.contains(&b'*')).then_some(&self.folded)
    }
}

/// Takes each piece at its first place, which never needs backtracking: the time is linear in the text.
fn fits(pattern: &[u8], text: &[u8]) -> bool {
    let mut pieces = pattern.split(|&byte| byte == b'*');
    let Some(rest) = pieces.next().and_then(|first| text.strip_prefix(first)) else { return false };
    let Some(last) = pieces.next_back() else { return rest.is_empty() };
    rest.strip_suffix(last)
        .and_then(|middle| {
            pieces.try_fold(middle, |rest, piece| Some(&rest[memchr::memmem::find(rest, piece)? + piece.len()..]))
        })
        .is_some()
}
