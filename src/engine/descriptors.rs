//! A call to Envoy's rate limit service: several descriptors, one decision, and a status for each.

use super::{Check, Snapshot};
use crate::http::refusal::Refusal;
use crate::limiter::{Cause, Decision, Outcome, PolicyResult, Usage, Verdict};
use crate::policy::{Bill, CallClaims, Charge, Claim, Rejection};

/// What became of one descriptor.
#[derive(Clone, Copy, Default)]
pub struct DescriptorStatus<'s> {
    pub is_refused: bool,
    /// A shadow policy would have refused it.
    pub is_shadow_refused: bool,
    /// The advertised limit that refused it, or else the one that has least left.
    pub quota: Option<Quota<'s>>,
}

#[derive(Clone, Copy)]
pub struct Quota<'s> {
    pub policy: &'s str,
    pub usage: Usage,
    /// Until a retry passes if this limit refused, and otherwise until more is free.
    pub reset_seconds: u64,
    has_refused: bool,
}

impl Snapshot {
    /// Spends and gives back all that `claims` say, or else only what is under policies with `overdraw`. It fills in
    /// `statuses`, which has one for each descriptor.
    pub async fn decide_claims<'s>(
        &'s self,
        claims: &'s CallClaims<'_>,
        check: &mut Check<'s>,
        statuses: &mut [DescriptorStatus<'s>],
    ) -> Result<(), Refusal<'s>> {
        self.reject_claims(claims, check, statuses)?;
        let spending = || claims.all.iter().filter(|claim| !claim.is_refund);
        check.bill.charges.extend(spending().map(Claim::charge));
        if spending().any(|claim| claim.is_look) {
            let as_one_hit =
                |claim: &'s Claim<'_>| Charge { cost: claim.charge().cost.max(claim.is_look.into()), ..claim.charge() };
            let bill = Bill { charges: spending().map(as_one_hit).collect(), ..Bill::default() };
            check.verdict = Box::pin(self.limiter.precheck(&self.rules, &bill)).await;
        }
        let mut decided = match check.verdict.as_ref().and_then(|verdict| Refusal::of(verdict.decision)) {
            Some(refusal) => Err(refusal),
            None => check.decide().await.map(drop),
        };
        let charges = &check.bill.charges;
        let Some(verdict) = &mut check.verdict else { return decided };
        if self.limiter.overdraw(charges, verdict) && decided.is_err() {
            // What it has just spent puts off the time to retry.
            let after = Box::pin(self.limiter.peek(charges)).await;
            if let Decision::Refused { retry_at } = after.decision {
                decided = Err(Refusal::OverLimit { retry_at });
                *verdict = after;
            }
        }
        for ((claim, charge), result) in spending().zip(charges).zip(&verdict.results) {
            claim.descriptors.iter().for_each(|&place| statuses[place].note(charge, result, verdict));
        }
        for claim in claims.all.iter().filter(|claim| claim.is_refund) {
            Box::pin(self.refund_claim(claim, decided.is_ok(), statuses)).await;
        }
        decided
    }

    fn reject_claims<'s>(
        &self,
        claims: &'s CallClaims<'_>,
        check: &mut Check<'s>,
        statuses: &mut [DescriptorStatus<'s>],
    ) -> Result<(), Refusal<'s>> {
        if let Some(&(place, _)) = claims.addresses.iter().find(|(_, ip)| self.limiter.local().blocks().covers(*ip)) {
            statuses[place].is_refused = true;
            self.rules.count_blocked();
            return Err(Refusal::ByPolicy(Rejection::BLOCKED));
        }
        let mut outcome = Ok(());
        for &(place, rejection) in &claims.rejections {
            let Some((index, policy)) = rejection.policy else { continue };
            if policy.shadow {
                statuses[place].is_shadow_refused = true;
                check.bill.shadow_rejections.push(index);
            } else {
                statuses[place].is_refused = true;
                self.rules.count(index, Outcome::Rejected);
                outcome = outcome.and(Err(Refusal::ByPolicy(rejection)));
            }
        }
        outcome
    }

    async fn refund_claim<'s>(&self, claim: &'s Claim<'_>, is_admitted: bool, statuses: &mut [DescriptorStatus<'s>]) {
        let charge = claim.charge();
        if is_admitted || charge.policy.overdraw {
            self.limiter.refund(&charge).await;
        }
        let look = [Charge { cost: 0, ..charge }];
        let verdict = self.limiter.peek(&look).await;
        for result in &verdict.results {
            // Giving back is never refused.
            let result = PolicyResult { objection: None, ..result.clone() };
            claim.descriptors.iter().for_each(|&place| statuses[place].note(&look[0], &result, &verdict));
        }
    }
}

impl<'s> DescriptorStatus<'s> {
    fn note(&mut self, charge: &Charge<'s>, result: &PolicyResult, verdict: &Verdict) {
        let policy = charge.policy;
        let has_refused = result.objection.is_some();
        if policy.shadow {
            self.is_shadow_refused |= has_refused;
            return;
        }
        self.is_refused |= has_refused;
        let quota = result.tightest.filter(|_| policy.advertise).map(|mut usage| {
            if let Some(objection) = result.objection {
                usage.frees_at = objection.retry_at;
                if objection.cause == Cause::Ban {
                    usage.used = u64::MAX;
                }
            }
            Quota { policy: &policy.name, usage, reset_seconds: verdict.seconds_until(usage.frees_at), has_refused }
        });
        let relevant = self.quota.into_iter().chain(quota).filter(|quota| quota.has_refused == self.is_refused);
        self.quota = relevant.min_by_key(|quota| quota.usage.slack());
    }
}
