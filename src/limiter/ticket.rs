//! Reserve, then settle: an admitted request's entry is added first, and corrected once more is known.

use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::{Hold, Limiter, Settlement, Verdict};
use crate::policy::{ActualCost, Charge, Policy};
use crate::zset::{Entry, MAX_WEIGHT, Weight};

/// What an admitted request has yet to settle. Dropping it frees its in-flight slots and leaves what it spent as it is.
#[derive(Default)]
pub struct Ticket(Option<Box<Open>>);

/// Gets each policy's name and what the request spent in it.
type OnClose = Box<dyn FnOnce(&[(&str, Weight)]) + Send + Sync>;

struct Open {
    limiter: Arc<Limiter>,
    claims: Vec<Claim>,
    /// The request has not gone yet, so dropping the ticket gives everything back.
    waiting: bool,
    on_close: Option<OnClose>,
}

/// All that a request has in one log: its own entry, and any excess that was added later.
struct Claim {
    hold: Hold,
    /// As it was at admission.
    reserved: Weight,
    spent: Weight,
    /// Only the newest excess can be given back.
    excess: Option<Entry>,
}

/// What a request has spent so far in a policy with an `actual_cost`.
pub struct Spending<'a> {
    pub policy: &'a Policy,
    pub actual_cost: &'a ActualCost,
    pub reserved: Weight,
    pub spent: Weight,
    /// The count of the largest limit.
    pub ceiling: Weight,
}

impl Ticket {
    /// Most requests have nothing to settle, and then a ticket costs nothing.
    pub fn new(limiter: &Arc<Limiter>, charges: &[Charge<'_>], verdict: &Verdict) -> Self {
        let waiting = verdict.delay() > 0;
        Self::open(limiter, charges, verdict, waiting, |policy| waiting || policy.tracks_flight())
    }

    /// Makes sure that [`Self::on_cost`] can correct an admitted charge, even if its policy never settles later.
    pub fn or_open(self, limiter: &Arc<Limiter>, charges: &[Charge<'_>], verdict: &Verdict) -> Self {
        if self.is_open() { self } else { Self::open(limiter, charges, verdict, false, |_| true) }
    }

    fn open(
        limiter: &Arc<Limiter>,
        charges: &[Charge<'_>],
        verdict: &Verdict,
        waiting: bool,
        may_change: impl Fn(&Policy) -> bool,
    ) -> Self {
        let mut claims = Vec::new();
        for (charge, result) in charges.iter().zip(&verdict.results) {
            let policy = charge.policy;
            if result.recorded && may_change(policy) {
                let limits = result.limits(charge);
                let ceiling = limits.as_slice().iter().map(|limit| limit.count()).max().unwrap_or(0);
                let reserved = result.weight(charge);
                let hold = Hold {
                    policy: policy.clone(),
                    log: charge.log.clone(),
                    id: result.id(verdict),
                    reserved,
                    ceiling,
                    retention: result.retention(charge),
                    settled: false,
                    in_flight: policy.tracks_flight(),
                };
                claims.push(Claim { hold, reserved, spent: reserved, excess: None });
            }
        }
        Self((!claims.is_empty()).then(|| Box::new(Open { limiter: limiter.clone(), claims, waiting, on_close: None })))
    }

    pub fn is_open(&self) -> bool {
        self.claims().any(|claim| !claim.hold.settled || claim.hold.in_flight)
    }

    /// The request's wait is over.
    pub fn end_wait(&mut self) {
        if let Some(open) = &mut self.0 {
            open.waiting = false;
        }
    }

    /// Ends the ticket, and leaves its work in flight: a take's lease ends by its id.
    pub fn leave_in_flight(mut self) {
        self.0.iter_mut().flat_map(|open| &mut open.claims).for_each(|claim| claim.hold.in_flight = false);
    }

    /// Settles by the upstream's status, and by a cost that it reports in its headers.
    pub fn on_response(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.settle(|Claim { hold, spent, .. }| match &hold.policy.actual_cost {
            _ if !hold.policy.counts(status) => Some(0),
            Some(_) => hold.reported_cost(headers),
            None => Some(*spent),
        });
    }

    pub fn on_trailers(&mut self, trailers: &HeaderMap) {
        self.settle(|claim| claim.hold.reported_cost(trailers));
    }

    /// Settles by a cost that the caller knows.
    pub fn on_cost(&mut self, cost: Weight) {
        self.settle(|claim| Some(cost.min(claim.hold.ceiling)));
    }

    /// Settles the policies that meter bytes.
    pub fn on_bytes(&mut self, bytes: u64) {
        self.settle(|claim| match claim.hold.policy.actual_cost {
            Some(ActualCost::Bytes { per }) => Some(bytes.div_ceil(per.get().into())),
            _ => None,
        });
    }

    /// The upstream gave no response, so there is no body to charge for.
    pub fn on_failure(&mut self) {
        self.settle(|claim| claim.hold.policy.actual_cost.as_ref()?.needs_response_body().then_some(0));
    }

    /// Those that are not settled yet.
    pub fn actual_costs(&self) -> impl Iterator<Item = &ActualCost> {
        self.claims().filter_map(|claim| Some(claim.spending()?.actual_cost))
    }

    /// Changes what is spent under each unsettled `actual_cost`, and leaves it open to further change.
    pub fn correct(&mut self, mut cost: impl FnMut(&Spending<'_>) -> Option<Weight>) {
        let Some(open) = &mut self.0 else { return };
        for claim in &mut open.claims {
            if let Some(cost) = claim.spending().and_then(|spending| cost(&spending)) {
                claim.spend(&open.limiter, cost, false);
            }
        }
    }

    /// Counts a reply that did not say what it cost, in each unsettled policy for which `is_missing`.
    pub fn report_missing_usage(&self, is_missing: impl Fn(&ActualCost) -> bool) {
        let Some(open) = &self.0 else { return };
        for spending in self.claims().filter_map(Claim::spending).filter(|spending| is_missing(spending.actual_cost)) {
            open.limiter.rules().count_missing_usage(&spending.policy.name);
        }
    }

    /// Whether the response decides what the request spends in some policy.
    pub fn settles_later(&self) -> bool {
        self.claims().any(|claim| claim.hold.policy.settles_later())
    }

    /// Has the final costs reported when the ticket is dropped. A ticket with nothing to settle reports nothing.
    pub fn on_close(&mut self, report: OnClose) {
        if let Some(open) = &mut self.0 {
            open.on_close = Some(report);
        }
    }

    fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.0.iter().flat_map(|open| &open.claims)
    }

    fn settle(&mut self, cost: impl Fn(&Claim) -> Option<Weight>) {
        let Some(open) = &mut self.0 else { return };
        for claim in open.claims.iter_mut().filter(|claim| !claim.hold.settled) {
            let Some(cost) = cost(claim) else { continue };
            claim.spend(&open.limiter, cost, claim.hold.in_flight && claim.hold.policy.concurrent.is_none());
            claim.hold.settled = true;
        }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("is_open", &self.is_open()).finish()
    }
}

impl Claim {
    fn spending(&self) -> Option<Spending<'_>> {
        let Hold { policy, ceiling, settled, .. } = &self.hold;
        let actual_cost = policy.actual_cost.as_ref().filter(|_| !settled)?;
        Some(Spending { policy, actual_cost, reserved: self.reserved, spent: self.spent, ceiling: *ceiling })
    }

    /// More is added as one further entry. Less is taken from the newest excess first, and then from the reservation.
    fn spend(&mut self, limiter: &Limiter, cost: Weight, releases_slot: bool) {
        // A client without limits has no log.
        let cost = if self.hold.ceiling == 0 { 0 } else { cost.min(MAX_WEIGHT) };
        let mut spare = self.spent.saturating_sub(cost);
        if let Some(excess) = self.excess.take_if(|_| spare > 0) {
            let hold = Hold { id: excess.id(), reserved: excess.weight(), ..self.hold.clone() };
            let kept = excess.weight().saturating_sub(spare);
            limiter.settle(&Settlement { hold: &hold, spent: kept, releases_slot: false });
            self.excess = (kept > 0).then(|| Entry::new(excess.id(), kept));
            spare -= excess.weight() - kept;
        }
        let kept = self.hold.reserved.saturating_sub(spare);
        let spent = kept + cost.saturating_sub(self.spent);
        self.excess = limiter.settle(&Settlement { hold: &self.hold, spent, releases_slot }).or(self.excess);
        self.hold.reserved = kept;
        self.hold.in_flight &= !releases_slot;
        self.spent = cost;
    }
}

impl Hold {
    /// A value that is not a number leaves the reservation standing.
    fn reported_cost(&self, headers: &HeaderMap) -> Option<Weight> {
        let Some(ActualCost::Header { header, per }) = &self.policy.actual_cost else { return None };
        let units: f64 = headers.get(header)?.to_str().ok()?.trim().parse().ok().filter(|units| *units >= 0.0)?;
        Some(((units / f64::from(per.get())).ceil() as Weight).min(self.ceiling))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        for claim in &mut self.claims {
            claim.spend(&self.limiter, if self.waiting { 0 } else { claim.spent }, claim.hold.in_flight);
            // Other policies' costs were counted at admission.
            let policy = &claim.hold.policy;
            let uncounted = claim.spent.saturating_sub(if policy.settles_later() { 0 } else { claim.reserved });
            if uncounted > 0 {
                self.limiter.rules().count_spent_in(&policy.name, uncounted);
            }
        }
        if let Some(report) = self.on_close.take() {
            report(&self.claims.iter().map(|claim| (claim.hold.policy.name.as_str(), claim.spent)).collect::<Vec<_>>());
        }
    }
}
