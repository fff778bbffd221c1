//! Between Envoy's messages and the engine's types.

use super::grpc::{self, Error};
use super::messages::{RateLimitOverride, RateLimitRequest, Unit};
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
pub fn unit_of(window: Window) -> Unit {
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
