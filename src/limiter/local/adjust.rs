//! Changes to a client's log or ban that no decision makes.

use super::write::LogWriter;
use super::{BanAndOverride, Local, companions};
use crate::keyspace::Record;
use crate::limiter::successor::{Call, SentCharge};
use crate::policy::{Charge, Span};

impl Local {
    /// As [`crate::limiter::Limiter::refund`].
    pub(in crate::limiter) fn refund(&self, charge: &Charge<'_>) {
        let key = self.keyspace.log_key(&charge.log);
        let mut locked = self.keyspace.lock(key.shard().into());
        let companions = BanAndOverride::read(&locked, key);
        let limits = companions.limits(charge.limits());
        if limits.is_unlimited() || locked.get(key).is_none() {
            self.repeat_in_successor(locked, || Call::Refund(SentCharge::of(charge)));
            return;
        }
        let now = locked.now();
        let policy = charge.policy;
        let calendar = self.calendar_of(policy);
        let mut starts: Vec<i64> = limits.as_slice().iter().map(|limit| limit.window().start(now, calendar)).collect();
        starts.sort_unstable();
        let retention = limits.retention(policy.retention());
        let take_cost = |log: &mut Record| {
            let take = |left, &start| left - log.set.take_oldest(start, now as i64, left);
            starts.iter().rfold(charge.cost, take) < charge.cost
        };
        LogWriter { key, policy, retention, calendar, ip: None, is_full: false }.write(&mut locked, take_cost, |_| ());
        self.repeat_in_successor(locked, || Call::Refund(SentCharge::of(charge)));
    }

    /// Bans the client for `length`, unless its ban lasts longer.
    pub(in crate::limiter) fn extend_ban(&self, log: &[u8], length: Span) {
        let key = self.keyspace.log_key(log);
        let mut locked = self.keyspace.lock(key.shard().into());
        let until = Some(locked.now() + length.millis());
        if companions::banned_until(&locked, key) < until {
            companions::set_ban(&mut locked, key, until, None);
        }
        self.repeat_in_successor(locked, || Call::ExtendBan { log: log.into(), length: length.to_string() });
    }
}
