//! What a policy reads from a request, which a log may lack.

use std::fmt;

use http::HeaderName;
use http::header::{AUTHORIZATION, COOKIE, HOST};

use crate::policy::{ActualCost, Credentials, Matcher, Policy, Source};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Field {
    Path,
    Query,
    Body,
    Status,
    Duration,
    Bytes,
    ResponseBody,
    Header(HeaderName),
    ResponseHeader(HeaderName),
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path => f.write_str("the method and path"),
            Self::Query => f.write_str("the query"),
            Self::Body => f.write_str("the body"),
            Self::Status => f.write_str("the status"),
            Self::Duration => f.write_str("the duration"),
            Self::Bytes => f.write_str("the response's size"),
            Self::ResponseBody => f.write_str("the response's body"),
            Self::Header(name) => write!(f, "the header {name}"),
            Self::ResponseHeader(name) => write!(f, "the response header {name}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Key,
    Match,
    Plan,
    CountStatus,
    Concurrent,
    ActualCost,
}

pub(super) type Need = (Field, Purpose);

pub(super) fn of_policy(policy: &Policy, credentials: &Credentials) -> Vec<Need> {
    let keys = policy.key.sources.iter().filter_map(|source| field_of(source, credentials));
    let mut needs: Vec<Need> = keys.map(|field| (field, Purpose::Key)).collect();
    let tiers = policy.tiers.iter().flat_map(|tier| &tier.matchers);
    let costs = policy.costs.iter().flat_map(|cost| &cost.matchers);
    needs.extend(of_matchers(policy.matchers.iter().chain(&policy.unless).chain(tiers).chain(costs)));
    if policy.tiers.iter().any(|tier| !tier.plans.is_empty()) {
        let sources = credentials.account_from.iter().chain(&credentials.token_from);
        needs.extend(sources.filter_map(|source| Some((field_of(source, credentials)?, Purpose::Plan))));
    }
    needs.extend(policy.count_status.as_ref().map(|_| (Field::Status, Purpose::CountStatus)));
    needs.extend(policy.concurrent.map(|_| (Field::Duration, Purpose::Concurrent)));
    let reported = policy.actual_cost.as_ref().map(|cost| match cost {
        ActualCost::Header { header, .. } => Field::ResponseHeader(header.clone()),
        ActualCost::Bytes { .. } => Field::Bytes,
        ActualCost::Json { .. } | ActualCost::Tokens(_) => Field::ResponseBody,
    });
    needs.extend(reported.map(|field| (field, Purpose::ActualCost)));
    needs
}

pub(super) fn of_matchers<'a>(matchers: impl IntoIterator<Item = &'a Matcher>) -> Vec<Need> {
    let mut fields = Vec::new();
    for matcher in matchers {
        fields.extend((!matcher.paths.is_empty() || !matcher.methods.is_empty()).then_some(Field::Path));
        fields.extend((!matcher.hosts.is_empty()).then_some(Field::Header(HOST)));
        fields.extend((!matcher.query.is_empty()).then_some(Field::Query));
        fields.extend((!matcher.json.is_empty()).then_some(Field::Body));
        fields.extend(matcher.headers.iter().map(|(name, _)| Field::Header(name.clone())));
    }
    fields.into_iter().map(|field| (field, Purpose::Match)).collect()
}

fn field_of(source: &Source, credentials: &Credentials) -> Option<Field> {
    Some(match source {
        Source::Ip | Source::Global | Source::Descriptor(_) => return None,
        Source::Account => return field_of(credentials.account_from.first()?, credentials),
        Source::Jwt(_) => return field_of(credentials.token_from.as_ref()?, credentials),
        Source::Host => Field::Header(HOST),
        Source::Bearer | Source::BasicUser => Field::Header(AUTHORIZATION),
        Source::Cookie(_) => Field::Header(COOKIE),
        Source::Header(name) => Field::Header(name.clone()),
        Source::Query(_) => Field::Query,
        Source::Path(_) => Field::Path,
        Source::Form(_) | Source::Json(_) => Field::Body,
    })
}

/// Says what was missing, and what the figures mean without it.
pub(super) fn warning((field, purpose): &Need, skips_without_key: bool) -> String {
    let effect = match purpose {
        Purpose::Key if skips_without_key => "its requests were skipped",
        Purpose::Key => "its clients were told apart by address instead",
        Purpose::Match => "requests were matched as if they had none",
        Purpose::Plan => "no request had a plan",
        Purpose::CountStatus => "every request counted",
        Purpose::Concurrent => "`concurrent` refused nothing",
        Purpose::ActualCost => "each request spent its `cost`",
    };
    format!("needs {field}, which the access log lacks, so {effect}")
}
