//! Writes one short entry of a range with fixed-size stores. Through `Vec` and `memcpy`, piece by piece, it takes over
//! twice as long, and ranges are most of what the port sends.

/// Fits a request id, and most other members.
pub const LONGEST_MEMBER: usize = 48;
/// Whole scores below this are written here. It is above any time in microseconds.
const WHOLE_SCORES: u64 = 10_000_000_000_000_000;
pub const ROOM: usize = 96;

pub struct Pen<'a> {
    room: &'a mut [u8; ROOM],
    pub written: usize,
}

/// The score as an integer, if it is one that a pen can write.
pub fn as_whole(score: f64) -> Option<u64> {
    let whole = score as i64;
    (whole as f64 == score && (whole as u64) < WHOLE_SCORES).then_some(whole as u64)
}

/// The values of the eight digits of a number below 10^8, first digit in the lowest byte. Each step halves every lane.
fn eight_digits(number: u64) -> u64 {
    let fours = (number / 10_000) | ((number % 10_000) << 32);
    let hundreds = ((fours * 10_486) >> 20) & 0x7f_0000_007f;
    let twos = hundreds | ((fours - hundreds * 100) << 16);
    let tens = ((twos * 103) >> 10) & 0xf_000f_000f_000f;
    tens | ((twos - tens * 10) << 8)
}

impl<'a> Pen<'a> {
    pub fn new(room: &'a mut [u8; ROOM]) -> Self {
        Self { room, written: 0 }
    }

    /// Stores all of `bytes`, and keeps the first `length`.
    fn put_start_of<const N: usize>(&mut self, bytes: [u8; N], length: usize) {
        self.room[self.written..self.written + N].copy_from_slice(&bytes);
        self.written += length;
    }

    pub fn put<const N: usize>(&mut self, bytes: [u8; N]) {
        self.put_start_of(bytes, N);
    }

    fn bulk_header(&mut self, length: usize) {
        let (tens, ones) = (b'0' + length as u8 / 10, b'0' + length as u8 % 10);
        if length < 10 { self.put([b'$', ones, b'\r', b'\n']) } else { self.put([b'$', tens, ones, b'\r', b'\n']) }
    }

    /// Copies `N` bytes from each end, which covers any text of `N` to `2 * N` bytes.
    fn ends<const N: usize>(&mut self, text: &[u8]) {
        if let (Some(first), Some(last)) = (text.first_chunk::<N>(), text.last_chunk::<N>()) {
            self.put_start_of(*first, text.len() - N);
            self.put(*last);
        }
    }

    pub fn member(&mut self, member: &[u8]) {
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

    pub fn score(&mut self, whole: u64, is_resp3: bool) {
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
            let mut room = [0; ROOM];
            let mut pen = Pen::new(&mut room);
            pen.put(*b"*2\r\n");
            pen.member(member.as_bytes());
            pen.score(whole, false);
            let (written, digits) = (pen.written, whole.to_string().len());
            let expected = format!("*2\r\n${}\r\n{member}\r\n${digits}\r\n{whole}\r\n", member.len());
            assert_eq!(str::from_utf8(&room[..written]), Ok(&*expected));
        }
    }
}
