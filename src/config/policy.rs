//! A policy, as users write it.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use http::{HeaderValue, StatusCode};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::de::{self, MapAccess, Visitor, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use super::ConfigError;
use super::actual_cost::{self, ActualCostSettings};
use super::kinds::words;
use super::matcher::{MatchSettings, build_all, or_all};
use super::value::{HIDDEN, List, Text};
use crate::policy::{
    Cost, KeySpec, Limits, Matcher, OnMissingKey, Policy, RefusalStyle, Share, Source, Span, Tier, parse_count,
};

words!(OnMissingKey { Address = "ip", Skip = "skip", Reject = "reject" });

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PolicySettings {
    /// What names a client. Several sources are joined.
    key: List<Text<Source>>,
    /// Limits that must all hold.
    limit: Option<List<Text<Limits>>>,
    /// Answer 403 to every matching request.
    deny: bool,
    /// Whether a value is stored as a digest. By default only credentials and body fields are.
    hash_key: Option<bool>,
    /// Whether a value's letter case is ignored. By default only a body field's and basic_user's is.
    fold_case: Option<bool>,
    /// For a request without the key: limit it by its address, skip the policy, or answer 401.
    on_missing_key: Text<OnMissingKey>,
    /// How many leading bits of an IPv4 address name a client.
    ipv4_prefix: u8,
    /// How many leading bits of an IPv6 address name a client.
    ipv6_prefix: u8,
    /// Only these upstream statuses spend quota.
    count_status: Option<List<Text<RangeInclusive<u16>>>>,
    /// How long to refuse a client that went over the limit.
    ban: Option<Text<Span>>,
    /// Requests that a client may have in flight.
    concurrent: Option<NonZeroU32>,
    /// How long to hold a request for a slot rather than refuse it.
    max_wait: Option<Text<Span>>,
    /// How long a take that is not settled holds its slot. The default is 5min.
    lease: Option<Text<Span>>,
    /// Count and report, but never refuse.
    shadow: bool,
    /// Record the hits of Envoy's descriptors even past the limit.
    overdraw: bool,
    /// Whether the policy shows in the quota headers.
    advertise: bool,
    /// Shares of the longest limit, such as "80%", at which a message is written once for each client and period.
    #[serde(skip_serializing_if = "List::is_empty")]
    alert_at: List<Text<Share>>,
    /// CORS preflights from one address. The default is four times the limit, and at least 10.
    preflight_limit: Option<List<Text<Limits>>>,
    /// The status of a refusal.
    status: Option<Text<StatusCode>>,
    /// The content type of `body`.
    content_type: Option<Text<HeaderValue>>,
    /// The body of a refusal; `{retry_after}` stands for the seconds to wait.
    body: Option<String>,
    /// The requests that the policy applies to. The default is all; [] is none, for a policy that only RL.TAKE uses.
    r#match: Option<List<MatchSettings>>,
    /// Requests to leave out.
    #[serde(skip_serializing_if = "List::is_empty")]
    unless: List<MatchSettings>,
    /// What a request spends: a number, or a list of { match, cost } of which the first that fits counts.
    #[serde(skip_serializing_if = "List::is_empty")]
    cost: List<CostSettings>,
    /// Settle the cost by the response: "tokens", "bytes", { header }, { json }, or a list of { match, tokens }.
    actual_cost: Option<List<ActualCostSettings>>,
    /// Other limits for some clients; the first that fits counts.
    #[serde(skip_serializing_if = "List::is_empty")]
    tier: List<TierSettings>,
}

impl Default for PolicySettings {
    fn default() -> Self {
        let key = KeySpec::default();
        Self {
            key: List(key.sources.into_iter().map(Text).collect()),
            limit: None,
            deny: false,
            hash_key: None,
            fold_case: None,
            on_missing_key: Text::default(),
            ipv4_prefix: key.ipv4_prefix,
            ipv6_prefix: key.ipv6_prefix,
            count_status: None,
            ban: None,
            concurrent: None,
            max_wait: None,
            lease: None,
            shadow: false,
            overdraw: false,
            advertise: true,
            alert_at: List::default(),
            preflight_limit: None,
            status: None,
            content_type: None,
            body: None,
            r#match: None,
            unless: List::default(),
            cost: List::default(),
            actual_cost: None,
            tier: List::default(),
        }
    }
}

/// Every condition that is given must hold.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TierSettings {
    /// What to call the tier in `explain` and RL.STATUS.
    name: Option<Text<String>>,
    /// Raw values of the key, or their digests.
    clients: Option<List<Text<String>>>,
    /// The account's or the token's plan.
    plan: Option<List<Text<String>>>,
    /// Whether the request lacks the key.
    anonymous: Option<bool>,
    /// Limits, or "unlimited".
    limit: List<Text<Limits>>,
    r#match: Option<List<MatchSettings>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CostRule {
    #[serde(deserialize_with = "read_cost")]
    cost: u64,
    r#match: Option<List<MatchSettings>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
enum CostSettings {
    Always(u64),
    Rule(CostRule),
}

impl<'de> Deserialize<'de> for CostSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Reader;

        impl<'de> Visitor<'de> for Reader {
            type Value = CostSettings;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a whole number, or a list of { match, cost }")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<CostSettings, E> {
                parse_count(text).map(CostSettings::Always).map_err(|problem| E::custom(format!("{text:?} {problem}")))
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<CostSettings, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<CostSettings, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<CostSettings, A::Error> {
                CostRule::deserialize(MapAccessDeserializer::new(map)).map(CostSettings::Rule)
            }
        }
        deserializer.deserialize_any(Reader)
    }
}

fn read_cost<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match CostSettings::deserialize(deserializer)? {
        CostSettings::Always(cost) => Ok(cost),
        CostSettings::Rule(_) => Err(de::Error::custom("expected a whole number")),
    }
}

impl PolicySettings {
    pub(super) fn build(&self, name: &str, time_zone: &TimeZone) -> Result<Policy, ConfigError> {
        let key = self.key_spec();
        let tiers = self.tier.0.iter().enumerate();
        let tiers =
            tiers.map(|(index, tier)| tier.build(index, &key).map_err(|error| error.under(&format!("tier.{index}"))));
        let cost = |cost: &CostSettings| match cost {
            CostSettings::Always(cost) => Ok(Cost { matchers: vec![Matcher::default()], cost: *cost }),
            CostSettings::Rule(rule) => Ok(Cost { matchers: or_all("cost.match", &rule.r#match)?, cost: rule.cost }),
        };
        if self.limit.is_none() && self.concurrent.is_none() && !self.deny && self.tier.is_empty() {
            return Err(ConfigError::at(
                "limit",
                "a policy needs `limit`, such as \"100/min\", or `concurrent`, or `deny = true`",
            ));
        }
        Ok(Policy {
            name: name.into(),
            matchers: if self.matches_nothing() { Vec::new() } else { or_all("match", &self.r#match)? },
            unless: build_all("unless", &self.unless)?,
            deny: self.deny,
            limits: self.limit.as_ref().map(|list| joined("limit", list)).transpose()?.unwrap_or_default(),
            tiers: tiers.collect::<Result<_, _>>()?,
            time_zone: time_zone.clone(),
            costs: self.cost.0.iter().map(cost).collect::<Result<_, ConfigError>>()?,
            count_status: self.count_status.as_ref().map(List::values),
            actual_cost: self.actual_cost.as_ref().map(actual_cost::build).transpose()?,
            ban: self.ban.map(|ban| ban.0).filter(|ban| !ban.is_zero()),
            concurrent: self.concurrent,
            max_wait: self.max_wait.unwrap_or_default().0,
            lease: self.lease.map_or(Policy::DEFAULT_LEASE, |lease| lease.0),
            is_for_take: false,
            awaits_settlement: false,
            shadow: self.shadow,
            overdraw: self.overdraw,
            advertise: self.advertise,
            alert_at: self.alert_at.values(),
            preflight_limits: self.preflight_limit.as_ref().map(|list| joined("preflight_limit", list)).transpose()?,
            refusal: RefusalStyle {
                status: self.status.map(|status| status.0),
                content_type: self.content_type.clone().map(|value| value.0),
                body: self.body.clone(),
            },
            key,
        })
    }

    /// A vendor counts all callers together, and they would rather wait than be refused.
    pub(super) fn use_outbound_defaults(&mut self, has_key: bool) {
        self.max_wait.get_or_insert(Text(super::outbound::MAX_WAIT));
        if !has_key {
            self.key = List(vec![Text(Source::Global)]);
        }
    }

    pub(super) fn matches_nothing(&self) -> bool {
        self.r#match.as_ref().is_some_and(List::is_empty)
    }

    /// Where no request comes there is no address either: a client is whatever a worker calls it.
    pub(super) fn name_clients_freely(&mut self) {
        self.key = List(vec![Text(Source::Account)]);
    }

    fn key_spec(&self) -> KeySpec {
        KeySpec {
            sources: self.key.values(),
            hash: self.hash_key,
            fold_case: self.fold_case,
            on_missing: *self.on_missing_key,
            ipv4_prefix: self.ipv4_prefix,
            ipv6_prefix: self.ipv6_prefix,
        }
    }

    /// Spells the limits one way, and hides what may be a secret.
    pub(super) fn prepare_for_listing(&mut self) {
        for list in self.limit.iter_mut().chain(self.tier.0.iter_mut().map(|tier| &mut tier.limit)) {
            if let Some(limits) = joined("limit", list).ok().filter(|limits| !limits.is_unlimited()) {
                list.0 = limits.as_slice().iter().flat_map(|&limit| Limits::new(vec![limit])).map(Text).collect();
            }
        }
        let key = self.key_spec();
        let mut matchers = vec![self.r#match.as_mut(), Some(&mut self.unless)];
        for cost in &mut self.cost.0 {
            if let CostSettings::Rule(rule) = cost {
                matchers.push(rule.r#match.as_mut());
            }
        }
        matchers.extend(self.actual_cost.iter_mut().flat_map(|list| &mut list.0).map(ActualCostSettings::matchers_mut));
        for tier in &mut self.tier.0 {
            matchers.push(tier.r#match.as_mut());
            if key.sources.iter().any(|source| source.is_credential() || key.hashes(source)) {
                tier.clients.iter_mut().flat_map(|list| &mut list.0).for_each(|client| client.0 = HIDDEN.into());
            }
        }
        matchers.into_iter().flatten().flat_map(|list| &mut list.0).for_each(MatchSettings::hide_secrets);
    }
}

impl TierSettings {
    fn build(&self, index: usize, key: &KeySpec) -> Result<Tier, ConfigError> {
        let plans = self.plan.as_ref().map(List::values).unwrap_or_default();
        let matchers = build_all("match", &self.r#match.clone().unwrap_or_default())?;
        if self.clients.is_none() && plans.is_empty() && self.anonymous.is_none() && matchers.is_empty() {
            return Err(ConfigError::at(
                "limit",
                "a tier needs `clients`, `match`, `plan` or `anonymous` to say whom it is for",
            ));
        }
        let clients = self.clients.as_ref().map(|list| {
            let names: Result<Vec<_>, _> = list.0.iter().map(|entry| key.clients_meant_by(entry)).collect();
            names.map(|names| names.concat().into_iter().map(|name| name.into_bytes().into()).collect())
        });
        let name = match (&self.name, self.anonymous) {
            (Some(name), _) => name.0.clone(),
            _ if !plans.is_empty() => plans.join("+"),
            (_, Some(true)) => "anonymous".into(),
            _ => format!("tier {}", index + 1),
        };
        Ok(Tier {
            name,
            clients: clients.transpose().map_err(|problem| ConfigError::at("clients", problem))?,
            matchers,
            plans,
            anonymous: self.anonymous,
            limits: joined("limit", &self.limit)?,
        })
    }
}

fn joined(key: &str, list: &List<Text<Limits>>) -> Result<Limits, ConfigError> {
    if list.is_empty() || (list.0.len() > 1 && list.0.iter().any(|limits| limits.is_unlimited())) {
        return Err(ConfigError::at(key, "expected one or more limits, or \"unlimited\" alone"));
    }
    Limits::new(list.0.iter().flat_map(|limits| limits.as_slice()).copied().collect())
        .map_err(|problem| ConfigError::at(key, problem))
}
