//! Every response that the proxy makes itself.

use bytes::Bytes;
use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::{Response, StatusCode};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use serde_json::json;

use super::body::Content;
use super::pen::Pen;
use crate::http::failure::Failure;
use crate::limiter::{Cause, Decision, Verdict};
use crate::policy::{Charge, Problem, RefusalStyle, Rejection, Source};
use crate::zset::Millis;

const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
pub(super) static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
static GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
static GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// Why a request gets no answer from the upstream.
pub(super) enum Stop<'p> {
    Refused { retry_at: Millis },
    Rejected(Rejection<'p>),
    Flawed(&'static str),
    Untrusted,
    Unavailable(&'static str),
    Failed(Failure),
}

impl Stop<'_> {
    pub fn unless_admitted(decision: Decision) -> Result<(), Self> {
        match decision {
            Decision::Admitted => Ok(()),
            Decision::Refused { retry_at } => Err(Self::Refused { retry_at }),
            Decision::Unavailable => Err(Self::Unavailable("the rate limiter cannot reach its store")),
            Decision::NoRoom => Err(Self::Unavailable("the rate limiter has no room for a new client")),
        }
    }
}

/// Builds a response on a header map that is done with, in the form that the client reads.
pub(super) struct Responder<'a, 'b> {
    pub headers: HeaderMap,
    /// The request's type, if it is a gRPC or gRPC-Web call.
    pub grpc_type: Option<HeaderValue>,
    pub pen: &'a mut Pen<'b>,
}

impl Responder<'_, '_> {
    pub fn stop(mut self, stop: &Stop<'_>, charges: &[Charge<'_>], verdict: Option<&Verdict>) -> Response<Content> {
        self.headers.clear();
        match (stop, verdict) {
            (Stop::Refused { retry_at }, Some(verdict)) => self.refusal(*retry_at, charges, verdict),
            (Stop::Refused { .. }, None) => self.problem(StatusCode::TOO_MANY_REQUESTS, "too many requests", None),
            (Stop::Rejected(rejection), _) => self.rejection(rejection),
            (Stop::Flawed(flaw), _) => self.problem(StatusCode::BAD_REQUEST, flaw, None),
            (Stop::Untrusted, _) => {
                self.problem(StatusCode::FORBIDDEN, "only `trusted_proxies` may ask for decisions", None)
            }
            (Stop::Unavailable(reason), _) => {
                self.headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
                self.problem(StatusCode::SERVICE_UNAVAILABLE, reason, None)
            }
            (Stop::Failed(failure), _) => {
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

    /// Written by hand, since a flood is mostly refusals. Policies' and clients' names never need escaping.
    fn refusal(mut self, retry_at: Millis, charges: &[Charge<'_>], verdict: &Verdict) -> Response<Content> {
        let objectors = || {
            let enforced = charges.iter().zip(&verdict.results).filter(|(charge, _)| !charge.policy.shadow);
            enforced.filter_map(|(charge, result)| Some((charge, result.objection?)))
        };
        let Some((charge, objection)) = objectors().min_by_key(|(_, objection)| std::cmp::Reverse(objection.retry_at))
        else {
            return self.problem(StatusCode::TOO_MANY_REQUESTS, "too many requests", None);
        };
        let seconds = verdict.seconds_until(retry_at).max(1);
        self.pen.number(seconds).append_to(&mut self.headers, &header::RETRY_AFTER);
        let title = match objection.cause {
            Cause::Limit => "Too Many Requests",
            Cause::Ban => "Temporarily Banned",
            Cause::Busy => "Too Many Requests in Flight",
        };
        if let Some(grpc_type) = self.grpc_type.take() {
            self.pen.number(retry_at.saturating_sub(verdict.now)).append_to(&mut self.headers, &GRPC_PUSHBACK);
            let message = format!("{title}: policy {}, client {}", charge.policy.name, charge.client());
            return self.grpc_status(grpc_type, StatusCode::TOO_MANY_REQUESTS, &message);
        }
        let style = &charge.policy.refusal;
        let status = style.status.unwrap_or(StatusCode::TOO_MANY_REQUESTS);
        if let Some(body) = &style.body {
            return self.styled(status, style, body.replace("{retry_after}", itoa::Buffer::new().format(seconds)));
        }
        let pen = &mut *self.pen;
        pen.text(r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","title":""#).text(title);
        pen.text(r#"","status":"#).text(status.as_str()).text(r#","violated-policies":[""#).text(&charge.policy.name);
        let mut listed = charge.index;
        for (other, _) in objectors().filter(|(other, _)| other.index != charge.index) {
            // A policy's charges for several clients are next to each other.
            if std::mem::replace(&mut listed, other.index) != other.index {
                pen.text(r#"",""#).text(&other.policy.name);
            }
        }
        let body = pen.text(r#""],"client":""#).bytes(charge.client_bytes()).text("\"}\n").take();
        self.finish(status, PROBLEM_JSON, body)
    }

    #[cold]
    fn rejection(mut self, rejection: &Rejection<'_>) -> Response<Content> {
        let (mut status, policy) = (rejection.problem.status(), rejection.policy.map(|(_, policy)| policy));
        if let (Problem::Denied, Some(policy), None) = (rejection.problem, policy, &self.grpc_type) {
            status = policy.refusal.status.unwrap_or(status);
            if let Some(body) = &policy.refusal.body {
                return self.styled(status, &policy.refusal, body.clone());
            }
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

    #[cold]
    fn styled(self, status: StatusCode, style: &RefusalStyle, body: String) -> Response<Content> {
        let content_type = style.content_type.clone().unwrap_or(HeaderValue::from_static("text/plain; charset=utf-8"));
        self.finish(status, content_type, body.into())
    }

    /// RFC 9457.
    #[cold]
    fn problem(mut self, status: StatusCode, detail: &str, policy: Option<&str>) -> Response<Content> {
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
    #[cold]
    fn grpc_status(mut self, content_type: HeaderValue, status: StatusCode, message: &str) -> Response<Content> {
        let code = match status.as_u16() {
            400 | 415 => 3,
            408 | 504 => 4,
            403 => 7,
            413 | 429 => 8,
            401 => 16,
            _ => 14,
        };
        self.pen.number(code).append_to(&mut self.headers, &GRPC_STATUS);
        let message = utf8_percent_encode(message, const { &CONTROLS.add(b'%') }).to_string();
        self.pen.text(&message).append_to(&mut self.headers, &GRPC_MESSAGE);
        self.finish(StatusCode::OK, content_type, Bytes::new())
    }

    fn finish(mut self, status: StatusCode, content_type: HeaderValue, body: Bytes) -> Response<Content> {
        self.headers.insert(header::CONTENT_TYPE, content_type);
        let mut response = Response::new(Content::Whole(body));
        (*response.status_mut(), *response.headers_mut()) = (status, self.headers);
        response
    }
}
