//! Warnings about settings that are valid, but unlikely to do what was meant.

use super::Config;
use crate::policy::{Matcher, Policies, Policy, Source};

const MOST_PLANS_LISTED: usize = 10;

pub fn warnings(config: &Config) -> Vec<String> {
    let mut warnings = of_policies(&config.policies);
    let file = config.identities.file();
    let unnamed = file.iter().flat_map(|file| file.plans()).filter(|plan| !config.policies.names_plan(plan));
    warnings.extend(unnamed.take(MOST_PLANS_LISTED).map(|plan| {
        format!("accounts.file: no tier names the plan {plan:?}, so it has the base limits; if that is meant, leave it empty")
    }));
    let accounts = config.settings.accounts.as_ref();
    if file.is_some_and(|file| file.is_empty()) && accounts.is_some_and(|accounts| accounts.lookup_url.is_none()) {
        warnings.push("accounts.file: no row has a key, so every request counts as having no account".into());
    }
    if accounts.is_some_and(|accounts| accounts.lookup_url.is_some() && accounts.lookup_secret.is_none()) {
        warnings.push("accounts.lookup_url: without `lookup_secret`, the application cannot tell who is asking".into());
    }
    warnings
}

fn of_policies(policies: &Policies) -> Vec<String> {
    let by_address: Vec<&Policy> =
        policies.all().iter().map(|policy| &**policy).filter(|policy| binds_an_address(policy)).collect();
    let denials: Vec<&Policy> =
        policies.all().iter().map(|policy| &**policy).filter(|p| p.deny && !p.shadow && p.unless.is_empty()).collect();
    let mut warnings = Vec::new();
    for policy in policies.all().iter().filter(|policy| !policy.matchers.is_empty()) {
        let name = &policy.name;
        let mut alike = denials.iter().filter(|denial| denial.is_for_descriptors() == policy.is_for_descriptors());
        let denied_by = alike.find(|denial| !policy.deny && covers(&denial.matchers, policy));
        if covers(policies.exempt(), policy) {
            warnings.push(format!("policy.{name} can never apply: `exempt` covers all that it matches"));
        } else if covers(&policy.unless, policy) {
            warnings.push(format!("policy.{name} can never apply: its `unless` covers all that it matches"));
        } else if let Some(denial) = denied_by {
            warnings.push(format!("policy.{name} can never apply: policy.{} denies all that it matches", denial.name));
        } else if let Some(source) = policy.key.sources.iter().find(|source| can_be_invented(source))
            && !policy.deny
            && !policy
                .matchers
                .iter()
                .all(|inner| by_address.iter().flat_map(|p| &p.matchers).any(|outer| outer.covers(inner)))
        {
            warnings.push(format!(
                "policy.{name}: a client can escape it by inventing values of {source}, \
                 because no policy limits the same requests by address; add one with key = \"ip\""
            ));
        }
    }
    warnings
}

fn covers(outer: &[Matcher], policy: &Policy) -> bool {
    policy.matchers.iter().all(|inner| outer.iter().any(|outer| outer.covers(inner)))
}

fn can_be_invented(source: &Source) -> bool {
    source.is_credential() || matches!(source, Source::Path(_) | Source::Host)
}

/// Accounts and verified claims count too: without one, the client is its address.
fn binds_an_address(policy: &Policy) -> bool {
    let key = &policy.key;
    let always_keyed = key.on_missing != crate::policy::OnMissingKey::Skip || key.sources == [Source::Ip];
    let per_client = !key.sources.iter().any(can_be_invented) && key.sources != [Source::Global];
    !policy.shadow && !policy.is_for_descriptors() && !policy.limits.is_unlimited() && always_keyed && per_client
}
