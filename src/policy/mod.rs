//! Turns a request's facts into charges: which logs, which limits, what cost. It touches no clock, lock or socket.

mod account_headers;
mod actual_cost;
mod authorization;
mod body;
mod caller;
mod charge;
mod choices;
mod claims;
mod count;
mod descriptor;
mod descriptor_index;
mod forwarding;
mod glob;
mod headers;
mod index;
mod key;
mod limit;
mod matcher;
mod method;
mod network;
mod own_limit;
mod path;
mod price;
mod problem;
mod prompt;
mod quote;
mod reader;
mod request;
mod reservation;
mod rule;
mod share;
mod source;
mod span;
mod spelling;
mod text;
mod window;

use std::sync::Arc;

use ahash::AHashSet;
use http::{HeaderName, Method};
use jiff::tz::TimeZone;

pub use account_headers::AccountHeaders;
pub use actual_cost::{ActualCost, PriceRule};
pub use caller::{Presented, Quotas};
pub use charge::{Bill, Charge, Rejection};
pub use claims::{CallClaims, Claim};
pub use count::parse_count;
pub use descriptor::Descriptor;
pub use forwarding::{
    CLOUDFRONT_VIEWER_ADDRESS, Forwarding, Sender, X_FORWARDED_FOR, addresses_from_right, client_network, parse_address,
};
pub use glob::Glob;
pub use headers::{clean_headers, clean_trailers};
pub use key::{KeySpec, Name, OnMissingKey};
pub use limit::{Limit, Limits};
pub use matcher::{JsonRule, Matcher, ValueRule};
pub use network::{Prefixes, parse_network};
pub use own_limit::{OWN_TIER, window_in_name};
pub use path::PathPattern;
pub use price::{Price, Rate};
pub use problem::Problem;
pub use prompt::Edit;
pub use quote::Quote;
pub use request::{Account, Body, Claims, Identities, LIST_ITEM, Request};
pub use rule::{Cost, Policy, RefusalStyle, Tier};
pub use share::Share;
pub use source::{Credentials, Source};
pub use span::Span;
pub use text::tokens;
pub use window::{Calendar, Period, Retention, Window};

use choices::Choices;
use descriptor_index::DescriptorIndex;
use glob::Reading;
use index::PathIndex;
use matcher::first_fit;
use reader::Reader;
use request::Facts;

/// The client's name in a log of CORS preflights starts with this.
const PREFLIGHT: &[u8] = b"preflight@";

/// What became of one policy for one request.
#[derive(Debug)]
pub enum Evaluation<'p> {
    /// The request fits this entry of `exempt`.
    Exempt(usize),
    NoMatch,
    Unless,
    /// The request lacks this part of the key, and the policy says to skip it then.
    Skipped(&'p Source),
    Rejected(Rejection<'p>),
    Charged(Charge<'p>),
    /// The request is a batch, or names its client in several ways. There is one charge for each client.
    ChargedEach(Vec<Charge<'p>>),
}

/// All policies of one version of the settings.
#[derive(Debug, Default)]
pub struct Policies {
    /// Sorted by name.
    all: Vec<Arc<Policy>>,
    for_preflights: Vec<Arc<Policy>>,
    index: PathIndex,
    descriptor_index: DescriptorIndex,
    exempt: Vec<Matcher>,
    credentials: Credentials,
    headers_read: Vec<HeaderName>,
    /// How far a compressed body is expanded.
    most_body_bytes: usize,
    meters_tokens: bool,
}

impl Policies {
    pub fn new(mut policies: Vec<Policy>, exempt: Vec<Matcher>, credentials: Credentials) -> Self {
        policies.sort_by(|a, b| a.name.cmp(&b.name));
        let mut index = PathIndex::default();
        let mut descriptor_index = DescriptorIndex::default();
        for (at, policy) in policies.iter().enumerate() {
            match policy.is_for_descriptors() {
                true => descriptor_index.insert(at, &policy.matchers),
                false => index.insert(at, &policy.matchers),
            }
        }
        let for_preflights = policies.iter().map(|policy| Arc::new(policy.for_preflights())).collect();
        let headers_read = headers_read(&policies, &exempt, &credentials);
        let meters_tokens = policies.iter().any(|policy| policy.price_rules().is_some());
        let all = policies.into_iter().map(Arc::new).collect();
        Self {
            all,
            for_preflights,
            index,
            descriptor_index,
            exempt,
            credentials,
            headers_read,
            most_body_bytes: 0,
            meters_tokens,
        }
    }

    /// Lets keys read compressed bodies that expand to at most this size.
    pub fn expanding_bodies_to(self, most_body_bytes: usize) -> Self {
        Self { most_body_bytes, ..self }
    }

    /// The largest body that is read for a policy, as sent and once expanded.
    pub fn most_body_bytes(&self) -> usize {
        self.most_body_bytes
    }

    /// Whether the upstream is a language model, to judge by the policies.
    pub fn meters_tokens(&self) -> bool {
        self.meters_tokens
    }

    /// The headers that some matcher, key or credential names.
    pub fn headers_read(&self) -> &[HeaderName] {
        &self.headers_read
    }

    pub fn all(&self) -> &[Arc<Policy>] {
        &self.all
    }

    /// Every policy has the same.
    pub fn time_zone(&self) -> &TimeZone {
        static UTC: TimeZone = TimeZone::UTC;
        self.all.first().map_or(&UTC, |policy| &policy.time_zone)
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

    /// The policy that charges this log, with its place among [`Self::all`].
    pub fn of_log(&self, log: &[u8]) -> Option<(usize, &Arc<Policy>)> {
        let name = crate::keyspace::LogName::parse(log)?;
        let index = self.all.binary_search_by(|policy| policy.name.as_bytes().cmp(name.policy)).ok()?;
        Some((index, if name.client.starts_with(PREFLIGHT) { &self.for_preflights[index] } else { &self.all[index] }))
    }

    /// Adds the request's charges to `bill`, which the caller owns so that it is never copied.
    ///
    /// After [`Problem::BodyUnread`], `bill` has the charges that need no body. If those are refused, the body need
    /// not be read.
    pub fn bill<'p>(&'p self, request: Request<'_>, bill: &mut Bill<'p>) -> Result<(), Rejection<'p>> {
        let facts = self.facts(request)?;
        let mut lacks_body = None;
        if first_fit(&self.exempt, &facts, Reading::All).is_none() && !facts.take_undecided() {
            for index in self.index.candidates(facts.paths(Reading::Any)) {
                match self.apply(index, &facts) {
                    _ if facts.take_undecided() => {}
                    Evaluation::Charged(charge) => bill.charges.push(charge),
                    Evaluation::ChargedEach(charges) => bill.charges.extend(charges),
                    Evaluation::Rejected(rejection) if rejection.problem == Problem::BodyUnread => {
                        lacks_body = lacks_body.or(Some(rejection));
                    }
                    Evaluation::Rejected(_) if self.all[index].shadow => bill.shadow_rejections.push(index),
                    Evaluation::Rejected(rejection) => return Err(rejection),
                    _ => {}
                }
            }
        }
        if !self.credentials.account_headers.is_empty() {
            bill.account_headers = self.account_headers(&facts)?;
        }
        bill.quote = facts.quote.take();
        lacks_body.or(facts.wants_body().then_some(BODY_UNREAD)).map_or(Ok(()), Err)
    }

    pub fn exempts(&self, request: Request<'_>) -> bool {
        let facts = Facts::new(request, self.most_body_bytes);
        facts.is_some_and(|facts| first_fit(&self.exempt, &facts, Reading::All).is_some())
    }

    /// The outcome for each of [`Self::all`].
    pub fn explain(&self, request: Request<'_>) -> Result<Vec<Evaluation<'_>>, Rejection<'_>> {
        let facts = self.facts(request)?;
        let exempt = first_fit(&self.exempt, &facts, Reading::All);
        let apply = |index: usize| match self.all[index].is_for_descriptors() {
            true => Evaluation::NoMatch,
            false => self.apply(index, &facts),
        };
        Ok((0..self.all.len()).map(|index| exempt.map_or_else(|| apply(index), Evaluation::Exempt)).collect())
    }

    fn facts<'a>(&self, request: Request<'a>) -> Result<Facts<'a>, Rejection<'static>> {
        let facts = Facts::new(request, self.most_body_bytes).ok_or(AMBIGUOUS_PATH)?;
        let is_asked_for =
            |private: &PathPattern| facts.paths(Reading::Any).any(|path| private.fits(path, Reading::Any));
        if self.credentials.lookup_paths.iter().any(is_asked_for) {
            return Err(Rejection::of_request(Problem::Denied));
        }
        Ok(facts)
    }

    fn apply<'p>(&'p self, index: usize, facts: &Facts<'_>) -> Evaluation<'p> {
        let policy = &self.all[index];
        let Some(matcher) = policy.matchers.iter().find(|matcher| matcher.fits(facts, Reading::Any)) else {
            return Evaluation::NoMatch;
        };
        if first_fit(&policy.unless, facts, Reading::All).is_some() {
            return Evaluation::Unless;
        }
        if policy.deny {
            return self.reject(index, Problem::Denied, None);
        }
        if facts.request.is_preflight() && !matcher.methods.contains(&Method::OPTIONS) {
            let mut log = policy.log_name(PREFLIGHT);
            policy.key.write_address(facts.request.ip, &mut log);
            let ip = Some(facts.request.ip);
            return Evaluation::Charged(Charge {
                policy: &self.for_preflights[index],
                index,
                log,
                tier: 0,
                cost: 1,
                ip,
            });
        }
        let mut choices = Choices::default();
        let first = self.charge(index, Reader { facts, credentials: &self.credentials, matcher, choices: &choices });
        if matches!(first, Evaluation::Rejected(_)) || !choices.advance() {
            return first;
        }
        self.charge_each(index, facts, matcher)
    }

    /// Charges every client that the request may stand for, once for each item of a batch that names it.
    #[cold]
    fn charge_each<'p>(&'p self, index: usize, facts: &Facts<'_>, matcher: &Matcher) -> Evaluation<'p> {
        let mut choices = Choices::default();
        // Each with the last item that it was charged for.
        let mut charges: Vec<(Charge<'p>, usize)> = Vec::new();
        loop {
            let item = choices.item();
            let outcome =
                self.charge(index, Reader { facts, credentials: &self.credentials, matcher, choices: &choices });
            let is_last = !choices.advance();
            match outcome {
                Evaluation::Charged(charge) => match charges.iter_mut().find(|(known, _)| known.log == charge.log) {
                    Some((_, last_item)) if *last_item == item => {}
                    Some((known, last_item)) => {
                        known.cost = known.cost.saturating_add(charge.cost);
                        *last_item = item;
                    }
                    None => charges.push((charge, item)),
                },
                Evaluation::Skipped(_) if !(is_last && charges.is_empty()) => {}
                _ => return outcome,
            }
            if is_last {
                return Evaluation::ChargedEach(charges.into_iter().map(|(charge, _)| charge).collect());
            }
        }
    }

    fn reject<'p>(&'p self, index: usize, problem: Problem, source: Option<&'p Source>) -> Evaluation<'p> {
        Evaluation::Rejected(Rejection { problem, policy: Some((index, &self.all[index])), source })
    }

    /// The charge for one reading of the request.
    fn charge<'p>(&'p self, index: usize, reader: Reader<'_, '_>) -> Evaluation<'p> {
        let policy = &self.all[index];
        let facts = reader.facts;
        let reject = |problem, source| self.reject(index, problem, source);
        let mut log = policy.log_name(b"");
        let client_start = log.len();
        let anonymous = match (policy.key.write(reader, &mut log), policy.key.on_missing) {
            (Err((problem, source)), _) => return reject(problem, Some(source)),
            (Ok(Some(source)), OnMissingKey::Skip) => return Evaluation::Skipped(source),
            (Ok(Some(source)), OnMissingKey::Reject) => return reject(Problem::MissingKey, Some(source)),
            (Ok(missing), _) => missing.is_some(),
        };
        let with_cost = |tier| match policy.price_rules() {
            Some(rules) => Ok((tier, reservation::reserve(policy, rules, tier, facts)?)),
            None => Ok((tier, policy.cost_or(1, facts))),
        };
        match policy.tier_of(reader, &log[client_start..], anonymous).and_then(with_cost) {
            Ok((tier, cost)) => {
                Evaluation::Charged(Charge { policy, index, log, tier, cost, ip: Some(facts.request.ip) })
            }
            Err(problem) => reject(problem, None),
        }
    }
}

fn headers_read(policies: &[Policy], exempt: &[Matcher], credentials: &Credentials) -> Vec<HeaderName> {
    let matchers = policies.iter().flat_map(Policy::all_matchers);
    let matched = matchers.chain(exempt).flat_map(|matcher| &matcher.headers).map(|(name, _)| name);
    let keys = policies.iter().flat_map(|policy| &policy.key.sources);
    let sources = keys.chain(&credentials.account_from).chain(&credentials.token_from);
    let keyed = sources.filter_map(|source| if let Source::Header(name) = source { Some(name) } else { None });
    matched
        .chain(keyed)
        .chain(credentials.account_headers.names())
        .cloned()
        .collect::<AHashSet<_>>()
        .into_iter()
        .collect()
}

const AMBIGUOUS_PATH: Rejection<'static> = Rejection { problem: Problem::AmbiguousPath, policy: None, source: None };
const BODY_UNREAD: Rejection<'static> = Rejection { problem: Problem::BodyUnread, policy: None, source: None };
