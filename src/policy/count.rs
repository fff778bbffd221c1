//! A count, as people write it.

use crate::zset::{MAX_WEIGHT, Weight};

/// What `k`, `MB`, `Gi` or `TiB` multiplies by.
fn scale_of(suffix: &str) -> Option<u64> {
    let suffix = suffix.to_ascii_lowercase();
    let (prefix, rest) = suffix.split_at_checked(suffix.len().min(1))?;
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)? as u32;
    match rest {
        "" | "b" => Some(1000u64.pow(power)),
        "i" | "ib" => Some(1024u64.pow(power)),
        _ => None,
    }
}

/// Accepts `10000`, `10_000`, `10,000`, `10k`, `2.5M` and `10GiB`. The error finishes a sentence about the count.
pub fn parse_count(text: &str) -> Result<Weight, &'static str> {
    const EXPECTED: &str = "must be a whole number, such as 1000000, 10k, 2.5M or 10GB";
    let text = text.trim();
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    if suffix.eq_ignore_ascii_case("b") {
        return Err("could be bytes or billions: write the plain number, or G for a billion");
    }
    if suffix.ends_with('b') && suffix.starts_with(char::is_uppercase) {
        return Err("looks like bits, and sizes are in bytes: write a capital B, as in 10MB");
    }
    let scale = scale_of(suffix).ok_or(EXPECTED)?;
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let groups: Vec<&str> = whole.split([',', '_', ' ', '\u{a0}', '\u{202f}']).collect();
    let is_grouped_by_thousands = !groups[0].is_empty() && groups[1..].iter().all(|group| group.len() == 3);
    // `1,5` and `1.000` mean different things in different countries.
    if !is_grouped_by_thousands || fraction.len() > 2 || (suffix.is_empty() && number.contains('.')) {
        return Err(EXPECTED);
    }
    let digits: u128 = (groups.concat() + fraction).parse().map_err(|_| EXPECTED)?;
    let count = digits.saturating_mul(scale.into()) / 10u128.pow(fraction.len() as u32);
    count.try_into().ok().filter(|count| *count <= MAX_WEIGHT).ok_or("must be at most 2^53, which is about 9,000T")
}
