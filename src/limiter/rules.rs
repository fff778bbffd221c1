//! One version of the policies, with a running count of what each has decided.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::policy::Policies;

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

type Counts = [AtomicU64; Outcome::ALL.len()];

#[derive(Default)]
pub struct Rules {
    pub policies: Arc<Policies>,
    counts: Vec<Arc<Counts>>,
}

impl Rules {
    /// A policy that keeps its name keeps its counts.
    pub(super) fn succeeded_by(&self, policies: Arc<Policies>) -> Self {
        let inherited = |name: &str| {
            let at = self.policies.all().binary_search_by(|old| old.name.as_str().cmp(name));
            at.map_or_else(|_| Arc::default(), |at| self.counts[at].clone())
        };
        Self { counts: policies.all().iter().map(|policy| inherited(&policy.name)).collect(), policies }
    }

    /// `policy` is a place in [`Policies::all`].
    pub fn count(&self, policy: usize, outcome: Outcome) {
        self.counts[policy][outcome as usize].fetch_add(1, Relaxed);
    }

    pub fn total(&self, policy: usize, outcome: Outcome) -> u64 {
        self.counts[policy][outcome as usize].load(Relaxed)
    }
}
