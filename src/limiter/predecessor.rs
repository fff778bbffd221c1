//! Deciding and settling for an old process after an upgrade, by this process's settings.

use std::collections::HashSet;
use std::sync::Arc;

use super::successor::{Answer, Call, SentCharge, SentSettlement, SentStatus, SentUsage, SentVerdict};
use super::{ClientStatus, Hold, Intent, Limiter, PolicyResult, Settlement, Verdict};
use crate::keyspace::{Companion, Keyspace};
use crate::policy::{Charge, Name, OWN_TIER, Policies, Policy, Retention};
use crate::zset::EntryId;

/// Requests in flight, each as its log and its id.
pub type Slots = HashSet<(Vec<u8>, u128)>;

pub struct Predecessor {
    limiter: Arc<Limiter>,
    /// What it has yet to release.
    pub slots: Slots,
}

pub fn slots_in(keyspace: &Keyspace, logs: impl IntoIterator<Item = Vec<u8>>) -> Slots {
    let mut slots = Slots::new();
    for log in logs {
        let key = keyspace.log_key(&log).companion(Companion::Busy);
        if let Some(busy) = keyspace.lock(key.shard().into()).get(key) {
            let entries = busy.set.log_entries(0..busy.set.len()).into_iter().flatten();
            slots.extend(entries.map(|entry| (log.clone(), entry.id().bits())));
        }
    }
    slots
}

impl Predecessor {
    pub fn new(limiter: Arc<Limiter>, slots: Slots) -> Self {
        Self { limiter, slots }
    }

    pub async fn answer(&mut self, call: Call) -> Answer {
        let local = &self.limiter.local;
        match call {
            Call::Decide { intent, charges } => {
                return Answer::Verdict(SentVerdict::of(self.decide(intent, &charges).await));
            }
            Call::IsBanned { log } => return Answer::IsBanned(local.is_banned(&log)),
            Call::IsBlocked(ip) => return Answer::IsBlocked(local.blocks().covers(ip)),
            Call::Status(sent) => return self.status(&sent).await.map_or(Answer::Done, Answer::Status),
            Call::Lookup { key } => {
                return Answer::Lookup(local.accounts().map(|accounts| accounts.cached_answer(key)).into());
            }
            Call::Settle(settlement) => self.settle(settlement),
            Call::Refund(sent) => {
                Terms::of(&local.policies(), &sent).iter().for_each(|terms| local.refund(&terms.charge()))
            }
            Call::ExtendBan { log, length } => {
                length.parse().into_iter().for_each(|length| local.extend_ban(&log, length))
            }
        }
        Answer::Done
    }

    /// For an old process that has ended. If it was killed, nothing else would free them.
    pub fn release_slots(self) {
        let keyspace = self.limiter.local.keyspace();
        for (log, id) in self.slots.iter().filter_map(|(log, id)| Some((log, EntryId::from_bits(*id)?))) {
            let key = keyspace.log_key(log).companion(Companion::Busy);
            keyspace.lock(key.shard().into()).update(key, |busy| busy.set.forget(id.into()));
        }
    }

    async fn status(&self, sent: &SentCharge) -> Option<SentStatus> {
        let terms = Terms::of(&self.limiter.local.policies(), sent)?;
        let ClientStatus { now, usages, in_flight, companions, .. } =
            self.limiter.status_of(&terms.charge()).await.ok()?;
        Some(SentStatus {
            now,
            usages: usages.into_iter().map(SentUsage::of).collect(),
            in_flight,
            banned_until: companions.banned_until,
            overridden_until: companions.overridden_until.map(|(limits, until)| (limits.to_string(), until)),
        })
    }

    async fn decide(&mut self, intent: Intent, sent: &[SentCharge]) -> Verdict {
        let policies = self.limiter.local.policies();
        // A policy that is no longer in the settings has no say.
        let (places, terms): (Vec<_>, Vec<_>) =
            sent.iter().enumerate().filter_map(|(place, sent)| Some((place, Terms::of(&policies, sent)?))).unzip();
        let charges: Vec<_> = terms.iter().map(Terms::charge).collect();
        let verdict = self.limiter.decide_with(intent, &charges).await;
        let mut results = vec![PolicyResult::default(); sent.len()];
        for ((place, charge), result) in places.into_iter().zip(&charges).zip(&verdict.results) {
            if result.recorded && charge.policy.tracks_flight() {
                let log = charge.log.to_vec();
                let id = result.id(&verdict).bits();
                if sent[place].tracks_flight {
                    self.slots.insert((log, id));
                } else {
                    let spent = result.weight(charge);
                    self.settle(SentSettlement {
                        log,
                        id,
                        reserved: spent,
                        spent,
                        releases_slot: true,
                        windows: Vec::new(),
                    });
                }
            }
            results[place] = result.clone();
        }
        Verdict { results: results.into(), ..verdict }
    }

    fn settle(&mut self, SentSettlement { log, id, reserved, spent, releases_slot, windows }: SentSettlement) {
        if releases_slot {
            self.slots.remove(&(log.clone(), id));
        }
        let policies = self.limiter.local.policies();
        let Some(((_, policy), id)) = policies.of_log(&log).zip(EntryId::from_bits(id)) else { return };
        let windows = windows.iter().filter_map(|window| window.parse().ok());
        let hold = Hold {
            policy: policy.clone(),
            log: Name::from_slice(&log),
            id,
            reserved,
            ceiling: spent,
            retention: windows.fold(self.limiter.local.retention(policy, &log), Retention::with),
            settled: false,
            in_flight: releases_slot,
        };
        self.limiter.settle(&Settlement { hold: &hold, spent, releases_slot });
    }
}

/// A charge that was sent, under this process's version of its policy.
struct Terms<'a> {
    sent: &'a SentCharge,
    policy: Arc<Policy>,
    index: usize,
    tier: u16,
}

impl<'a> Terms<'a> {
    fn of(policies: &Policies, sent: &'a SentCharge) -> Option<Self> {
        let (index, policy) = policies.of_log(&sent.log)?;
        let namesakes = (1..).zip(&policy.tiers).filter(|(_, tier)| tier.name == sent.tier_name);
        let tier = match sent.tier_name.as_str() {
            "" => sent.tier,
            _ => namesakes
                .map(|(number, _): (u16, _)| number)
                .min_by_key(|number| number.abs_diff(sent.tier))
                .unwrap_or(0),
        };
        let max_wait = sent.max_wait.parse().ok()?;
        let ban = policy.ban.filter(|_| sent.may_ban);
        if sent.own_limits.is_none() && max_wait == policy.max_wait && ban == policy.ban && !sent.is_take {
            return Some(Self { sent, policy: policy.clone(), index, tier });
        }
        let limits = sent.own_limits.as_ref().map_or(Ok(policy.limits_of(tier).clone()), |own| own.parse()).ok()?;
        let own = Policy {
            max_wait,
            ban,
            is_for_take: sent.is_take,
            concurrent: policy.concurrent,
            count_status: policy.count_status.clone(),
            actual_cost: policy.actual_cost.clone(),
            ..policy.with_limits(limits)
        };
        Some(Self { sent, policy: own.into(), index, tier: OWN_TIER })
    }

    fn charge(&self) -> Charge<'_> {
        let Self { sent, ref policy, index, tier } = *self;
        Charge { policy, index, log: Name::from_slice(&sent.log), tier, cost: sent.cost, ip: sent.ip }
    }
}

impl Limiter {
    /// Whether a shared store may be without some of the entries in this process's logs.
    pub fn store_lacks_entries(&self) -> bool {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.lacks_entries(),
            _ => true,
        }
    }

    /// Has every entry sent to the shared store, if there is one.
    pub fn resend_entries(&self) {
        #[cfg(feature = "store")]
        self.shared.iter().for_each(|shared| shared.resend_entries());
    }
}
