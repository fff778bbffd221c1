//! After an upgrade the logs are in the new process, and the old one calls it. `predecessor` is the other end.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{Decision, Hold, Intent, Objection, PolicyResult, Settlement, Usage, Verdict};
use crate::keyspace::WallOffset;
use crate::policy::{Charge, OWN_TIER};
use crate::zset::{EntryId, Millis, Weight};

/// The process that has this one's logs. A call blocks.
pub trait Successor: Send + Sync {
    fn call(&self, call: Call) -> Result<Answer, CallError>;
}

#[derive(Clone, Copy, Debug)]
pub enum CallError {
    /// The upgrade was undone, so this process's logs count again.
    TakenBack,
    Unreachable,
}

#[derive(Serialize, Deserialize)]
pub enum Call {
    Decide {
        intent: Intent,
        charges: Vec<SentCharge>,
    },
    Settle(SentSettlement),
    Refund(SentCharge),
    ExtendBan {
        log: Vec<u8>,
        length: String,
    },
    IsBanned {
        log: Vec<u8>,
    },
    IsBlocked(IpAddr),
    Status(SentCharge),
    /// What the application last said of the key with this digest.
    Lookup {
        key: u128,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    Verdict(SentVerdict),
    Done,
    IsBanned(bool),
    IsBlocked(bool),
    Status(SentStatus),
    Lookup(serde_json::Value),
}

/// Policy and tier go by name, since the other process may have other settings. What a caller can choose goes along.
#[derive(Serialize, Deserialize)]
pub struct SentCharge {
    pub(super) log: Vec<u8>,
    pub(super) tier: u16,
    pub(super) tier_name: String,
    pub(super) own_limits: Option<String>,
    pub(super) max_wait: String,
    pub(super) may_ban: bool,
    pub(super) is_take: bool,
    pub(super) cost: Weight,
    pub(super) ip: Option<IpAddr>,
    /// Whether the caller will say when the request has ended.
    pub(super) tracks_flight: bool,
}

#[derive(Serialize, Deserialize)]
pub struct SentSettlement {
    pub(super) log: Vec<u8>,
    pub(super) id: u128,
    pub(super) reserved: Weight,
    pub(super) spent: Weight,
    pub(super) releases_slot: bool,
    /// Those that the log must be kept for.
    pub(super) windows: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SentVerdict {
    decision: Decision,
    now: Millis,
    wall_offset: [i64; 2],
    id: u128,
    results: Vec<SentResult>,
}

#[derive(Serialize, Deserialize)]
struct SentResult {
    objection: Option<Objection>,
    tightest: Option<SentUsage>,
    used_of_longest: Weight,
    overridden: Option<String>,
    recorded: bool,
    behind: u32,
}

/// The limit, what is used of it, and when more is free.
#[derive(Serialize, Deserialize)]
pub(super) struct SentUsage(String, Weight, Millis);

#[derive(Serialize, Deserialize)]
pub struct SentStatus {
    pub(super) now: Millis,
    pub(super) usages: Vec<SentUsage>,
    pub(super) in_flight: usize,
    pub(super) banned_until: Option<Millis>,
    pub(super) overridden_until: Option<(String, Millis)>,
}

impl SentUsage {
    pub(super) fn of(usage: Usage) -> Self {
        Self(usage.limit.to_string(), usage.used, usage.frees_at)
    }

    pub(super) fn read(self) -> Option<Usage> {
        Some(Usage { limit: self.0.parse().ok()?, used: self.1, frees_at: self.2 })
    }
}

impl Call {
    pub(super) fn decide(intent: Intent, charges: &[Charge<'_>]) -> Self {
        Self::Decide { intent, charges: charges.iter().map(SentCharge::of).collect() }
    }

    pub(super) fn settle(&Settlement { hold, spent, releases_slot }: &Settlement<'_>) -> Self {
        let windows = hold.retention.windows().map(|window| window.to_string()).collect();
        let Hold { ref log, id, reserved, .. } = *hold;
        Self::Settle(SentSettlement { log: log.to_vec(), id: id.bits(), reserved, spent, releases_slot, windows })
    }
}

impl SentCharge {
    pub(super) fn of(charge: &Charge<'_>) -> Self {
        let policy = charge.policy;
        Self {
            log: charge.log.to_vec(),
            tier: charge.tier,
            tier_name: policy.tier(charge.tier).map(|tier| tier.name.clone()).unwrap_or_default(),
            own_limits: (charge.tier == OWN_TIER).then(|| charge.limits().to_string()),
            max_wait: policy.max_wait.to_string(),
            may_ban: policy.ban.is_some(),
            is_take: policy.is_for_take,
            cost: charge.cost,
            ip: charge.ip,
            tracks_flight: policy.tracks_flight(),
        }
    }
}

impl SentVerdict {
    pub(super) fn of(verdict: Verdict) -> Self {
        let Verdict { decision, now, wall_offset, id, results } = verdict;
        let sent = |PolicyResult { objection, tightest, used_of_longest, overridden, recorded, behind }| SentResult {
            objection,
            tightest: tightest.map(SentUsage::of),
            used_of_longest,
            overridden: overridden.map(|limits| limits.to_string()),
            recorded,
            behind,
        };
        let wall_offset = [wall_offset.present, wall_offset.calendar];
        Self { decision, now, wall_offset, id: id.bits(), results: results.into_iter().map(sent).collect() }
    }

    pub(super) fn read(self) -> Option<Verdict> {
        let Self { decision, now, wall_offset: [present, calendar], id, results } = self;
        let read = |SentResult { objection, tightest, used_of_longest, overridden, recorded, behind }| PolicyResult {
            objection,
            tightest: tightest.and_then(SentUsage::read),
            used_of_longest,
            overridden: overridden.and_then(|limits| limits.parse().ok()),
            recorded,
            behind,
        };
        let results = results.into_iter().map(read).collect();
        Some(Verdict {
            decision,
            now,
            wall_offset: WallOffset { present, calendar },
            id: EntryId::from_bits(id)?,
            results,
        })
    }
}

/// It is filled while every shard is locked, so whoever holds a shard and finds it empty has the logs that count.
#[derive(Default)]
pub(super) struct SuccessorSlot {
    /// All that a request reads, until there is an upgrade.
    is_filled: AtomicBool,
    successor: Mutex<Option<Arc<dyn Successor>>>,
}

impl SuccessorSlot {
    pub fn get(&self) -> Option<Arc<dyn Successor>> {
        if self.is_filled.load(SeqCst) { self.successor.lock().clone() } else { None }
    }

    pub fn set(&self, successor: Option<Arc<dyn Successor>>) {
        let mut slot = self.successor.lock();
        self.is_filled.store(successor.is_some(), SeqCst);
        *slot = successor;
    }
}
