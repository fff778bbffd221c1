//! One policy: whom it limits, how much, and what a refusal looks like.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use ahash::AHashSet;
use http::{HeaderValue, StatusCode};
use jiff::tz::TimeZone;

use super::actual_cost::{ActualCost, PriceRule};
use super::glob::Reading;
use super::matcher::first_fit;
use super::reader::Reader;
use super::request::Facts;
use super::{Calendar, KeySpec, Limits, Matcher, Name, Problem, Retention, Share, Source, Span};
use crate::keyspace::LOG_PREFIX;
use crate::zset::Weight;

/// Unless the policy says otherwise, an address may send this many preflights for each request of the limit...
const PREFLIGHTS_PER_REQUEST: Weight = 4;
/// ...and at least this many in each window.
const FEWEST_PREFLIGHTS: Weight = 10;

#[derive(Clone, Debug)]
pub struct Policy {
    pub name: String,
    /// Any of them will do.
    pub matchers: Vec<Matcher>,
    pub unless: Vec<Matcher>,
    pub deny: bool,
    pub key: KeySpec,
    pub limits: Limits,
    pub tiers: Vec<Tier>,
    /// Where the days of calendar limits begin.
    pub time_zone: TimeZone,
    /// The first that fits; 1 if none does.
    pub costs: Vec<Cost>,
    /// If given, only these upstream statuses spend quota.
    pub count_status: Option<Vec<RangeInclusive<u16>>>,
    pub actual_cost: Option<ActualCost>,
    pub ban: Option<Span>,
    pub concurrent: Option<NonZeroU32>,
    pub max_wait: Span,
    /// How long a take that is not settled stays in flight.
    pub lease: Span,
    /// Set in the copy that decides a take, whose id is a secret.
    pub is_for_take: bool,
    /// Set in the copy for a take that has a lease: it is in flight until it is settled.
    pub awaits_settlement: bool,
    pub shadow: bool,
    /// Whether a descriptor's hits are recorded even if its call is refused.
    pub overdraw: bool,
    pub advertise: bool,
    /// Shares of the longest limit whose crossing writes a message.
    pub alert_at: Vec<Share>,
    pub preflight_limits: Option<Limits>,
    pub refusal: RefusalStyle,
}

/// Other limits for some clients. Every condition that is given must hold.
#[derive(Clone, Debug, Default)]
pub struct Tier {
    pub name: String,
    /// Names, as in the log's key.
    pub clients: Option<AHashSet<Box<[u8]>>>,
    pub matchers: Vec<Matcher>,
    pub plans: Vec<String>,
    pub anonymous: Option<bool>,
    pub limits: Limits,
}

#[derive(Clone, Debug)]
pub struct Cost {
    pub matchers: Vec<Matcher>,
    pub cost: Weight,
}

#[derive(Clone, Debug, Default)]
pub struct RefusalStyle {
    pub status: Option<StatusCode>,
    pub content_type: Option<HeaderValue>,
    /// `{retry_after}` in it stands for the seconds to wait.
    pub body: Option<String>,
}

impl Policy {
    pub const DEFAULT_LEASE: Span = Span::from_secs(300);

    /// Limits every request by its address.
    pub fn new(name: &str, limits: Limits) -> Self {
        Self {
            name: name.into(),
            matchers: vec![Matcher::default()],
            unless: Vec::new(),
            deny: false,
            key: KeySpec::default(),
            limits,
            tiers: Vec::new(),
            time_zone: TimeZone::UTC,
            costs: Vec::new(),
            count_status: None,
            actual_cost: None,
            ban: None,
            concurrent: None,
            max_wait: Span::ZERO,
            lease: Self::DEFAULT_LEASE,
            is_for_take: false,
            awaits_settlement: false,
            shadow: false,
            overdraw: false,
            advertise: true,
            alert_at: Vec::new(),
            preflight_limits: None,
            refusal: RefusalStyle::default(),
        }
    }

    /// Tier 0 is the policy's own limits, and tier n is `tiers[n - 1]`.
    pub fn limits_of(&self, tier: u16) -> &Limits {
        self.tier(tier).map_or(&self.limits, |tier| &tier.limits)
    }

    pub fn tier(&self, tier: u16) -> Option<&Tier> {
        self.tiers.get(usize::from(tier).checked_sub(1)?)
    }

    pub fn all_limits(&self) -> impl Iterator<Item = &Limits> {
        [&self.limits].into_iter().chain(self.tiers.iter().map(|tier| &tier.limits))
    }

    /// Among the limits of every tier. 0 if there are none.
    pub fn largest_count(&self) -> Weight {
        self.all_limits().flat_map(Limits::as_slice).map(|limit| limit.count()).max().unwrap_or(0)
    }

    pub fn all_matchers(&self) -> impl Iterator<Item = &Matcher> {
        let tiers = self.tiers.iter().flat_map(|tier| &tier.matchers);
        let costs = self.costs.iter().flat_map(|cost| &cost.matchers);
        let prices = self.price_rules().into_iter().flatten().flat_map(|rule| &rule.matchers);
        self.matchers.iter().chain(&self.unless).chain(tiers).chain(costs).chain(prices)
    }

    /// Such a policy applies to Envoy's descriptors and to no HTTP request. For any other it is the reverse.
    pub fn is_for_descriptors(&self) -> bool {
        self.all_matchers().any(Matcher::reads_descriptor)
            || self.key.sources.iter().any(|source| matches!(source, Source::Descriptor(_)))
    }

    /// Entries are kept for the windows of every tier, so that changing tier erases no history.
    pub fn retention(&self) -> Retention {
        let own = self.limits.retention(Retention::default());
        self.tiers.iter().fold(own, |retention, tier| tier.limits.retention(retention))
    }

    /// Whether its logs must last longer than they did under its `earlier` version.
    pub fn outlasts(&self, earlier: Option<&std::sync::Arc<Self>>) -> bool {
        let same_days = |earlier: &Self| !self.retention().has_calendar() || earlier.time_zone == self.time_zone;
        !earlier.is_some_and(|earlier| earlier.retention().covers(self.retention()) && same_days(earlier))
    }

    /// `offset` is the wall clock less the limiter's, in milliseconds.
    pub fn calendar(&self, offset: i64) -> Calendar<'_> {
        Calendar { time_zone: &self.time_zone, offset }
    }

    /// `None` unless it meters tokens.
    pub fn price_rules(&self) -> Option<&[PriceRule]> {
        if let Some(ActualCost::Tokens(rules)) = &self.actual_cost { Some(rules) } else { None }
    }

    /// Whether a request can spend more than 1.
    pub fn has_weights(&self) -> bool {
        self.actual_cost.is_some() || self.highest_cost() > 1
    }

    pub fn highest_cost(&self) -> Weight {
        self.costs.iter().map(|rule| rule.cost).max().unwrap_or(1).max(1)
    }

    /// The least that a request which spends anything reserves.
    pub fn lowest_cost(&self) -> Weight {
        let is_catch_all = |rule: &Cost| rule.matchers.contains(&Matcher::default());
        let unmatched = (!self.costs.iter().any(is_catch_all)).then_some(1);
        self.costs.iter().map(|rule| rule.cost).chain(unmatched).filter(|cost| *cost > 0).min().unwrap_or(1)
    }

    pub fn counts(&self, status: StatusCode) -> bool {
        self.count_status.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&status.as_u16())))
    }

    /// Whether the response decides what a request finally spends.
    pub fn settles_later(&self) -> bool {
        self.count_status.is_some() || self.actual_cost.is_some()
    }

    /// Whether requests in flight are kept in the `:busy` set: to count them, or because they are not settled yet.
    pub fn tracks_flight(&self) -> bool {
        self.concurrent.is_some() || self.awaits_settlement || self.settles_later()
    }

    /// How long this policy may hold a request. A shadow policy never does.
    pub fn longest_wait(&self) -> Span {
        if self.shadow { Span::ZERO } else { self.max_wait }
    }

    /// `rate:<policy>:<client>`.
    pub fn log_name(&self, client: &[u8]) -> Name {
        let mut name = Name::from_slice(LOG_PREFIX.as_bytes());
        name.extend_from_slice(self.name.as_bytes());
        name.push(b':');
        if !client.is_empty() {
            name.extend_from_slice(client);
        }
        name
    }

    /// The reverse of [`Self::log_name`].
    pub fn client_in<'l>(&self, log: &'l [u8]) -> &'l [u8] {
        log.get(LOG_PREFIX.len() + self.name.len() + 1..).unwrap_or_default()
    }

    /// The policy that CORS preflights come under: they carry no credential, so they are counted apart, by address.
    pub(super) fn for_preflights(&self) -> Self {
        let scaled =
            || self.limits.map_counts(|count| count.saturating_mul(PREFLIGHTS_PER_REQUEST).max(FEWEST_PREFLIGHTS));
        let limits = self.preflight_limits.clone().unwrap_or_else(scaled);
        Self {
            shadow: self.shadow,
            advertise: false,
            time_zone: self.time_zone.clone(),
            ..Self::new(&self.name, limits)
        }
    }

    /// `default` is for a request that no rule of `cost` fits.
    pub(super) fn cost_or(&self, default: Weight, facts: &Facts<'_>) -> Weight {
        // From the last rule up, so that each is read against the cost that would apply without it.
        self.costs.iter().rev().fold(default, |otherwise, rule| {
            let reading = if rule.cost < otherwise { Reading::All } else { Reading::Any };
            first_fit(&rule.matchers, facts, reading).map_or(otherwise, |_| rule.cost)
        })
    }

    pub(super) fn tier_of(&self, reader: Reader<'_, '_>, client: &[u8], anonymous: bool) -> Result<u16, Problem> {
        for (number, tier) in (1..).zip(&self.tiers) {
            let reading = || if tier.limits.is_within(&self.limits) { Reading::Any } else { Reading::All };
            if tier.fits_name(client, anonymous)
                && (tier.matchers.is_empty() || first_fit(&tier.matchers, reader.facts, reading()).is_some())
                && (tier.plans.is_empty() || reader.has_plan(|plan| tier.has_plan(Some(plan)))?)
            {
                return Ok(number);
            }
        }
        Ok(0)
    }

    /// The tier that a client's name and plan settle, without a request. Tiers with a `match` are passed over.
    pub fn tier_of_name(&self, client: &[u8], plan: Option<&str>) -> u16 {
        let fits = |tier: &Tier| {
            tier.fits_name(client, client.contains(&b'@'))
                && tier.matchers.is_empty()
                && (tier.plans.is_empty() || tier.has_plan(plan))
        };
        (1..).zip(&self.tiers).find(|(_, tier)| fits(tier)).map_or(0, |(number, _)| number)
    }
}

impl Tier {
    fn fits_name(&self, client: &[u8], anonymous: bool) -> bool {
        self.anonymous.is_none_or(|wanted| wanted == anonymous)
            && self.clients.as_ref().is_none_or(|clients| clients.contains(client))
    }

    pub(super) fn has_plan(&self, plan: Option<&str>) -> bool {
        plan.is_some_and(|plan| self.plans.iter().any(|wanted| wanted.eq_ignore_ascii_case(plan)))
    }
}
