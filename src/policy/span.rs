//! A length of time, as people write it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::zset::Millis;

const SECOND: Millis = 1000;
const MINUTE: Millis = 60 * SECOND;
const HOUR: Millis = 60 * MINUTE;
const DAY: Millis = 24 * HOUR;
const LONGEST: Millis = 3650 * DAY;

/// The first spelling of each unit is the one that is printed.
const UNITS: [(Millis, &[&str]); 6] = [
    (7 * DAY, &["w", "wk", "week", "weeks"]),
    (DAY, &["d", "day", "days"]),
    (HOUR, &["h", "hr", "hrs", "hour", "hours"]),
    (MINUTE, &["min", "m", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1, &["ms", "msec", "millis", "millisecond", "milliseconds"]),
];

/// Whole milliseconds, at most ten years.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(Millis);

impl Span {
    pub const ZERO: Self = Self(0);

    pub const fn from_millis(millis: Millis) -> Self {
        Self(if millis > LONGEST { LONGEST } else { millis })
    }

    pub const fn from_secs(seconds: u32) -> Self {
        Self::from_millis(seconds as Millis * SECOND)
    }

    pub fn millis(self) -> Millis {
        self.0
    }

    pub fn duration(self) -> Duration {
        Duration::from_millis(self.0)
    }

    /// A whole number of the largest unit that allows one, up to days.
    pub fn parts(self) -> (u64, &'static str) {
        let unit = UNITS[1..].iter().find(|(millis, _)| self.0 > 0 && self.0.is_multiple_of(*millis));
        unit.map_or((0, "s"), |(millis, names)| (self.0 / millis, names[0]))
    }

    pub fn is_zero(self) -> bool {
        self.0 == 0
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expected =
            || format!("expected a duration such as \"500ms\", \"30s\", \"15min\" or \"1h30min\", found {text:?}");
        let mut rest = text.trim();
        if rest == "0" {
            return Ok(Self::ZERO);
        }
        let mut total = 0.0;
        loop {
            let (number, after) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
            let (unit, after) = split_while(after, char::is_alphabetic);
            let number: f64 = number.parse().map_err(|_| expected())?;
            if unit.is_empty() && after.is_empty() {
                return Err(format!("{text:?} needs a unit, such as \"{number}s\" or \"{number}ms\""));
            }
            total += number * unit_millis(unit)?.ok_or_else(expected)? as f64;
            rest = after;
            if rest.is_empty() {
                break;
            }
        }
        if total > LONGEST as f64 {
            Err(format!("{text:?} is longer than the ten years allowed"))
        } else if (total - total.round()).abs() > 1e-3 {
            Err(format!("{text:?} is not a whole number of milliseconds"))
        } else {
            Ok(Self(total.round() as Millis))
        }
    }
}

fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    let (head, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
    (head, rest.trim_start())
}

fn unit_millis(unit: &str) -> Result<Option<Millis>, String> {
    match unit.to_lowercase().as_str() {
        "m" if unit == "M" => {
            Err("\"M\" could be minutes or months: write \"min\", or \"month\" in a limit, or days such as \"30d\""
                .into())
        }
        "mo" | "month" | "months" | "y" | "yr" | "year" | "years" => {
            Err("months and years vary in length: write days, such as \"30d\"".into())
        }
        unit => Ok(UNITS.iter().find(|(_, names)| names.contains(&unit)).map(|(millis, _)| *millis)),
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (number, unit) = self.parts();
        write!(f, "{number}{unit}")
    }
}
