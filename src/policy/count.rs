//! A count, as people write it.

use crate::zset::{MAX_WEIGHT, Weight};

const SCALES: [(&str, u64); 13] = [
    ("", 1),
    ("k", 1000),
    ("m", 1000u64.pow(2)),
    ("g", 1000u64.pow(3)),
    ("t", 1000u64.pow(4)),
    ("kb", 1000),
    ("mb", 1000u64.pow(2)),
    ("gb", 1000u64.pow(3)),
    ("tb", 1000u64.pow(4)),
    ("kib", 1 << 10),
    ("mib", 1 << 20),
    ("gib", 1 << 30),
    ("tib", 1 << 40),
];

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
    let (_, scale) = SCALES.iter().find(|(name, _)| name.eq_ignore_ascii_case(suffix)).ok_or(EXPECTED)?;
    let (whole, fraction) = number.trim_end().split_once('.').unwrap_or((number.trim_end(), ""));
    let groups: Vec<&str> = whole.split([',', '_', ' ', '\u{a0}', '\u{202f}']).collect();
    let is_grouped_by_thousands = !groups[0].is_empty() && groups[1..].iter().all(|group| group.len() == 3);
    // `1,5` and `1.000` mean different things in different countries.
    if !is_grouped_by_thousands || fraction.len() > 2 || (suffix.is_empty() && number.contains('.')) {
        return Err(EXPECTED);
    }
    let digits: u128 = (groups.concat() + fraction).parse().map_err(|_| EXPECTED)?;
    let count = digits.saturating_mul((*scale).into()) / 10u128.pow(fraction.len() as u32);
    count.try_into().ok().filter(|count| *count <= MAX_WEIGHT).ok_or("must be at most 2^53, which is about 9,000T")
}
