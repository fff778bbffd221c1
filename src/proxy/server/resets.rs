//! Finding the HTTP/2 requests that could not be parsed.
//!
//! hyper resets such a stream and tells nobody, so the only sign is the RST_STREAM frame among those that it writes.

const HEADER: usize = 9;
const RST_STREAM: u8 = 3;
const PROTOCOL_ERROR: [u8; 4] = [0, 0, 0, 1];

/// Follows the frames that a server writes, in parts that may end anywhere.
#[derive(Default)]
pub(super) struct Resets {
    /// The frame's header, and an RST_STREAM's error code.
    start: [u8; HEADER + PROTOCOL_ERROR.len()],
    /// How many bytes of the frame have passed.
    passed: usize,
}

impl Resets {
    /// How many resets for a protocol error end in these bytes.
    pub fn count(&mut self, mut bytes: &[u8]) -> u64 {
        let mut found = 0;
        while !bytes.is_empty() {
            let (part, rest) = bytes.split_at(bytes.len().min(self.known_length() - self.passed));
            self.start.iter_mut().skip(self.passed).zip(part).for_each(|(kept, byte)| *kept = *byte);
            self.passed += part.len();
            bytes = rest;
            if self.passed == self.known_length() {
                found += u64::from(self.start[3] == RST_STREAM && self.start[HEADER..] == PROTOCOL_ERROR);
                self.passed = 0;
            }
        }
        found
    }

    /// The frame's length, or only its header's until that has passed.
    fn known_length(&self) -> usize {
        let [high, middle, low, ..] = self.start;
        if self.passed < HEADER { HEADER } else { HEADER + u32::from_be_bytes([0, high, middle, low]) as usize }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_protocol_errors_count_wherever_the_writes_end() {
        let frame = |kind: u8, payload: &[u8]| [&[0, 0, payload.len() as u8, kind, 0, 0, 0, 0, 1], payload].concat();
        let reset = frame(RST_STREAM, &PROTOCOL_ERROR);
        let cancel = frame(RST_STREAM, &[0, 0, 0, 8]);
        let written = [frame(4, &[]), reset.clone(), frame(4, &[]), frame(0, &reset), cancel, reset].concat();
        for size in 1..=written.len() {
            let mut resets = Resets::default();
            assert_eq!(written.chunks(size).map(|part| resets.count(part)).sum::<u64>(), 2, "parts of {size}");
        }
    }
}
