//! A second look at a limit in bytes, when a response's head arrives.
//!
//! A request reserves next to nothing before that, so any number of downloads can be admitted at once. A response that
//! has begun is never cut, but one whose client is already past the limit need not begin.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use http::Method;
use smallvec::SmallVec;

use super::Check;
use crate::http::refusal::Refusal;
use crate::limiter::{Cause, Decision};
use crate::policy::{ActualCost, Charge};

/// A reply to a write, up to this size, says that the write was done. A 429 would say that it was not.
const LONGEST_ACKNOWLEDGEMENT: u64 = 64 << 10;

impl<'s> Check<'s> {
    /// Whether the response must pass [`Self::admit_download`]. One that reports another cost must be read in any case.
    pub fn is_download(&self, method: &Method, length: impl FnOnce() -> Option<u64>) -> bool {
        self.ticket.actual_costs().any(|cost| matches!(cost, ActualCost::Bytes { .. }))
            && !self.ticket.actual_costs().any(ActualCost::is_in_reply)
            && length()
                .map_or(method.is_safe(), |length| length > if method.is_safe() { 0 } else { LONGEST_ACKNOWLEDGEMENT })
    }

    /// Reserves the body's length, or refuses the response if others have taken its client past a limit meanwhile.
    pub async fn admit_download(&mut self, length: Option<u64>) -> Result<(), Refusal<'s>> {
        let meters_bytes = |charge: &&Charge<'_>| {
            !charge.policy.shadow && matches!(charge.policy.actual_cost, Some(ActualCost::Bytes { .. }))
        };
        let charges: SmallVec<_> =
            self.bill.charges.iter().filter(meters_bytes).map(|charge| Charge { cost: 0, ..charge.clone() }).collect();
        let mut verdict = {
            // The reservation follows the question without waiting for its answer, so the next question finds it.
            let mut question = pin!(self.snapshot.limiter.peek(&charges));
            let answer = poll_fn(|cx| Poll::Ready(question.as_mut().poll(cx))).await;
            self.ticket.correct(|spending| {
                let ActualCost::Bytes { per } = spending.actual_cost else { return None };
                Some(length?.div_ceil(per.get().into()).min(spending.ceiling)).filter(|cost| *cost > spending.spent)
            });
            match answer {
                Poll::Ready(verdict) => verdict,
                Poll::Pending => question.await,
            }
        };
        for result in &mut verdict.results {
            // The request has its `concurrent` slot already.
            result.objection.take_if(|objection| objection.cause == Cause::Busy);
        }
        let Some(retry_at) = verdict.results.iter().filter_map(|result| Some(result.objection?.retry_at)).max() else {
            return Ok(());
        };
        self.ticket.on_bytes(0);
        verdict.decision = Decision::Refused { retry_at };
        verdict.id = self.verdict.as_ref().map_or(verdict.id, |admission| admission.id);
        self.bill.charges = charges;
        self.verdict = Some(verdict);
        Err(Refusal::OverLimit { retry_at })
    }
}
