//! Turns charges into a verdict: no client has more than N requests admitted in any window of length W.

mod account_source;
mod adjust;
mod alerts;
mod bans;
mod blocks;
mod correct;
mod footprint;
mod ids;
mod local;
mod notes;
mod operate;
mod pause;
mod plans;
mod predecessor;
mod raised_alerts;
mod ranking;
mod refused;
mod reservations;
mod rules;
mod settlement;
#[cfg(feature = "store")]
mod shared;
mod slot_queue;
mod store_error;
mod store_settings;
mod store_url;
mod successor;
mod throttle;
mod ticket;
mod verdict;
mod waiters;

use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::time::{Instant, timeout_at};

pub use account_source::AccountSource;
pub use bans::Ban;
pub use blocks::{BLOCKS_KEY, Block, Blocks};
pub use footprint::most_bytes_per_client;
pub use ids::fresh_id;
pub use local::{BanAndOverride, ClientStatus, Local, LogSize};
pub use plans::{FORGET_POLL, ForgetCursor};
pub use predecessor::{Predecessor, Slots, slots_in};
pub use ranking::{NetworkTotal, NetworkTotals};
pub use refused::{Refusals, RefusedClients};
pub use rules::{Outcome, Rules};
pub use settlement::{Correction, Hold, Settlement};
#[cfg(feature = "store")]
pub use shared::{ScanCursor, Shared};
pub use store_error::StoreError;
pub use store_settings::{OnFailure, StoreSettings};
pub use store_url::{Login, StoreUrl, Topology};
pub use successor::{Answer, Call, CallError, Successor};
pub use ticket::{Spending, Ticket};
pub use verdict::{Cause, Decision, Intent, Objection, PolicyResult, Usage, Verdict};

use crate::keyspace::Keyspace;
use crate::policy::{Bill, Charge, Policies};
use crate::zset::Entry;
use raised_alerts::RaisedAlerts;
use reservations::Reservations;
use slot_queue::SlotQueues;
use verdict::BUSY_RETRY;
use waiters::{WaitPermit, Waiters};

/// Without the feature there is never one.
#[cfg(not(feature = "store"))]
pub enum Shared {}

pub struct Limiter {
    /// With a shared store, it mirrors what this replica admitted.
    local: Arc<Local>,
    shared: Option<Arc<Shared>>,
    rules: ArcSwap<Rules>,
    waiters: Waiters,
    reservations: Reservations,
    slot_queues: SlotQueues,
    refused: RefusedClients,
    alerts: RaisedAlerts,
}

impl Limiter {
    pub fn new(keyspace: Arc<Keyspace>) -> Arc<Self> {
        Self::on(Arc::new(Local::new(keyspace)), None)
    }

    /// Waits a moment for the store's first answer, and works without one too.
    #[cfg(feature = "store")]
    pub fn sharing(keyspace: Arc<Keyspace>, store: StoreSettings) -> Result<Arc<Self>, StoreError> {
        let local = Arc::new(Local::new(keyspace));
        Ok(Self::on(local.clone(), Some(Shared::start(store, local)?)))
    }

    fn on(local: Arc<Local>, shared: Option<Arc<Shared>>) -> Arc<Self> {
        Arc::new(Self {
            local,
            shared,
            rules: ArcSwap::default(),
            waiters: Waiters::default(),
            reservations: Reservations::default(),
            slot_queues: SlotQueues::default(),
            refused: RefusedClients::default(),
            alerts: RaisedAlerts::default(),
        })
    }

    pub fn shared(&self) -> Option<&Arc<Shared>> {
        self.shared.as_ref()
    }

    pub fn local(&self) -> &Local {
        &self.local
    }

    pub fn rules(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    pub fn refused(&self) -> &RefusedClients {
        &self.refused
    }

    /// Puts new policies in force. Every log is kept.
    pub fn set_policies(&self, policies: Arc<Policies>) -> Arc<Rules> {
        let rules = Arc::new(self.rules.load().succeeded_by(policies.clone()));
        let old = self.rules.swap(rules.clone());
        self.local.set_policies(policies);
        #[cfg(feature = "store")]
        if let Some(shared) = &self.shared {
            shared.set_policies(&old.policies, &rules.policies);
        }
        rules
    }

    /// Decides a request, counts the outcome, and waits as long as its policies allow. Dropping the future gives back
    /// what a waiting request had reserved.
    pub async fn admit(self: &Arc<Self>, rules: &Rules, bill: &Bill<'_>) -> (Verdict, Ticket) {
        let charges = bill.charges.as_slice();
        let verdict = match charges.iter().any(may_wait_for_slot) {
            true => Box::pin(self.decide_in_slot_queue(charges)).await,
            false => self.decide_with(Intent::Spend, charges).await,
        };
        if verdict.delay() > 0 {
            return Box::pin(self.wait_for_reservation(rules, bill, verdict)).await;
        }
        let ticket = self.issue(rules, bill, &verdict);
        (verdict, ticket)
    }

    async fn wait_for_reservation(
        self: &Arc<Self>,
        rules: &Rules,
        bill: &Bill<'_>,
        verdict: Verdict,
    ) -> (Verdict, Ticket) {
        let charges = bill.charges.as_slice();
        let refusal = match self.wait_permit(charges) {
            Some(_permit) => {
                let ticket = self.issue(rules, bill, &verdict);
                match self
                    .reservations
                    .wait(charges, verdict, ticket, || {
                        self.block_refusal(charges).or_else(|| self.ban_refusal(charges))
                    })
                    .await
                {
                    Ok(admission) => return admission,
                    Err(refusal) => refusal,
                }
            }
            None => {
                drop(Ticket::new(self, charges, &verdict));
                verdict.without_waiting(charges)
            }
        };
        let ticket = self.issue(rules, bill, &refusal);
        (refusal, ticket)
    }

    fn wait_permit(&self, charges: &[Charge<'_>]) -> Option<WaitPermit<'_>> {
        self.waiters.permit(self.local.keyspace(), charges.first().and_then(|charge| charge.ip))
    }

    /// Refuses a waiting request whose network has been blocked meanwhile.
    fn block_refusal(&self, charges: &[Charge<'_>]) -> Option<Verdict> {
        let is_blocked = self.local.blocks().covers(charges.first()?.ip?);
        is_blocked.then(|| Verdict { decision: Decision::Blocked, ..self.local.decide(&[]) })
    }

    /// Refuses a waiting request whose client has been banned meanwhile. Bans in a shared store are mirrored here.
    fn ban_refusal(&self, charges: &[Charge<'_>]) -> Option<Verdict> {
        let is_banned = charges.iter().any(|charge| !charge.policy.shadow && self.local.is_banned(&charge.log));
        let verdict = is_banned.then(|| self.local.decide_with(Intent::Peek, charges));
        verdict.filter(|verdict| verdict.decision != Decision::Admitted)
    }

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

    /// The store's verdict alone: nothing is counted, and nobody waits.
    pub async fn decide(&self, charges: &[Charge<'_>]) -> Verdict {
        self.decide_with(Intent::Spend, charges).await
    }

    /// As [`Self::decide`], but an admission records nothing.
    pub async fn peek(&self, charges: &[Charge<'_>]) -> Verdict {
        self.decide_with(Intent::Peek, charges).await
    }

    async fn decide_with(&self, intent: Intent, charges: &[Charge<'_>]) -> Verdict {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => match shared.decide_at_once(intent, charges) {
                Some(verdict) => verdict,
                None => Box::pin(shared.decide(intent, charges)).await,
            },
            _ => self.local.decide_with(intent, charges),
        }
    }

    /// Returns the entry that it added for an excess.
    fn settle(&self, settlement: &Settlement<'_>) -> Option<Entry> {
        let hold = settlement.hold;
        let mut excess = None;
        if settlement.releases_slot || settlement.spent != hold.reserved {
            excess = self.local.settle(settlement);
            #[cfg(feature = "store")]
            if let Some(shared) = &self.shared {
                shared.settle(settlement, excess);
            }
        }
        if settlement.releases_slot && !hold.policy.longest_wait().is_zero() {
            self.slot_queues.slot_freed(&hold.log);
        }
        excess
    }

    /// Rather than refuse a request for being one too many in flight, lets it wait its turn.
    async fn decide_in_slot_queue(&self, charges: &[Charge<'_>]) -> Verdict {
        let arrived = Instant::now();
        let behind_others =
            charges.iter().find(|charge| may_wait_for_slot(charge) && self.slot_queues.has_waiters(&charge.log));
        let blocked = match behind_others {
            Some(charge) => charge,
            None => {
                let verdict = self.decide(charges).await;
                let Some(charge) = waits_for(charges, &verdict) else { return verdict };
                charge
            }
        };
        let deadline = arrived + blocked.policy.longest_wait().duration();
        if let Some(_permit) = self.wait_permit(charges)
            && let Some(place) = self.slot_queues.join(&blocked.log)
            && let Ok(_first) = timeout_at(deadline, place.reach_front()).await
        {
            loop {
                if let Some(refusal) = self.block_refusal(charges) {
                    return refusal;
                }
                let verdict = self.decide(charges).await;
                if waits_for(charges, &verdict).is_none()
                    || timeout_at(deadline, place.slot_may_be_free()).await.is_err()
                {
                    return verdict;
                }
            }
        }
        match self.block_refusal(charges) {
            Some(refusal) => refusal,
            None => self.decide(charges).await,
        }
    }

    /// Counts the outcome, and gives the ticket for what the request has yet to settle.
    fn issue(self: &Arc<Self>, rules: &Rules, bill: &Bill<'_>, verdict: &Verdict) -> Ticket {
        bill.shadow_rejections.iter().for_each(|&policy| rules.count(policy, Outcome::ShadowRefused));
        for (charge, result) in bill.charges.iter().zip(&verdict.results) {
            if !charge.policy.alert_at.is_empty() {
                self.raise_alerts(charge, result, verdict);
            }
            let outcome = match (result.objection, verdict.decision) {
                (Some(objection), _) => {
                    self.refused.note(&charge.log, verdict.now);
                    if !charge.policy.shadow {
                        rules.count_refusal(charge.index, objection.cause);
                        continue;
                    }
                    Outcome::ShadowRefused
                }
                (None, Decision::Admitted) => Outcome::Admitted,
                (None, Decision::NoRoom | Decision::Unavailable) => Outcome::Unavailable,
                // Another policy refused it.
                (None, Decision::Refused { .. } | Decision::Blocked) => continue,
            };
            rules.count(charge.index, outcome);
            if result.recorded && !charge.policy.settles_later() {
                rules.count_spent(charge.index, result.weight(charge));
            }
        }
        Ticket::new(self, &bill.charges, verdict)
    }
}

fn may_wait_for_slot(charge: &Charge<'_>) -> bool {
    charge.policy.concurrent.is_some() && !charge.policy.longest_wait().is_zero()
}

/// The charge whose in-flight slots the request can wait for, if nothing else stands in its way.
fn waits_for<'c, 'p>(charges: &'c [Charge<'p>], verdict: &Verdict) -> Option<&'c Charge<'p>> {
    let mut waits_for = None;
    for (charge, result) in charges.iter().zip(&verdict.results).filter(|(charge, _)| !charge.policy.shadow) {
        match result.objection {
            Some(Objection { cause: Cause::Busy, .. }) if may_wait_for_slot(charge) => waits_for = Some(charge),
            Some(_) => return None,
            None => {}
        }
    }
    waits_for
}
