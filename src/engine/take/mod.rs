//! Quota for work in another process, which knows a take only by its id and may never settle it.
//!
//! A take is a charge like any request's. It is settled through its entry in the log, so any replica can do that. This
//! process remembers only what the log cannot say: when a lease ends, and what a take had cost once its entry is gone.

mod leases;
mod receipts;
mod variants;

use std::cell::RefCell;
use std::sync::Arc;

use crate::http::refusal::Refusal;
use crate::limiter::{Correction, Decision, Limiter, Outcome, Rules, Usage, Verdict};
use crate::policy::{Bill, Charge, Name, Policy, Span};
use crate::zset::{EntryId, Millis, Weight};
use leases::Leases;
use receipts::Receipts;
use variants::{Purpose, Variants};

/// What a worker asks for.
pub struct Take {
    pub rules: Arc<Rules>,
    /// The policy's place among those of `rules`.
    pub index: usize,
    pub log: Name,
    pub tier: u16,
    /// 0 asks whether a cost of 1 would pass, and changes nothing.
    pub cost: Weight,
    /// In place of the policy's `max_wait`.
    pub wait: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taken {
    pub answer: Answer,
    /// What is left of the tightest limit. `None` for a client without limits.
    pub remaining: Option<Weight>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Admitted(EntryId),
    /// The answer to a look.
    WouldPass,
    RetryAfter(Millis),
    /// The policy denies everything, or the cost is above a limit.
    Never,
}

/// The takes of one thread.
pub struct Takes {
    limiter: Arc<Limiter>,
    variants: RefCell<Variants>,
    leases: RefCell<Leases>,
    receipts: RefCell<Receipts>,
}

impl Takes {
    pub fn new(limiter: Arc<Limiter>) -> Self {
        Self { limiter, variants: RefCell::default(), leases: RefCell::default(), receipts: RefCell::default() }
    }

    /// Fails, with the reason, if no decision can be made at present. Dropping the future gives back what it had
    /// reserved. Takes and settlements reach a shared store in the order in which they were first polled.
    pub async fn take(&self, take: Take) -> Result<Taken, &'static str> {
        let Take { rules, index, log, tier, cost, wait } = take;
        let purpose = if cost == 0 { Purpose::Look } else { Purpose::Spend { wait } };
        let policy = self.variants.borrow_mut().get(&rules, index, purpose);
        if policy.deny {
            if cost > 0 {
                rules.count(index, if policy.shadow { Outcome::ShadowRefused } else { Outcome::Rejected });
            }
            if !policy.shadow {
                return Ok(Taken { answer: Answer::Never, remaining: Some(0) });
            }
        }
        let mut bill = Bill::default();
        if !policy.deny {
            bill.charges.push(Charge { policy: &policy, index, log, tier, cost: cost.max(1), ip: None });
        }
        if cost == 0 {
            return taken(&bill, &self.limiter.peek(&bill.charges).await, Answer::WouldPass);
        }
        let (verdict, ticket) = self.limiter.admit(&rules, &bill).await;
        let mut id = verdict.id;
        if let Some((charge, result)) = bill.charges.iter().zip(&verdict.results).find(|(_, result)| result.recorded) {
            id = result.id(&verdict);
            self.receipts.borrow_mut().insert(&charge.log, id, result.weight(charge));
            if policy.tracks_flight() {
                self.leases.borrow_mut().insert(&policy, id, ticket);
            }
        }
        taken(&bill, &verdict, Answer::Admitted(id))
    }

    /// Ends a take's work, and corrects its cost. Says whether the take was found.
    pub async fn settle(&self, policy: &Policy, log: &Name, id: EntryId, cost: Weight) -> bool {
        let reserved = self.receipts.borrow_mut().remove(log, id);
        let is_found = self.limiter.correct(Correction { policy, log, id, reserved, cost }).await;
        if is_found {
            self.leases.borrow_mut().end(policy, id);
        }
        is_found
    }

    /// Ends the leases that have run out. Call it several times a second.
    pub fn end_expired_leases(&self) {
        self.leases.borrow_mut().end_through(self.limiter.local().keyspace().clock().now());
    }

    /// Whether a take may still hold a `concurrent` slot.
    pub fn holds_slots(&self) -> bool {
        self.leases.borrow().has_slots()
    }
}

fn taken(bill: &Bill<'_>, verdict: &Verdict, admitted: Answer) -> Result<Taken, &'static str> {
    let never_fits = || {
        let mut results = bill.charges.iter().zip(&verdict.results);
        results.any(|(charge, result)| result.limits(charge).smallest_count().is_some_and(|count| count < charge.cost))
    };
    let answer = match (verdict.decision, Refusal::of(verdict.decision)) {
        (_, Some(Refusal::Unavailable(reason))) => return Err(reason),
        (Decision::Refused { .. }, _) if never_fits() => Answer::Never,
        (Decision::Refused { retry_at }, _) => Answer::RetryAfter(retry_at.saturating_sub(verdict.now)),
        _ => admitted,
    };
    Ok(Taken { answer, remaining: verdict.results.first().and_then(|result| result.tightest).map(Usage::remaining) })
}
