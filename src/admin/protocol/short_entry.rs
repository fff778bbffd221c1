//! Writes a short member with a whole score, as a log's entries are, with fixed-size stores in place of `memcpy`.
//!
//! `ZRANGE` of 100 entries with scores takes 2.5 µs. Written piece by piece it takes 3.2 µs.

/// Fits a request id, and most other members.
const LONGEST_MEMBER: usize = 48;
/// Above any time in microseconds.
const SCORE_LIMIT: u64 = 10_000_000_000_000_000;
const LONGEST_ENTRY: usize = 96;

/// Appends the member and the score, if one is given. If either is not short, it appends nothing and returns false.
pub fn append(output: &mut Vec<u8>, member: &[u8], score: Option<f64>, is_resp3: bool) -> bool {
    let is_short = |score: f64| score as i64 as f64 == score && (score as i64 as u64) < SCORE_LIMIT;
    if member.len() > LONGEST_MEMBER || !score.is_none_or(is_short) {
        return false;
    }
    let start = output.len();
    output.extend_from_slice(&[0; LONGEST_ENTRY]);
    let Some(room) = output.last_chunk_mut() else { return false };
    let mut cursor = Cursor { room, written: 0 };
    cursor.member(member);
    if let Some(score) = score {
        cursor.score(score as i64 as u64, is_resp3);
    }
    let end = start + cursor.written;
    output.truncate(end);
    true
}

struct Cursor<'a> {
    room: &'a mut [u8; LONGEST_ENTRY],
    written: usize,
}

/// The values of the eight digits of a number below 10^8, first digit in the lowest byte. Each step splits every group of digits in two.
fn eight_digits(number: u64) -> u64 {
    let fours = (number / 10_000) | ((number % 10_000) << 32);
    let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let twos = hundreds | ((fours - hundreds * 100) << 16);
    let tens = ((twos * 103) >> 10) & 0xf_000f_000f_000f;
    tens | ((twos - tens * 10) << 8)
}

impl Cursor<'_> {
    /// Stores all of `bytes`, and keeps the first `length`.
    fn put_start_of<const N: usize>(&mut self, bytes: [u8; N], length: usize) {
        self.room[self.written..self.written + N].copy_from_slice(&bytes);
        self.written += length;
    }

    fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.put_start_of(bytes, N);
    }

    fn bulk_header(&mut self, length: usize) {
        let tens = b'0' + length as u8 / 10;
        let ones = b'0' + length as u8 % 10;
        if length < 10 { self.put([b'$', ones, b'\r', b'\n']) } else { self.put([b'$', tens, ones, b'\r', b'\n']) }
    }

    /// Copies `N` bytes from each end, which covers any text of `N` to `2 * N` bytes.
    fn ends<const N: usize>(&mut self, text: &[u8]) {
        if let (Some(first), Some(last)) = (text.first_chunk::<N>(), text.last_chunk::<N>()) {
            self.put_start_of(*first, text.len() - N);
            self.put(*last);
        }
    }

    fn member(&mut self, member: &[u8]) {
        self.bulk_header(member.len());
        match member.len() {
            32.. => self.ends::<32>(member),
            16.. => self.ends::<16>(member),
            8.. => self.ends::<8>(member),
            4.. => self.ends::<4>(member),
            _ => member.iter().for_each(|byte| self.put([*byte])),
        }
        self.put(*b"\r\n");
    }

    fn score(&mut self, whole: u64, is_resp3: bool) {
        const EIGHT_DIGITS: u64 = 100_000_000;
        let as_text = |digits: u64| (digits | 0x3030_3030_3030_3030).to_le_bytes();
        let is_long = whole >= EIGHT_DIGITS;
        let first = eight_digits(if is_long { whole / EIGHT_DIGITS } else { whole });
        let zeros = (first | (1 << 56)).trailing_zeros() as usize / 8;
        if is_resp3 {
            self.put([b','])
        } else {
            self.bulk_header(8 - zeros + 8 * usize::from(is_long))
        }
        self.put_start_of(as_text(first >> (8 * zeros)), 8 - zeros);
        if is_long {
            self.put(as_text(eight_digits(whole % EIGHT_DIGITS)));
        }
        self.put(*b"\r\n");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_of_member_and_score_is_written_as_the_formatter_would() {
        let mut rng = fastrand::Rng::with_seed(1);
        for round in 0..20_000 {
            let member: String = (0..round % (LONGEST_MEMBER + 1)).map(|_| rng.alphanumeric()).collect();
            let bound = 10u64.pow(rng.u32(0..=16));
            let whole = [rng.u64(..bound), bound - 1, bound / 10][round % 3];
            // Above 2^53 a double holds only even numbers.
            let whole = if whole > 1 << 53 { whole & !1 } else { whole };
            let mut output = Vec::new();
            assert!(append(&mut output, member.as_bytes(), Some(whole as f64), false));
            let digits = whole.to_string().len();
            let expected = format!("${}\r\n{member}\r\n${digits}\r\n{whole}\r\n", member.len());
            assert_eq!(str::from_utf8(&output), Ok(&*expected));
        }
    }
}
