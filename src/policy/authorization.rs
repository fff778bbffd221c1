//! The `Authorization` header, as lenient applications read it.

use std::borrow::Cow;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD};

use super::text::{split_once, trimmed};

const LENIENT: GeneralPurpose = GeneralPurpose::new(&STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

fn split_scheme(authorization: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = authorization.iter().position(u8::is_ascii_whitespace)?;
    Some((&authorization[..at], authorization[at..].trim_ascii()))
}

fn credential<'h>(authorization: &'h [u8], wanted: &[u8]) -> Option<&'h [u8]> {
    split_scheme(authorization).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(wanted)).map(|(_, rest)| rest)
}

pub(super) fn bearer_token(authorization: &[u8]) -> Option<&[u8]> {
    credential(authorization, b"bearer")
}

/// The user that Basic authentication names. There can be two: Node reads `-` and `_` as digits, and Python and PHP
/// skip them as they skip all other stray characters.
pub(super) fn basic_users(authorization: &[u8]) -> Vec<Vec<u8>> {
    let Some(encoded) = credential(authorization, b"basic") else { return Vec::new() };
    let url_safe = encoded.iter().map(|&byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        _ => byte,
    });
    let mut users: Vec<Vec<u8>> = user_in(encoded.iter().copied()).into_iter().chain(user_in(url_safe)).collect();
    users.dedup();
    users
}

fn user_in(encoded: impl Iterator<Item = u8>) -> Option<Vec<u8>> {
    let mut digits: Vec<u8> = encoded.filter(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(byte)).collect();
    // A lone last digit holds no whole byte.
    digits.truncate(digits.len() - usize::from(digits.len() % 4 == 1));
    let decoded = LENIENT.decode(digits).ok()?;
    Some(trimmed(split_once(&decoded, b':').map_or(&decoded, |(user, _)| user)).to_vec())
}

/// Schemes ignore case and spacing, and lenient Base64 decoders skip padding and stray characters.
pub(super) fn canonical_authorization(authorization: &[u8]) -> Cow<'_, [u8]> {
    let Some((scheme, credential)) = split_scheme(authorization) else { return authorization.into() };
    let mut text = scheme.to_ascii_lowercase();
    text.iter_mut().take(1).for_each(u8::make_ascii_uppercase);
    text.push(b' ');
    if text == b"Basic " {
        text.extend(credential.iter().filter(|byte| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte)));
        text.resize(6 + (text.len() - 6).next_multiple_of(4), b'=');
    } else {
        text.extend_from_slice(credential);
    }
    text.into()
}
