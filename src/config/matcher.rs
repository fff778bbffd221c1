//! A matcher, as users write it.

use std::collections::BTreeMap;

use http::{HeaderName, Method};
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ConfigError;
use super::error::require;
use super::value::{HIDDEN, List, Text};
use crate::policy::{Glob, JsonRule, Matcher, PathPattern, ValueRule};

/// Every field that is given must hold; in a list, any item will do.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MatchSettings {
    /// `*` is any text within a segment, `{name}` one segment, and a final `/**` the folder and all below it.
    path: Option<List<Text<PathPattern>>>,
    /// GET covers HEAD.
    method: Option<List<Text<Method>>>,
    /// A name without a port; `*` is any text.
    host: Option<List<Text<String>>>,
    /// The client's address or network.
    ip: Option<List<Text<IpNet>>>,
    /// By name: a value with `*` for any text, true for present, or false for absent.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    header: BTreeMap<String, List<Wanted>>,
    /// As for `header`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    query: BTreeMap<String, List<Wanted>>,
    /// The domain of a call to Envoy's rate limit service; `*` is any text.
    domain: Option<List<Text<String>>>,
    /// The entries of one of that call's descriptors, as for `header`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    descriptor: BTreeMap<String, List<Wanted>>,
    /// By JSON pointer into the request's body: a value with `*` for any text.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    json: BTreeMap<String, List<Wanted>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "expected text in quotes, true or false")]
enum Wanted {
    Presence(bool),
    Value(Text<String>),
}

impl MatchSettings {
    fn build(&self) -> Result<Matcher, ConfigError> {
        fn given<T: Clone>(key: &str, list: &Option<List<Text<T>>>) -> Result<Vec<T>, ConfigError> {
            match list {
                Some(list) if list.is_empty() => {
                    Err(ConfigError::at(key, "an empty list matches nothing: remove the rule"))
                }
                _ => Ok(list.as_ref().map(List::values).unwrap_or_default()),
            }
        }
        let host = |name: &String| match name.contains('/') || (name.contains(':') && !name.ends_with(']')) {
            true => Err(ConfigError::at("host", format!("expected a name without a scheme or a port, found {name:?}"))),
            false => Ok(Glob::new(name.trim_end_matches('.').as_bytes())),
        };
        let header = |(name, wanted): (&String, _)| {
            let key = format!("header.{name}");
            let name =
                name.trim().parse::<HeaderName>().map_err(|_| ConfigError::at(&key, "this is not a header's name"))?;
            Ok((name, value_rule(&key, wanted)?))
        };
        let query = |(name, wanted): (&String, _)| Ok((name.clone(), value_rule(&format!("query.{name}"), wanted)?));
        let entry = |(key, wanted): (&String, _)| Ok((key.clone(), value_rule(&format!("descriptor.{key}"), wanted)?));
        Ok(Matcher {
            domains: given("domain", &self.domain)?.iter().map(|domain| Glob::new(domain.as_bytes())).collect(),
            descriptor: self.descriptor.iter().map(entry).collect::<Result<_, ConfigError>>()?,
            json: self.json.iter().map(json_rule).collect::<Result<_, _>>()?,
            paths: given("path", &self.path)?,
            methods: given("method", &self.method)?,
            hosts: given("host", &self.host)?.iter().map(host).collect::<Result<_, _>>()?,
            ips: given("ip", &self.ip)?,
            headers: self.header.iter().map(header).collect::<Result<_, ConfigError>>()?,
            query: self.query.iter().map(query).collect::<Result<_, ConfigError>>()?,
        })
    }

    /// An exact value is often a token that lets a caller through.
    pub(super) fn hide_secrets(&mut self) {
        const PUBLIC: [&str; 7] = ["/model", "accept", "content-type", "origin", "referer", "upgrade", "user-agent"];
        for (name, wanted) in self.header.iter_mut().chain(&mut self.query).chain(&mut self.json) {
            for wanted in wanted.0.iter_mut().filter(|_| !PUBLIC.contains(&name.to_ascii_lowercase().as_str())) {
                if let Wanted::Value(Text(value)) = wanted
                    && !value.contains('*')
                {
                    *value = HIDDEN.into();
                }
            }
        }
    }
}

fn value_rule(key: &str, wanted: &List<Wanted>) -> Result<ValueRule, ConfigError> {
    let glob = |wanted: &Wanted| match wanted {
        Wanted::Value(value) => Some(Glob::new(value.as_bytes())),
        Wanted::Presence(_) => None,
    };
    match wanted.0.as_slice() {
        [Wanted::Presence(true)] => Some(ValueRule::Present),
        [Wanted::Presence(false)] => Some(ValueRule::Absent),
        [] => None,
        values => values.iter().map(glob).collect::<Option<_>>().map(ValueRule::AnyOf),
    }
    .ok_or_else(|| ConfigError::at(key, "expected true, false, a value or a list of values"))
}

fn json_rule((pointer, wanted): (&String, &List<Wanted>)) -> Result<JsonRule, ConfigError> {
    let key = format!("json.{pointer}");
    check_pointer(&key, pointer)?;
    require(!wanted.is_empty(), &key, "expected a value or a list of values")?;
    let glob = |wanted: &Wanted| match wanted {
        Wanted::Value(value) => Glob::new(value.as_bytes()),
        // JSON has these as values of its own.
        Wanted::Presence(value) => Glob::new(value.to_string().as_bytes()),
    };
    Ok(JsonRule::new(pointer, wanted.0.iter().map(glob).collect()))
}

pub(super) fn check_pointer(key: &str, pointer: &str) -> Result<(), ConfigError> {
    require(pointer.starts_with('/'), key, &format!("a JSON pointer starts with a slash: write \"/{pointer}\""))
}

pub(super) fn build_all(key: &str, list: &List<MatchSettings>) -> Result<Vec<Matcher>, ConfigError> {
    let place = |index| if list.0.len() > 1 { format!("{key}.{index}") } else { key.into() };
    list.0
        .iter()
        .enumerate()
        .map(|(index, matcher)| matcher.build().map_err(|error| error.under(&place(index))))
        .collect()
}

pub(super) fn or_all(key: &str, list: &Option<List<MatchSettings>>) -> Result<Vec<Matcher>, ConfigError> {
    match list {
        None => Ok(vec![Matcher::default()]),
        Some(list) if list.is_empty() => {
            Err(ConfigError::at(key, "an empty list matches nothing; leave it out to match all"))
        }
        Some(list) => build_all(key, list),
    }
}
