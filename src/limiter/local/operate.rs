//! What an operator asks and does about one client.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{BanAndOverride, Local, companions, window};
use crate::keyspace::{Companion, LogName, Record, Shards};
use crate::limiter::Usage;
use crate::policy::{Charge, Limits, Name, Policies, Policy, Span};
use crate::zset::{Millis, Weight, ZSet};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientStatus {
    pub now: Millis,
    pub tier: u16,
    /// One for each limit in force.
    pub usages: Vec<Usage>,
    pub in_flight: usize,
    pub companions: BanAndOverride,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogSize {
    pub used: Weight,
    pub log: Name,
}

impl Local {
    pub fn status(&self, policy: &Policy, client: &[u8]) -> ClientStatus {
        self.status_in_tier(policy, client, self.tier_of_client(policy, client))
    }

    pub fn status_in_tier(&self, policy: &Policy, client: &[u8], tier: u16) -> ClientStatus {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name);
        let locked = self.keyspace.lock(key.shard().into());
        let now = locked.now();
        let log = locked.get(key);
        let companions = BanAndOverride::read(&locked, key);
        let calendar = self.calendar_of(policy);
        let empty = ZSet::new();
        let usage = |&limit| window::usage(log.map_or(&empty, |log| &log.set), limit, now, calendar);
        ClientStatus {
            now,
            tier,
            usages: companions.limits(policy.limits_of(tier)).as_slice().iter().map(usage).collect(),
            in_flight: locked.get(key.companion(Companion::Busy)).map_or(0, |busy| busy.set.len()),
            companions,
        }
    }

    pub(in crate::limiter) fn is_banned(&self, log: &[u8]) -> bool {
        let key = self.keyspace.log_key(log);
        self.is_banned_in_successor(log)
            .unwrap_or_else(|| companions::banned_until(&self.keyspace.lock(key.shard().into()), key).is_some())
    }

    /// The smallest count in an override of the charge's limits. One in a shared store is known once it has been met.
    pub fn smallest_override(&self, charge: &Charge<'_>) -> Option<Weight> {
        let key = self.keyspace.log_key(&charge.log);
        let overridden = match self.status_in_successor(charge) {
            Some(status) => status.companions.overridden_until,
            None => companions::overridden_until(&self.keyspace.lock(key.shard().into()), key),
        };
        overridden?.0.smallest_count()
    }

    /// After an operator has edited a log or its override, makes the log last for as long as its entries count.
    pub fn extend_expiry(&self, name: &[u8]) {
        let policies = self.policies.load();
        let Some(LogName { log, policy, .. }) = LogName::parse(name) else { return };
        let Some(policy) = policies.named(policy) else { return };
        let retention = self.retention(policy, log);
        let key = self.keyspace.log_key(log);
        self.keyspace.lock(key.shard().into()).edit(key, |log| {
            log.notes.merged_minute = 0;
            let needed = window::expiry(&log.set, retention, self.calendar(&policies));
            log.set_expiry(log.expires_at().map(|expiry| expiry.max(needed.unwrap_or(0))));
        });
    }

    /// The reason is the ban's one member.
    pub fn ban(&self, policy: &Policy, client: &[u8], length: Span, reason: &str) {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name).companion(Companion::Ban);
        let mut locked = self.keyspace.lock(key.shard().into());
        let until = locked.now() + length.millis();
        companions::set_text(&mut locked, key, Some((reason, until)));
    }

    /// Says whether there was a ban.
    pub fn unban(&self, policy: &Policy, client: &[u8]) -> bool {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name).companion(Companion::Ban);
        self.keyspace.lock(key.shard().into()).remove(key).is_some()
    }

    /// Forgets the client's log and ban, and returns how many of the two there were.
    pub fn reset(&self, policy: &Policy, client: &[u8]) -> usize {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name);
        let mut locked = self.keyspace.lock(key.shard().into());
        [key, key.companion(Companion::Ban)].into_iter().filter_map(|key| locked.remove(key)).count()
    }

    /// Gives the client other limits for a time; `None` ends that.
    pub fn set_override(&self, policy: &Policy, client: &[u8], limits: Option<(&Limits, Span)>) {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name);
        let mut locked = self.keyspace.lock(key.shard().into());
        let now = locked.now();
        let until = limits.map(|(limits, length)| (limits.clone(), now + length.millis()));
        companions::set_override(&mut locked, key, until.as_ref());
        drop(locked);
        self.extend_expiry(&name);
    }

    /// The logs that have used most in their policy's longest window, the most first.
    pub fn top(&self, policy: Option<&Policy>, count: usize) -> Vec<LogSize> {
        let policies = self.policies.load();
        let mut longest = BinaryHeap::<Reverse<LogSize>>::new();
        self.keyspace.for_each(Shards::LOGS, |record, now| {
            let to_beat = longest.peek().filter(|_| longest.len() >= count).map_or(0, |Reverse(least)| least.used);
            if record.set.weight_after(-1) > to_beat
                && let Some(used) = self.use_of(&policies, policy, record, now).filter(|used| *used > to_beat)
            {
                longest.push(Reverse(LogSize { used, log: Name::from_slice(record.name()) }));
                if longest.len() > count {
                    longest.pop();
                }
            }
        });
        let mut longest: Vec<LogSize> = longest.into_sorted_vec().into_iter().map(|size| size.0).collect();
        // A scan may meet a record twice.
        longest.dedup_by(|a, b| a.log == b.log);
        longest
    }

    /// Shows `visit` each log with its use of its policy's longest window. A log may come up twice.
    pub(in crate::limiter) fn for_each_use(&self, policy: Option<&Policy>, mut visit: impl FnMut(&[u8], Weight)) {
        let policies = self.policies.load();
        self.keyspace.for_each(Shards::LOGS, |record, now| {
            self.use_of(&policies, policy, record, now).into_iter().for_each(|used| visit(record.name(), used));
        });
    }

    /// As [`Self::for_each_use`], with each log's status. It copies the names of one shard at a time.
    pub(in crate::limiter) fn for_each_status(
        &self,
        only: Option<&Policy>,
        mut visit: impl FnMut(&[u8], ClientStatus),
    ) {
        let policies = self.policies.load();
        for shard in Shards::LOGS.iter() {
            let mut logs = Vec::new();
            self.keyspace.for_each(shard.into(), |record, _| logs.push(Name::from_slice(record.name())));
            for log in &logs {
                if let Some((policy, client)) = owner(&policies, only, log) {
                    visit(log, self.status(policy, client));
                }
            }
        }
    }

    fn use_of(&self, policies: &Policies, only: Option<&Policy>, record: &Record, now: Millis) -> Option<Weight> {
        let (policy, _) = owner(policies, only, record.name())?;
        Some(record.set.weight_after(policy.retention().start(now, self.calendar(policies))))
    }
}

/// The policy and the client, if `key` is a log, and of the `only` policy if one is given.
pub(in crate::limiter) fn owner<'a>(
    policies: &'a Policies,
    only: Option<&Policy>,
    key: &'a [u8],
) -> Option<(&'a Policy, &'a [u8])> {
    let name = LogName::parse(key).filter(|name| name.companion.is_none())?;
    let is_wanted = only.is_none_or(|only| only.name.as_bytes() == name.policy);
    Some((policies.named(name.policy).filter(|_| is_wanted)?, name.client))
}
