//! Reserve, then settle: an admitted request's entry is added first, and corrected once more is known.

use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};

use super::{Hold, Limiter, Settlement, Verdict};
use crate::policy::{Charge, Policy};
use crate::zset::Weight;

/// What an admitted request has yet to settle. Dropping it frees its in-flight slots and leaves what it spent as it is.
#[derive(Default)]
pub struct Ticket(Option<Box<Open>>);

struct Open {
    limiter: Arc<Limiter>,
    holds: Vec<Hold>,
    /// The request has not gone yet, so dropping the ticket gives everything back.
    waiting: bool,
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
        let mut holds = Vec::new();
        for (charge, result) in charges.iter().zip(&verdict.results) {
            let policy = charge.policy;
            if result.recorded && may_change(policy) {
                let limits = result.limits(charge);
                let ceiling = limits.as_slice().iter().map(|limit| limit.count()).max().unwrap_or(0);
                holds.push(Hold {
                    policy: policy.clone(),
                    log: charge.log.clone(),
                    id: result.id(verdict),
                    reserved: result.weight(charge),
                    ceiling,
                    retention: result.retention(charge),
                    settled: false,
                    in_flight: policy.tracks_flight(),
                });
            }
        }
        Self((!holds.is_empty()).then(|| Box::new(Open { limiter: limiter.clone(), holds, waiting })))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// The request's wait is over.
    pub fn depart(&mut self) {
        if let Some(open) = &mut self.0 {
            open.waiting = false;
        }
    }

    /// Settles by the upstream's status, and by a cost that it reports in its headers.
    pub fn on_response(&mut self, status: StatusCode, headers: &HeaderMap) {
        self.settle(|hold| match &hold.policy.actual_cost {
            _ if !hold.policy.counts(status) => Some(0),
            Some(_) => hold.reported_cost(headers),
            None => Some(hold.reserved),
        });
    }

    pub fn on_trailers(&mut self, trailers: &HeaderMap) {
        self.settle(|hold| hold.reported_cost(trailers));
    }

    /// Settles by a cost that the caller knows.
    pub fn on_cost(&mut self, cost: Weight) {
        self.settle(|hold| Some(cost.min(hold.ceiling)));
    }

    fn settle(&mut self, spent: impl Fn(&Hold) -> Option<Weight>) {
        let Some(open) = &mut self.0 else { return };
        for hold in open.holds.iter_mut().filter(|hold| !hold.settled) {
            let Some(spent) = spent(hold) else { continue };
            let releases_slot = hold.in_flight && hold.policy.concurrent.is_none();
            open.limiter.settle(&Settlement { hold, spent, releases_slot });
            hold.settled = true;
            hold.in_flight &= !releases_slot;
        }
        if open.holds.iter().all(|hold| hold.settled && !hold.in_flight) {
            self.0 = None;
        }
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("is_open", &self.is_open()).finish()
    }
}

impl Hold {
    /// A value that is not a number leaves the reservation standing.
    fn reported_cost(&self, headers: &HeaderMap) -> Option<Weight> {
        let actual = self.policy.actual_cost.as_ref()?;
        let units: f64 =
            headers.get(&actual.header)?.to_str().ok()?.trim().parse().ok().filter(|units| *units >= 0.0)?;
        Some(((units / f64::from(actual.per.get())).ceil() as Weight).min(self.ceiling))
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        for hold in &self.holds {
            let spent = if self.waiting { 0 } else { hold.reserved };
            self.limiter.settle(&Settlement { hold, spent, releases_slot: hold.in_flight });
        }
    }
}
