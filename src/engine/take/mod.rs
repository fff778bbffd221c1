//! Quota for work in another process, which knows a take only by its id and may never settle it.
//!
//! A take is a charge like any request's. It is settled through its entry in the log, so any replica can do that. This
//! process remembers only when its leases end.

mod id;
mod leases;
mod variants;

use std::cell::RefCell;
use std::sync::Arc;

pub use id::TakeId;

use crate::http::refusal::Refusal;
use crate::limiter::{Correction, Decision, Limiter, Outcome, Rules, Ticket, Usage, Verdict};
use crate::policy::{Bill, Charge, Name, Policy, Span};
use crate::zset::{EntryId, Millis, Weight};
use leases::Leases;
use variants::{Purpose, Variants};

/// What a worker asks for.
pub struct Take {
    pub rules: Arc<Rules>,
    /// The policy's place among those of `rules`.
    pub index: usize,
    pub log: Name,
    /// `None`: that of the client's name and known plan.
    pub tier: Option<u16>,
    /// 0 asks whether a cost of 1 would pass, and changes nothing.
    pub cost: Weight,
    /// In place of the policy's `max_wait`.
    pub wait: Span,
}

impl Take {
    fn policy(&self) -> &Policy {
        &self.rules.policies.all()[self.index]
    }

    fn charge<'p>(&self, policy: &'p Arc<Policy>) -> Charge<'p> {
        let tier = self.tier.unwrap_or_default();
        Charge { policy, index: self.index, log: Name::from_slice(&self.log), tier, cost: self.cost.max(1), ip: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Taken {
    pub answer: Answer,
    /// What is left of the tightest limit. `None` for a client without limits.
    pub remaining: Option<Weight>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Admitted(TakeId),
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
}

impl Takes {
    pub fn new(limiter: Arc<Limiter>) -> Self {
        Self { limiter, variants: RefCell::default(), leases: RefCell::default() }
    }

    /// Fails, with the reason, if no decision can be made at present. Dropping the future gives back what it had
    /// reserved. Takes and settlements reach a shared store in the order in which they were first polled, but for
    /// takes whose plan must first be read there.
    pub async fn take(&self, take: Take) -> Result<Taken, &'static str> {
        let policy = self.policy_for(&take);
        let mut bill = Bill::default();
        if policy.deny {
            if take.cost > 0 {
                take.rules.count(take.index, if policy.shadow { Outcome::ShadowRefused } else { Outcome::Rejected });
            }
            if !policy.shadow {
                return Ok(Taken { answer: Answer::Never, remaining: Some(0) });
            }
        } else {
            let mut charge = take.charge(&policy);
            if take.tier.is_none() {
                charge.tier = self.limiter.tier_for_work(take.policy(), charge.client_bytes()).await;
            }
            bill.charges.push(charge);
        }
        if take.cost == 0 {
            return taken(&bill, &self.limiter.peek(&bill.charges).await, Answer::WouldPass);
        }
        let (verdict, ticket) = self.limiter.admit(&take.rules, &bill).await;
        self.finish(&bill, &verdict, ticket)
    }

    /// As [`Self::take`], without the cost of a future, for the usual take. With `None` it has done nothing.
    pub fn take_at_once(&self, take: &Take) -> Option<Result<Taken, &'static str>> {
        if self.limiter.shared().is_some() || !take.wait.is_zero() || take.cost == 0 || take.policy().deny {
            return None;
        }
        let policy = self.policy_for(take);
        let mut bill = Bill::default();
        let mut charge = take.charge(&policy);
        if take.tier.is_none() && !policy.tiers.is_empty() {
            let plan = self.limiter.local().plan_of_client(take.policy(), charge.client_bytes());
            charge.tier = take.policy().tier_of_name(charge.client_bytes(), plan.as_deref());
        }
        bill.charges.push(charge);
        let (verdict, ticket) = self.limiter.admit_at_once(&take.rules, &bill);
        Some(self.finish(&bill, &verdict, ticket))
    }

    fn policy_for(&self, &Take { ref rules, index, cost, wait, .. }: &Take) -> Arc<Policy> {
        let purpose = if cost == 0 { Purpose::Look } else { Purpose::Spend { wait, is_weighted: cost > 1 } };
        self.variants.borrow_mut().get(rules, index, purpose)
    }

    fn finish(&self, bill: &Bill<'_>, verdict: &Verdict, ticket: Ticket) -> Result<Taken, &'static str> {
        ticket.leave_in_flight();
        // A shadow policy allows what it does not record, and then there is nothing to settle.
        let mut id = TakeId { entry: EntryId::of_take(verdict.now, 0), reserved: 0 };
        if let Some((charge, result)) = bill.charges.iter().zip(&verdict.results).find(|(_, result)| result.recorded) {
            id = TakeId { entry: result.id(verdict), reserved: result.weight(charge) };
            if charge.policy.awaits_settlement {
                self.leases.borrow_mut().insert(&self.limiter, charge.policy, charge.log.clone(), id.entry);
            }
        }
        taken(bill, verdict, Answer::Admitted(id))
    }

    /// Ends a take's work, and corrects its cost, if it is still open. Says whether it was; afterwards it is not.
    pub async fn settle(&self, policy: &Policy, log: &Name, id: TakeId, cost: Weight) -> bool {
        let was_open =
            self.limiter.correct(Correction { policy, log, id: id.entry, reserved: id.reserved, cost }).await;
        if was_open {
            self.leases.borrow_mut().remove(policy, id.entry);
        }
        was_open
    }

    /// Ends the leases that have run out. Call it several times a second.
    pub fn end_expired_leases(&self) {
        self.leases.borrow_mut().end_through(&self.limiter, self.limiter.local().keyspace().clock().now());
    }

    /// Whether a take may still hold a `concurrent` slot.
    pub fn holds_slots(&self) -> bool {
        self.leases.borrow().has_slots()
    }
}

fn taken(bill: &Bill<'_>, verdict: &Verdict, admitted: Answer) -> Result<Taken, &'static str> {
    let never_fits = || bill.charges.iter().zip(&verdict.results).any(|(charge, result)| result.never_fits(charge));
    let answer = match (verdict.decision, Refusal::of(verdict.decision)) {
        (_, Some(Refusal::Unavailable(reason))) => return Err(reason),
        (Decision::Refused { .. }, _) if never_fits() => Answer::Never,
        (Decision::Refused { retry_at }, _) => Answer::RetryAfter(retry_at.saturating_sub(verdict.now)),
        _ => admitted,
    };
    Ok(Taken { answer, remaining: verdict.results.first().and_then(|result| result.tightest).map(Usage::remaining) })
}
