//! `actual_cost`, as users write it.

use std::num::NonZeroU32;

use http::HeaderName;
use http::header::CONTENT_LENGTH;
use schemars::JsonSchema;
use serde::de::{self, MapAccess, Visitor, value::MapAccessDeserializer};
use serde::{Deserialize, Deserializer, Serialize};

use super::ConfigError;
use super::error::{closest, require};
use super::matcher::{MatchSettings, check_pointer, or_all};
use super::value::{List, Text};
use crate::policy::{ActualCost, Price, PriceRule, Rate};
use crate::usage::Paths;

const EXPECTED: &str = r#""tokens", "bytes", { header = NAME }, { json = POINTER } or a list of { match, tokens }"#;

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub(super) enum ActualCostSettings {
    Unit(CostUnit),
    Table(Box<CostSource>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum CostUnit {
    /// The input and output that a language model's reply reports.
    Tokens,
    /// The bytes of the response's body that were passed on.
    Bytes,
}

/// Give one of `header`, `json` and `tokens`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CostSource {
    /// The response header or trailer that holds the cost.
    header: Option<Text<HeaderName>>,
    /// A JSON pointer to the cost in the response's body.
    json: Option<String>,
    /// How many reported units make a cost of 1.
    per: Option<NonZeroU32>,
    /// What one token of each kind costs.
    tokens: Option<TokenPrice>,
    /// The requests that `tokens` is for. The default is all.
    r#match: Option<List<MatchSettings>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct TokenPrice {
    input: f64,
    /// Reasoning is output too.
    output: f64,
    /// Input that was read from the provider's cache. The default is as `input`.
    cached_input: Option<f64>,
    /// Input that was written to the provider's cache. The default is as `input`.
    cache_write: Option<f64>,
}

impl<'de> Deserialize<'de> for ActualCostSettings {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Reader;

        impl<'de> Visitor<'de> for Reader {
            type Value = ActualCostSettings;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(EXPECTED)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                match text.trim() {
                    "tokens" => Ok(ActualCostSettings::Unit(CostUnit::Tokens)),
                    "bytes" => Ok(ActualCostSettings::Unit(CostUnit::Bytes)),
                    _ => Err(E::custom(format!(
                        "expected {EXPECTED}, found {text:?}{}",
                        closest(text, &["tokens", "bytes"])
                    ))),
                }
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                Box::deserialize(MapAccessDeserializer::new(map)).map(ActualCostSettings::Table)
            }
        }
        deserializer.deserialize_any(Reader)
    }
}

impl ActualCostSettings {
    pub fn matchers_mut(&mut self) -> Option<&mut List<MatchSettings>> {
        if let Self::Table(table) = self { table.r#match.as_mut() } else { None }
    }

    fn build(&self) -> Result<ActualCost, ConfigError> {
        let table = match self {
            Self::Unit(CostUnit::Tokens) => return Ok(ActualCost::Tokens(Vec::new())),
            Self::Unit(CostUnit::Bytes) => return Ok(ActualCost::Bytes { per: NonZeroU32::MIN }),
            Self::Table(table) => table,
        };
        require(table.r#match.is_none() || table.tokens.is_some(), "match", "it needs `tokens`")?;
        require(table.per.is_none() || table.tokens.is_none(), "per", "with `tokens`, make the rates smaller instead")?;
        let per = table.per.unwrap_or(NonZeroU32::MIN);
        match (&table.header, &table.json, table.tokens) {
            // The header itself is missing from a chunked response, and for HEAD names bytes that are not sent.
            (Some(Text(CONTENT_LENGTH)), None, None) => Ok(ActualCost::Bytes { per }),
            (Some(Text(header)), None, None) => Ok(ActualCost::Header { header: header.clone(), per }),
            (None, Some(pointer), None) => {
                check_pointer("json", pointer)?;
                Ok(ActualCost::Json { pointer: pointer.clone(), paths: Paths::of_pointer(pointer).into(), per })
            }
            (None, None, Some(price)) => Ok(ActualCost::Tokens(vec![PriceRule {
                matchers: or_all("match", &table.r#match)?,
                price: price.build()?,
            }])),
            _ => Err(ConfigError::of_all("expected exactly one of `header`, `json` and `tokens`")),
        }
    }
}

impl TokenPrice {
    fn build(self) -> Result<Price, ConfigError> {
        let rate = |name: &str, rate: f64| {
            let problem = format!("expected 0, or a number from 0.000000001 to 1000000000, found {rate}");
            Rate::new(rate).ok_or_else(|| ConfigError::at(format!("tokens.{name}"), problem))
        };
        Ok(Price {
            input: rate("input", self.input)?,
            cached_input: rate("cached_input", self.cached_input.unwrap_or(self.input))?,
            cache_write: rate("cache_write", self.cache_write.unwrap_or(self.input))?,
            output: rate("output", self.output)?,
        })
    }
}

pub(super) fn build(list: &List<ActualCostSettings>) -> Result<ActualCost, ConfigError> {
    const KEY: &str = "actual_cost";
    if let [only] = list.0.as_slice() {
        return only.build().map_err(|error| error.under(KEY));
    }
    require(!list.is_empty(), KEY, &format!("expected {EXPECTED}"))?;
    let mut rules = Vec::new();
    for (index, item) in list.0.iter().enumerate() {
        let key = format!("{KEY}.{index}");
        match item.build().map_err(|error| error.under(&key))? {
            ActualCost::Tokens(rule) if !rule.is_empty() => rules.extend(rule),
            _ => return Err(ConfigError::at(key, "each item of a list needs `tokens = { input = …, output = … }`")),
        }
    }
    Ok(ActualCost::Tokens(rules))
}
