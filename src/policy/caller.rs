//! What policies know of a request's sender, whichever route it asks for.

use http::header::{HeaderName, HeaderValue};

use super::choices::Choices;
use super::glob::Reading;
use super::reader::Reader;
use super::request::Facts;
use super::{Charge, Evaluation, Matcher, Policies, Policy, Problem, Rejection, Request, Source};

/// A caller, and a charge for each advertised policy that its requests can meet.
pub struct Quotas<'p> {
    pub account: Option<String>,
    pub plan: Option<String>,
    pub charges: Vec<Charge<'p>>,
}

/// A credential, and where the request has it.
pub struct Presented<'p> {
    pub source: &'p Source,
    pub value: Vec<u8>,
}

impl Policies {
    pub fn names_plan(&self, plan: &str) -> bool {
        self.all.iter().flat_map(|policy| &policy.tiers).any(|tier| tier.has_plan(Some(plan)))
    }

    /// What the request has in each of `sources`. One that cannot be read has nothing.
    pub fn presented<'p>(&self, request: Request<'_>, sources: &'p [Source]) -> Vec<Presented<'p>> {
        let Ok(facts) = self.facts(request) else { return Vec::new() };
        let mut presented = Vec::new();
        for source in sources {
            self.read(&facts, |reader| {
                let values = reader.credentials_in(source).unwrap_or_default();
                presented.extend(values.into_iter().map(|value| Presented { source, value: value.into() }));
            });
        }
        presented
    }

    /// A caller without a credential that some policy demands is rejected, unless it has shown another.
    pub fn quotas(&self, request: Request<'_>) -> Result<Quotas<'_>, Rejection<'_>> {
        let facts = self.facts(request)?;
        let (account, plan) = self
            .read(&facts, |reader| {
                Ok((
                    reader.sole_account()?.map(|account| account.name.to_owned()),
                    reader.sole_plan()?.map(str::to_owned),
                ))
            })
            .map_err(Rejection::of_request)?;
        let mut charges = Vec::new();
        let mut missing_key = None;
        for (index, _) in self.all.iter().enumerate().filter(|(_, policy)| self.is_shown(policy, &facts)) {
            match self.read(&facts, |reader| self.charge(index, reader)) {
                Evaluation::Charged(charge) => charges.push(charge),
                Evaluation::Rejected(rejection) if rejection.problem == Problem::MissingKey => {
                    missing_key = Some(rejection)
                }
                Evaluation::Rejected(rejection) => return Err(rejection),
                _ => {}
            }
        }
        let has_credential =
            |charge: &Charge<'_>| charge.policy.key.sources.iter().any(is_credential) && !charge.client().contains('@');
        match missing_key {
            Some(rejection) if account.is_none() && !charges.iter().any(has_credential) => Err(rejection),
            _ => Ok(Quotas { account, plan, charges }),
        }
    }

    /// The values of the headers that tell the application who is calling. Only a policy refuses a request whose
    /// account cannot be told, so here it has none.
    pub(super) fn account_headers(
        &self,
        facts: &Facts<'_>,
    ) -> Result<Vec<(HeaderName, HeaderValue)>, Rejection<'static>> {
        self.read(facts, |reader| match reader.sole_account() {
            Ok(Some(account)) => Ok(self.credentials.account_headers.of(account)),
            Err(Problem::Repeated) => Err(Rejection::of_request(Problem::Repeated)),
            Ok(None) | Err(_) => Ok(Vec::new()),
        })
    }

    fn read<T>(&self, facts: &Facts<'_>, read: impl FnOnce(Reader<'_, '_>) -> T) -> T {
        read(Reader {
            facts,
            credentials: &self.credentials,
            matcher: &Matcher::default(),
            choices: &Choices::default(),
        })
    }

    /// A key that is a typed name or a part of the path may name anyone, so its count is not the caller's own.
    fn is_shown(&self, policy: &Policy, facts: &Facts<'_>) -> bool {
        let names_anyone = |source: &Source| source.is_typed_name() || matches!(source, Source::Path(_));
        let can_meet = |matcher: &Matcher| without_route(matcher).fits(facts, Reading::Any);
        let always_meets = |matcher: &Matcher| without_route(matcher) == *matcher && matcher.fits(facts, Reading::All);
        // Work that is not a request is counted under the same account.
        let is_taken_only = policy.matchers.is_empty() && policy.key.sources.contains(&Source::Account);
        policy.advertise
            && !policy.shadow
            && !policy.deny
            && !policy.is_for_descriptors()
            && !policy.key.sources.iter().any(names_anyone)
            && (is_taken_only || policy.matchers.iter().any(can_meet))
            && !self.exempt.iter().chain(&policy.unless).any(always_meets)
    }
}

fn is_credential(source: &Source) -> bool {
    source.is_credential() || matches!(source, Source::Jwt(_))
}

/// Only the conditions on who is calling.
fn without_route(matcher: &Matcher) -> Matcher {
    Matcher { paths: Vec::new(), methods: Vec::new(), query: Vec::new(), json: Vec::new(), ..matcher.clone() }
}
