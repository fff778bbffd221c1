//! A policy as it applies to a take, which brings its own `max_wait`. The limiter then needs no rule for takes.

use std::sync::Arc;

use ahash::AHashMap;

use crate::limiter::Rules;
use crate::policy::{Policy, Span, Tier};

/// A worker that works out its wait from a deadline seldom sends the same one twice.
const MOST_VARIANTS: usize = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Purpose {
    Look,
    /// A cost above 1 is often an estimate. Its lease lets it be corrected after it has left its window.
    Spend {
        wait: Span,
        is_weighted: bool,
    },
}

#[derive(Default)]
pub struct Variants {
    rules: Arc<Rules>,
    known: AHashMap<(usize, Purpose), Arc<Policy>>,
}

impl Variants {
    pub fn get(&mut self, rules: &Arc<Rules>, index: usize, purpose: Purpose) -> Arc<Policy> {
        if !Arc::ptr_eq(&self.rules, rules) || self.known.len() >= MOST_VARIANTS {
            *self = Self { rules: rules.clone(), known: AHashMap::new() };
        }
        if let Some(known) = self.known.get(&(index, purpose)) {
            return known.clone();
        }
        let policy = &rules.policies.all()[index];
        let variant = Arc::new(match purpose {
            Purpose::Look => Policy { ban: None, max_wait: Span::ZERO, ..without_conditions(policy) },
            Purpose::Spend { wait, is_weighted } => Policy {
                ban: policy.ban,
                max_wait: wait,
                is_for_take: true,
                awaits_settlement: is_weighted || policy.tracks_flight() || policy.retention().has_calendar(),
                ..Policy::clone(&self.get(rules, index, Purpose::Look))
            },
        });
        self.known.insert((index, purpose), variant.clone());
        variant
    }
}

/// A tier may list a great many clients, and a take's tier is already known.
fn without_conditions(policy: &Policy) -> Policy {
    let tiers = policy.tiers.iter().map(|tier| Tier { limits: tier.limits.clone(), ..Tier::default() }).collect();
    Policy { matchers: Vec::new(), unless: Vec::new(), tiers, ..policy.clone() }
}
