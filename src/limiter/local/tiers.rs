//! A client's tier when no request is at hand.

use std::sync::Arc;

use super::Local;
use super::notes::{Note, Topic};
use crate::limiter::AccountSource;
use crate::policy::{Policy, Source};

/// Where an account's present plan is to be found.
pub(in crate::limiter) enum PlanSource {
    File(String),
    Noted(Topic),
    /// Only a request can tell.
    Request,
}

impl Local {
    pub fn set_accounts(&self, accounts: Box<dyn AccountSource>) {
        self.accounts.store(Some(Arc::new(accounts)));
    }

    pub(in crate::limiter) fn accounts(&self) -> Option<Arc<Box<dyn AccountSource>>> {
        self.accounts.load_full()
    }

    /// The tier of the client's present plan. If that is not known, the tier of its last request.
    pub fn tier_of_client(&self, policy: &Policy, client: &[u8]) -> u16 {
        self.tier_with_plan(policy, client, self.plan_of_client(policy, client).as_deref())
    }

    /// The client's present plan, if the accounts file or a lookup has told it and the policy has tiers by plan.
    pub fn plan_of_client(&self, policy: &Policy, client: &[u8]) -> Option<String> {
        match self.plan_source(policy, client) {
            PlanSource::File(plan) => Some(plan),
            PlanSource::Noted(topic) => {
                self.notes(&topic, self.keyspace.clock().now()).pop().map(|Note { text, .. }| text)
            }
            PlanSource::Request => None,
        }
    }

    pub(in crate::limiter) fn plan_source(&self, policy: &Policy, client: &[u8]) -> PlanSource {
        let account = account_part(policy).and_then(|at| client.split(|&byte| byte == b'|').nth(at));
        let Some((account, accounts)) = account.and_then(|account| Some((account, self.accounts()?))) else {
            return PlanSource::Request;
        };
        match accounts.plan_in_file(&policy.key, account) {
            Some(plan) => PlanSource::File(plan),
            None if accounts.has_lookups() => PlanSource::Noted(Topic::Plan(account.into())),
            None => PlanSource::Request,
        }
    }

    pub(in crate::limiter) fn tier_with_plan(&self, policy: &Policy, client: &[u8], plan: Option<&str>) -> u16 {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name);
        let last = self.keyspace.lock(key.shard().into()).get(key).and_then(|log| log.notes.tier);
        let by_plan = policy.tier_of_name(client, plan);
        let may_be_in_token = || self.policies.load().credentials().plan_claim.is_some();
        let is_plan_known = plan.is_some_and(|plan| !plan.is_empty() || !may_be_in_token());
        let comes_first_by_match = |last: u16| {
            policy.tier(last).is_some_and(|tier| !tier.matchers.is_empty()) && (by_plan == 0 || last < by_plan)
        };
        last.filter(|&last| !is_plan_known || comes_first_by_match(last)).unwrap_or(by_plan)
    }
}

/// Which part of a client's name is its account, if the policy has tiers by plan.
pub(in crate::limiter) fn account_part(policy: &Policy) -> Option<usize> {
    let at = policy.key.sources.iter().position(|source| *source == Source::Account)?;
    policy.tiers.iter().any(|tier| !tier.plans.is_empty()).then_some(at)
}
