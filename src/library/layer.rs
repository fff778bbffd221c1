//! The limiter as tower middleware.

use std::net::IpAddr;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::ORIGIN;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::{LimitedBody, RateLimiter, grpc_type_of, refuse};
use crate::engine::Check;
use crate::policy;

/// Puts a [`RateLimit`] around a service. [`RateLimiter::layer`] makes one.
#[derive(Clone, Debug)]
pub struct RateLimitLayer {
    limiter: RateLimiter,
    peer: fn(&Parts) -> Option<IpAddr>,
}

/// Passes admitted requests to a service, and answers the others itself.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    layer: RateLimitLayer,
    inner: S,
}

impl RateLimiter {
    /// Middleware for axum, tonic and other tower servers. `peer` finds the connection's address, which each server
    /// keeps in an extension of its own. A request without one gets 503.
    pub fn layer(&self, peer: fn(&Parts) -> Option<IpAddr>) -> RateLimitLayer {
        RateLimitLayer { limiter: self.clone(), peer }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { layer: self.clone(), inner }
    }
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<LimitedBody<In>>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    In: Body<Data = Bytes> + Unpin + Send + 'static,
    Out: Body + Send,
{
    type Response = Response<LimitedBody<Out>>;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // The service that was polled is the one that is ready, so its clone stays behind.
        let clone = self.clone();
        let Self { layer: RateLimitLayer { limiter, peer }, mut inner } = std::mem::replace(self, clone);
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let config = &limiter.engine.config;
            let account_headers = &config.policies.credentials().account_headers;
            account_headers.remove_from(&mut head.headers);
            let mut body = LimitedBody::request(body, config.clone());
            let read_body = body.buffer(config.policies.most_body_bytes());
            let mut check = Check::new(&limiter.engine);
            let mut admission =
                match limiter.admit(&mut check, &head, peer(&head), policy::Body::Unread, Some(read_body)).await {
                    Ok(admission) => admission,
                    Err(refusal) => return Ok(refusal.map(LimitedBody::refusal)),
                };
            account_headers.add(&mut head.headers, std::mem::take(&mut admission.account_headers));
            admission.prepare_frames(&mut head.headers, &mut body.buffered);
            let (method, grpc_type, origin) =
                (head.method.clone(), grpc_type_of(&head), head.headers.get(ORIGIN).cloned());
            let response = inner.call(Request::from_parts(head, body)).await?;
            check.ticket = std::mem::take(&mut admission.ticket);
            check.ticket.on_response(response.status(), response.headers());
            let length = if admission.is_head { Some(0) } else { response.body().size_hint().exact() };
            if check.is_download(&method, || length)
                && let Err(refusal) = Box::pin(check.admit_download(length)).await
            {
                return Ok(refuse(&check, &refusal, grpc_type, origin.as_ref()).map(LimitedBody::refusal));
            }
            admission.ticket = check.ticket;
            Ok(admission.meter(response))
        })
    }
}
