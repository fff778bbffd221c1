//! The paths that an application might route on, given the one that was sent.

use std::borrow::Cow;

/// All spellings of one path together. Only a path built to be ambiguous comes near it.
const MAX_BYTES: usize = 512 * 1024;

type Step = fn(&[u8]) -> Vec<u8>;

/// What servers and frameworks do to a path. Each may do any of these steps and skip the others.
const STEPS: [Step; 10] = [
    without_parameters,
    decoded_within_segments,
    decoded,
    decoded,
    with_backslashes_as_slashes,
    without_parameters,
    with_dots_resolved,
    with_slashes_merged,
    with_dots_resolved,
    without_trailing_blanks,
];

pub(super) enum Spellings<'a> {
    /// Nearly every request: no step would change it.
    Plain(&'a [u8]),
    /// The usual reading comes first, then the others from the most changed to the least.
    Several(Vec<Vec<u8>>),
}

impl<'a> Spellings<'a> {
    /// `None` if they would be too many.
    pub fn of(path: &'a [u8]) -> Option<Self> {
        if is_plain(path) {
            return Some(Self::Plain(path));
        }
        let sent = with_unsendable_bytes_decoded(path).into_owned();
        let usual = with_dots_resolved(&with_slashes_merged(&decoded_within_segments(&without_parameters(&sent))));
        let mut all = vec![sent];
        for step in STEPS {
            for index in 0..all.len() {
                let changed = step(&all[index]);
                if !all.contains(&changed) {
                    all.push(changed);
                }
                if all.len() * path.len() > MAX_BYTES {
                    return None;
                }
            }
        }
        all.retain(|spelling| *spelling != usual);
        all.push(usual);
        all.reverse();
        Some(Self::Several(all))
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let (plain, several) = match self {
            Self::Plain(path) => (Some(*path), &[][..]),
            Self::Several(all) => (None, all.as_slice()),
        };
        plain.into_iter().chain(several.iter().map(Vec::as_slice))
    }
}

fn is_plain(path: &[u8]) -> bool {
    memchr::memchr3(b'%', b';', b'\\', path).is_none()
        && !path.windows(2).any(|pair| pair[0] == b'/' && matches!(pair[1], b'/' | b'.'))
}

/// `/café` can only be sent as `/caf%C3%A9`, so the two are the same spelling.
pub(super) fn with_unsendable_bytes_decoded(path: &[u8]) -> Cow<'_, [u8]> {
    decode_where(path, |byte| byte == b' ' || !byte.is_ascii())
}

/// Leaves what would split a segment or be decoded again, so that a segment of the result can still be decoded once.
fn decoded_within_segments(path: &[u8]) -> Vec<u8> {
    decode_where(path, |byte| !matches!(byte, b'/' | b'%')).into_owned()
}

fn decoded(path: &[u8]) -> Vec<u8> {
    percent_encoding::percent_decode(path).collect()
}

fn decode_where(path: &[u8], wanted: impl Fn(u8) -> bool) -> Cow<'_, [u8]> {
    let (mut out, mut copied) = (Vec::new(), 0);
    for at in memchr::memchr_iter(b'%', path) {
        let mut escape = percent_encoding::percent_decode(path.get(at..at + 3).unwrap_or_default());
        if let (Some(byte), None) = (escape.next(), escape.next())
            && wanted(byte)
        {
            out.extend_from_slice(&path[copied..at]);
            out.push(byte);
            copied = at + 3;
        }
    }
    if copied == 0 {
        return Cow::Borrowed(path);
    }
    out.extend_from_slice(&path[copied..]);
    Cow::Owned(out)
}

/// Java servers drop `;name=value` from each segment.
fn without_parameters(path: &[u8]) -> Vec<u8> {
    map_segments(path, |segment| &segment[..memchr::memchr(b';', segment).unwrap_or(segment.len())])
}

/// Some routers trim `/login%20`, and C strings end at `%00`.
fn without_trailing_blanks(path: &[u8]) -> Vec<u8> {
    map_segments(&path[..memchr::memchr(0, path).unwrap_or(path.len())], <[u8]>::trim_ascii_end)
}

fn map_segments(path: &[u8], map: fn(&[u8]) -> &[u8]) -> Vec<u8> {
    path.split(|&byte| byte == b'/').map(map).collect::<Vec<_>>().join(&b'/')
}

fn with_backslashes_as_slashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

fn with_slashes_merged(path: &[u8]) -> Vec<u8> {
    let mut merged = path.to_vec();
    merged.dedup_by(|a, b| *a == b'/' && *b == b'/');
    merged
}

fn with_dots_resolved(path: &[u8]) -> Vec<u8> {
    let mut kept: Vec<&[u8]> = Vec::new();
    for segment in path.split(|&byte| byte == b'/') {
        match segment {
            b"." => {}
            b".." => kept.truncate(kept.len().saturating_sub(1).max(1)),
            _ => kept.push(segment),
        }
    }
    if path.ends_with(b"/.") || path.ends_with(b"/..") {
        kept.push(b"");
    }
    kept.join(&b'/')
}
