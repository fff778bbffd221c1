//! Path patterns: `/items/*/lock`, `/tenants/{tenant}/**`.

use std::fmt;
use std::str::FromStr;

use super::glob::{Glob, Reading};
use super::spelling::with_unsendable_bytes_decoded;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Segment {
    Text(Glob),
    Named(Box<str>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PathPattern {
    text: Box<str>,
    pub(super) segments: Vec<Segment>,
    pub(super) ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ending {
    Bare,
    Slash,
    /// The folder itself and all below it.
    Anything,
}

/// The segments after the leading slash. A trailing slash gives a last, empty one.
pub(super) fn segments(path: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    path.split(|&byte| byte == b'/').skip(1)
}

impl PathPattern {
    pub(super) fn fits(&self, path: &[u8], reading: Reading) -> bool {
        let mut rest = segments(path);
        let starts_right = self.segments.iter().all(|pattern| match (pattern, rest.next()) {
            (Segment::Text(glob), Some(segment)) => glob.fits(segment, reading),
            (Segment::Named(_), Some(segment)) => !segment.is_empty(),
            (_, None) => false,
        });
        starts_right
            && match (self.ending, reading) {
                (Ending::Anything, _) => true,
                (_, Reading::Any) => rest.all(<[u8]>::is_empty),
                (Ending::Bare, Reading::All) => rest.next().is_none(),
                (Ending::Slash, Reading::All) => rest.eq([&b""[..]]),
            }
    }

    /// Which segment `{name}` is.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.segments.iter().position(|segment| matches!(segment, Segment::Named(found) if **found == *name))
    }

    /// Whether every path that fits `other` fits this. It may say no when the answer is yes.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let long_enough = match self.ending {
            Ending::Anything => self.segments.len() <= other.segments.len(),
            ending => ending == other.ending && self.segments.len() == other.segments.len(),
        };
        long_enough
            && self.segments.iter().zip(&other.segments).all(|pair| match pair {
                (Segment::Named(_), _) => true,
                (Segment::Text(glob), Segment::Text(inner)) if glob == inner => true,
                (Segment::Text(glob), _) => *glob == Glob::new(b"*"),
            })
    }
}

impl FromStr for PathPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if !text.starts_with('/') {
            return Err(format!("expected a path that starts with \"/\", such as \"/api/**\", found {text:?}"));
        }
        if text.contains(['?', '#']) {
            return Err(format!(
                "{text:?} has a query or a fragment; match a query with `query = {{ name = \"value\" }}`"
            ));
        }
        let (body, ending) = match (text.strip_suffix("/**"), text.strip_suffix('/')) {
            (Some(body), _) => (body, Ending::Anything),
            (_, Some(body)) => (body, Ending::Slash),
            _ => (text, Ending::Bare),
        };
        let mut pattern = Self { text: text.into(), segments: Vec::new(), ending };
        for part in body.split('/').skip(1) {
            let name = part.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
            let problem = match name {
                Some(name) if pattern.position(name).is_some() => Some("a name may be used once".into()),
                Some(name) if !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c)) => None,
                _ if part.contains(['{', '}']) => Some("`{name}` must be a plain name and a whole segment".into()),
                _ if part.contains("**") => Some("`**` may only end a path, as `/**`".into()),
                _ if matches!(part, "" | "." | "..") => Some("write it without `//`, `.` or `..`".into()),
                _ if part.starts_with(".*") || part.ends_with('$') => {
                    Some("this is not a regular expression: `*` is any text in a segment, `/**` all below".into())
                }
                _ => part.strip_prefix(':').map(|name| format!("write `{{{name}}}` for one segment")),
            };
            if let Some(problem) = problem {
                return Err(format!("in the path {text:?}, {problem}"));
            }
            pattern.segments.push(match name {
                Some(name) => Segment::Named(name.into()),
                None => Segment::Text(Glob::new(&with_unsendable_bytes_decoded(part.as_bytes()))),
            });
        }
        Ok(pattern)
    }
}

impl fmt::Display for PathPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
