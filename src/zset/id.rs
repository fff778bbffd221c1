//! The id of a log entry: a UUIDv7, which carries its own millisecond.

use std::fmt;

use uuid::Uuid;

/// Unix time in milliseconds.
pub type Millis = u64;

const LOW_BITS: u32 = 62;
const LOW_MASK: u128 = (1 << LOW_BITS) - 1;
const HIGH_MASK: u128 = 0xfff;
const MARKER_MASK: u128 = (0xf << 76) | (0b11 << 62);
const MARKERS: u128 = (7 << 76) | (0b10 << 62);
/// The first free hex digit. It is below 8 in a request's id, and from 8 to b in a take's.
const FIRST_DIGIT: u32 = 72;

/// A UUIDv7. Numeric order equals the order of (millisecond, canonical text), which is a sorted set's order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EntryId(u128);

impl EntryId {
    /// The last millisecond that an id can hold, in the year 10889.
    pub const MAX_MILLIS: Millis = (1 << 48) - 1;
    pub const TEXT_LEN: usize = 36;

    /// The id at `millis` whose 74 free bits are the low bits of `sequence`.
    pub fn new(millis: Millis, sequence: u128) -> Self {
        let high = (sequence >> LOW_BITS) & HIGH_MASK;
        Self((u128::from(millis.min(Self::MAX_MILLIS)) << 80) | MARKERS | (high << 64) | (sequence & LOW_MASK))
    }

    pub fn from_bits(bits: u128) -> Option<Self> {
        (bits & MARKER_MASK == MARKERS).then_some(Self(bits))
    }

    /// Accepts only the canonical spelling, lower case with hyphens: any other is a different member.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.len() != Self::TEXT_LEN || text.iter().any(u8::is_ascii_uppercase) {
            return None;
        }
        Self::from_bits(Uuid::try_parse_ascii(text).ok()?.as_u128())
    }

    pub fn bits(self) -> u128 {
        self.0
    }

    pub fn millis(self) -> Millis {
        (self.0 >> 80) as Millis
    }

    pub fn sequence(self) -> u128 {
        (((self.0 >> 64) & HIGH_MASK) << LOW_BITS) | (self.0 & LOW_MASK)
    }

    /// The id with the same free bits at another millisecond.
    pub fn at(self, millis: Millis) -> Self {
        Self::new(millis, self.sequence())
    }

    /// The id of an entry that stands for this one and older ones. It must differ, or settling this one would reach them all.
    pub fn merged(self) -> Self {
        self.with_first_digit(0xf)
    }

    /// The id of a settled take's entry. It must differ, or the take could be settled again.
    pub fn settled(self) -> Self {
        self.with_first_digit(0xe)
    }

    /// The id of a take, whose last 72 free bits are those of `sequence`.
    pub fn of_take(millis: Millis, sequence: u128) -> Self {
        Self::new(millis, (0b10 << 72) | (sequence & ((1 << 72) - 1)))
    }

    /// Whether it is that of a take which is neither settled nor merged.
    pub fn is_take(self) -> bool {
        (8..0xc).contains(&((self.0 >> FIRST_DIGIT) & 0xf))
    }

    fn with_first_digit(self, digit: u128) -> Self {
        Self((self.0 & !(0xf << FIRST_DIGIT)) | (digit << FIRST_DIGIT))
    }

    pub(super) fn words(self) -> [u64; 2] {
        [self.0 as u64, (self.0 >> 64) as u64]
    }

    /// The reverse of [`Self::words`].
    pub(super) fn from_words([low, high]: [u64; 2]) -> Self {
        Self(u128::from(high) << 64 | u128::from(low))
    }

    pub fn text(self) -> [u8; Self::TEXT_LEN] {
        let mut text = [0; Self::TEXT_LEN];
        Uuid::from_u128(self.0).hyphenated().encode_lower(&mut text);
        text
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Uuid::from_u128(self.0).fmt(f)
    }
}

impl fmt::Debug for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
