//! `alert_at`: one message when a client reaches a share of its longest limit, for each period and all replicas.

use std::sync::Arc;

use super::local::{Note, Topic};
use super::{Cause, Limiter, PolicyResult, Verdict};
use crate::policy::{Charge, Share};

impl Limiter {
    pub(super) fn raise_alerts(self: &Arc<Self>, charge: &Charge<'_>, result: &PolicyResult, verdict: &Verdict) {
        let Some(&limit) = result.limits(charge).as_slice().last() else { return };
        let used = result.used_of_longest;
        // With costs above 1, a client is refused before it has used the last unit.
        let is_spent = result.objection.is_some_and(|objection| objection.cause == Cause::Limit)
            && used > 0
            && used.saturating_add(charge.cost) > limit.count();
        let is_reached = |share: &&Share| is_spent || share.is_reached(used, limit.count());
        for &share in charge.policy.alert_at.iter().filter(is_reached) {
            let now = verdict.now;
            let ends = limit.window().end(now, charge.policy.calendar(verdict.wall_offset.calendar));
            let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
            if !self.alerts.is_new((&charge.log, limit.count(), share), now, ends) {
                continue;
            }
            let limiter = self.clone();
            let log = charge.log.clone();
            let policy = charge.policy.name.clone();
            let client = charge.client().to_owned();
            let note = Note { text: format!("{share} of {limit}"), ends };
            runtime.spawn(async move {
                // If the store is away, a repeated alert is better than a lost one.
                if limiter.add_note(Topic::Alerts(log), note, now).await != Ok(false) {
                    tracing::warn!(policy, client, share = share.percent(), used, %limit, "quota alert");
                }
            });
        }
    }
}
