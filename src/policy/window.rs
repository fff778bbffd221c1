//! The time that a limit counts over: a sliding window, or a period of the calendar.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use jiff::civil::Date;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::Span;
use crate::zset::Millis;

const HOUR: u32 = 3600;
const DAY: u32 = 24 * HOUR;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Period {
    Day,
    /// From Monday.
    Week,
    Month,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Sliding(Span),
    Calendar(Period),
}

/// Finds periods on the limiter's clock, which the wall clock may have stepped away from.
#[derive(Clone, Copy)]
pub struct Calendar<'a> {
    pub time_zone: &'a TimeZone,
    /// The wall clock less the limiter's, in milliseconds.
    pub offset: i64,
}

impl Calendar<'_> {
    /// The period that holds `time`.
    pub fn period_at(self, period: Period, time: Millis) -> Range<Millis> {
        self.try_period_at(period, time).unwrap_or(time..time + 1)
    }

    /// The days from 1970-01-01 to the day that holds `time`.
    pub fn day_number(self, time: Millis) -> i64 {
        let date = self.date_at(self.period_at(Period::Day, time).end - 1).unwrap_or(Date::MAX);
        date.duration_since(jiff::civil::date(1970, 1, 1)).as_hours() / 24
    }

    /// `None` beyond the year 9999.
    fn try_period_at(self, period: Period, time: Millis) -> Option<Range<Millis>> {
        let days = |count: i8| SignedDuration::from_hours(24 * i64::from(count));
        let date = self.date_at(time)?;
        let first = match period {
            Period::Day => date,
            Period::Week => date.checked_sub(days(date.weekday().to_monday_zero_offset())).ok()?,
            Period::Month => date.first_of_month(),
        };
        let length = match period {
            Period::Day => 1,
            Period::Week => 7,
            Period::Month => date.days_in_month(),
        };
        let end = self.start_of(first.checked_add(days(length)).ok()?)?;
        // Where clocks go back across midnight, the old date returns after the new one has begun.
        if end <= time {
            return self.try_period_at(period, time + Millis::from(3 * HOUR) * 1000);
        }
        Some(self.start_of(first)?..end)
    }

    fn date_at(self, time: Millis) -> Option<Date> {
        Some(self.time_zone.to_datetime(Timestamp::from_millisecond(time as i64 + self.offset).ok()?).date())
    }

    fn start_of(self, date: Date) -> Option<Millis> {
        Some((self.time_zone.to_timestamp(date.into()).ok()?.as_millisecond() - self.offset).max(0) as Millis)
    }
}

impl Period {
    pub const ALL: [Self; 3] = [Self::Day, Self::Week, Self::Month];

    pub fn name(self) -> &'static str {
        match self {
            Self::Day => "calendar day",
            Self::Week => "calendar week",
            Self::Month => "month",
        }
    }

    /// The least and the most days in it.
    fn days(self) -> (u32, u32) {
        match self {
            Self::Day => (1, 1),
            Self::Week => (7, 7),
            Self::Month => (28, 31),
        }
    }
}

impl Window {
    /// Entries up to this time are outside the window at `time`.
    pub fn start(self, time: Millis, calendar: Calendar<'_>) -> i64 {
        match self {
            Self::Sliding(span) => time as i64 - span.millis() as i64,
            Self::Calendar(period) => calendar.period_at(period, time).start as i64 - 1,
        }
    }

    /// When an entry of this time leaves the window.
    pub fn end(self, entry: Millis, calendar: Calendar<'_>) -> Millis {
        match self {
            Self::Sliding(span) => entry + span.millis(),
            Self::Calendar(period) => calendar.period_at(period, entry).end,
        }
    }

    /// Its length at `time`, in milliseconds.
    pub fn length_at(self, time: Millis, calendar: Calendar<'_>) -> Millis {
        match self {
            Self::Sliding(span) => span.millis(),
            Self::Calendar(period) => {
                let period = calendar.period_at(period, time);
                period.end - period.start
            }
        }
    }

    /// The longest that it can be. Daylight saving can add an hour to a period.
    pub fn longest(self) -> Span {
        match self {
            Self::Sliding(span) => span,
            Self::Calendar(period) => Span::from_secs(period.days().1 * DAY + HOUR),
        }
    }

    /// How many of these windows it can take to cover one of `other`.
    pub fn needed_to_cover(self, other: Self) -> u64 {
        match self {
            _ if self == other => 1,
            Self::Sliding(span) => other.longest().millis().div_ceil(span.millis()),
            Self::Calendar(period) => {
                other.longest().millis().div_ceil(Span::from_secs(period.days().0 * DAY - HOUR).millis()) + 1
            }
        }
    }
}

/// From the shortest to the longest.
impl Ord for Window {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        let key = |window: &Self| (window.longest(), matches!(window, Self::Calendar(_)));
        key(self).cmp(&key(other))
    }
}

impl PartialOrd for Window {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

/// What follows the slash of a limit: `min`, `10s`, `month`, `calendar day`.
impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let words: Vec<&str> = lower
            .split(|c: char| c.is_whitespace() || matches!(c, '-' | '_'))
            .filter(|word| !word.is_empty())
            .collect();
        match words[..] {
            ["calendar", "day"] => Ok(Self::Calendar(Period::Day)),
            ["calendar", "week"] => Ok(Self::Calendar(Period::Week)),
            ["month" | "mo" | "1month"] | ["calendar" | "1", "month"] => Ok(Self::Calendar(Period::Month)),
            ["calendar", ..] => Err("the calendar has \"calendar day\", \"calendar week\" and \"month\"".into()),
            _ if text.starts_with(char::is_alphabetic) => format!("1{text}").parse().map(Self::Sliding),
            _ => text.parse().map(Self::Sliding),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sliding(span) => span.fmt(f),
            Self::Calendar(period) => f.write_str(period.name()),
        }
    }
}

/// How long a log's entries are kept: for as long as any of some windows counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retention {
    /// The longest sliding window. Older entries count only for the calendar.
    pub sliding: Span,
    periods: [bool; Period::ALL.len()],
}

impl Retention {
    pub fn with(mut self, window: Window) -> Self {
        match window {
            Window::Sliding(span) => self.sliding = self.sliding.max(span),
            Window::Calendar(period) => self.periods[period as usize] = true,
        }
        self
    }

    pub fn has_calendar(self) -> bool {
        self.periods != [false; Period::ALL.len()]
    }

    pub fn is_none(self) -> bool {
        self == Self::default()
    }

    /// Whether it keeps all that `other` does.
    pub fn covers(self, other: Self) -> bool {
        other.windows().fold(self, Self::with) == self
    }

    pub fn windows(self) -> impl Iterator<Item = Window> {
        [Window::Sliding(self.sliding)].into_iter().chain(self.calendar_windows())
    }

    fn calendar_windows(self) -> impl Iterator<Item = Window> {
        Period::ALL.into_iter().filter(move |period| self.periods[*period as usize]).map(Window::Calendar)
    }

    /// Entries up to this time count for nothing at `time`.
    pub fn start(self, time: Millis, calendar: Calendar<'_>) -> i64 {
        let sliding = Window::Sliding(self.sliding).start(time, calendar);
        self.calendar_windows().fold(sliding, |earliest, window| earliest.min(window.start(time, calendar)))
    }

    /// When an entry of this time stops counting.
    pub fn end(self, entry: Millis, calendar: Calendar<'_>) -> Millis {
        let sliding = Window::Sliding(self.sliding).end(entry, calendar);
        self.calendar_windows().fold(sliding, |latest, window| latest.max(window.end(entry, calendar)))
    }
}
