//! Gathering settings from the file, the environment and the command line, each overriding the one before.

use std::path::{Path, PathBuf};

use figment::error::{Actual, Kind};
use figment::util::nest;
use figment::value::{Dict, Map, Value};
use figment::{Figment, Metadata, Profile, Provider};

use super::error::closest;
use super::settings::AdminSettings;
use super::{ConfigError, Settings, formats};
use crate::text_file::{self, LARGEST};

const ENV_PREFIX: &str = "WEIRGATE_";
const ENVIRONMENT: &str = "the environment";
/// Lists whose items can hold no comma or space, so that a variable may separate them by those.
const WORD_LISTS: [&str; 6] = ["trusted_proxies", "cors_origins", "quota_headers", "algorithms", "method", "ip"];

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
    /// An empty variable counts as unset.
    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.iter().find(|(found, value)| found == name && !value.is_empty()).map(|(_, value)| &**value)
    }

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
            let text = text_file::read(path, LARGEST).map_err(ConfigError::of_all)?;
            let dict =
                formats::parse(path, &text).map_err(|problem| ConfigError::in_source(path.display(), problem))?;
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

    pub fn is_given(&self, key: &str) -> bool {
        self.figment.contains(key)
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
    let name = key.rsplit('.').next().unwrap_or(key);
    let listed = || text.split([',', ' ', '\t', '\n']).filter(|item| !item.is_empty()).collect::<Vec<_>>().into();
    structured.flatten().unwrap_or_else(|| if WORD_LISTS.contains(&name) { listed() } else { text.into() })
}

impl From<figment::Error> for ConfigError {
    fn from(error: figment::Error) -> Self {
        let problem = match &error.kind {
            Kind::UnknownField(found, known) => {
                let hint = match closest(found, known) {
                    hint if hint.is_empty() && error.path.len() > 1 && Settings::has_key(found) => {
                        format!("; `{found}` is a top-level setting, so in TOML it goes above the first [section]")
                    }
                    hint => hint,
                };
                format!("unknown setting{hint} (known here: {})", known.join(", "))
            }
            Kind::MissingField(name) => format!("`{name}` is required"),
            // Text in the wrong place may be a secret, so it is not quoted.
            Kind::InvalidType(Actual::Str(_), expected) => format!("expected {}, found text", plainly(expected)),
            Kind::InvalidType(Actual::Unit | Actual::Option, expected) => {
                format!("expected {}, found no value", plainly(expected))
            }
            Kind::InvalidType(found, expected) | Kind::InvalidValue(found, expected) => {
                format!("expected {}, found {found}", plainly(expected))
            }
            other => other.to_string(),
        };
        let key = Some(error.path.join(".")).filter(|key| !key.is_empty());
        Self { origin: error.metadata.map(|source| source.name.into_owned()), key, problem }
    }
}

/// serde names Rust types.
fn plainly(expected: &str) -> &str {
    match expected {
        "u8" => "a whole number up to 255",
        "u32" | "usize" => "a whole number",
        "a boolean" => "true or false",
        "a map" => "a table of named entries",
        _ if expected.starts_with("a nonzero") => "a whole number above zero",
        "struct MatchSettings" => "a matcher such as { path = \"/healthz\" }",
        _ if expected.starts_with("struct") => "a table of settings",
        _ => expected,
    }
}
