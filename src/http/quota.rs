//! Telling a client its quota, in the syntax of draft-ietf-httpapi-ratelimit-headers-10 or as `X-RateLimit-*`.

use http::header::{HeaderMap, HeaderName};

use super::header_buf::HeaderBuf;
use crate::config::{QuotaHeaders, Text};
use crate::limiter::{Cause, Objection, Usage, Verdict};
use crate::policy::{Charge, Limit, Limits, Window};

static RATE_LIMIT: HeaderName = HeaderName::from_static("ratelimit");
static RATE_LIMIT_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
static X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
static X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
static X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// A structured field's integer has at most 15 digits.
const LARGEST_INTEGER: u64 = 999_999_999_999_999;

/// `"api-1s"` or `"api-month"`, or `"api"` for a policy with one limit.
fn label<'b>(buf: &'b mut HeaderBuf, charge: &Charge<'_>, limits: &Limits, limit: Limit) -> &'b mut HeaderBuf {
    buf.push("\"").push(&charge.policy.name);
    if limits.as_slice().len() > 1 {
        match limit.window() {
            Window::Sliding(span) => {
                let (number, unit) = span.parts();
                buf.push("-").number(number).push(unit);
            }
            Window::Calendar(period) => period.name().split(' ').for_each(|word| _ = buf.push("-").push(word)),
        }
    }
    buf.push("\"")
}

/// Describes the advertised limit that has least left. `RateLimit-Policy` lists them all.
pub fn add(headers: &mut HeaderMap, families: &[Text<QuotaHeaders>], charges: &[Charge<'_>], verdict: &Verdict) {
    let advertised = || {
        let shown =
            charges.iter().zip(&verdict.results).filter(|(charge, _)| charge.policy.advertise && !charge.policy.shadow);
        shown.filter_map(|(charge, result)| {
            let usage = match (result.tightest?, result.objection) {
                (usage, Some(Objection { cause: Cause::Ban, retry_at })) => {
                    Usage { used: u64::MAX, frees_at: retry_at, ..usage }
                }
                (usage, _) => usage,
            };
            Some((charge, result.limits(charge), usage))
        })
    };
    let Some((charge, limits, usage)) = advertised().min_by_key(|(.., usage)| usage.slack()) else { return };
    let buf = &mut HeaderBuf::new();
    if families.contains(&Text(QuotaHeaders::Ietf)) {
        let mut separator = "";
        // A policy's charges for several clients are next to each other, and it is listed once.
        let mut listed = None;
        for (charge, limits, _) in
            advertised().filter(|(charge, ..)| listed.replace(charge.index) != Some(charge.index))
        {
            let calendar = charge.policy.calendar(verdict.wall_offset.calendar);
            for &limit in limits.as_slice() {
                label(buf.push(separator), charge, limits, limit)
                    .push(";q=")
                    .number(limit.count().min(LARGEST_INTEGER));
                buf.push(";w=").number(limit.window().length_at(verdict.id.millis(), calendar).div_ceil(1000));
                separator = ", ";
            }
        }
        buf.append_to(headers, &RATE_LIMIT_POLICY);
        label(buf, charge, limits, usage.limit).push(";r=").number(usage.remaining().min(LARGEST_INTEGER));
        buf.push(";t=").number(verdict.seconds_until(usage.frees_at)).append_to(headers, &RATE_LIMIT);
    }
    if families.contains(&Text(QuotaHeaders::XRateLimit)) && !has_x_rate_limit(headers) {
        buf.number(usage.limit.count()).append_to(headers, &X_LIMIT);
        buf.number(usage.remaining()).append_to(headers, &X_REMAINING);
        buf.number(usage.frees_at.saturating_add_signed(verdict.wall_offset.present).div_ceil(1000))
            .append_to(headers, &X_RESET);
    }
}

/// Adds headers that were made before the response was, with the result that [`add`] would have had.
pub fn merge(headers: &mut HeaderMap, prepared: HeaderMap) {
    let has_own = has_x_rate_limit(headers);
    for (name, value) in prepared.iter().filter(|(name, _)| !(has_own && name.as_str().starts_with("x-ratelimit-"))) {
        headers.append(name, value.clone());
    }
}

/// Unlike the draft's headers these are not lists, so ours cannot stand beside the application's own.
fn has_x_rate_limit(headers: &HeaderMap) -> bool {
    [&X_LIMIT, &X_REMAINING, &X_RESET].iter().any(|name| headers.contains_key(*name))
}
