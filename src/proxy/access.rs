//! The access log's line for a request. It has no query and no header but the host, since those carry credentials.

use http::StatusCode;
use tokio::time::Instant;

use super::respond::Stop;
use super::service::Call;
use crate::telemetry::ACCESS_TARGET;

#[cold]
pub(super) fn log(call: &Call<'_>, stop: Option<&Stop<'_>>, status: StatusCode, arrived: Instant) {
    let results = call.verdict.iter().flat_map(|verdict| &verdict.results);
    // The policy that had most to say: one that refused, else a shadow that would have, else the first.
    let foremost = call
        .bill
        .charges
        .iter()
        .zip(results)
        .min_by_key(|(charge, result)| (result.objection.is_none(), charge.policy.shadow));
    let mut policy = foremost.map(|(charge, _)| charge.policy.name.as_str());
    let outcome = match (stop, foremost) {
        (Some(Stop::Refused { .. }), _) => "refused",
        (Some(Stop::Rejected(rejection)), _) => {
            policy = rejection.policy.map(|(_, policy)| policy.name.as_str());
            "rejected"
        }
        (Some(Stop::Flawed(_) | Stop::Untrusted), _) => "rejected",
        (Some(Stop::Unavailable(_)), _) => "unavailable",
        (_, Some((_, result))) if result.objection.is_some() => "shadow_refused",
        (_, Some(_)) => "admitted",
        (_, None) => "unlimited",
    };
    tracing::info!(
        target: ACCESS_TARGET,
        id = call.verdict.as_ref().map(|verdict| tracing::field::display(verdict.id)),
        ip = %call.ip,
        method = call.head.method.as_str(),
        host = call.info.host.as_ref().and_then(|host| host.to_str().ok()),
        path = call.head.uri.path(),
        status = status.as_u16(),
        duration_ms = arrived.elapsed().as_micros() as f64 / 1000.0,
        outcome,
        policy,
        client = foremost.map(|(charge, _)| charge.client()),
    );
}
