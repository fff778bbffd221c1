//! A worker's metrics and complaints. Handles are kept, because looking one up costs more than a decision.

use std::cell::RefCell;
use std::error::Error;
use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use http::StatusCode;
use metrics::{Counter, Histogram, counter, histogram};

use crate::http::failure::Failure;
use crate::telemetry::Throttle;

pub(super) struct Meters {
    responses: RefCell<Vec<(StatusCode, Counter)>>,
    latency: Histogram,
    failure_warning: Throttle,
}

impl Default for Meters {
    fn default() -> Self {
        Self {
            responses: RefCell::default(),
            latency: histogram!("weirgate_upstream_duration_seconds"),
            failure_warning: Throttle::default(),
        }
    }
}

impl Meters {
    pub fn answered(&self, status: StatusCode, took: Duration) {
        self.latency.record(took.as_secs_f64());
        let mut responses = self.responses.borrow_mut();
        match responses.iter().find(|(known, _)| *known == status) {
            Some((_, counter)) => counter.increment(1),
            None => {
                let counter = counter!("weirgate_upstream_responses_total", "status" => status.as_str().to_owned());
                counter.increment(1);
                responses.push((status, counter));
            }
        }
    }

    pub fn failed(&self, failure: &Failure) {
        let kind = match failure {
            Failure::Connect(_) => "connect",
            Failure::ConnectTimeout | Failure::ResponseTimeout => "timeout",
            Failure::Closed | Failure::Http2(_) => "closed",
            Failure::NoConnection(_) => "busy",
            Failure::Invalid(_) => "invalid",
            Failure::ClientStalled | Failure::ClientBody | Failure::ClientTarget | Failure::NoBufferRoom => return,
        };
        counter!("weirgate_upstream_errors_total", "kind" => kind).increment(1);
        if self.failure_warning.is_due() {
            tracing::warn!(cause = failure.source().map(ToString::to_string), "{failure}");
        }
    }

    /// hyper answers these itself, so they reach neither a policy nor the access log.
    pub fn malformed_request(&self, kind: &'static str, error: &dyn Display, peer: IpAddr) {
        counter!("weirgate_malformed_requests_total", "kind" => kind).increment(1);
        tracing::debug!(%peer, "cannot parse a request: {error}");
    }
}
