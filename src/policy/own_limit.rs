//! Limits that come with a call, and not from the settings.
//!
//! Such a charge has a policy of its own, made for that call, so the rule needs to know nothing of them.

use super::{Limit, Limits, Policy, Tier, Window};
use crate::zset::MAX_WEIGHT;

/// The tier of such a charge. Equal tiers mean equal limits, except for this one.
pub const OWN_TIER: u16 = u16::MAX;
/// In a log's name, it is followed by a window that the log is kept for, whatever its policy says.
pub(super) const WINDOW_MARK: u8 = b'#';

impl Policy {
    /// The same policy with other limits. It keeps entries for as long as before, at least.
    pub fn with_limits(&self, limits: Limits) -> Self {
        Self {
            tiers: vec![Tier { limits: keeping(self.retention().windows()), ..Tier::default() }],
            time_zone: self.time_zone.clone(),
            ban: self.ban,
            max_wait: self.max_wait,
            shadow: self.shadow,
            overdraw: self.overdraw,
            advertise: self.advertise,
            refusal: self.refusal.clone(),
            ..Self::new(&self.name, limits)
        }
    }
}

/// Limits that refuse nothing, and keep entries for these windows.
fn keeping(windows: impl Iterator<Item = Window>) -> Limits {
    Limits::strictest(windows.filter_map(|window| Limit::new(MAX_WEIGHT, window)))
}

/// Limits that keep a log for the window in its name, if it has one.
pub fn window_in_name(log: &[u8]) -> Option<Limits> {
    let window = str::from_utf8(&log[memchr::memrchr(WINDOW_MARK, log)? + 1..]).ok()?.parse().ok()?;
    Some(keeping([window].into_iter()))
}

impl Limits {
    /// Of limits with the same window, the lowest.
    pub fn strictest(limits: impl Iterator<Item = Limit>) -> Self {
        let mut limits: Vec<Limit> = limits.collect();
        limits.sort_by_key(|limit| (limit.window(), limit.count()));
        limits.dedup_by_key(|limit| limit.window());
        Self::new(limits).unwrap_or_default()
    }
}
