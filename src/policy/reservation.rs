//! What a request reserves under a policy that meters tokens.

use super::actual_cost::{PriceRule, price_of};
use super::glob::Reading;
use super::problem::Problem;
use super::prompt::{Prompt, runs_no_model};
use super::quote::Quote;
use super::request::Facts;
use super::rule::Policy;
use crate::zset::Weight;

/// The policy's `cost` if one fits, or else the price of an estimate. It notes the price in the request's quote.
pub(super) fn reserve(policy: &Policy, rules: &[PriceRule], tier: u16, facts: &Facts<'_>) -> Result<Weight, Problem> {
    let mut quote = facts.quote.borrow_mut();
    let quote = match &mut *quote {
        Some(quote) => quote,
        None => quote.insert(Box::new(Quote { prompt: read_prompt(facts)?, prices: Default::default() })),
    };
    let price = price_of(rules, facts);
    if quote.price_in(&policy.name).is_none() {
        quote.prices.push((policy.name.as_str().into(), price));
    }
    let estimate = quote.prompt.estimate.map_or(0, |tokens| price.of(tokens));
    // More than a limit could never be admitted.
    let smallest = policy.limits_of(tier).smallest_count().unwrap_or(Weight::MAX);
    Ok(policy.cost_or(estimate.min(smallest), facts))
}

fn read_prompt(facts: &Facts<'_>) -> Result<Prompt, Problem> {
    if Reading::All.holds(facts.paths(Reading::All), |path| runs_no_model(facts.request.method, path)) {
        return Ok(Prompt { runs_no_model: true, ..Prompt::default() });
    }
    match facts.content() {
        Ok(content) => Prompt::read(|reading| facts.paths(reading), content),
        Err(Problem::BodyUnread) => {
            facts.leave_undecided();
            Ok(Prompt::unread())
        }
        Err(problem) => Err(problem),
    }
}
