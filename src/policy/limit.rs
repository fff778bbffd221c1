//! Limits, such as `100/min`.

use std::fmt;
use std::num::NonZeroU32;
use std::str::FromStr;

use super::Span;

/// At most `count` entries in any window of a length above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    count: NonZeroU32,
    window: Span,
}

impl Limit {
    pub fn new(count: u32, window: Span) -> Option<Self> {
        Some(Self { count: NonZeroU32::new(count)?, window }).filter(|_| !window.is_zero())
    }

    #[inline]
    pub fn count(self) -> u32 {
        self.count.get()
    }

    #[inline]
    pub fn window(self) -> Span {
        self.window
    }
}

impl FromStr for Limit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected =
            || format!("expected a limit such as \"100/min\", \"5/10s\" or \"100 per minute\", found {text:?}");
        let lower = text.to_ascii_lowercase();
        let (at, width) =
            lower.find('/').map(|at| (at, 1)).or(lower.find("per").map(|at| (at, 3))).ok_or_else(expected)?;
        let (count, window) = (lower[..at].trim(), text[at + width..].trim());
        if let Some(rate) = count.strip_suffix('r').filter(|rate| rate.ends_with(|c: char| c.is_ascii_digit())) {
            return Err(format!(
                "{text:?} is nginx's notation, where it spaces requests evenly and `burst` allows a peak. A limit here \
                 counts requests in a window: for `rate` alone write \"{rate}/{unit}\"; for `burst=B` write B requests \
                 per the time that nginx takes to drain them, so rate=10r/s burst=20 is \"20/2s\"",
                unit = window.split_whitespace().next().unwrap_or("s"),
            ));
        }
        let count =
            ["requests", "request", "reqs", "req"].iter().find_map(|word| count.strip_suffix(word)).unwrap_or(count);
        let count = parse_count(count.trim()).ok_or_else(|| {
            format!("the count in {text:?} must be a whole number, such as 1000000 or 10k; for a fraction, lengthen the window, as in \"1/2s\"")
        })?;
        let window = if window.starts_with(char::is_alphabetic) { format!("1{window}") } else { window.into() };
        let window: Span = window.parse().map_err(|error| format!("the window in {text:?} is wrong: {error}"))?;
        Self::new(count, window).ok_or_else(|| match count {
            0 => format!("{text:?} admits nothing: use `deny = true` to block, or \"unlimited\" for no limit"),
            _ => format!("the window in {text:?} must be longer than zero"),
        })
    }
}

/// Accepts `10000`, `10_000`, `10,000` and `10k`. `1,5` and `1.000` mean different things in different countries.
fn parse_count(text: &str) -> Option<u32> {
    let (digits, scale) = text.strip_suffix('k').map_or((text, 1), |digits| (digits, 1000));
    let groups: Vec<&str> = digits.split([',', '_', ' ', '\u{a0}', '\u{202f}']).collect();
    let grouped_by_thousands = !groups[0].is_empty() && groups[1..].iter().all(|group| group.len() == 3);
    groups.concat().parse::<u32>().ok().filter(|_| grouped_by_thousands)?.checked_mul(scale)
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.window.parts() {
            (1, unit) => write!(f, "{}/{unit}", self.count),
            _ => write!(f, "{}/{}", self.count, self.window),
        }
    }
}

/// Limits that must all hold, from the shortest window to the longest. None means unlimited.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Limits(Box<[Limit]>);

impl Limits {
    pub fn new(mut limits: Vec<Limit>) -> Result<Self, String> {
        limits.sort_by_key(|limit| limit.window);
        limits.dedup();
        match limits.windows(2).find(|pair| pair[0].window == pair[1].window) {
            Some(pair) => Err(format!("\"{}\" and \"{}\" have the same window: keep one", pair[0], pair[1])),
            None => Ok(Self(limits.into())),
        }
    }

    #[inline]
    pub fn as_slice(&self) -> &[Limit] {
        &self.0
    }

    #[inline]
    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn longest_window(&self) -> Span {
        self.0.last().map_or(Span::ZERO, |limit| limit.window)
    }

    pub fn smallest_count(&self) -> Option<u32> {
        self.0.iter().map(|limit| limit.count()).min()
    }

    /// Whether all traffic within these limits is also within `other`.
    pub fn is_within(&self, other: &Self) -> bool {
        other.0.iter().all(|outer| {
            self.0.iter().any(|inner| {
                let windows = outer.window.millis().div_ceil(inner.window.millis());
                windows.saturating_mul(inner.count().into()) <= outer.count().into()
            })
        })
    }

    pub(super) fn map_counts(&self, map: impl Fn(NonZeroU32) -> NonZeroU32) -> Self {
        Self(self.0.iter().map(|limit| Limit { count: map(limit.count), ..*limit }).collect())
    }
}

/// `unlimited`, or limits separated by commas.
impl FromStr for Limits {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("unlimited") {
            return Ok(Self::default());
        }
        // A comma after a digit groups thousands.
        let mut after_digit = false;
        let parts = text.split(|c: char| {
            let separates = matches!(c, ',' | ';') && !after_digit;
            after_digit = c.is_ascii_digit();
            separates
        });
        Self::new(parts.map(|part| part.trim().parse()).collect::<Result<_, _>>()?)
    }
}

impl fmt::Display for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self.0.iter().map(Limit::to_string).collect();
        if parts.is_empty() { f.write_str("unlimited") } else { f.write_str(&parts.join(", ")) }
    }
}
