//! The access log's line for a request. It has no query and no header but the host and the user agent, since the
//! others carry credentials.

use std::borrow::Cow;
use std::net::IpAddr;

use http::{HeaderValue, StatusCode};
use tokio::time::Instant;

use crate::engine::{Check, Request};
use crate::http::refusal::Refusal;
use crate::http::request_info::RequestInfo;
use crate::policy::{Problem, Rejection};
use crate::telemetry::ACCESS_TARGET;
use crate::zset::{EntryId, Weight};

const LONGEST_USER_AGENT: usize = 256;

struct Line<'a> {
    id: Option<EntryId>,
    ip: IpAddr,
    method: Cow<'a, str>,
    host: Option<Cow<'a, str>>,
    path: Cow<'a, str>,
    status: StatusCode,
    duration_ms: f64,
    outcome: &'static str,
    reason: Option<&'static str>,
    policy: Option<Cow<'a, str>>,
    client: Option<Cow<'a, str>>,
    cost: Option<Weight>,
    user_agent: Option<String>,
}

/// If the response decides the request's cost, the line is written once that is known.
pub(super) fn write(
    request: Request<'_>,
    info: &RequestInfo,
    user_agent: Option<&HeaderValue>,
    check: &mut Check<'_>,
    refusal: Option<&Refusal<'_>>,
    status: StatusCode,
    arrived: Instant,
) {
    let results = check.verdict.iter().flat_map(|verdict| &verdict.results);
    // The line names one policy: one that refused, else a shadow that would have, else one with `actual_cost`, else
    // the first.
    let deciding = check.bill.charges.iter().zip(results).min_by_key(|(charge, result)| {
        (result.objection.is_none(), charge.policy.shadow, charge.policy.actual_cost.is_none())
    });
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
    let line = Line {
        id: check.verdict.as_ref().map(|verdict| verdict.id),
        ip: request.ip,
        method: request.method.as_str().into(),
        host: info.host.as_ref().and_then(|host| host.to_str().ok()).map(Cow::from),
        path: request.uri.path().into(),
        status,
        duration_ms: arrived.elapsed().as_micros() as f64 / 1000.0,
        outcome,
        reason,
        user_agent: user_agent.map(printable),
        policy: policy.map(Cow::from),
        client: deciding.map(|(charge, _)| charge.client().into()),
        cost: deciding.filter(|(_, result)| result.recorded).map(|(charge, result)| result.weight(charge)),
    };
    if check.ticket.settles_later() {
        let line = line.into_owned();
        check.ticket.on_close(Box::new(move |costs| line.write(costs)));
    } else {
        line.write(&[]);
    }
}

impl Line<'_> {
    fn into_owned(self) -> Line<'static> {
        let own = |text: Cow<'_, str>| Cow::Owned(text.into_owned());
        Line {
            id: self.id,
            ip: self.ip,
            method: own(self.method),
            host: self.host.map(own),
            path: own(self.path),
            status: self.status,
            duration_ms: self.duration_ms,
            outcome: self.outcome,
            reason: self.reason,
            policy: self.policy.map(own),
            client: self.client.map(own),
            cost: self.cost,
            user_agent: self.user_agent,
        }
    }

    /// `settled` has the final cost in each policy that could change it.
    fn write(&self, settled: &[(&str, Weight)]) {
        let own = settled.iter().find(|(policy, _)| Some(*policy) == self.policy.as_deref());
        let list = || settled.iter().map(|(policy, cost)| format!("{policy}={cost}")).collect::<Vec<_>>().join(" ");
        tracing::info!(
            target: ACCESS_TARGET,
            id = self.id.map(tracing::field::display),
            ip = %self.ip,
            method = &*self.method,
            host = self.host.as_deref(),
            path = &*self.path,
            status = self.status.as_u16(),
            duration_ms = self.duration_ms,
            outcome = self.outcome,
            reason = self.reason,
            policy = self.policy.as_deref(),
            client = self.client.as_deref(),
            cost = own.map(|(_, cost)| *cost).or(self.cost),
            costs = (settled.len() > 1).then(list),
            user_agent = self.user_agent.as_deref(),
        );
    }
}

/// A client chooses it, so it is cut short, and only printable ASCII reaches whoever reads the log.
fn printable(value: &HeaderValue) -> String {
    let bytes = value.as_bytes().iter().take(LONGEST_USER_AGENT);
    bytes.map(|&byte| if byte.is_ascii_graphic() || byte == b' ' { char::from(byte) } else { '?' }).collect()
}
