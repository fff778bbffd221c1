//! A settings file's text, in TOML, YAML or JSON, into one tree of values.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use figment::providers::{Format, Toml};
use figment::value::{Dict, Value};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

pub(super) fn parse(path: &Path, text: &str) -> Result<Dict, String> {
    let parsed =
        match path.extension().map(|extension| extension.to_ascii_lowercase()).as_ref().and_then(|e| e.to_str()) {
            Some("toml") => Toml::from_str(text).map_err(|error| toml_problem(text, &error)),
            #[cfg(feature = "yaml")]
            Some("yaml" | "yml") => Yaml::from_str(text).map_err(|error| error.to_string()),
            #[cfg(not(feature = "yaml"))]
            Some("yaml" | "yml") => return Err("YAML needs weirgate's Cargo feature `yaml`".into()),
            Some("json") => {
                serde_json::from_str(text).and_then(|UniqueKeys| serde_json::from_str(text)).map_err(|e| e.to_string())
            }
            _ => return Err("its name must end in .toml, .yaml, .yml or .json".into()),
        };
    let mut dict: Dict = parsed.map_err(|problem| problem + &look_alike(text).unwrap_or_default())?;
    // Editors look for it in the file itself.
    dict.remove("$schema");
    // Taking it as absent would widen a matcher, and could exempt every request.
    match dict.iter().find_map(|(key, value)| key_without_value(key, value)) {
        Some(key) => Err(format!("{key}: it has no value; give it one, or remove it")),
        None => Ok(dict),
    }
}

fn key_without_value(key: &str, value: &Value) -> Option<String> {
    match value {
        Value::Empty(..) => Some(key.into()),
        Value::Dict(_, dict) => {
            dict.iter().find_map(|(inner, value)| Some(format!("{key}.{}", key_without_value(inner, value)?)))
        }
        Value::Array(_, items) => items.iter().find_map(|item| key_without_value(key, item)),
        _ => None,
    }
}

/// The parser's own message quotes the line, which may hold a password.
fn toml_problem(text: &str, error: &toml::de::Error) -> String {
    let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
    let line = before.matches('\n').count() + 1;
    let column = before.chars().rev().take_while(|&c| c != '\n').count() + 1;
    format!("line {line}, column {column}: {}", error.message().replace('\n', "; "))
}

/// What pasting from a page brings along, and no parser's message makes visible.
fn look_alike(text: &str) -> Option<String> {
    (1..).zip(text.lines()).find_map(|(number, line)| {
        let found = line.chars().find_map(|c| match c {
            '“' | '”' | '‘' | '’' => Some("a curly quote"),
            '\u{a0}' => Some("a no-break space"),
            '\r' => Some("a carriage return without a line feed"),
            _ => None,
        });
        Some(format!(" (line {number} has {})", found?))
    })
}

/// figment's own YAML support rests on a parser that is no longer kept.
#[cfg(feature = "yaml")]
struct Yaml;

#[cfg(feature = "yaml")]
impl Format for Yaml {
    type Error = serde_saphyr::Error;
    const NAME: &'static str = "YAML";

    fn from_str<T: de::DeserializeOwned>(text: &str) -> Result<T, Self::Error> {
        let options = serde_saphyr::options! {
            with_snippet: false,
            strict_booleans: true,
            leading_zero_numbers_as_strings: true,
        };
        serde_saphyr::from_str_with_options(text, options)
    }
}

/// Any JSON without a repeated key. A parsed map would silently keep only the last, and lose a policy.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept {
    ($($method:ident($($type:ty)?)),*) => {$(
        fn $method<E>(self $(, _: $type)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    accept!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self, A::Error> {
        let mut seen = BTreeMap::new();
        while let Some(key) = map.next_key::<String>()? {
            if seen.contains_key(&key) {
                return Err(de::Error::custom(format!("duplicate key {key:?}")));
            }
            seen.insert(key, map.next_value::<Self>()?);
        }
        Ok(self)
    }
}
