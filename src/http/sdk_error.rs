//! Makes a refusal one that the SDKs of language models explain, and retry at the right time or not at all.

use bytes::Bytes;
use http::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use http::{Response, StatusCode};
use serde_json::{Value, json};

use super::refusal::{PROBLEM_JSON, Refusal};
use crate::limiter::{Cause, Verdict};
use crate::policy::Charge;
use crate::zset::Millis;

static RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
static SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

/// Told to wait longer, some versions of the SDKs retry at once, and others sleep for as long as a month's budget takes.
const LONGEST_RETRY: Millis = 60_000;

/// A policy's own `body` and a gRPC status stay as they are.
pub fn adapt(response: &mut Response<Bytes>, refusal: &Refusal<'_>, charges: &[Charge<'_>], verdict: Option<&Verdict>) {
    let mut message = None;
    if let (Refusal::OverLimit { retry_at }, Some(verdict)) = (refusal, verdict) {
        let wait = retry_at.saturating_sub(verdict.now).max(1);
        let headers = response.headers_mut();
        headers.insert(&RETRY_AFTER_MS, wait.into());
        headers.insert(&SHOULD_RETRY, HeaderValue::from_static(if wait > LONGEST_RETRY { "false" } else { "true" }));
        message = reason(charges, verdict).map(|reason| format!("{reason}. Retry in {} s.", wait.div_ceil(1000)));
    }
    if response.headers().get(CONTENT_TYPE) != Some(&PROBLEM_JSON) {
        return;
    }
    let Ok(Value::Object(mut problem)) = serde_json::from_slice(response.body()) else { return };
    let (kind, code) = match (refusal, response.status()) {
        (Refusal::OverLimit { .. }, _) => ("rate_limit_error", Some("rate_limit_exceeded")),
        (_, StatusCode::UNAUTHORIZED) => ("authentication_error", Some("invalid_api_key")),
        (_, StatusCode::FORBIDDEN) => ("permission_error", None),
        (_, StatusCode::PAYLOAD_TOO_LARGE) => ("request_too_large", None),
        (_, status) if status.is_client_error() => ("invalid_request_error", None),
        _ => ("api_error", None),
    };
    let message = message.map(Value::from).or_else(|| problem.get("detail").or(problem.get("title")).cloned());
    problem.insert("error".into(), json!({ "type": kind, "code": code, "message": message }));
    *response.body_mut() = format!("{}\n", Value::Object(problem)).into();
}

/// Of the policy that refuses for longest.
fn reason(charges: &[Charge<'_>], verdict: &Verdict) -> Option<String> {
    let enforced = charges.iter().zip(&verdict.results).filter(|(charge, _)| !charge.policy.shadow);
    let objections = enforced.filter_map(|(charge, result)| Some((charge, result.objection?, result.tightest)));
    let (charge, objection, usage) = objections.max_by_key(|(_, objection, _)| objection.retry_at)?;
    let name = &charge.policy.name;
    Some(match (objection.cause, usage.filter(|_| charge.policy.advertise)) {
        (Cause::Limit, Some(usage)) => format!(
            "Rate limit reached for policy {name}: {} of {} is left, and this request needs {}",
            usage.remaining(),
            usage.limit,
            charge.cost
        ),
        (Cause::Limit, None) => format!("Rate limit reached for policy {name}"),
        (Cause::Ban, _) => format!("Temporarily banned by policy {name}"),
        (Cause::Busy, _) => format!("Too many requests in flight for policy {name}"),
    })
}
