//! Gathering settings from the file, the environment and the command line, each overriding the one before.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use figment::providers::{Format, Toml};
use figment::util::nest;
use figment::value::{Dict, Map, Value};
use figment::{Figment, Metadata, Profile, Provider};
use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};

use super::settings::AdminSettings;
use super::{ConfigError, Settings};

const ENV_PREFIX: &str = "WEIRGATE_";
const ENVIRONMENT: &str = "the environment";
const LARGEST_FILE: u64 = 64 << 20;

/// Where settings come from. A reload reads the same sources again.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub file: Option<PathBuf>,
    /// Whole variables, such as `WEIRGATE_ADMIN__PASSWORD`. Those without the prefix are passed over.
    pub environment: Vec<(String, String)>,
    /// Dotted keys, such as `admin.listen`, and their values.
    pub flags: Vec<(String, String)>,
}

impl Sources {
    pub fn is_empty(&self) -> bool {
        self.file.is_none()
            && self.flags.is_empty()
            && self.environment.iter().all(|(name, _)| key_of_variable(name).is_none())
    }
}

pub(super) struct Layers {
    figment: Figment,
    file: Option<PathBuf>,
}

impl Layers {
    pub fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let mut figment = Figment::new();
        if let Some(path) = &sources.file {
            let dict = read_file(path).map_err(|problem| ConfigError::in_source(path.display(), problem))?;
            figment = figment.merge(Layer { name: path.display().to_string(), dict });
        }
        for (variable, text) in &sources.environment {
            if let Some(key) = key_of_variable(variable) {
                figment = figment.merge(Layer::single(
                    format!("{ENVIRONMENT} ({variable})"),
                    &key,
                    value_of_variable(&key, text),
                ));
            }
        }
        for (key, text) in &sources.flags {
            figment = figment.merge(Layer::single("the command line".into(), key, text.as_str().into()));
        }
        Ok(Self { figment, file: sources.file.clone() })
    }

    /// Lossy, so that the text `4` or `true` from a variable or a flag serves where a number or a switch is wanted.
    pub fn settings(&self) -> Result<Settings, ConfigError> {
        self.figment.extract_lossy().map_err(|error| self.locate(error.into()))
    }

    pub fn admin_settings(&self) -> Result<AdminSettings, ConfigError> {
        #[derive(serde::Deserialize)]
        struct OnlyAdmin {
            #[serde(default)]
            admin: AdminSettings,
        }
        self.figment.extract_lossy().map(|OnlyAdmin { admin }| admin).map_err(|error| self.locate(error.into()))
    }

    /// Names the source of the key in `error`, or of the nearest table above it.
    pub fn locate(&self, mut error: ConfigError) -> ConfigError {
        let mut key = error.key.as_deref().unwrap_or_default();
        while self.origin(key).is_none()
            && let Some((parent, _)) = key.rsplit_once('.')
        {
            key = parent;
        }
        error.origin = self.origin(key).map(String::from).or(error.origin).or_else(|| self.file_name());
        error
    }

    /// A relative path in the file starts from the file's folder; any other, from the working directory.
    pub fn resolve(&self, key: &str, path: &Path) -> PathBuf {
        let folder =
            self.file.as_deref().filter(|_| self.origin(key) == self.file_name().as_deref()).and_then(Path::parent);
        folder.map_or_else(|| path.into(), |folder| folder.join(path))
    }

    fn origin(&self, key: &str) -> Option<&str> {
        self.figment.find_metadata(key).filter(|_| !key.is_empty()).map(|source| &*source.name)
    }

    fn file_name(&self) -> Option<String> {
        self.file.as_ref().map(|file| file.display().to_string())
    }
}

struct Layer {
    name: String,
    dict: Dict,
}

impl Layer {
    fn single(name: String, key: &str, value: Value) -> Self {
        Self { name, dict: nest(key, value).into_dict().unwrap_or_default() }
    }
}

impl Provider for Layer {
    fn metadata(&self) -> Metadata {
        Metadata::named(self.name.clone())
    }

    fn data(&self) -> Result<Map<Profile, Dict>, figment::Error> {
        Ok(Profile::Default.collect(self.dict.clone()))
    }
}

fn key_of_variable(variable: &str) -> Option<String> {
    let name = variable.strip_prefix(ENV_PREFIX)?.to_ascii_lowercase();
    // Kubernetes sets WEIRGATE_PORT, WEIRGATE_SERVICE_HOST and the like for a Service whose name starts with weirgate.
    let is_service_link = !name.contains("__") && name.split('_').any(|word| matches!(word, "port" | "service"));
    let is_flag = matches!(name.as_str(), "config" | "limit");
    (!is_service_link && !is_flag).then(|| name.replace("__", "."))
}

/// Text stays text: figment's own guess would turn the password `007` into the number 7.
fn value_of_variable(key: &str, text: &str) -> Value {
    let is_free_text = ["password", "secret", "body"].iter().any(|ending| key.ends_with(ending));
    let structured = (!is_free_text && text.starts_with(['[', '{'])).then(|| {
        serde_json::from_str(text).ok().or_else(|| text.parse().ok().filter(|value: &Value| value.as_str().is_none()))
    });
    structured.flatten().unwrap_or_else(|| text.into())
}

fn read_file(path: &Path) -> Result<Dict, String> {
    if fs::metadata(path).is_ok_and(|found| found.len() > LARGEST_FILE) {
        return Err("it is over the 64 MiB that a settings file may be".into());
    }
    let text = fs::read_to_string(path).map_err(|error| format!("cannot read it: {error}"))?;
    let text = text.trim_start_matches('\u{feff}');
    let parsed =
        match path.extension().map(|extension| extension.to_ascii_lowercase()).as_ref().and_then(|e| e.to_str()) {
            Some("toml") => Toml::from_str(text).map_err(|error| toml_problem(text, &error)),
            Some("yaml" | "yml") => Yaml::from_str(text).map_err(|error| error.to_string()),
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
    let (line, column) =
        (before.matches('\n').count() + 1, before.chars().rev().take_while(|&c| c != '\n').count() + 1);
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
struct Yaml;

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
