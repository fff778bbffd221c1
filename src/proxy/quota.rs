//! Telling a client its quota, in the syntax of draft-ietf-httpapi-ratelimit-headers-10 or as `X-RateLimit-*`.

use http::header::{HeaderMap, HeaderName, HeaderValue};

use super::pen::Pen;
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

/// The last `RateLimit-Policy` that a worker wrote, and the policies and tiers that it lists. The next is mostly the same.
#[derive(Default)]
pub(super) struct Listing {
    tiers: Vec<(usize, u16)>,
    value: Option<HeaderValue>,
}

/// `"api-1s"` or `"api-month"`, or `"api"` for a policy with one limit.
fn label<'p, 'b>(pen: &'p mut Pen<'b>, charge: &Charge<'_>, limits: &Limits, limit: Limit) -> &'p mut Pen<'b> {
    pen.text("\"").text(&charge.policy.name);
    if limits.as_slice().len() > 1 {
        match limit.window() {
            Window::Sliding(span) => {
                let (number, unit) = span.parts();
                pen.text("-").number(number).text(unit);
            }
            Window::Calendar(period) => period.name().split(' ').for_each(|word| _ = pen.text("-").text(word)),
        }
    }
    pen.text("\"")
}

pub(super) fn add(
    headers: &mut HeaderMap,
    families: &[Text<QuotaHeaders>],
    last: &mut Listing,
    charges: &[Charge<'_>],
    verdict: &Verdict,
    pen: &mut Pen<'_>,
) {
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

    if families.contains(&Text(QuotaHeaders::Ietf)) {
        let tiers = || advertised().map(|(charge, ..)| (charge.index, charge.tier));
        // Periods differ in length.
        let has_calendar =
            |limits: &Limits| limits.as_slice().iter().any(|limit| matches!(limit.window(), Window::Calendar(_)));
        let varies = verdict.results.iter().any(|result| result.overridden.is_some())
            || advertised().any(|(_, limits, _)| has_calendar(limits));
        if varies || !tiers().eq(last.tiers.iter().copied()) {
            let mut separator = "";
            // A policy's charges for several clients are next to each other, and it is listed once.
            let mut listed = None;
            for (charge, limits, _) in
                advertised().filter(|(charge, ..)| listed.replace(charge.index) != Some(charge.index))
            {
                for &limit in limits.as_slice() {
                    label(pen.text(separator), charge, limits, limit)
                        .text(";q=")
                        .number(limit.count().min(LARGEST_INTEGER));
                    let calendar = charge.policy.calendar(verdict.wall_offset.calendar);
                    pen.text(";w=").number(limit.window().length_at(verdict.id.millis(), calendar).div_ceil(1000));
                    separator = ", ";
                }
            }
            // A copy, since it outlives the pen's buffer.
            last.value = HeaderValue::from_bytes(&pen.take()).ok();
            last.tiers.clear();
            last.tiers.extend(tiers().filter(|_| !varies));
        }
        if let Some(value) = &last.value {
            headers.append(&RATE_LIMIT_POLICY, value.clone());
        }
        label(pen, charge, limits, usage.limit).text(";r=").number(usage.remaining().min(LARGEST_INTEGER));
        pen.text(";t=").number(verdict.seconds_until(usage.frees_at)).append_to(headers, &RATE_LIMIT);
    }
    // Unlike the draft's, these are not lists, so they cannot stand beside the upstream's own.
    if families.contains(&Text(QuotaHeaders::XRateLimit))
        && ![&X_LIMIT, &X_REMAINING, &X_RESET].iter().any(|name| headers.contains_key(*name))
    {
        pen.number(usage.limit.count()).append_to(headers, &X_LIMIT);
        pen.number(usage.remaining()).append_to(headers, &X_REMAINING);
        pen.number(usage.frees_at.saturating_add_signed(verdict.wall_offset.present).div_ceil(1000))
            .append_to(headers, &X_RESET);
    }
}
