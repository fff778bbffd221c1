//! Envoy's rate limit service, v3, and gRPC's health check, on the listener of `mode = "decide"`.

mod convert;
mod grpc;
mod messages;
mod response;

use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{Request, Response, StatusCode, Version};
use hyper::body::{Body, Incoming};
use prost::Message;
use smallvec::{SmallVec, smallvec};
use tokio::time::Instant;

use super::access_log;
use super::body::{Content, RequestBody};
use super::client::Client;
use super::shutdown::unless_shutting_down;
use super::worker::WorkerSnapshot;
use crate::engine::{self, Check, DescriptorStatus};
use crate::http::refusal::Refusal;
use crate::http::request_info::{RequestInfo, is_grpc};
use crate::policy::Sender;
use grpc::{Code, Error};
use messages::{HealthCheckRequest, HealthCheckResponse, RateLimitRequest, ServingStatus};

const PACKAGES: [&str; 2] = ["/envoy.service.ratelimit.", "/grpc.health.v1."];
const SHOULD_RATE_LIMIT: &str = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const HEALTH_CHECK: &str = "/grpc.health.v1.Health/Check";
/// The whole server; the service; and the name that envoyproxy/ratelimit answers to.
const SERVICES: [&[u8]; 3] = [b"", b"envoy.service.ratelimit.v3.RateLimitService", b"ratelimit"];

/// Envoy's `ext_authz` repeats a client's own call, whatever its path, but without its body. That is not one of ours.
pub(super) fn is_call(request: &Request<Incoming>) -> bool {
    request.version() == Version::HTTP_2
        && !request.body().is_end_stream()
        && request.body().size_hint().exact() != Some(0)
        && PACKAGES.iter().any(|package| request.uri().path().starts_with(package))
        && request.headers().get(CONTENT_TYPE).is_some_and(is_grpc)
}

pub(super) async fn answer(
    snapshot: &WorkerSnapshot,
    client: &Client,
    request: Request<Incoming>,
) -> Response<Content> {
    let (mut head, body) = request.into_parts();
    let mut body = RequestBody::new(body, snapshot.config(), &client.state);
    client.state.begin_request(body.is_some());
    let Sender { trusted, .. } = snapshot.engine.identify(client.peer, client.over_unix_socket, &head.headers);
    let outcome = match (head.uri.path(), &mut body) {
        _ if !trusted => Err(Error(Code::PermissionDenied, "only `trusted_proxies` may ask for decisions")),
        (SHOULD_RATE_LIMIT, Some(body)) => should_rate_limit(snapshot, client, &mut head, body).await,
        (HEALTH_CHECK, Some(body)) => check_health(client, body).await,
        _ => Err(Error(Code::Unimplemented, "weirgate serves ShouldRateLimit of v3, and the health service's Check")),
    };
    grpc::response(outcome, take(&mut head.headers))
}

async fn should_rate_limit(
    snapshot: &WorkerSnapshot,
    client: &Client,
    head: &mut Parts,
    body: &mut RequestBody,
) -> Result<Bytes, Error> {
    let config = snapshot.config();
    let arrived = config.settings.log.access.is_some().then(Instant::now);
    let request: RateLimitRequest = grpc::read(body).await?;
    let descriptors = convert::descriptors(&request)?;
    let claims = config.policies.claims(&descriptors);
    let claims = claims.ok_or(Error(Code::ResourceExhausted, "a call may be charged to at most 256 logs"))?;
    let mut statuses: SmallVec<[_; 2]> = smallvec![DescriptorStatus::default(); descriptors.len()];
    let mut check = Check::new(&snapshot.engine);
    let decision = snapshot.engine.decide_claims(&claims, &mut check, &mut statuses);
    let refusal = unless_shutting_down(&client.worker.drain, config, decision).await.err();
    if let Some(arrived) = arrived {
        let status = match refusal {
            None => StatusCode::OK,
            Some(Refusal::Unavailable(_)) => StatusCode::SERVICE_UNAVAILABLE,
            Some(_) => StatusCode::TOO_MANY_REQUESTS,
        };
        let request = engine::Request::new(head, client.peer);
        access_log::write(request, &RequestInfo::default(), None, &mut check, refusal.as_ref(), status, arrived);
    }
    let mut raw_body = Bytes::new();
    head.headers.clear();
    match &refusal {
        Some(Refusal::Unavailable(reason)) => return Err(Error(Code::Unavailable, reason)),
        Some(refusal) => {
            let (parts, body) = check.refuse(refusal, None, take(&mut head.headers)).into_parts();
            head.headers = parts.headers;
            raw_body = body;
        }
        None => {}
    }
    check.add_headers(&mut head.headers, None, refusal.is_some());
    Ok(response::encode(refusal.is_some(), &statuses, &head.headers, &raw_body))
}

async fn check_health(client: &Client, body: &mut RequestBody) -> Result<Bytes, Error> {
    let request: HealthCheckRequest = grpc::read(body).await?;
    if !SERVICES.contains(&&*request.service) {
        return Err(Error(Code::NotFound, "there is no such service"));
    }
    let is_ready = client.worker.proxy.ready.load(Relaxed);
    let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
    let message = HealthCheckResponse { status: status.into() }.encode_to_vec();
    Ok(grpc::framed(message.len(), |data| data.extend(message)))
}
