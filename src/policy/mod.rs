//! Turns a request's facts into charges: which logs, which limits, what cost. It touches no clock, lock or socket.

mod body;
mod charge;
mod forwarding;
mod glob;
mod index;
mod key;
mod limit;
mod matcher;
mod path;
mod request;
mod rule;
mod source;
mod span;
mod spelling;

use std::sync::Arc;

use http::Method;

pub use charge::{Bill, Charge, Problem, Rejection};
pub use forwarding::{Forwarding, X_FORWARDED_FOR, addresses_from_right, parse_address};
pub use glob::Glob;
pub use key::{KeySpec, Name, OnMissingKey};
pub use limit::{Limit, Limits};
pub use matcher::{Matcher, ValueRule};
pub use path::PathPattern;
pub use request::{Account, Body, Claims, Identities, Request};
pub use rule::{ActualCost, Cost, Policy, RefusalStyle, Tier};
pub use source::{Credentials, Source};
pub use span::Span;

use glob::Reading;
use index::PathIndex;
use matcher::first_fit;
use request::Facts;
use source::Reader;

/// What became of one policy for one request.
#[derive(Debug)]
pub enum Outcome<'p> {
    /// The request fits this entry of `exempt`.
    Exempt(usize),
    NoMatch,
    Unless,
    /// The request lacks this part of the key, and the policy says to skip it then.
    Skipped(&'p Source),
    Rejected(Rejection<'p>),
    Charged(Charge<'p>),
}

/// All policies of one version of the settings.
#[derive(Debug, Default)]
pub struct Policies {
    /// Sorted by name.
    all: Vec<Arc<Policy>>,
    for_preflights: Vec<Arc<Policy>>,
    index: PathIndex,
    exempt: Vec<Matcher>,
    credentials: Credentials,
}

impl Policies {
    pub fn new(mut policies: Vec<Policy>, exempt: Vec<Matcher>, credentials: Credentials) -> Self {
        policies.sort_by(|a, b| a.name.cmp(&b.name));
        let mut index = PathIndex::default();
        policies.iter().enumerate().for_each(|(at, policy)| index.insert(at, &policy.matchers));
        let for_preflights = policies.iter().map(|policy| Arc::new(policy.for_preflights())).collect();
        Self { all: policies.into_iter().map(Arc::new).collect(), for_preflights, index, exempt, credentials }
    }

    pub fn all(&self) -> &[Arc<Policy>] {
        &self.all
    }

    pub fn exempt(&self) -> &[Matcher] {
        &self.exempt
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    pub fn named(&self, name: &[u8]) -> Option<&Arc<Policy>> {
        self.all.get(self.all.binary_search_by(|policy| policy.name.as_bytes().cmp(name)).ok()?)
    }

    /// Adds the request's charges to `bill`, which the caller owns so that it is never copied.
    #[inline]
    pub fn bill<'p>(&'p self, request: Request<'_>, bill: &mut Bill<'p>) -> Result<(), Rejection<'p>> {
        let facts = Facts::new(request).ok_or(AMBIGUOUS_PATH)?;
        if first_fit(&self.exempt, &facts, Reading::All).is_some() {
            return Ok(());
        }
        for index in self.index.candidates(facts.paths.iter()) {
            match self.apply(index, &facts) {
                Outcome::Charged(charge) => bill.charges.push(charge),
                Outcome::Rejected(rejection) if self.all[index].shadow && rejection.problem != Problem::BodyUnread => {
                    bill.shadow_rejections.push(index);
                }
                Outcome::Rejected(rejection) => return Err(rejection),
                _ => {}
            }
        }
        Ok(())
    }

    /// The outcome for each of [`Self::all`].
    pub fn explain(&self, request: Request<'_>) -> Result<Vec<Outcome<'_>>, Rejection<'_>> {
        let facts = Facts::new(request).ok_or(AMBIGUOUS_PATH)?;
        let exempt = first_fit(&self.exempt, &facts, Reading::All);
        Ok((0..self.all.len()).map(|index| exempt.map_or_else(|| self.apply(index, &facts), Outcome::Exempt)).collect())
    }

    #[inline(always)]
    fn apply<'p>(&'p self, index: usize, facts: &Facts<'_>) -> Outcome<'p> {
        let policy = &self.all[index];
        let Some(matcher) = policy.matchers.iter().find(|matcher| matcher.fits(facts, Reading::Any)) else {
            return Outcome::NoMatch;
        };
        if first_fit(&policy.unless, facts, Reading::All).is_some() {
            return Outcome::Unless;
        }
        let reject = |problem, source| Outcome::Rejected(Rejection { problem, policy: Some((index, policy)), source });
        if policy.deny {
            return reject(Problem::Denied, None);
        }
        if facts.request.is_preflight() && !matcher.methods.contains(&Method::OPTIONS) {
            let mut log = policy.log_name(b"preflight@");
            policy.key.write_address(facts.request.ip, &mut log);
            return Outcome::Charged(Charge { policy: &self.for_preflights[index], index, log, tier: 0, cost: 1 });
        }
        let reader = Reader { facts, credentials: &self.credentials, matcher };
        let mut log = policy.log_name(b"");
        let client_start = log.len();
        let anonymous = match (policy.key.write(reader, &mut log), policy.key.on_missing) {
            (Err((problem, source)), _) => return reject(problem, Some(source)),
            (Ok(Some(source)), OnMissingKey::Skip) => return Outcome::Skipped(source),
            (Ok(Some(source)), OnMissingKey::Reject) => return reject(Problem::MissingKey, Some(source)),
            (Ok(missing), _) => missing.is_some(),
        };
        match policy.tier_of(reader, &log[client_start..], anonymous) {
            Ok(tier) => Outcome::Charged(Charge { policy, index, log, tier, cost: policy.cost_of(facts) }),
            Err(problem) => reject(problem, None),
        }
    }
}

const AMBIGUOUS_PATH: Rejection<'static> = Rejection { problem: Problem::AmbiguousPath, policy: None, source: None };
