//! Limits, such as `100/min`.

use std::fmt;
use std::num::NonZeroU64;
use std::str::FromStr;

use super::{Retention, Window, parse_count};
use crate::zset::{MAX_WEIGHT, Weight};

/// At most a weight of `count` in any window of a length above zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    count: NonZeroU64,
    window: Window,
}

impl Limit {
    pub fn new(count: Weight, window: Window) -> Option<Self> {
        Some(Self { count: NonZeroU64::new(count.min(MAX_WEIGHT))?, window }).filter(|_| !window.longest().is_zero())
    }

    pub fn count(self) -> Weight {
        self.count.get()
    }

    pub fn window(self) -> Window {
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
        let count = text[..at].trim();
        let window = text[at + width..].trim();
        if let Some(rate) = count.strip_suffix(['r', 'R']).filter(|rate| rate.ends_with(|c: char| c.is_ascii_digit())) {
            return Err(format!(
                "{text:?} is nginx's notation, where it spaces requests evenly and `burst` allows a peak. A limit here \
                 counts requests in a window: for `rate` alone write \"{rate}/{unit}\"; for `burst=B` write B requests \
                 per the time that nginx takes to drain them, so rate=10r/s burst=20 is \"20/2s\"",
                unit = window.split_whitespace().next().unwrap_or("s"),
            ));
        }
        let unit = ["requests", "request", "reqs", "req"].into_iter().find(|word| lower[..at].trim().ends_with(word));
        let count = &count[..count.len() - unit.map_or(0, str::len)];
        let count = parse_count(count).map_err(|problem| {
            let is_fraction = count.trim().parse::<f64>().is_ok_and(|count| count.fract() > 0.0);
            let hint = if is_fraction { "; for a fraction, lengthen the window, as in \"1/2s\"" } else { "" };
            format!("the count in {text:?} {problem}{hint}")
        })?;
        let window = window.parse().map_err(|error| format!("the window in {text:?} is wrong: {error}"))?;
        Self::new(count, window).ok_or_else(|| match count {
            0 => format!("{text:?} admits nothing: use `deny = true` to block, or \"unlimited\" for no limit"),
            _ => format!("the window in {text:?} must be longer than zero"),
        })
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.window {
            Window::Sliding(span) if let (1, unit) = span.parts() => write!(f, "{}/{unit}", self.count),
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

    pub fn as_slice(&self) -> &[Limit] {
        &self.0
    }

    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    /// Extends `retention` so that it keeps all that these limits count.
    pub fn retention(&self, retention: Retention) -> Retention {
        self.0.iter().fold(retention, |retention, limit| retention.with(limit.window))
    }

    pub fn smallest_count(&self) -> Option<Weight> {
        self.0.iter().map(|limit| limit.count()).min()
    }

    /// Whether all traffic within these limits is also within `other`.
    pub fn is_within(&self, other: &Self) -> bool {
        other.0.iter().all(|outer| {
            self.0
                .iter()
                .any(|inner| inner.window.needed_to_cover(outer.window).saturating_mul(inner.count()) <= outer.count())
        })
    }

    pub(super) fn map_counts(&self, map: impl Fn(Weight) -> Weight) -> Self {
        Self(self.0.iter().filter_map(|limit| Limit::new(map(limit.count()), limit.window)).collect())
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
