//! Every response that weirgate makes in place of the application's.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde_json::json;

use super::failure::Failure;
use super::header_buf::HeaderBuf;
use crate::limiter::{Cause, Decision, Verdict};
use crate::policy::{Charge, Problem, RefusalStyle, Rejection, Source};
use crate::zset::Millis;

pub const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
pub static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub static GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
static GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// Why a request gets no answer from the application.
pub enum Refusal<'p> {
    /// The client is over a limit, is banned, or has too many requests in flight.
    OverLimit {
        retry_at: Millis,
    },
    /// A policy or a block forbids the request, or its key cannot be read. The limiter was not asked.
    ByPolicy(Rejection<'p>),
    /// It is not fit to be passed on.
    BadRequest(&'static str),
    /// It asks for a decision, and is not from one of `trusted_proxies`.
    UntrustedPeer,
    /// No decision can be made at present.
    Unavailable(&'static str),
    Failed(Failure),
    /// It asks for `usage_path`, and this is the answer.
    UsagePage(Box<Response<Bytes>>),
}

impl Refusal<'_> {
    /// `None` for an admission.
    pub fn of(decision: Decision) -> Option<Self> {
        match decision {
            Decision::Admitted => None,
            Decision::Refused { retry_at } => Some(Self::OverLimit { retry_at }),
            Decision::Blocked => Some(Self::ByPolicy(Rejection::BLOCKED)),
            Decision::Unavailable => Some(Self::Unavailable("the rate limiter cannot reach its store")),
            Decision::NoRoom => Some(Self::Unavailable("the rate limiter has no room for a new client")),
        }
    }
}

/// Writes a refusal in the form that the client reads.
pub struct Responder {
    /// Any map whose memory can be reused. It is emptied first.
    pub headers: HeaderMap,
    /// The request's type, if it is a gRPC or gRPC-Web call.
    pub grpc_type: Option<HeaderValue>,
}

impl Responder {
    pub fn refuse(
        mut self,
        refusal: &Refusal<'_>,
        charges: &[Charge<'_>],
        verdict: Option<&Verdict>,
    ) -> Response<Bytes> {
        self.headers.clear();
        match refusal {
            Refusal::OverLimit { retry_at } => match verdict {
                Some(verdict) => self.over_limit(*retry_at, charges, verdict),
                None => self.problem(StatusCode::TOO_MANY_REQUESTS, "too many requests", None),
            },
            Refusal::ByPolicy(rejection) => self.by_policy(rejection),
            Refusal::BadRequest(error) => self.problem(StatusCode::BAD_REQUEST, error, None),
            Refusal::UntrustedPeer => {
                self.problem(StatusCode::FORBIDDEN, "only `trusted_proxies` may ask for decisions", None)
            }
            Refusal::Unavailable(reason) => {
                self.headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
                self.problem(StatusCode::SERVICE_UNAVAILABLE, reason, None)
            }
            Refusal::UsagePage(page) => (**page).clone(),
            Refusal::Failed(failure) => {
                let status = match failure {
                    Failure::Connect(_) | Failure::Closed | Failure::Invalid(_) | Failure::Http2(_) => {
                        StatusCode::BAD_GATEWAY
                    }
                    Failure::ConnectTimeout | Failure::ResponseTimeout => StatusCode::GATEWAY_TIMEOUT,
                    Failure::ClientStalled => StatusCode::REQUEST_TIMEOUT,
                    Failure::ClientBody | Failure::ClientTarget => StatusCode::BAD_REQUEST,
                    Failure::NoBufferRoom | Failure::NoConnection(_) => StatusCode::SERVICE_UNAVAILABLE,
                };
                self.problem(status, &failure.to_string(), None)
            }
        }
    }

    /// The JSON is written by hand, since a flood is mostly these. Policies' and clients' names never need escaping.
    fn over_limit(mut self, retry_at: Millis, charges: &[Charge<'_>], verdict: &Verdict) -> Response<Bytes> {
        let objectors = || {
            let enforced = charges.iter().zip(&verdict.results).filter(|(charge, _)| !charge.policy.shadow);
            enforced.filter_map(|(charge, result)| Some((charge, result.objection?)))
        };
        let Some((charge, objection)) = objectors().min_by_key(|(_, objection)| std::cmp::Reverse(objection.retry_at))
        else {
            return self.problem(StatusCode::TOO_MANY_REQUESTS, "too many requests", None);
        };
        let seconds = verdict.seconds_until(retry_at).max(1);
        let mut buf = HeaderBuf::new();
        buf.number(seconds).append_to(&mut self.headers, &header::RETRY_AFTER);
        let title = match objection.cause {
            Cause::Limit => "Too Many Requests",
            Cause::Ban => "Temporarily Banned",
            Cause::Busy => "Too Many Requests in Flight",
        };
        if let Some(grpc_type) = self.grpc_type.take() {
            buf.number(retry_at.saturating_sub(verdict.now)).append_to(&mut self.headers, &GRPC_PUSHBACK);
            let message = format!("{title}: policy {}, client {}", charge.policy.name, charge.client());
            return self.grpc_status(grpc_type, StatusCode::TOO_MANY_REQUESTS, &message);
        }
        let style = &charge.policy.refusal;
        let status = style.status.unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        if let Some(body) = &style.body {
            return self.styled(status, style, body.replace("{retry_after}", itoa::Buffer::new().format(seconds)));
        }
        buf.push(r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","title":""#).push(title);
        buf.push(r#"","status":"#).push(status.as_str()).push(r#","violated-policies":[""#).push(&charge.policy.name);
        let mut listed = charge.index;
        for (other, _) in objectors().filter(|(other, _)| other.index != charge.index) {
            // A policy's charges for several clients are next to each other.
            if std::mem::replace(&mut listed, other.index) != other.index {
                buf.push(r#"",""#).push(&other.policy.name);
            }
        }
        let body = buf.push(r#""],"client":""#).push(charge.client_bytes()).push("\"}\n").split();
        self.finish(status, PROBLEM_JSON, body)
    }

    fn by_policy(mut self, rejection: &Rejection<'_>) -> Response<Bytes> {
        let mut status = rejection.problem.status();
        let policy = rejection.policy.map(|(_, policy)| policy);
        if let (Problem::Denied, Some(policy), None) = (rejection.problem, policy, &self.grpc_type) {
            status = policy.refusal.status.unwrap_or(status);
            if let Some(body) = &policy.refusal.body {
                return self.styled(status, &policy.refusal, body.clone());
            }
        }
        if matches!(rejection.problem, Problem::LookupFailed | Problem::TooManyUnknownKeys) {
            self.headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        if rejection.problem == Problem::MissingKey {
            let challenge = match rejection.source {
                Some(Source::Bearer | Source::Jwt(_) | Source::Account) => "Bearer",
                Some(Source::BasicUser) => r#"Basic realm="restricted", charset="UTF-8""#,
                _ => "ApiKey",
            };
            self.headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static(challenge));
        }
        let detail = rejection
            .source
            .map_or_else(|| rejection.problem.to_string(), |source| format!("{} ({source})", rejection.problem));
        self.problem(status, &detail, policy.map(|policy| policy.name.as_str()))
    }

    fn styled(self, status: StatusCode, style: &RefusalStyle, body: String) -> Response<Bytes> {
        let content_type = style.content_type.clone().unwrap_or(HeaderValue::from_static("text/plain; charset=utf-8"));
        self.finish(status, content_type, body.into())
    }

    /// RFC 9457.
    fn problem(mut self, status: StatusCode, detail: &str, policy: Option<&str>) -> Response<Bytes> {
        if let Some(grpc_type) = self.grpc_type.take() {
            return self.grpc_status(grpc_type, status, detail);
        }
        let mut body = json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail });
        if let Some(policy) = policy {
            body["violated-policies"] = json!([policy]);
        }
        self.finish(status, PROBLEM_JSON, format!("{body}\n").into())
    }

    /// A gRPC client reads its status from the headers of an empty 200.
    fn grpc_status(mut self, content_type: HeaderValue, status: StatusCode, message: &str) -> Response<Bytes> {
        let code = match status.as_u16() {
            400 | 415 => 3,
            408 | 504 => 4,
            403 => 7,
            413 | 429 => 8,
            401 => 16,
            _ => 14,
        };
        HeaderBuf::new().number(code).append_to(&mut self.headers, &GRPC_STATUS);
        let message = utf8_percent_encode(message, const { &CONTROLS.add(b'%') }).to_string();
        HeaderBuf::new().push(message).append_to(&mut self.headers, &GRPC_MESSAGE);
        self.finish(StatusCode::OK, content_type, Bytes::new())
    }

    fn finish(mut self, status: StatusCode, content_type: HeaderValue, body: Bytes) -> Response<Bytes> {
        self.headers.insert(header::CONTENT_TYPE, content_type);
        let mut response = Response::new(body);
        *response.status_mut() = status;
        *response.headers_mut() = self.headers;
        response
    }
}
