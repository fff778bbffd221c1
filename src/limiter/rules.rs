//! One version of the policies, with a running count of what each has decided.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Cause;
use crate::policy::Policies;
use crate::zset::Weight;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Admitted,
    /// Over a limit, banned or too busy.
    Refused,
    /// Denied, or without a key that can be read.
    Rejected,
    /// A shadow policy would have refused or rejected.
    ShadowRefused,
    /// The store had no room or did not answer.
    Unavailable,
}

impl Outcome {
    pub const ALL: [Self; 5] = [Self::Admitted, Self::Refused, Self::Rejected, Self::ShadowRefused, Self::Unavailable];

    pub fn name(self) -> &'static str {
        match self {
            Self::Admitted => "admitted",
            Self::Refused => "refused",
            Self::Rejected => "rejected",
            Self::ShadowRefused => "shadow_refused",
            Self::Unavailable => "unavailable",
        }
    }
}

impl Cause {
    pub const ALL: [Self; 3] = [Self::Limit, Self::Ban, Self::Busy];

    /// As metrics and the access log give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Limit => "limit",
            Self::Ban => "ban",
            Self::Busy => "concurrency",
        }
    }
}

#[derive(Default)]
struct Counts {
    outcomes: [AtomicU64; Outcome::ALL.len()],
    /// [`Outcome::Refused`], by its cause.
    refusals: [AtomicU64; Cause::ALL.len()],
    spent: AtomicU64,
    missing_usage: AtomicU64,
}

#[derive(Default)]
pub struct Rules {
    pub policies: Arc<Policies>,
    counts: Vec<Arc<Counts>>,
    /// Requests from blocked networks, which no policy sees.
    blocked: Arc<AtomicU64>,
}

impl Rules {
    /// A policy that keeps its name keeps its counts.
    pub(super) fn succeeded_by(&self, policies: Arc<Policies>) -> Self {
        let inherited = |name: &str| self.counts_of(name).cloned().unwrap_or_default();
        let counts = policies.all().iter().map(|policy| inherited(&policy.name)).collect();
        Self { counts, policies, blocked: self.blocked.clone() }
    }

    /// `policy` is a place in [`Policies::all`].
    pub fn count(&self, policy: usize, outcome: Outcome) {
        self.counts[policy].outcomes[outcome as usize].fetch_add(1, Relaxed);
    }

    /// It counts as [`Outcome::Refused`] too.
    pub fn count_refusal(&self, policy: usize, cause: Cause) {
        self.counts[policy].refusals[cause as usize].fetch_add(1, Relaxed);
    }

    pub fn count_blocked(&self) {
        self.blocked.fetch_add(1, Relaxed);
    }

    /// Adds the counts of `other`, which has the same policies.
    pub(super) fn add(&self, other: &Self) {
        for (own, other) in self.counts.iter().zip(&other.counts) {
            let pairs = own.outcomes.iter().zip(&other.outcomes).chain(own.refusals.iter().zip(&other.refusals));
            let pairs = pairs.chain([(&own.spent, &other.spent)]);
            pairs.for_each(|(own, other)| _ = own.fetch_add(other.load(Relaxed), Relaxed));
        }
    }

    pub fn total(&self, policy: usize, outcome: Outcome) -> u64 {
        let own = self.counts[policy].outcomes[outcome as usize].load(Relaxed);
        match outcome {
            Outcome::Refused => own + Cause::ALL.map(|cause| self.refusals(policy, cause)).iter().sum::<u64>(),
            _ => own,
        }
    }

    pub fn refusals(&self, policy: usize, cause: Cause) -> u64 {
        self.counts[policy].refusals[cause as usize].load(Relaxed)
    }

    pub fn blocked(&self) -> u64 {
        self.blocked.load(Relaxed)
    }

    pub(super) fn count_spent(&self, policy: usize, units: Weight) {
        self.counts[policy].spent.fetch_add(units, Relaxed);
    }

    /// For a request that may have outlasted the version of the policies that admitted it.
    pub(super) fn count_spent_in(&self, policy: &str, units: Weight) {
        if let Some(counts) = self.counts_of(policy) {
            counts.spent.fetch_add(units, Relaxed);
        }
    }

    pub fn spent(&self, policy: usize) -> Weight {
        self.counts[policy].spent.load(Relaxed)
    }

    /// Only a policy's first is logged.
    pub(super) fn count_missing_usage(&self, policy: &str) {
        if self.counts_of(policy).is_some_and(|counts| counts.missing_usage.fetch_add(1, Relaxed) == 0) {
            tracing::warn!(
                policy,
                "a reply did not report its usage, so its request was charged an estimate; \
                 weirgate_usage_missing_total counts any more"
            );
        }
    }

    pub fn missing_usage(&self, policy: usize) -> u64 {
        self.counts[policy].missing_usage.load(Relaxed)
    }

    fn counts_of(&self, policy: &str) -> Option<&Arc<Counts>> {
        self.counts.get(self.policies.all().binary_search_by(|known| known.name.as_str().cmp(policy)).ok()?)
    }
}
