//! Writing to a log. Every write also trims the log, merges what is due, and sets its expiry.

use std::net::IpAddr;

use super::merge::{Grid, Resolution, merge_days};
use super::{companions, window};
use crate::keyspace::{Companion, Key, Locked, Record};
use crate::policy::{Calendar, Policy, Retention};
use crate::zset::ZSet;

pub struct LogWriter<'a> {
    pub key: Key<'a>,
    pub policy: &'a Policy,
    pub retention: Retention,
    pub calendar: Calendar<'a>,
    /// Whose share of the memory a new log counts towards.
    pub ip: Option<IpAddr>,
    /// No more memory can be freed, so the log must not grow.
    pub is_full: bool,
}

impl LogWriter<'_> {
    /// `edit` says whether it changed the entries, and `read` sees the result.
    pub fn write<R>(
        &self,
        locked: &mut Locked<'_>,
        edit: impl FnOnce(&mut Record) -> bool,
        read: impl FnOnce(&ZSet) -> R,
    ) -> R {
        let now = locked.now();
        let merge_through = self.retention.has_calendar().then(|| {
            let in_flight = locked.get(self.key.companion(Companion::Busy));
            let first_unsettled = in_flight.and_then(|ids| ids.set.time_at(0)).map_or(i64::MAX, |time| time as i64);
            (now as i64 - self.retention.sliding.millis() as i64).min(first_unsettled - 1)
        });
        let (changed, result) = locked.edit_for(self.ip, self.key, |log| {
            let trimmed = log.set.trim_through(self.retention.start(now, self.calendar)) > 0;
            let edited = edit(log);
            if let Some(through) = merge_through {
                merge_days(log, through, self.calendar);
            }
            log.set_expiry(window::expiry(&log.set, self.retention, self.calendar));
            (trimmed || edited, read(&log.set))
        });
        if changed {
            if self.is_full {
                self.merge_coarsely(locked);
            }
            locked.touch(self.key);
        }
        result
    }

    #[cold]
    fn merge_coarsely(&self, locked: &mut Locked<'_>) {
        let overridden = companions::overridden_until(locked, self.key).map(|(limits, _)| limits);
        let in_flight = locked.get(self.key.companion(Companion::Busy)).map(|ids| ids.set.clone());
        let grid = Grid::new(self.policy, overridden.as_ref(), self.calendar, Resolution::COARSEST, locked.now() + 1);
        locked.edit(self.key, |log| grid.merge(&mut log.set, in_flight.as_ref()));
    }
}
