//! Holding a client's calls for as long as a vendor asks.
//!
//! A pause is stored as a ban, so it reaches every replica, lasts over a restart, and takes the reservations of those
//! who wait. What differs is that they then wait for its end, and are not refused.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use super::{Cause, Decision, Limiter, Rules, Ticket, Verdict};
use crate::policy::{Bill, Charge, Span};

/// How soon those who wait learn that an operator has ended a pause.
const RECHECK: Duration = Duration::from_millis(100);

impl Limiter {
    /// Pauses the charge's client for `length`, unless it is paused for longer. This replica does so even if its store
    /// does not answer.
    pub async fn pause(&self, charge: &Charge<'_>, length: Span) {
        self.local.extend_ban(&charge.log, length);
        #[cfg(feature = "store")]
        if let Some(shared) = &self.shared
            && let Err(error) = shared.extend_ban(&charge.log, length).await
        {
            tracing::debug!(%error, "other replicas have not been told of a pause");
        }
    }

    /// As [`Self::admit`], but it waits for a pause that ends within `max_wait`.
    pub async fn admit_after_pauses(self: &Arc<Self>, rules: &Rules, bill: &Bill<'_>) -> (Verdict, Ticket) {
        let arrived = Instant::now();
        loop {
            // Only the last attempt is counted.
            let attempt = Rules::default().succeeded_by(rules.policies.clone());
            let (verdict, ticket) = self.admit(&attempt, bill).await;
            if let Some((charge, end)) = pause_to_wait_for(&bill.charges, &verdict, arrived)
                && let Some(_permit) = self.wait_permit(&bill.charges)
            {
                self.wait_for_pause(charge, end).await;
                continue;
            }
            rules.add(&attempt);
            return (verdict, ticket);
        }
    }

    /// Those who wait go on in the order in which they came.
    async fn wait_for_pause(&self, charge: &Charge<'_>, end: Instant) {
        let is_mirrored = self.local.is_banned(&charge.log);
        let place = self.slot_queues.join(&charge.log);
        let _first = match &place {
            Some(place) => Some(place.reach_front().await),
            None => None,
        };
        while Instant::now() < end && (!is_mirrored || self.local.is_banned(&charge.log)) {
            sleep_until(end.min(Instant::now() + RECHECK)).await;
        }
    }
}

/// A paused charge and the end of the wait, if only pauses stand in the way, and each ends in time.
fn pause_to_wait_for<'c, 'p>(
    charges: &'c [Charge<'p>],
    verdict: &Verdict,
    arrived: Instant,
) -> Option<(&'c Charge<'p>, Instant)> {
    let Decision::Refused { retry_at } = verdict.decision else { return None };
    let end = Instant::now() + Duration::from_millis(retry_at.saturating_sub(verdict.now).max(1));
    let mut paused = None;
    for (charge, result) in charges.iter().zip(&verdict.results).filter(|(charge, _)| !charge.policy.shadow) {
        let Some(objection) = result.objection else { continue };
        if objection.cause != Cause::Ban || end > arrived + charge.policy.longest_wait().duration() {
            return None;
        }
        paused = Some((charge, end));
    }
    paused
}
