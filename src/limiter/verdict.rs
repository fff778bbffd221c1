//! What the limiter says of a request.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::keyspace::WallOffset;
use crate::policy::{Charge, Limit, Limits, Retention};
use crate::zset::{EntryId, Millis, Weight};

/// The wait suggested to a client with too many requests in flight.
pub(super) const BUSY_RETRY: Millis = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Intent {
    Spend,
    /// An admission records nothing. A refusal is like any other, and may start a ban.
    Peek,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Decision {
    /// The request may go at its id's millisecond, which is in the future if it must wait for a slot.
    Admitted,
    /// A retry passes from this time on, unless others spend the quota first.
    Refused { retry_at: Millis },
    /// Its network was blocked while it waited. No log has a say, so there are no results.
    Blocked,
    /// A new client, and memory is full, or its address has taken its share of it.
    NoRoom,
    /// The shared store is away, and the settings say to admit nothing without it.
    Unavailable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Limit,
    Ban,
    /// Too many requests in flight. Nobody knows when one ends, so the retry time is a hint.
    Busy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objection {
    pub cause: Cause,
    pub retry_at: Millis,
}

/// How much of one limit a client has used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub limit: Limit,
    pub used: Weight,
    /// When [`Self::remaining`] next grows; the present if nothing is used.
    pub frees_at: Millis,
}

impl Usage {
    pub fn remaining(self) -> Weight {
        self.limit.count().saturating_sub(self.used)
    }

    /// Orders by least remaining, and then by the longest wait for more.
    pub fn slack(&self) -> impl Ord + use<> {
        (self.remaining(), std::cmp::Reverse(self.frees_at))
    }
}

/// What the decision means for one charge.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PolicyResult {
    /// Why this policy refused, or would have if it is a shadow.
    pub objection: Option<Objection>,
    /// The limit with the least slack. `None` for a client without limits.
    pub tightest: Option<Usage>,
    /// What is used of the limit with the longest window, if the policy has `alert_at`.
    pub used_of_longest: Weight,
    /// An operator's override, which took the place of the charge's limits.
    pub overridden: Option<Limits>,
    /// Whether the request's entry joined the log, and its id the requests in flight.
    pub recorded: bool,
    /// How far this log's clock was behind the verdict's, in milliseconds: each node of a Cluster has its own.
    pub behind: u32,
}

impl PolicyResult {
    pub fn limits<'a>(&'a self, charge: &Charge<'a>) -> &'a Limits {
        self.overridden.as_ref().unwrap_or(charge.limits())
    }

    /// The request's id in this log.
    pub fn id(&self, verdict: &Verdict) -> EntryId {
        verdict.id.at(verdict.id.millis() - Millis::from(self.behind))
    }

    /// The weight that recording the charge adds.
    pub fn weight(&self, charge: &Charge<'_>) -> Weight {
        if self.limits(charge).is_unlimited() { 0 } else { charge.cost }
    }

    /// Whether the cost is above a limit, whatever has been used.
    pub fn never_fits(&self, charge: &Charge<'_>) -> bool {
        self.limits(charge).smallest_count().is_some_and(|count| count < charge.cost)
    }

    pub fn retention(&self, charge: &Charge<'_>) -> Retention {
        let own = charge.policy.retention();
        self.overridden.as_ref().map_or(own, |limits| limits.retention(own))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub decision: Decision,
    /// The store's time at the decision.
    pub now: Millis,
    pub wall_offset: WallOffset,
    /// The request's id, and its entry's in each log.
    pub id: EntryId,
    /// One for each charge, in order.
    pub results: SmallVec<[PolicyResult; 1]>,
}

impl Verdict {
    /// How long an admitted request must be held.
    pub fn delay(&self) -> Millis {
        self.id.millis().saturating_sub(self.now)
    }

    /// The refusal of an admitted request that cannot be held until its time.
    pub(super) fn without_waiting(mut self, charges: &[Charge<'_>]) -> Self {
        let retry_at = self.id.millis();
        for (charge, result) in charges.iter().zip(&mut self.results) {
            result.recorded = false;
            if !charge.policy.longest_wait().is_zero() {
                result.objection = Some(Objection { cause: Cause::Limit, retry_at });
            }
        }
        Self { decision: Decision::Refused { retry_at }, id: self.id.at(self.now), ..self }
    }

    /// Whole seconds from the response to `time`, rounded up.
    pub fn seconds_until(&self, time: Millis) -> u64 {
        time.saturating_sub(self.now + self.delay()).div_ceil(1000)
    }
}
