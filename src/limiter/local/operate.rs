//! What an operator asks and does about one client.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Local, decide, window};
use crate::keyspace::{Companion, Key, Locked, LogName, Shards};
use crate::limiter::Usage;
use crate::policy::{Limits, Name, Policy, Span};
use crate::zset::{Millis, Score, ZSet};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientStatus {
    pub now: Millis,
    /// The tier of the client's last request, or else the one that its name settles.
    pub tier: u16,
    /// One for each limit in force.
    pub usages: Vec<Usage>,
    pub in_flight: usize,
    pub banned_until: Option<Millis>,
    pub overridden_until: Option<(Limits, Millis)>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogSize {
    pub entries: usize,
    pub log: Name,
}

impl Local {
    pub fn status(&self, policy: &Policy, client: &[u8]) -> ClientStatus {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name);
        let locked = self.keyspace.lock(key.shard().into());
        let (now, log, empty) = (locked.now(), locked.get(key), ZSet::new());
        let tier = log.and_then(|log| log.tier).unwrap_or_else(|| policy.tier_of_name(client, None));
        let overridden_until = window::override_in(locked.get(key.companion(Companion::Override)), now);
        let limits = overridden_until.as_ref().map_or(policy.limits_of(tier), |(limits, _)| limits);
        let set = log.map_or(&empty, |log| &log.set);
        ClientStatus {
            now,
            tier,
            usages: limits.as_slice().iter().map(|&limit| window::usage(set, limit, now)).collect(),
            in_flight: locked.get(key.companion(Companion::Busy)).map_or(0, |busy| busy.set.len()),
            banned_until: window::in_force_until(locked.get(key.companion(Companion::Ban)), now),
            overridden_until,
        }
    }

    pub fn ban(&self, policy: &Policy, client: &[u8], length: Span) {
        let name = policy.log_name(client);
        let key = self.keyspace.log_key(&name);
        let mut locked = self.keyspace.lock(key.shard().into());
        let until = locked.now() + length.millis();
        decide::start_ban(&mut locked, key, until);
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
        put_override(&mut locked, key, limits.map(|(limits, length)| (limits, now + length.millis())));
    }

    /// The logs with the most entries in their policy's longest window, longest first.
    pub fn top(&self, policy: Option<&Policy>, count: usize) -> Vec<LogSize> {
        let policies = self.policies.load();
        let mut longest = BinaryHeap::<Reverse<LogSize>>::new();
        self.keyspace.for_each(Shards::LOGS, |record, now| {
            let to_beat = longest.peek().filter(|_| longest.len() >= count).map_or(0, |least| least.0.entries);
            if record.set.len() > to_beat
                && let Some(LogName { policy: name, companion: None, .. }) = LogName::parse(record.name())
                && policy.is_none_or(|wanted| wanted.name.as_bytes() == name)
                && let Some(policy) = policies.named(name)
                && let entries = record.set.count_after(window::start(now, policy.retention()))
                && entries > to_beat
            {
                longest.push(Reverse(LogSize { entries, log: Name::from_slice(record.name()) }));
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
}

pub(super) fn put_override(locked: &mut Locked<'_>, key: Key<'_>, limits: Option<(&Limits, Millis)>) {
    locked.remove(key.companion(Companion::Override));
    let Some((limits, until)) = limits else { return };
    locked.update(key.companion(Companion::Override), |record| {
        if let Some(score) = Score::new(until as f64) {
            record.set.insert(limits.to_string().as_bytes(), score);
        }
        record.set_expiry(Some(until));
    });
    locked.edit(key, |log| log.set_expiry(log.expires_at().max(window::expiry(&log.set, limits.longest_window()))));
}
