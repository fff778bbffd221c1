//! Refusing a request on the charges that need no body, so that its body is never held.

use std::sync::Arc;

use super::{Decision, Limiter, Rules, Verdict, waits_for};
use crate::policy::Bill;

impl Limiter {
    /// The refusal that `bill`, a part of a request's charges, earns by itself. It is counted as any other. `None`
    /// records and counts nothing: the request must still be decided whole.
    pub async fn precheck(self: &Arc<Self>, rules: &Rules, bill: &Bill<'_>) -> Option<Verdict> {
        if bill.charges.iter().all(|charge| charge.policy.shadow) {
            return None;
        }
        let verdict = self.peek(&bill.charges).await;
        if verdict.decision == Decision::Admitted || waits_for(&bill.charges, &verdict).is_some() {
            return None;
        }
        drop(self.issue(rules, bill, &verdict));
        Some(verdict)
    }
}
