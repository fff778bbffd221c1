//! The defaults of `mode = "outbound"`, and its margin.

use crate::address::{Protocol, Upstream};
use crate::policy::{Limit, Limits, Policy, Span, Window};

pub(super) const MAX_WAIT: Span = Span::from_secs(60);
const LONGEST_MARGIN: Span = Span::from_secs(1);
/// It leaves 92.6% of the vendor's rate.
const MARGIN_PERCENT: u64 = 8;

/// As any client would write it: without the scheme's usual port.
pub(super) fn host(upstream: &Upstream) -> Option<http::HeaderValue> {
    let authority = upstream.authority();
    let usual_port = if upstream.protocol == Protocol::Https { ":443" } else { ":80" };
    authority.strip_suffix(usual_port).unwrap_or(&authority).parse().ok()
}

/// Lengthens every sliding window, because calls that leave a window apart can arrive closer together.
pub(super) fn add_margin(policy: &mut Policy, margin: Option<Span>) {
    let lengthen = |limit: &Limit| match limit.window() {
        Window::Sliding(span) => {
            let usual = (span.millis() * MARGIN_PERCENT).div_ceil(100).min(LONGEST_MARGIN.millis());
            let longer = Span::from_millis(span.millis() + margin.map_or(usual, Span::millis));
            Limit::new(limit.count(), Window::Sliding(longer))
        }
        Window::Calendar(_) => Some(*limit),
    };
    for limits in policy.tiers.iter_mut().map(|tier| &mut tier.limits).chain([&mut policy.limits]) {
        *limits = Limits::strictest(limits.as_slice().iter().filter_map(lengthen));
    }
}
