//! What each kind of token costs.

use crate::usage::Tokens;
use crate::zset::{MAX_WEIGHT, Weight};

/// Rates are whole numbers of billionths. In floating point, 30 tokens at 0.1 would round up to 4.
const SCALE: u64 = 1_000_000_000;

/// The cost of one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(u64);

impl Rate {
    pub const ONE: Self = Self(SCALE);

    /// `None` unless it is 0, or from a billionth to a billion.
    pub fn new(rate: f64) -> Option<Self> {
        (rate == 0.0 || (1e-9..=1e9).contains(&rate)).then(|| Self((rate * SCALE as f64).round() as u64))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Price {
    pub input: Rate,
    pub cached_input: Rate,
    pub cache_write: Rate,
    pub output: Rate,
}

impl Price {
    /// Every token costs 1.
    pub const FLAT: Self =
        Self { input: Rate::ONE, cached_input: Rate::ONE, cache_write: Rate::ONE, output: Rate::ONE };

    /// Rounded up.
    pub fn of(self, tokens: Tokens) -> Weight {
        let counts = [tokens.input, tokens.cached_input, tokens.cache_write, tokens.output];
        let costs =
            self.rates().into_iter().zip(counts).map(|(Rate(rate), count)| u128::from(rate) * u128::from(count));
        costs.sum::<u128>().div_ceil(SCALE.into()).min(MAX_WEIGHT.into()) as Weight
    }

    /// The higher rate for each kind of token.
    pub(super) fn max(self, other: Self) -> Self {
        Self {
            input: self.input.max(other.input),
            cached_input: self.cached_input.max(other.cached_input),
            cache_write: self.cache_write.max(other.cache_write),
            output: self.output.max(other.output),
        }
    }

    fn rates(self) -> [Rate; 4] {
        [self.input, self.cached_input, self.cache_write, self.output]
    }
}
