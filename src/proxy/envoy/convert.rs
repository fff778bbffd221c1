//! Between Envoy's messages and the engine's types.

use bytes::Bytes;
use http::HeaderMap;

use super::grpc::{self, Error};
use super::messages::{self, Code, KeyValue, RateLimit, RateLimitOverride, RateLimitRequest, Unit};
use crate::engine::DescriptorStatus;
use crate::policy::{Descriptor, Period, Span, Window};
use crate::zset::Weight;

const MOST_DESCRIPTORS: usize = 256;
const DAY: u32 = 24 * 3600;
/// A month and a year are as long as in Envoy's own service.
const SECONDS: [(Unit, u32); 7] = [
    (Unit::Second, 1),
    (Unit::Minute, 60),
    (Unit::Hour, 3600),
    (Unit::Day, DAY),
    (Unit::Week, 7 * DAY),
    (Unit::Month, 30 * DAY),
    (Unit::Year, 365 * DAY),
];

pub fn descriptors(request: &RateLimitRequest) -> Result<Vec<Descriptor<'_>>, Error> {
    if request.descriptors.len() > MOST_DESCRIPTORS {
        return Err(Error(grpc::Code::ResourceExhausted, "a call may have at most 256 descriptors"));
    }
    let all = request.descriptors.iter().map(|descriptor| {
        Ok(Descriptor {
            domain: &request.domain,
            entries: descriptor.entries.iter().map(|entry| (&*entry.key, &*entry.value)).collect(),
            hits: descriptor.hits_addend.unwrap_or(request.hits_addend.max(1).into()),
            is_refund: descriptor.is_negative_hits,
            limit: descriptor.limit.as_ref().map(own_limit).transpose()?,
        })
    });
    all.collect()
}

fn own_limit(limit: &RateLimitOverride) -> Result<(Weight, Window), Error> {
    let unit = SECONDS.iter().find(|(unit, _)| *unit == limit.unit());
    let (_, seconds) = unit.ok_or(Error(grpc::Code::InvalidArgument, "a descriptor's limit has no known unit"))?;
    let multiplier = u64::from(limit.unit_multiplier.unwrap_or(1).max(1));
    let span = Span::from_millis(Span::from_secs(*seconds).millis().saturating_mul(multiplier));
    Ok((limit.requests_per_unit.into(), Window::Sliding(span)))
}

/// Most versions of Envoy have no way to say `10s`, and any unit would misstate the limit.
fn unit_of(window: Window) -> Unit {
    match window {
        Window::Calendar(Period::Day) => Unit::Day,
        Window::Calendar(Period::Week) => Unit::Week,
        Window::Calendar(Period::Month) => Unit::Month,
        Window::Sliding(span) => SECONDS
            .iter()
            .find(|(_, seconds)| Span::from_secs(*seconds) == span)
            .map_or(Unit::Unknown, |(unit, _)| *unit),
    }
}

pub fn code(is_refused: bool) -> i32 {
    if is_refused { Code::OverLimit } else { Code::Ok }.into()
}

pub fn status(status: &DescriptorStatus<'_>) -> messages::DescriptorStatus {
    let narrow = |count: Weight| count.try_into().unwrap_or(u32::MAX);
    messages::DescriptorStatus {
        code: code(status.is_refused),
        current_limit: status.quota.map(|quota| RateLimit {
            requests_per_unit: narrow(quota.usage.limit.count()),
            unit: unit_of(quota.usage.limit.window()).into(),
            name: quota.policy.into(),
        }),
        limit_remaining: status.quota.map_or(0, |quota| narrow(quota.usage.remaining())),
        duration_until_reset: status.quota.map(|quota| messages::Duration { seconds: quota.reset_seconds as i64 }),
        shadow_over_limit: status.is_shadow_refused && !status.is_refused,
    }
}

pub fn headers(headers: &HeaderMap) -> Vec<KeyValue> {
    let copy = Bytes::copy_from_slice;
    headers.iter().map(|(name, value)| KeyValue { key: copy(name.as_ref()), value: copy(value.as_bytes()) }).collect()
}
