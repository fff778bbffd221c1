//! The proxy's metrics and warnings.

use std::cell::RefCell;
use std::error::Error;
use std::fmt::Display;
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::Duration;

use http::StatusCode;
use metrics::{Counter, Histogram, counter, histogram};

use crate::http::failure::Failure;
use crate::telemetry::Throttle;

/// One worker's handles on the metrics that every response updates.
pub(super) struct Meters {
    responses: RefCell<Vec<(StatusCode, Counter)>>,
    latency: Histogram,
}

impl Default for Meters {
    fn default() -> Self {
        Self { responses: RefCell::default(), latency: histogram!("weirgate_upstream_duration_seconds") }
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
}

pub(super) fn report_failure(failure: &Failure) {
    static WARNING: LazyLock<Throttle> = LazyLock::new(Throttle::default);
    let kind = match failure {
        Failure::Connect(_) => "connect",
        Failure::ConnectTimeout | Failure::ResponseTimeout => "timeout",
        Failure::Closed | Failure::Http2(_) => "closed",
        Failure::NoConnection(_) => "busy",
        Failure::Invalid(_) => "invalid",
        Failure::ClientStalled | Failure::ClientBody | Failure::ClientTarget | Failure::NoBufferRoom => return,
    };
    counter!("weirgate_upstream_errors_total", "kind" => kind).increment(1);
    if WARNING.is_due() {
        tracing::warn!(cause = failure.source().map(ToString::to_string), "{failure}");
    }
}

/// hyper answers these itself, so they reach neither a policy nor the access log.
pub(super) fn report_malformed_request(kind: &'static str, error: &dyn Display, peer: IpAddr) {
    counter!("weirgate_malformed_requests_total", "kind" => kind).increment(1);
    tracing::debug!(%peer, "cannot parse a request: {error}");
}
