//! Splitting, decoding and comparing the bytes of a request.

use std::borrow::Cow;

use caseless::Caseless;
use unicode_normalization::UnicodeNormalization;

/// Longer text is no user name or email address. Normalising it could make it 18 times as long, and is slow.
const LONGEST_NAME_CHARS: usize = 320;

pub(super) fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    memchr::memchr(separator, text).map(|at| (&text[..at], &text[at + 1..]))
}

pub(super) fn unquote(text: &[u8]) -> &[u8] {
    let text = text.trim_ascii();
    text.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(text)
}

/// The items of a comma-separated header.
pub fn tokens(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|token| !token.is_empty())
}

/// The name and the value, still encoded, of the pair that a query or a form starts with.
pub(super) fn first_pair(form: &[u8]) -> (&[u8], &[u8]) {
    let pair = split_once(form, b'&').map_or(form, |(pair, _)| pair);
    split_once(pair, b'=').unwrap_or((pair, b""))
}

/// Decodes to bytes, not to text: values that differ only in invalid UTF-8 are still different clients.
pub(super) fn form_decoded(text: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr2(b'%', b'+', text).is_none() {
        return Cow::Borrowed(text);
    }
    let mut decoded = Vec::with_capacity(text.len());
    let mut rest = text;
    while let [first, after @ ..] = rest {
        let (byte, next) = match escaped_byte(rest) {
            Some(byte) => (byte, &after[2..]),
            None if *first == b'+' => (b' ', after),
            None => (*first, after),
        };
        decoded.push(byte);
        rest = next;
    }
    Cow::Owned(decoded)
}

/// What the `%41` at the start of `text` stands for.
pub(super) fn escaped_byte(text: &[u8]) -> Option<u8> {
    let [b'%', high, low, ..] = *text else { return None };
    let digit = |byte| char::from(byte).to_digit(16);
    Some((digit(high)? * 16 + digit(low)?) as u8)
}

/// Without the white space that `trim()` or `strip()` would take, and the control characters that Java's does.
pub(super) fn trimmed(value: &[u8]) -> &[u8] {
    let blank = |c: char| c.is_whitespace() || c.is_control() || c == '\u{feff}';
    str::from_utf8(value).map_or(value.trim_ascii(), |text| text.trim_matches(blank).as_bytes())
}

/// Lower case, by Unicode's rules if the text is UTF-8. The result is at least a third as long.
pub(super) fn fold_case(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return Cow::Borrowed(text);
    }
    Cow::Owned(match str::from_utf8(text) {
        Ok(text) if !text.is_ascii() => folded_chars(text).collect::<String>().into_bytes(),
        _ => text.to_ascii_lowercase(),
    })
}

/// Whether [`fold_case`] would make `folded` of `text`. It stops at the first difference.
pub(super) fn folds_to(text: &[u8], folded: &[u8]) -> bool {
    if text.len() > 3 * folded.len() {
        return false;
    }
    if !text.is_ascii()
        && let (Ok(text), Ok(folded)) = (str::from_utf8(text), str::from_utf8(folded))
    {
        return folded_chars(text).eq(folded.chars());
    }
    text.eq_ignore_ascii_case(folded)
}

/// Going through upper case joins `ſ` with `s`, and `ı` with `i`.
fn folded_chars(text: &str) -> impl Iterator<Item = char> {
    text.chars().flat_map(char::to_uppercase).flat_map(char::to_lowercase)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Case {
    Kept,
    Folded,
}

/// One spelling for all that an application may take for the same user name: NFKC, without invisible characters.
pub(super) fn normalized_name(value: &[u8], case: Case) -> Cow<'_, [u8]> {
    let as_ascii =
        |value| if case == Case::Folded { Cow::Owned(<[u8]>::to_ascii_lowercase(value)) } else { Cow::Borrowed(value) };
    if value.is_ascii() {
        return as_ascii(value);
    }
    // Frameworks fall back to Latin-1 for what is not UTF-8.
    let text = str::from_utf8(value).map_or_else(|_| value.iter().copied().map(char::from).collect(), Cow::Borrowed);
    let visible: String =
        text.trim_matches(is_padding).chars().filter(|&c| !is_invisible(c)).take(LONGEST_NAME_CHARS + 1).collect();
    let decomposed: Vec<char> = visible.nfkd().take(LONGEST_NAME_CHARS + 1).collect();
    if decomposed.len() > LONGEST_NAME_CHARS {
        return as_ascii(value);
    }
    let name: String = match case {
        Case::Kept => decomposed.into_iter().nfc().collect(),
        Case::Folded => {
            let folded: String = decomposed.into_iter().default_case_fold().nfkd().collect();
            // Case folding alone keeps `ı` apart from `i`, but a comparison in upper case does not.
            folded.to_uppercase().to_lowercase().nfc().collect()
        }
    };
    Cow::Owned(trimmed(name.as_bytes()).to_vec())
}

fn is_padding(c: char) -> bool {
    c.is_whitespace() || c.is_control() || is_invisible(c)
}

/// Soft hyphens, joiners, direction marks, variation selectors and tags, which LDAP and database collations ignore.
fn is_invisible(c: char) -> bool {
    matches!(c,
        '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{180b}'..='\u{180f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}'
        | '\u{2060}'..='\u{206f}' | '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{e0000}'..='\u{e0fff}')
}
