//! What `weirgate explain` says of a request's keys and tokens. It shows none of them.

use std::io::{self, Write};

use crate::engine::{Request, Snapshot};
use crate::policy::{Account, Body, Identities, Presented, Problem, Source};

pub(super) async fn describe(
    out: &mut impl Write,
    engine: &Snapshot,
    request: Request<'_>,
    body: Body<'_>,
) -> io::Result<()> {
    let config = &engine.config;
    let credentials = config.policies.credentials();
    let mut lines = Vec::new();

    let keys = engine.presented(request, body, &credentials.account_from);
    lines.extend(absence("key", &credentials.account_from, &keys));
    for Presented { source, value } in &keys {
        let finding = config.identities.read(request.ip, |identities| of_key(engine, identities, value)).await;
        lines.push(format!("key in {source}: {finding}"));
    }

    let sources = credentials.token_from.as_slice();
    let tokens = engine.presented(request, body, sources);
    lines.extend(absence("token", sources, &tokens));
    for Presented { source, value } in &tokens {
        let fault = config.identities.token_fault(value);
        let finding = fault.map_or("verifies".into(), |fault| format!("not accepted: {}", of_token(fault)));
        lines.push(format!("token in {source}: {finding}"));
    }
    if lines.is_empty() { Ok(()) } else { writeln!(out, "{}\n", lines.join("\n")) }
}

fn absence(kind: &str, sources: &[Source], found: &[Presented<'_>]) -> Option<String> {
    let places: Vec<String> = sources.iter().map(Source::to_string).collect();
    (found.is_empty() && !places.is_empty()).then(|| format!("{kind}: the request has none in {}", places.join(" or ")))
}

fn of_key(engine: &Snapshot, identities: &dyn Identities, key: &[u8]) -> String {
    let directory = &engine.config.identities;
    match identities.find_account(key) {
        Ok(Some(Account { name, plan: None })) => format!("belongs to the account {name:?}, which has no plan"),
        Ok(Some(Account { name, plan: Some(plan) })) => {
            let unnamed = if engine.config.policies.names_plan(plan) { "" } else { ", which no tier names" };
            format!("belongs to the account {name:?}, with the plan {plan:?}{unnamed}")
        }
        Ok(None) if identities.claims(key).is_some() => "it is a token, and no account is listed for it".into(),
        Ok(None) => match (directory.file().is_some(), directory.lookups().is_some()) {
            (true, true) => "not accepted: the accounts file lacks it, and the application does not know it".into(),
            (true, false) => "not accepted: the accounts file lacks it".into(),
            (false, _) => "not accepted: the application does not know it".into(),
        },
        Err(Problem::LookupFailed) => {
            let error = directory.lookups().and_then(|lookups| lookups.last_error()).unwrap_or_default();
            format!("not accepted: asking `accounts.lookup_url` failed: {error}")
        }
        Err(problem) => format!("not accepted: {problem}"),
    }
}

/// `fault` is an outcome of `weirgate_jwt_checks_total`.
fn of_token(fault: &str) -> &str {
    match fault {
        "expired" => "it has expired",
        "not_yet_valid" => "its `nbf` is in the future",
        "bad_signature" => "its signature is wrong",
        "unknown_key" => "none of the keys fits its `kid` and algorithm",
        "wrong_algorithm" => "its algorithm is not in `jwt.algorithms`",
        "wrong_issuer" => "its `iss` is not in `jwt.issuer`",
        "wrong_audience" => "its `aud` is not in `jwt.audience`",
        "malformed" => "it is not a well-formed JSON Web Token",
        other => other,
    }
}
