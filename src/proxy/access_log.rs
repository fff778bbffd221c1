//! The access log's line for a request. It has no query and no header but the host and the user agent, since the
//! others carry credentials.

use http::{HeaderValue, StatusCode};
use tokio::time::Instant;

use crate::engine::{Check, Request};
use crate::http::refusal::Refusal;
use crate::http::request_info::RequestInfo;
use crate::policy::{Problem, Rejection};
use crate::telemetry::ACCESS_TARGET;

const LONGEST_USER_AGENT: usize = 256;

pub(super) fn write(
    request: Request<'_>,
    info: &RequestInfo,
    user_agent: Option<&HeaderValue>,
    check: &Check<'_>,
    refusal: Option<&Refusal<'_>>,
    status: StatusCode,
    arrived: Instant,
) {
    let results = check.verdict.iter().flat_map(|verdict| &verdict.results);
    // The line names one policy: one that refused, else a shadow that would have, else the first.
    let deciding = check
        .bill
        .charges
        .iter()
        .zip(results)
        .min_by_key(|(charge, result)| (result.objection.is_none(), charge.policy.shadow));
    let mut policy = deciding.map(|(charge, _)| charge.policy.name.as_str());
    let outcome = match (refusal, deciding) {
        (Some(Refusal::OverLimit { .. }), _) => "refused",
        (Some(Refusal::ByPolicy(rejection)), _) => {
            policy = rejection.policy.map(|(_, policy)| policy.name.as_str());
            if rejection.problem == Problem::LookupFailed { "unavailable" } else { "rejected" }
        }
        (Some(Refusal::BadRequest(_) | Refusal::UntrustedPeer), _) => "rejected",
        (Some(Refusal::Unavailable(_)), _) => "unavailable",
        (_, Some((_, result))) if result.objection.is_some() => "shadow_refused",
        (_, Some(_)) => "admitted",
        (_, None) => "unlimited",
    };
    let reason = match refusal {
        Some(Refusal::ByPolicy(Rejection { problem: Problem::Blocked, .. })) => Some("block"),
        Some(Refusal::ByPolicy(_)) => None,
        _ => deciding.and_then(|(_, result)| Some(result.objection?.cause.name())),
    };
    tracing::info!(
        target: ACCESS_TARGET,
        id = check.verdict.as_ref().map(|verdict| tracing::field::display(verdict.id)),
        ip = %request.ip,
        method = request.method.as_str(),
        host = info.host.as_ref().and_then(|host| host.to_str().ok()),
        path = request.uri.path(),
        status = status.as_u16(),
        duration_ms = arrived.elapsed().as_micros() as f64 / 1000.0,
        outcome,
        reason,
        policy,
        client = deciding.map(|(charge, _)| charge.client()),
        user_agent = user_agent.map(printable).as_deref(),
    );
}

/// A client chooses it, so it is cut short, and only printable ASCII reaches whoever reads the log.
fn printable(value: &HeaderValue) -> String {
    let bytes = value.as_bytes().iter().take(LONGEST_USER_AGENT);
    bytes.map(|&byte| if byte.is_ascii_graphic() || byte == b' ' { char::from(byte) } else { '?' }).collect()
}
