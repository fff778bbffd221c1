//! Letting the pages in `cors_origins` read what the proxy says.

use http::header::{self, HeaderMap, HeaderValue};

use super::refusal::GRPC_STATUS;
use crate::config::Config;

const EXPOSED: &str =
    "Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset";
/// A gRPC-Web call's refusal is in its headers alone.
const EXPOSED_OF_GRPC: &str = "grpc-status, grpc-message, grpc-retry-pushback-ms, \
    Retry-After, RateLimit, RateLimit-Policy, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset";

/// Whether a page may read the upstream's own response stays the upstream's decision.
pub fn add(headers: &mut HeaderMap, config: &Config, origin: Option<&HeaderValue>, is_refusal: bool) {
    let origins = &config.settings.cors_origins.0;
    if origins.is_empty() {
        return;
    }
    if is_refusal {
        headers.append(header::VARY, HeaderValue::from_static("Origin"));
    }
    let Some(origin) = origin else { return };
    let is_listed = origins.iter().any(|listed| listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()));
    if !is_listed && !origins.iter().any(|listed| listed.as_bytes() == b"*") {
        return;
    }
    let exposed = if is_refusal && headers.contains_key(&GRPC_STATUS) { EXPOSED_OF_GRPC } else { EXPOSED };
    headers.append(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(exposed));
    if is_refusal && is_listed {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    } else if is_refusal {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    }
}
