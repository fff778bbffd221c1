//! The page at `usage_path`.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderValue};
use http::{Method, Response, StatusCode};
use serde_json::json;

use crate::limiter::{ClientStatus, Usage};
use crate::policy::Quotas;

const METHODS: HeaderValue = HeaderValue::from_static("GET, HEAD, OPTIONS");

/// The whole answer to a method that does not read the page. A browser asks with OPTIONS before it sends a credential.
pub fn unless_read(method: &Method, request: &HeaderMap) -> Option<Response<Bytes>> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = match *method {
        Method::GET | Method::HEAD => return None,
        Method::OPTIONS => StatusCode::NO_CONTENT,
        _ => StatusCode::METHOD_NOT_ALLOWED,
    };
    let headers = response.headers_mut();
    headers.insert(header::ALLOW, METHODS);
    if let Some(asked) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, asked.clone());
        headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    }
    Some(response)
}

/// `statuses` has one for each of the charges.
pub fn page(quotas: &Quotas<'_>, statuses: &[ClientStatus]) -> Response<Bytes> {
    let rows = quotas.charges.iter().zip(statuses).flat_map(|(charge, status)| {
        let banned_until = status.companions.banned_until;
        status.usages.iter().map(move |usage: &Usage| {
            json!({
                "policy": charge.policy.name,
                "window": usage.limit.window().to_string(),
                "limit": usage.limit.count(),
                "used": usage.used,
                "remaining": if banned_until.is_some() { 0 } else { usage.remaining() },
                "reset_seconds": banned_until.unwrap_or(usage.frees_at).saturating_sub(status.now).div_ceil(1000),
            })
        })
    });
    let body = json!({ "account": quotas.account, "plan": quotas.plan, "quotas": rows.collect::<Vec<_>>() });
    let mut response = Response::new(format!("{body}\n").into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}
