//! Quota for work in another process, which knows a take only by its id and may never settle it.
//!
//! A take is a charge like any request's. It is settled through its entry in the log, so any replica can do that. This
//! process remembers only its leases: when each ends, and what it reserved, since work can outlast its entry.

mod leases;
mod variants;

use std::cell::RefCell;
use std::sync::Arc;

use crate::http::refusal::Refusal;
use crate::limiter::{Correction, Decision, Limiter, Outcome, Rules, Ticket, Usage, Verdict};
use crate::policy::{Bill, Charge, Name, Policy, Span};
use crate::zset::{EntryId, Millis, Weight};
use leases::{Lease, Leases};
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

    fn purpose(&self) -> Purpose {
        if self.cost == 0 { Purpose::Look } else { Purpose::Spend { wait: self.wait, is_weighted: self.cost > 1 } }
    }

    fn has_terms_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.rules, &other.rules) && self.index == other.index && self.purpose() == other.purpose()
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

    /// Whether [`Self::take_at_once`] can decide it.
    pub fn is_quick(&self, take: &Take) -> bool {
        self.limiter.shared().is_none() && take.wait.is_zero() && take.cost > 0 && !take.policy().deny
    }

    /// As [`Self::take`] for each in turn, without the cost of futures. Each must be [`Self::is_quick`].
    pub fn take_at_once(&self, takes: &[Take], mut answer: impl FnMut(Result<Taken, &'static str>)) {
        let local = self.limiter.local();
        if takes.len() > 1 {
            local.keyspace().warm(takes.iter().map(|take| &take.log[..]));
        }
        for alike in takes.chunk_by(Take::has_terms_of) {
            let policy = self.policy_for(&alike[0]);
            let mut bill = Bill::default();
            bill.charges.push(alike[0].charge(&policy));
            for take in alike {
                let charge = &mut bill.charges[0];
                *charge = take.charge(&policy);
                if take.tier.is_none() && !policy.tiers.is_empty() {
                    let plan = local.plan_of_client(take.policy(), charge.client_bytes());
                    charge.tier = take.policy().tier_of_name(charge.client_bytes(), plan.as_deref());
                }
                let (verdict, ticket) = self.limiter.admit_at_once(&take.rules, &bill);
                answer(self.finish(&bill, &verdict, ticket));
            }
        }
    }

    fn policy_for(&self, take: &Take) -> Arc<Policy> {
        self.variants.borrow_mut().get(&take.rules, take.index, take.purpose())
    }

    fn finish(&self, bill: &Bill<'_>, verdict: &Verdict, ticket: Ticket) -> Result<Taken, &'static str> {
        ticket.leave_in_flight();
        // A shadow policy allows what it does not record, and then there is nothing to settle.
        let mut id = EntryId::of_take(verdict.now, 0);
        if let Some((charge, result)) = bill.charges.iter().zip(&verdict.results).find(|(_, result)| result.recorded) {
            id = result.id(verdict);
            if charge.policy.awaits_settlement {
                let lease = Lease { log: charge.log.clone(), reserved: result.weight(charge) };
                self.leases.borrow_mut().insert(&self.limiter, charge.policy, id, lease);
            }
        }
        taken(bill, verdict, Answer::Admitted(id))
    }

    /// Ends a take's work, and corrects its cost, if it is still open. Says whether it was; afterwards it is not.
    pub async fn settle(&self, policy: &Policy, log: &Name, id: EntryId, cost: Weight) -> bool {
        // Another replica's take reserved at least 1, and assuming no more never charges too little.
        let reserved = self.leases.borrow().reserved(policy, id).unwrap_or(1);
        let was_open = self.limiter.correct(Correction { policy, log, id, reserved, cost }).await;
        if was_open {
            self.leases.borrow_mut().remove(policy, id);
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
