//! The engine inside another program, answering as the proxy would.

mod body;
mod builder;
mod layer;
mod take;

use std::collections::VecDeque;
use std::fmt;
use std::future::Ready;
use std::mem::take;
use std::net::IpAddr;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response};
use http_body::Frame;

pub use body::LimitedBody;
pub use builder::{Builder, Error};
pub use layer::{RateLimit, RateLimitLayer};
pub use take::{Permit, TakeError};

use crate::engine::{self, Check, Meter, Request, Snapshot};
use crate::http::failure::Failure;
use crate::http::quota;
use crate::http::refusal::Refusal;
use crate::http::request_info::is_grpc;
use crate::limiter::Ticket;
use crate::policy::{Body, Quote};

/// Decides requests and other work by weirgate's policies. Clones share their logs.
///
/// It opens no port, keeps no state file, and reloads only the store's passwords and certificates. Logs are in memory,
/// or in the `[store]` if the settings name one.
/// Its threads end soon after the last clone is dropped. Its futures need a Tokio runtime with timers.
#[derive(Clone)]
pub struct RateLimiter {
    engine: Arc<Snapshot>,
}

impl RateLimiter {
    /// Admits a request from `peer`, or gives the response to send instead, such as a 429 with `Retry-After`.
    ///
    /// `peer` is the connection's address; `trusted_proxies` applies. `body` is as it was sent. `form:` and `json:`
    /// keys refuse a request without it. Only if it is given do `json` matchers, `_method` and a token estimate see it.
    pub async fn check(&self, head: &Parts, peer: IpAddr, body: Option<&[u8]>) -> Result<Admission, Response<Bytes>> {
        let body = body.map_or(Body::Unavailable, Body::Whole);
        self.admit(&mut Check::new(&self.engine), head, Some(peer), body, None::<Ready<_>>).await
    }

    async fn admit(
        &self,
        check: &mut Check<'_>,
        head: &Parts,
        peer: Option<IpAddr>,
        body: Body<'_>,
        read_body: Option<impl Future<Output = Result<Option<Bytes>, Failure>>>,
    ) -> Result<Admission, Response<Bytes>> {
        let decided = async {
            let peer = peer.ok_or(Refusal::Unavailable("the rate limiter is not given the client's address"))?;
            let ip = self.engine.identify(peer, false, &head.headers).ip;
            check.charge(Request::new(head, ip), body, read_body).await?;
            check.decide().await
        };
        let origin = head.headers.get(ORIGIN);
        if let Err(refusal) = decided.await {
            return Err(refuse(check, &refusal, grpc_type_of(head), origin));
        }
        let mut headers = HeaderMap::new();
        check.add_headers(&mut headers, origin, false);
        Ok(Admission {
            account_headers: take(&mut check.bill.account_headers),
            ticket: take(&mut check.ticket),
            quote: check.bill.quote.take(),
            headers,
            is_head: head.method == Method::HEAD,
        })
    }
}

fn refuse(
    check: &Check<'_>,
    refusal: &Refusal<'_>,
    grpc_type: Option<HeaderValue>,
    origin: Option<&HeaderValue>,
) -> Response<Bytes> {
    let mut response = check.refuse(refusal, grpc_type, HeaderMap::new());
    check.add_headers(response.headers_mut(), origin, true);
    response
}

fn grpc_type_of(head: &Parts) -> Option<HeaderValue> {
    head.headers.get(CONTENT_TYPE).filter(|kind| is_grpc(kind)).cloned()
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").finish_non_exhaustive()
    }
}

/// An admitted request. Its `concurrent` slots are held until this is dropped.
#[derive(Debug)]
#[must_use = "pass the response to `finish` or `meter`"]
pub struct Admission {
    ticket: Ticket,
    quote: Option<Box<Quote>>,
    headers: HeaderMap,
    account_headers: Vec<(HeaderName, HeaderValue)>,
    is_head: bool,
}

impl Admission {
    /// The values of `accounts.account_header` and `accounts.plan_header`, if the request has an account.
    pub fn account_headers(&self) -> &[(HeaderName, HeaderValue)] {
        &self.account_headers
    }

    /// Settles `count_status` and `actual_cost` by the response's head, and adds the quota headers to it. A cost in
    /// bytes is its `Content-Length`.
    pub fn finish<B>(&mut self, response: &mut Response<B>) {
        self.on_head(response);
        let length = response.headers().get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
        if let Some(length) = if self.is_head { Some(0) } else { length } {
            self.ticket.on_bytes(length);
        }
    }

    /// Makes the request ask for a reply that [`Self::meter`] can read, and returns the body to send. `body` is the one
    /// that was given to [`RateLimiter::check`].
    pub fn prepare(&self, head: &mut Parts, body: Bytes) -> Bytes {
        let mut frames = VecDeque::from([Frame::data(body)]);
        self.prepare_frames(&mut head.headers, &mut frames);
        let parts: Vec<Bytes> = frames.into_iter().filter_map(|frame| frame.into_data().ok()).collect();
        if let [unchanged] = &parts[..] { unchanged.clone() } else { parts.concat().into() }
    }

    /// As [`Self::finish`], and also settles by the body as it is read: tokens, bytes, a number in JSON or a trailer.
    pub fn meter<B: http_body::Body>(mut self, mut response: Response<B>) -> Response<LimitedBody<B>> {
        self.on_head(&mut response);
        if !Meter::is_needed(&self.ticket, self.quote.as_deref()) {
            return response.map(|body| LimitedBody::response(body, self.ticket));
        }
        let (mut head, body) = response.into_parts();
        let meter = Meter::new(self.ticket, self.quote, head.status, &mut head.headers, body.size_hint().exact());
        Response::from_parts(head, LimitedBody::metered(body, meter))
    }

    fn prepare_frames(&self, headers: &mut HeaderMap, frames: &mut VecDeque<Frame<Bytes>>) {
        engine::prepare_request(&self.ticket, self.quote.as_deref(), headers, frames);
    }

    fn on_head<B>(&mut self, response: &mut Response<B>) {
        self.ticket.on_response(response.status(), response.headers());
        quota::merge(response.headers_mut(), take(&mut self.headers));
    }
}
