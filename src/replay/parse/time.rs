//! Timestamps: `17/May/2015:10:05:03 +0000`, RFC 3339, or a Unix time. One without an offset is in UTC.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;

use super::ParseError;
use crate::zset::Millis;

pub(super) const ERROR: ParseError = "has no time that can be read";
const MONTHS: [&[u8; 3]; 12] =
    [b"Jan", b"Feb", b"Mar", b"Apr", b"May", b"Jun", b"Jul", b"Aug", b"Sep", b"Oct", b"Nov", b"Dec"];
/// The years 1973 to 5138, in which seconds, milliseconds and finer units cannot be mistaken for each other.
const PLAUSIBLE: std::ops::Range<f64> = 1e11..1e14;

/// Where the seconds are, in Common Log Format and in RFC 3339.
const COMMON_SECONDS: usize = "17/May/2015:10:05:".len();
const RFC_SECONDS: usize = "2015-05-17T10:05:".len();

/// Remembers the last minute, which most lines repeat.
#[derive(Default)]
pub(super) struct Times {
    before_seconds: Vec<u8>,
    zone: Vec<u8>,
    minute: Millis,
}

impl Times {
    pub fn read(&mut self, text: &[u8]) -> Result<Millis, ParseError> {
        let is_common = text.iter().take(3).any(|&byte| byte == b'/');
        let parse = || if is_common { common(text) } else { other(text) }.ok_or(ERROR);
        let (before, rest) = text.split_at(text.len().min(if is_common { COMMON_SECONDS } else { RFC_SECONDS }));
        let Some((millis, zone)) = seconds(rest).filter(|_| before.ends_with(b":")) else { return parse() };
        if before != self.before_seconds || zone != self.zone {
            self.minute = parse()?.checked_sub(millis).ok_or(ERROR)?;
            before.clone_into(&mut self.before_seconds);
            zone.clone_into(&mut self.zone);
        }
        Ok(self.minute + millis)
    }
}

/// `03` or `03.250999` in milliseconds, and what follows it. A leap second is the one before.
fn seconds(text: &[u8]) -> Option<(Millis, &[u8])> {
    let (whole, rest) = text.split_at_checked(2)?;
    let whole = number::<Millis>(whole).filter(|&whole| whole <= 60)?.min(59) * 1000;
    let Some(rest) = rest.strip_prefix(b".") else { return Some((whole, rest)) };
    let (digits, rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let millis: Millis = digits.iter().zip([100, 10, 1]).map(|(digit, scale)| Millis::from(digit - b'0') * scale).sum();
    Some((whole + millis, rest))
}

pub(super) fn unix(number: f64) -> Option<Millis> {
    let millis =
        [1e3, 1.0, 1e-3, 1e-6].into_iter().map(|scale| number * scale).find(|time| PLAUSIBLE.contains(time))?;
    // A decimal fraction may lie just under the millisecond that it names.
    Some((millis + 1e-3) as Millis)
}

fn other(text: &[u8]) -> Option<Millis> {
    let text = std::str::from_utf8(text).ok()?;
    if text.as_bytes().get(4) != Some(&b'-') {
        return unix(text.parse().ok()?);
    }
    let in_utc = || Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    unix_millis(text.parse().ok().or_else(in_utc)?)
}

fn common(text: &[u8]) -> Option<Millis> {
    let mut parts = text.splitn(7, |byte| matches!(byte, b'/' | b':' | b' '));
    let day = number(parts.next()?)?;
    let month = parts.next()?;
    let month = MONTHS.iter().position(|name| name.eq_ignore_ascii_case(month))? + 1;
    let year = number(parts.next()?)?;
    let hour = number(parts.next()?)?;
    let minute = number(parts.next()?)?;
    let (millis, []) = seconds(parts.next()?)? else { return None };
    let east = match parts.next() {
        None => 0,
        Some(&[sign @ (b'+' | b'-'), a, b, c, d] | &[sign @ (b'+' | b'-'), a, b, b':', c, d]) => {
            (number::<i32>(&[a, b])? * 3600 + number::<i32>(&[c, d])? * 60) * if sign == b'-' { -1 } else { 1 }
        }
        Some(_) => return None,
    };
    let civil = DateTime::new(year, month as i8, day, hour, minute, 0, 0).ok()?;
    Some(unix_millis(Offset::from_seconds(east).ok()?.to_timestamp(civil).ok()?)? + millis)
}

fn number<T: TryFrom<u16>>(digits: &[u8]) -> Option<T> {
    let is_number = (1..=4).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    is_number.then(|| digits.iter().fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0')))?.try_into().ok()
}

fn unix_millis(time: Timestamp) -> Option<Millis> {
    time.as_millisecond().try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_one_instant_reads_the_same() {
        for text in [
            "17/May/2015:10:05:03.250 +0000",
            "17/may/2015:15:35:03.25 +05:30",
            "16/May/2015:23:05:03.250999 -1100",
            "17/May/2015:10:05:03.250",
            "2015-05-17T10:05:03.250Z",
            "2015-05-17T12:05:03.250123456+02:00",
            "2015-05-17 10:05:03.250",
            "1431857103.250",
            "1431857103250",
            "1431857103250400",
        ] {
            assert_eq!(Times::default().read(text.as_bytes()), Ok(1_431_857_103_250), "{text}");
        }
    }

    #[test]
    fn a_remembered_minute_changes_no_result() {
        let mut times = Times::default();
        for rest in ["05:03.25+00:00", "05:59+00:00", "05:60+00:00", "05:03+01:00", "06:03+01:00", "06:61+01:00"] {
            let text = format!("2015-05-17T10:{rest}");
            assert_eq!(times.read(text.as_bytes()).ok(), other(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn an_impossible_or_ambiguous_time_is_an_error() {
        for text in ["", "31/Feb/2015:10:05:03 +0000", "01/02/2015:10:05:03 +0000", "1/May/2015:10:05:03 CET", "12"] {
            assert_eq!(Times::default().read(text.as_bytes()), Err(ERROR), "{text}");
        }
    }
}
