//! Spending and giving back for callers that keep no id, and so cannot settle.

use super::{Decision, Hold, Limiter, Settlement, Verdict};
use crate::policy::Charge;

impl Limiter {
    /// Records the charges that `verdict` left out, under policies with `overdraw`. Says whether there were any.
    pub fn overdraw(&self, charges: &[Charge<'_>], verdict: &Verdict) -> bool {
        if !matches!(verdict.decision, Decision::Admitted | Decision::Refused { .. }) {
            return false;
        }
        let mut has_spent = false;
        for (charge, result) in charges.iter().zip(&verdict.results) {
            let spent = result.weight(charge);
            if !charge.policy.overdraw || result.recorded || spent == 0 {
                continue;
            }
            let hold = &Hold {
                policy: charge.policy.clone(),
                log: charge.log.clone(),
                id: result.id(verdict),
                reserved: 0,
                ceiling: spent,
                retention: result.retention(charge),
                settled: false,
                in_flight: false,
            };
            self.settle(&Settlement { hold, spent, releases_slot: false });
            #[cfg(feature = "store")]
            self.shared.iter().for_each(|shared| shared.recheck(&charge.log));
            has_spent = true;
        }
        has_spent
    }

    /// Gives back the charge's cost, or all that is used if that is less.
    ///
    /// It comes from the shortest window first, so that every limit gains it at once. Within a window it comes from the
    /// oldest entries, since it may be for any of them, and what stays then leaves the window no sooner than it should.
    pub async fn refund(&self, charge: &Charge<'_>) {
        self.local.refund(charge);
        #[cfg(feature = "store")]
        if let Some(shared) = &self.shared {
            shared.refund(charge).await;
        }
    }
}
