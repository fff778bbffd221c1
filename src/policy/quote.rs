//! What the policies that meter tokens have made of one request.

use smallvec::SmallVec;

use super::price::Price;
use super::prompt::Prompt;

#[derive(Debug)]
pub struct Quote {
    pub prompt: Prompt,
    /// By the policy's name.
    pub(super) prices: SmallVec<[(Box<str>, Price); 1]>,
}

impl Quote {
    pub fn price_in(&self, policy: &str) -> Option<Price> {
        self.prices.iter().find(|(name, _)| **name == *policy).map(|(_, price)| *price)
    }
}
