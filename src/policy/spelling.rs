//! The paths that an application might route on, given the one that was sent.

use std::borrow::Cow;

use super::text::escaped_byte;

/// A path may have spellings of this many bytes in all...
const SMALL_TOTAL_BYTES: usize = 16 * 1024;
/// ...or this many spellings, which is more than a path with a twice-encoded URL in it has...
const MOST_SPELLINGS: usize = 24;
/// ...as long as they come to no more than this.
const MOST_TOTAL_BYTES: usize = 512 * 1024;

/// Borrows a path that it does not change, which it finds out quickly.
type Step = fn(&[u8]) -> Cow<'_, [u8]>;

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
        let most = (SMALL_TOTAL_BYTES / path.len()).max(MOST_SPELLINGS).min(MOST_TOTAL_BYTES / path.len());
        let mut all = vec![with_unsendable_bytes_decoded(path).into_owned()];
        for step in STEPS {
            for index in 0..all.len() {
                if let Cow::Owned(changed) = step(&all[index])
                    && !all.contains(&changed)
                {
                    all.push(changed);
                }
                if all.len() > most {
                    return None;
                }
            }
        }
        let usual = with_dots_resolved(&with_slashes_merged(&decoded_within_segments(&without_parameters(&all[0]))))
            .into_owned();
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

/// The path without what a router may take for a format: Rails drops `.json` from `/login.json`,
/// and Spring all of `.a.b`.
pub(super) fn stems(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    let end = path.iter().rposition(|&byte| byte != b'/').map_or(0, |at| at + 1);
    // A dot that starts the segment starts no suffix.
    let start = memchr::memrchr(b'/', &path[..end]).map_or(end, |slash| slash + 2);
    let last_dot = memchr::memrchr(b'.', &path[start..end]);
    let first_dot = memchr::memchr(b'.', &path[start..start + last_dot.unwrap_or(0)]);
    last_dot.into_iter().chain(first_dot).map(move |dot| &path[..start + dot])
}

/// Leaves what would split a segment or be decoded again, so that a segment of the result can still be decoded once.
fn decoded_within_segments(path: &[u8]) -> Cow<'_, [u8]> {
    decode_where(path, |byte| !matches!(byte, b'/' | b'%'))
}

fn decoded(path: &[u8]) -> Cow<'_, [u8]> {
    decode_where(path, |_| true)
}

fn decode_where(path: &[u8], wanted: impl Fn(u8) -> bool) -> Cow<'_, [u8]> {
    let mut out = Vec::new();
    let mut copied = 0;
    for at in memchr::memchr_iter(b'%', path) {
        if let Some(byte) = escaped_byte(&path[at..]).filter(|&byte| wanted(byte)) {
            out.reserve(path.len() - copied);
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
fn without_parameters(path: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr(b';', path).is_none() {
        return Cow::Borrowed(path);
    }
    let mut in_parameters = false;
    let mut kept = path.to_vec();
    kept.retain(|&byte| {
        in_parameters = byte == b';' || (in_parameters && byte != b'/');
        !in_parameters
    });
    Cow::Owned(kept)
}

/// Some routers trim `/login%20`, and C strings end at `%00`.
fn without_trailing_blanks(path: &[u8]) -> Cow<'_, [u8]> {
    if path.iter().min().is_none_or(|&lowest| lowest > b' ') {
        return Cow::Borrowed(path);
    }
    let mut kept = Vec::with_capacity(path.len());
    for segment in path[..memchr::memchr(0, path).unwrap_or(path.len())].split(|&byte| byte == b'/') {
        kept.extend_from_slice(segment.trim_ascii_end());
        kept.push(b'/');
    }
    kept.pop();
    Cow::Owned(kept)
}

fn with_backslashes_as_slashes(path: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memchr(b'\\', path).is_none() {
        return Cow::Borrowed(path);
    }
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

fn with_slashes_merged(path: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memmem::find(path, b"//").is_none() {
        return Cow::Borrowed(path);
    }
    let mut merged = path.to_vec();
    merged.dedup_by(|a, b| *a == b'/' && *b == b'/');
    Cow::Owned(merged)
}

fn with_dots_resolved(path: &[u8]) -> Cow<'_, [u8]> {
    if memchr::memmem::find(path, b"/.").is_none() {
        return Cow::Borrowed(path);
    }
    let mut segments = path.split(|&byte| byte == b'/');
    let mut kept = Vec::with_capacity(path.len());
    kept.extend_from_slice(segments.next().unwrap_or_default());
    for segment in segments {
        match segment {
            b"." => {}
            b".." => kept.truncate(kept.iter().rposition(|&byte| byte == b'/').unwrap_or(kept.len())),
            _ => {
                kept.push(b'/');
                kept.extend_from_slice(segment);
            }
        }
    }
    if path.ends_with(b"/.") || path.ends_with(b"/..") {
        kept.push(b'/');
    }
    Cow::Owned(kept)
}
