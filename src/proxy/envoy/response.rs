//! Writes a `RateLimitResponse` straight from the decision. Building prost's message first copies every string.

use bytes::Bytes;
use http::HeaderMap;

use super::convert::unit_of;
use super::grpc;
use crate::engine::DescriptorStatus;
use crate::zset::Weight;

/// Enough for one descriptor and the quota headers.
const USUAL_LENGTH: usize = 256;

/// Each field is given by its number in Envoy's `rls.proto`, with its name beside it.
pub fn encode(is_refused: bool, statuses: &[DescriptorStatus<'_>], headers: &HeaderMap, body: &[u8]) -> Bytes {
    grpc::framed(USUAL_LENGTH + body.len(), |bytes| {
        let response = &mut Fields(bytes);
        response.number(1, code(is_refused)); // overall_code
        for status in statuses {
            response.message(2, |fields| write_status(fields, status)); // statuses
        }
        for (name, value) in headers {
            // response_headers_to_add
            response.message(3, |header| {
                header.bytes(1, name.as_ref()); // key
                header.bytes(2, value.as_bytes()); // value
            });
        }
        response.bytes(5, body); // raw_body
    })
}

fn write_status(fields: &mut Fields<'_>, status: &DescriptorStatus<'_>) {
    let as_uint32 = |count: Weight| count.min(u32::MAX.into());
    fields.number(1, code(status.is_refused)); // code
    if let Some(quota) = status.quota {
        // current_limit
        fields.message(2, |limit| {
            limit.number(1, as_uint32(quota.usage.limit.count())); // requests_per_unit
            limit.number(2, unit_of(quota.usage.limit.window()) as u64); // unit
            limit.bytes(3, quota.policy.as_bytes()); // name
        });
        fields.number(3, as_uint32(quota.usage.remaining())); // limit_remaining
        // duration_until_reset, in whole seconds: Envoy drops nanoseconds, and a client would come back too early.
        fields.message(4, |duration| duration.number(1, quota.reset_seconds));
    }
    fields.number(6, (status.is_shadow_refused && !status.is_refused).into()); // shadow_over_limit
}

/// `OVER_LIMIT` or `OK`.
fn code(is_refused: bool) -> u64 {
    if is_refused { 2 } else { 1 }
}

/// Protobuf's encoding, for field numbers below 16. A field that is zero or empty is left out.
struct Fields<'a>(&'a mut Vec<u8>);

impl Fields<'_> {
    const VARINT: u8 = 0;
    const WITH_LENGTH: u8 = 2;

    fn number(&mut self, field: u8, value: u64) {
        if value > 0 {
            self.0.push(field << 3 | Self::VARINT);
            self.varint(value);
        }
    }

    fn bytes(&mut self, field: u8, value: &[u8]) {
        if !value.is_empty() {
            self.0.push(field << 3 | Self::WITH_LENGTH);
            self.varint(value.len() as u64);
            self.0.extend_from_slice(value);
        }
    }

    /// It keeps one byte for the length, and moves the message if that is too little.
    fn message(&mut self, field: u8, write: impl FnOnce(&mut Self)) {
        self.0.extend_from_slice(&[field << 3 | Self::WITH_LENGTH, 0]);
        let start = self.0.len();
        write(self);
        match self.0.len() - start {
            length @ ..0x80 => self.0[start - 1] = length as u8,
            _ => {
                let message = self.0.split_off(start);
                self.0.truncate(start - 2);
                self.bytes(field, &message);
            }
        }
    }

    fn varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
    }
}
