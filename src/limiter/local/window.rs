//! The arithmetic of one sliding window over one log. Scores are rounded up, since an operator may write fractions.

use crate::keyspace::Record;
use crate::limiter::Usage;
use crate::policy::{Limit, Limits, Span};
use crate::zset::{EntryId, Millis, ZSet};

/// The time of the entry that has `newer` entries after it.
#[inline]
pub fn time_from_end(log: &ZSet, newer: usize) -> Option<Millis> {
    let rank = log.len().checked_sub(newer + 1)?;
    if let Some(id) = log.id_at(rank) {
        return Some(id.millis());
    }
    let score = log.score_at(rank)?;
    let whole = score.min(EntryId::MAX_MILLIS as f64) as Millis;
    Some(whole + Millis::from((whole as f64) < score))
}

/// The first time at which `cost` more entries fit the limit. It reads one entry, however long the log is.
#[inline]
pub fn fits_at(log: &ZSet, limit: Limit, cost: u32) -> Millis {
    let may_stay = limit.count().saturating_sub(cost) as usize;
    time_from_end(log, may_stay).map_or(0, |must_leave| must_leave + limit.window().millis())
}

/// The score up to which entries are outside a window that ends at `time`.
#[inline]
pub fn start(time: Millis, window: Span) -> i64 {
    time as i64 - window.millis() as i64
}

#[inline(always)]
pub fn usage(log: &ZSet, limit: Limit, time: Millis) -> Usage {
    let used = u32::try_from(log.count_after(start(time, limit.window()))).unwrap_or(u32::MAX);
    let next_to_leave = used.min(limit.count()).checked_sub(1).and_then(|newer| time_from_end(log, newer as usize));
    Usage { limit, used, frees_at: next_to_leave.map_or(time, |entry| entry + limit.window().millis()) }
}

#[inline]
pub fn expiry(log: &ZSet, retention: Span) -> Option<Millis> {
    time_from_end(log, 0).map(|newest| newest + retention.millis())
}

/// When the ban or override that a companion holds ends, if that is still to come.
#[inline]
pub fn in_force_until(companion: Option<&Record>, now: Millis) -> Option<Millis> {
    time_from_end(&companion?.set, 0).filter(|&until| until > now)
}

/// The limits of an `:override` set that is in force, and when they end.
#[inline]
pub fn override_in(companion: Option<&Record>, now: Millis) -> Option<(Limits, Millis)> {
    let until = in_force_until(companion, now)?;
    Some((limits_in(&companion?.set)?, until))
}

#[cold]
fn limits_in(set: &ZSet) -> Option<Limits> {
    let mut limits = None;
    set.for_each(set.len() - 1..set.len(), |member, _| limits = String::from_utf8_lossy(member).parse().ok());
    limits
}
