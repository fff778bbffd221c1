//! What policies make of a request: charges for the limiter, or a rejection that needs no limiter.

use std::net::IpAddr;
use std::sync::Arc;

use http::{HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::{Limits, Name, Policy, Problem, Quote, Source};
use crate::zset::Weight;

/// One request's claim on one log.
#[derive(Clone, Debug)]
pub struct Charge<'p> {
    pub policy: &'p Arc<Policy>,
    /// The policy's place among [`super::Policies::all`].
    pub index: usize,
    /// `rate:<policy>:<client>`, in ASCII.
    pub log: Name,
    pub tier: u16,
    pub cost: Weight,
    /// The client's address, if it has one. Its share of the memory and of the waiting requests is bounded.
    pub ip: Option<IpAddr>,
}

impl<'p> Charge<'p> {
    pub fn limits(&self) -> &'p Limits {
        self.policy.limits_of(self.tier)
    }

    pub fn client(&self) -> &str {
        std::str::from_utf8(self.client_bytes()).unwrap_or_default()
    }

    pub fn client_bytes(&self) -> &[u8] {
        self.policy.client_in(&self.log)
    }
}

#[derive(Debug, Default)]
pub struct Bill<'p> {
    pub charges: SmallVec<[Charge<'p>; 2]>,
    /// The places of shadow policies that would have rejected the request.
    pub shadow_rejections: Vec<usize>,
    /// What the application is told of the request's account.
    pub account_headers: Vec<(HeaderName, HeaderValue)>,
    /// `None` unless a policy that meters tokens applies.
    pub quote: Option<Box<Quote>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Rejection<'p> {
    pub problem: Problem,
    /// The policy's place, and the policy.
    pub policy: Option<(usize, &'p Policy)>,
    pub source: Option<&'p Source>,
}

impl Rejection<'_> {
    pub const BLOCKED: Self = Self { problem: Problem::Blocked, policy: None, source: None };
}

impl Rejection<'_> {
    /// One that is no single policy's.
    pub(super) fn of_request(problem: Problem) -> Self {
        Self { problem, policy: None, source: None }
    }
}
