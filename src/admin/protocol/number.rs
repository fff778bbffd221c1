//! Doubles as Redis reads and prints them.

use super::parser::integer;

/// A score, weight or timeout: the whole text is a number, and is neither NaN nor beyond a double's range.
pub fn double(text: &[u8]) -> Option<f64> {
    let value = any_double(text)?;
    let mantissa = || text.iter().take_while(|byte| !b"eEpP".contains(byte));
    let overflowed = value.is_infinite() && text.iter().any(u8::is_ascii_digit);
    let underflowed = value == 0.0 && mantissa().any(|byte| byte.is_ascii_hexdigit() && *byte != b'0');
    (!overflowed && !underflowed).then_some(value)
}

/// The end of a score range, which Redis reads as C's `strtod` does: nothing is zero, and too much is infinity.
pub fn bound(text: &[u8]) -> Option<f64> {
    match c_string(text) {
        [] => Some(0.0),
        text => any_double(text.trim_ascii_start()),
    }
}

/// Up to the first zero byte.
fn c_string(text: &[u8]) -> &[u8] {
    &text[..memchr::memchr(0, text).unwrap_or(text.len())]
}

fn any_double(text: &[u8]) -> Option<f64> {
    let text = str::from_utf8(text).ok()?;
    text.parse().ok().or_else(|| hexadecimal(text)).filter(|value: &f64| !value.is_nan())
}

/// Such as `0x1.8p3`.
fn hexadecimal(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let digits = unsigned.strip_prefix('0')?.strip_prefix(['x', 'X'])?;
    let (mantissa, exponent) = digits.split_once(['p', 'P']).unwrap_or((digits, "0"));
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut digits = whole.chars().chain(fraction.chars()).peekable();
    digits.peek()?;
    let size = digits.try_fold(0.0, |sum, digit| Some(sum * 16.0 + f64::from(digit.to_digit(16)?)))?;
    let value = size * (f64::from(exponent.parse::<i32>().ok()?) - 4.0 * fraction.len() as f64).exp2();
    Some(if text.starts_with('-') { -value } else { value })
}

/// Passes `write` the shortest text that reads back as `value`, in Redis's layout.
pub fn with_text<R>(value: f64, write: impl FnOnce(&[u8]) -> R) -> R {
    let whole = value as i64;
    if whole as f64 == value && whole.unsigned_abs() <= 1 << 62 {
        return write(itoa::Buffer::new().format(whole).as_bytes());
    }
    if !value.is_finite() {
        return write(if value.is_nan() { b"nan" } else { &b"-inf"[usize::from(value > 0.0)..] });
    }
    let mut buffer = zmij::Buffer::new();
    let shortest = buffer.format_finite(value).as_bytes();
    if (1e-3..1e4).contains(&value.abs()) { write(shortest) } else { write(&lay_out(shortest)) }
}

type Text = smallvec::SmallVec<[u8; 32]>;

/// Redis writes an exponent when plain digits would end in over seven zeros or have over six decimals.
fn lay_out(shortest: &[u8]) -> Text {
    let sign = &shortest[..usize::from(shortest[0] == b'-')];
    let mut parts = shortest[sign.len()..].split(|byte| *byte == b'e');
    let mantissa = parts.next().unwrap_or_default();
    let exponent = parts.next().and_then(|text| integer(text.strip_prefix(b"+").unwrap_or(text)));
    let point = mantissa.iter().position(|byte| *byte == b'.');
    let decimals = point.map_or(0, |point| mantissa.len() - point - 1) as i64;
    if exponent.is_none() && decimals < 7 && !mantissa.ends_with(b".0") {
        return Text::from_slice(shortest);
    }
    let mut digits: Text = mantissa.iter().copied().filter(|byte| *byte != b'.').skip_while(|b| *b == b'0').collect();
    // The value is `digits` times ten to the power of `scale`.
    let mut scale = exponent.unwrap_or(0) - decimals;
    while digits.last() == Some(&b'0') {
        digits.pop();
        scale += 1;
    }
    let magnitude = scale + digits.len() as i64 - 1;
    let zeros = |count: i64| (0..count).map(|_| b'0');
    if (0..8).contains(&scale) {
        digits.extend(zeros(scale));
    } else if scale < 0 && (scale > -7 || magnitude.abs() < 4) {
        digits.insert_many(0, zeros(-magnitude));
        digits.insert(magnitude.max(0) as usize + 1, b'.');
    } else {
        if digits.len() > 1 {
            digits.insert(1, b'.');
        }
        digits.extend_from_slice(if magnitude < 0 { b"e" } else { b"e+" });
        digits.extend_from_slice(itoa::Buffer::new().format(magnitude).as_bytes());
    }
    digits.insert_from_slice(0, sign);
    digits
}
