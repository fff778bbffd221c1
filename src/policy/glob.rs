//! Text with `*` in it, and the two ways of reading a request against a pattern.

use super::text::{fold_case, folds_to};

/// An application may read a request in several ways, and the client picks the spelling. So each rule is read in
/// the way that is worse for the client.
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
            Reading::Any if let Some(literal) = self.literal() => folds_to(text, literal),
            Reading::Any => *self.folded == *b"*" || fits(&self.folded, &fold_case(text)),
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
