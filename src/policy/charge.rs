//! What policies make of a request: charges for the limiter, or a rejection that needs no limiter.

use std::sync::Arc;

use http::StatusCode;
use smallvec::SmallVec;

use super::{Limits, Name, Policy, Source};
use crate::keyspace::LOG_PREFIX;

/// One request's claim on one log.
#[derive(Clone, Debug)]
pub struct Charge<'p> {
    pub policy: &'p Arc<Policy>,
    /// The policy's place among [`super::Policies::all`].
    pub index: usize,
    /// `rate:<policy>:<client>`, in ASCII.
    pub log: Name,
    pub tier: u16,
    pub cost: u32,
}

impl<'p> Charge<'p> {
    #[inline]
    pub fn limits(&self) -> &'p Limits {
        self.policy.limits_of(self.tier)
    }

    #[inline]
    pub fn client(&self) -> &str {
        std::str::from_utf8(self.client_bytes()).unwrap_or_default()
    }

    #[inline]
    pub fn client_bytes(&self) -> &[u8] {
        self.log.get(LOG_PREFIX.len() + self.policy.name.len() + 1..).unwrap_or_default()
    }
}

#[derive(Debug, Default)]
pub struct Bill<'p> {
    pub charges: SmallVec<[Charge<'p>; 2]>,
    /// The places of shadow policies that would have rejected the request.
    pub shadow_rejections: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("the request is not allowed")]
    Denied,
    #[error("the request lacks a valid credential")]
    MissingKey,
    #[error("the request has two different values where one is expected")]
    Repeated,
    #[error("the path can be read in too many ways")]
    AmbiguousPath,
    /// Not the client's fault: read the body, and ask again.
    #[error("the body has not been read")]
    BodyUnread,
    #[error("the body is too large to be read for a rate limit")]
    BodyTooLarge,
    #[error("the body must be uncompressed JSON or a form, in UTF-8")]
    BodyType,
    #[error("the body is malformed, or the field in it is not text or a number")]
    BodyMalformed,
}

impl Problem {
    pub fn status(self) -> StatusCode {
        match self {
            Self::Denied => StatusCode::FORBIDDEN,
            Self::MissingKey => StatusCode::UNAUTHORIZED,
            Self::BodyTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::BodyType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::Repeated | Self::AmbiguousPath | Self::BodyUnread | Self::BodyMalformed => StatusCode::BAD_REQUEST,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Rejection<'p> {
    pub problem: Problem,
    /// The policy's place, and the policy.
    pub policy: Option<(usize, &'p Policy)>,
    pub source: Option<&'p Source>,
}
