//! A client's ban and override, which are small sets beside its log.

use std::net::IpAddr;

use crate::keyspace::{Companion, Key, Locked, Record};
use crate::limiter::fresh_id;
use crate::policy::Limits;
use crate::zset::{Millis, Score, ZSet};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BanAndOverride {
    pub banned_until: Option<Millis>,
    pub overridden_until: Option<(Limits, Millis)>,
}

impl BanAndOverride {
    pub(super) fn read(locked: &Locked<'_>, log: Key<'_>) -> Self {
        Self { banned_until: banned_until(locked, log), overridden_until: overridden_until(locked, log) }
    }

    /// From a shared store's answer, in which a time of 0 means none.
    pub(in crate::limiter) fn new(banned_until: Millis, overridden_until: Millis, limits: &[u8]) -> Self {
        let limits = (overridden_until > 0).then(|| String::from_utf8_lossy(limits).parse().ok()).flatten();
        Self {
            banned_until: Some(banned_until).filter(|until| *until > 0),
            overridden_until: limits.map(|limits| (limits, overridden_until)),
        }
    }

    /// The override's limits, or else the client's own.
    pub fn limits<'a>(&'a self, own: &'a Limits) -> &'a Limits {
        self.overridden_until.as_ref().map_or(own, |(limits, _)| limits)
    }
}

fn in_force_until(companion: &Record, now: Millis) -> Option<Millis> {
    companion.set.newest_time().filter(|&until| until > now)
}

pub fn banned_until(locked: &Locked<'_>, log: Key<'_>) -> Option<Millis> {
    in_force_until(locked.get(log.companion(Companion::Ban))?, locked.now())
}

pub fn overridden_until(locked: &Locked<'_>, log: Key<'_>) -> Option<(Limits, Millis)> {
    override_in(locked.get(log.companion(Companion::Override))?, locked.now())
}

/// The limits of an `:override` set that is in force, and when they end.
#[cold]
pub fn override_in(companion: &Record, now: Millis) -> Option<(Limits, Millis)> {
    let until = in_force_until(companion, now)?;
    let last = companion.set.len() - 1;
    let mut limits = None;
    companion.set.for_each(last..last + 1, |member, _| limits = String::from_utf8_lossy(member).parse().ok());
    Some((limits?, until))
}

#[cold]
pub fn set_ban(locked: &mut Locked<'_>, log: Key<'_>, until: Option<Millis>, ip: Option<IpAddr>) {
    let key = log.companion(Companion::Ban);
    locked.edit_for(ip, key, |ban| {
        ban.set = ZSet::new();
        until.into_iter().for_each(|until| ban.set.record(fresh_id(until).into()));
        ban.set_expiry(until);
    });
    locked.touch(key);
}

pub fn set_override(locked: &mut Locked<'_>, log: Key<'_>, limits: Option<&(Limits, Millis)>) {
    set_text(locked, log.companion(Companion::Override), limits.map(|(limits, until)| (limits, *until)));
}

/// Makes the text the set's one member, until the time given. `None` removes the set.
pub fn set_text(locked: &mut Locked<'_>, key: Key<'_>, text: Option<(impl ToString, Millis)>) {
    locked.update(key, |record| {
        record.set = ZSet::new();
        if let Some((text, until)) = text {
            record.set.insert(text.to_string().as_bytes(), Score::or_zero(until as f64));
            record.set_expiry(Some(until));
        }
    });
}
