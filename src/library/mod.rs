//! The engine inside another program, answering as the proxy would.

mod body;
mod builder;
mod layer;
mod take;

use std::fmt;
use std::future::Ready;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response};

pub use body::LimitedBody;
pub use builder::{Builder, Error};
pub use layer::{RateLimit, RateLimitLayer};
pub use take::{Permit, TakeError};

use crate::engine::{Check, Request, Snapshot};
use crate::http::failure::Failure;
use crate::http::quota;
use crate::http::refusal::Refusal;
use crate::http::request_info::is_grpc;
use crate::limiter::Ticket;
use crate::policy::Body;

/// Decides requests and other work by weirgate's policies. Clones share their logs.
///
/// It opens no port, keeps no state file and does not reload. Logs are in memory, or in the `[store]` if the settings
/// name one. Its threads end soon after the last clone is dropped. Its futures need a Tokio runtime with timers.
#[derive(Clone)]
pub struct RateLimiter {
    engine: Arc<Snapshot>,
}

impl RateLimiter {
    /// Admits a request from `peer`, or gives the response to send instead, such as a 429 with `Retry-After`.
    ///
    /// `peer` is the connection's address; `trusted_proxies` applies. `body` is as it was sent. `form:` and `json:`
    /// keys refuse a request without it, and a `_method` in it is seen only if it is given.
    pub async fn check(&self, head: &Parts, peer: IpAddr, body: Option<&[u8]>) -> Result<Admission, Response<Bytes>> {
        self.admit(head, Some(peer), body.map_or(Body::Unavailable, Body::Whole), None::<Ready<_>>).await
    }

    async fn admit(
        &self,
        head: &Parts,
        peer: Option<IpAddr>,
        body: Body<'_>,
        read_body: Option<impl Future<Output = Result<Option<Bytes>, Failure>>>,
    ) -> Result<Admission, Response<Bytes>> {
        let mut check = Check::new(&self.engine);
        let decided = async {
            let peer = peer.ok_or(Refusal::Unavailable("the rate limiter is not given the client's address"))?;
            let ip = self.engine.identify(peer, false, &head.headers).ip;
            check.charge(Request::new(head, ip), body, read_body).await?;
            check.decide().await
        };
        let origin = head.headers.get(ORIGIN);
        if let Err(refusal) = decided.await {
            let grpc_type = head.headers.get(CONTENT_TYPE).filter(|kind| is_grpc(kind));
            let mut response = check.refuse(&refusal, grpc_type.cloned(), HeaderMap::new());
            check.add_headers(response.headers_mut(), origin, true);
            return Err(response);
        }
        let mut headers = HeaderMap::new();
        check.add_headers(&mut headers, origin, false);
        Ok(Admission { account_headers: check.bill.account_headers, ticket: check.ticket, headers })
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").finish_non_exhaustive()
    }
}

/// An admitted request. Its `concurrent` slots are held until this is dropped.
#[derive(Debug)]
#[must_use = "pass the response to `finish`"]
pub struct Admission {
    ticket: Ticket,
    headers: HeaderMap,
    account_headers: Vec<(HeaderName, HeaderValue)>,
}

impl Admission {
    /// The values of `accounts.account_header` and `accounts.plan_header`, if the request has an account.
    pub fn account_headers(&self) -> &[(HeaderName, HeaderValue)] {
        &self.account_headers
    }

    /// Settles `count_status` and `actual_cost` by the response's head, and adds the quota headers to it.
    pub fn finish<B>(&mut self, response: &mut Response<B>) {
        self.ticket.on_response(response.status(), response.headers());
        quota::merge(response.headers_mut(), std::mem::take(&mut self.headers));
    }
}
