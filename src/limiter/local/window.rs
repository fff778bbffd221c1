//! The arithmetic of one limit over one log.

use crate::limiter::Usage;
use crate::policy::{Calendar, Limit, Retention};
use crate::zset::{Millis, Weight, ZSet};

/// The first time at which `cost` more fits the limit. A cost above the limit never does, and is told to come back a
/// window after `latest`.
pub fn fits_at(log: Option<&ZSet>, limit: Limit, cost: Weight, latest: Millis, calendar: Calendar<'_>) -> Millis {
    let must_leave = match limit.count().checked_sub(cost) {
        Some(may_stay) => log.and_then(|log| log.last_time_over(may_stay)),
        None => Some(latest),
    };
    must_leave.map_or(0, |entry| limit.window().end(entry, calendar))
}

pub fn usage(log: &ZSet, limit: Limit, time: Millis, calendar: Calendar<'_>) -> Usage {
    let used = log.weight_after(limit.window().start(time, calendar));
    let next_to_leave = used.min(limit.count()).checked_sub(1).and_then(|may_stay| log.last_time_over(may_stay));
    Usage { limit, used, frees_at: next_to_leave.map_or(time, |entry| limit.window().end(entry, calendar)) }
}

pub fn expiry(log: &ZSet, retention: Retention, calendar: Calendar<'_>) -> Option<Millis> {
    log.newest_time().map(|newest| retention.end(newest, calendar))
}
