//! Deciding in a process that has handed its logs over.

use std::sync::Arc;

use super::{BanAndOverride, ClientStatus, Local};
use crate::keyspace::Locked;
use crate::limiter::successor::{Answer, Call, CallError, SentCharge, SentUsage, Successor};
use crate::limiter::{Decision, Intent, PolicyResult, Verdict, fresh_id};
use crate::policy::Charge;

impl Local {
    /// Sends every later decision and settlement there; `None` ends that. Lock the whole keyspace to set one.
    pub fn set_successor(&self, successor: Option<Arc<dyn Successor>>) {
        self.blocks.successor.set(successor.clone());
        self.successor.set(successor);
    }

    #[cold]
    pub(super) fn decide_in(&self, successor: &dyn Successor, intent: Intent, charges: &[Charge<'_>]) -> Verdict {
        let answered = match successor.call(Call::decide(intent, charges)) {
            Ok(Answer::Verdict(verdict)) => verdict.read(),
            Err(CallError::TakenBack) => return self.decide_with(intent, charges),
            Ok(_) | Err(CallError::Unreachable) => None,
        };
        let verdict = answered.unwrap_or_else(|| {
            let clock = self.keyspace.clock();
            let now = clock.now();
            let is_enforced = charges.iter().any(|charge| !charge.policy.shadow);
            let decision = if is_enforced { Decision::Unavailable } else { Decision::Admitted };
            let results = charges.iter().map(|_| PolicyResult::default()).collect();
            Verdict { decision, now, wall_offset: clock.wall_offset(), id: fresh_id(now), results }
        });
        // These logs count again if the upgrade is undone.
        self.mirror(charges, &verdict, &[], false);
        verdict
    }

    /// Ends every write that is not a decision. Says whether a successor has made the same write.
    pub(super) fn repeat_in_successor(&self, written: Locked<'_>, call: impl FnOnce() -> Call) -> bool {
        // Read under the lock: a write from before the handover is in the successor's copy already.
        let successor = self.successor.get();
        drop(written);
        successor.is_some_and(|successor| successor.call(call()).is_ok())
    }

    /// `None` unless a successor has answered.
    pub(in crate::limiter) fn status_in_successor(&self, charge: &Charge<'_>) -> Option<ClientStatus> {
        let answer = self.successor.get()?.call(Call::Status(SentCharge::of(charge)));
        let Ok(Answer::Status(sent)) = answer else { return None };
        let overridden_until = sent.overridden_until.and_then(|(limits, until)| Some((limits.parse().ok()?, until)));
        Some(ClientStatus {
            now: sent.now,
            tier: charge.tier,
            usages: sent.usages.into_iter().filter_map(SentUsage::read).collect(),
            in_flight: sent.in_flight,
            companions: BanAndOverride { banned_until: sent.banned_until, overridden_until },
        })
    }

    /// `None` unless a successor has answered.
    pub(super) fn is_banned_in_successor(&self, log: &[u8]) -> Option<bool> {
        let answer = self.successor.get()?.call(Call::IsBanned { log: log.into() }).ok()?;
        Some(matches!(answer, Answer::IsBanned(true)))
    }
}
