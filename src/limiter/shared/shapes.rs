//! The shapes of recent decisions. Writing one anew for each request costs 3% of its CPU.

use std::sync::Arc;

use smallvec::SmallVec;

use super::op::Shape;
use crate::limiter::Intent;
use crate::policy::{Charge, OWN_TIER, Policy};

const MOST_SHAPES: usize = 16;

struct Known {
    /// Held, so that no other policy can come to have its address.
    tiers: SmallVec<[(Arc<Policy>, u16); 2]>,
    intent: Intent,
    is_whole: bool,
    shape: Shape,
}

#[derive(Default)]
pub(super) struct ShapeCache(Vec<Known>);

impl ShapeCache {
    /// As [`Shape::of_decision`].
    pub fn get(&mut self, intent: Intent, charges: &[&Charge<'_>], is_whole: bool) -> Shape {
        let fits = |known: &&Known| {
            let tiers = known.tiers.iter().map(|(policy, tier)| (Arc::as_ptr(policy), *tier));
            (known.intent, known.is_whole) == (intent, is_whole)
                && tiers.eq(charges.iter().map(|charge| (Arc::as_ptr(charge.policy), charge.tier)))
        };
        if let Some(known) = self.0.iter().find(fits) {
            return known.shape.clone();
        }
        let shape = Shape::of_decision(intent, charges, is_whole);
        // Such a policy is made for one call.
        if charges.iter().any(|charge| charge.tier == OWN_TIER) {
            return shape;
        }
        let tiers = charges.iter().map(|charge| (charge.policy.clone(), charge.tier)).collect();
        self.0.truncate(MOST_SHAPES - 1);
        self.0.insert(0, Known { tiers, intent, is_whole, shape: shape.clone() });
        shape
    }
}
