//! Decides a request while a primary that holds some of its logs is down. The store still decides for the others.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::Shared;
use super::batcher::Batcher;
use super::cluster::State;
use super::decide::PendingDecision;
use crate::limiter::{Decision, Intent, OnFailure, PolicyResult, Verdict};
use crate::policy::Charge;

impl Shared {
    /// For each charge, whether the store can be asked about it. `None` if it can about all.
    pub(super) fn reached(&self, charges: &[Charge<'_>]) -> Option<Vec<bool>> {
        let link = self.link.load();
        let connection = &link.as_ref()?.connection;
        connection.cluster().filter(|cluster| !cluster.are_all_up())?;
        let reached: Vec<_> = charges.iter().map(|it| connection.reaches(&self.names, &it.log, State::Up)).collect();
        reached.contains(&false).then_some(reached)
    }

    pub(super) async fn decide_in_part(
        self: &Arc<Self>,
        intent: Intent,
        charges: &[Charge<'_>],
        reached: &[bool],
    ) -> Verdict {
        let those = |wanted: bool| -> Vec<Charge<'_>> {
            charges.iter().zip(reached).filter(|(_, it)| **it == wanted).map(|(charge, _)| charge.clone()).collect()
        };
        let asked = those(true);
        let unasked = those(false);
        let on_failure = self.settings.on_failure;
        if asked.is_empty() || (on_failure == OnFailure::Deny && unasked.iter().any(|it| !it.policy.shadow)) {
            let verdict = self.decide_in_outage(intent, charges, false);
            self.backlog.hold_back_entries_since(verdict.now);
            return verdict;
        }
        let Some(mut pending) =
            Batcher::with(self, |batcher| PendingDecision::ask(self, batcher, intent, &asked, self.now()))
        else {
            return self.decide_in_outage(intent, charges, true);
        };
        pending.answered().await;
        let Some((stored, companions)) = pending.verdict() else {
            return self.decide_in_outage(intent, charges, !pending.met_wrong_type());
        };
        self.meters.fallbacks.increment((intent == Intent::Spend).into());
        let records = stored.decision == Decision::Admitted && intent == Intent::Spend;
        // Only the bans and overrides: the entries are recorded below, all at once.
        self.mirror.mirror(&asked, &Verdict { results: SmallVec::new(), ..stored.clone() }, &companions, false);

        let mut own = smallvec![PolicyResult::default(); unasked.len()];
        if on_failure == OnFailure::Local && stored.decision == Decision::Admitted {
            let local = self.mirror.decide_with(Intent::Peek, &unasked);
            if local.decision != Decision::Admitted || local.delay() > stored.delay() {
                drop(pending);
                return self.decide_alone(intent, charges);
            }
            own = local.results;
        }
        for (result, charge) in own.iter_mut().zip(&unasked) {
            result.recorded = records && result.objection.is_none();
            let weight = if result.recorded { result.weight(charge) } else { 0 };
            result.tightest.iter_mut().for_each(|usage| usage.used += weight);
        }
        let mut sources = [own.into_iter(), stored.results.clone().into_iter()];
        let results = reached.iter().filter_map(|&is_reached| sources[usize::from(is_reached)].next()).collect();
        let verdict = Verdict { results, ..stored.clone() };
        if !self.mirror.mirror(charges, &verdict, &[], on_failure == OnFailure::Local) {
            drop(pending);
            return self.decide_alone(intent, charges);
        }
        if records {
            pending.accept(&stored);
            self.backlog.hold_back_entries_since(verdict.now);
        }
        verdict
    }

    fn decide_alone(&self, intent: Intent, charges: &[Charge<'_>]) -> Verdict {
        match intent {
            Intent::Spend => self.decide_locally(charges),
            Intent::Peek => self.mirror.decide_with(intent, charges),
        }
    }
}
