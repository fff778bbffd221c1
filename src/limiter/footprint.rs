//! The memory that one client's log can take.

use crate::policy::{Limit, Limits, Policy, Window};

/// A key, a name of the usual length, and a place in the index.
const KEY_BYTES: u64 = 160;
/// With room to spare.
const PLAIN_ENTRY_BYTES: u64 = 20;
const WEIGHTED_ENTRY_BYTES: u64 = 30;
/// A month of them, and the day of a week that began in the month before.
const DAILY_ENTRIES: u64 = 32;

/// Without pressure on memory, in the tier that allows most. `None` if the policy keeps no log.
pub fn most_bytes_per_client(policy: &Policy) -> Option<u64> {
    let retention = policy.retention();
    // An upstream may report any cost.
    let lowest_cost = if policy.actual_cost.is_some() { 1 } else { policy.lowest_cost() };
    let unmerged = |limit: &Limit| match retention.sliding.is_zero() {
        true => 0,
        false => limit
            .window()
            .needed_to_cover(Window::Sliding(retention.sliding))
            .saturating_mul(limit.count() / lowest_cost),
    };
    let in_tier = |limits: &Limits| limits.as_slice().iter().map(unmerged).min();
    let entries = policy.all_limits().filter_map(in_tier).max()?;
    let entries = entries.saturating_add(if retention.has_calendar() { DAILY_ENTRIES } else { 0 });
    let entry_bytes =
        if policy.has_weights() || retention.has_calendar() { WEIGHTED_ENTRY_BYTES } else { PLAIN_ENTRY_BYTES };
    Some(entries.saturating_mul(entry_bytes).saturating_add(KEY_BYTES))
}
