//! Where a policy learns what a request really cost.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::Arc;

use http::HeaderName;

use super::Matcher;
use super::glob::Reading;
use super::matcher::first_fit;
use super::price::Price;
use super::request::Facts;
use crate::usage::Paths;

/// `per` is how many reported units make a cost of 1.
#[derive(Clone, Debug)]
pub enum ActualCost {
    /// A header or trailer of the response.
    Header { header: HeaderName, per: NonZeroU32 },
    /// A number in the response's body.
    Json { pointer: String, paths: Arc<Paths>, per: NonZeroU32 },
    /// The bytes of the response's body that were passed on.
    Bytes { per: NonZeroU32 },
    /// The tokens that a language model reports, at the first price that fits, or else at 1 each.
    Tokens(Vec<PriceRule>),
}

#[derive(Clone, Debug)]
pub struct PriceRule {
    pub matchers: Vec<Matcher>,
    pub price: Price,
}

impl ActualCost {
    pub fn needs_response_body(&self) -> bool {
        !matches!(self, Self::Header { .. })
    }

    /// Whether the response's body reports it.
    pub fn is_in_reply(&self) -> bool {
        matches!(self, Self::Json { .. } | Self::Tokens(_))
    }
}

pub(super) fn price_of(rules: &[PriceRule], facts: &Facts<'_>) -> Price {
    // From the last rule up. Where the upstream may read the request either way, each token costs the higher rate.
    rules.iter().rev().fold(Price::FLAT, |otherwise, rule| {
        let fits = |reading| first_fit(&rule.matchers, facts, reading).is_some();
        match fits(Reading::Any) {
            false => otherwise,
            true if fits(Reading::All) => rule.price,
            true => rule.price.max(otherwise),
        }
    })
}

impl fmt::Display for ActualCost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Header { header, per } => write!(f, "{header} / {per}"),
            Self::Json { pointer, per, .. } => write!(f, "json:{} / {per}", pointer.escape_debug()),
            Self::Bytes { per } => write!(f, "bytes / {per}"),
            Self::Tokens(_) => f.write_str("tokens"),
        }
    }
}
