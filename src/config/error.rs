//! Saying what is wrong with the settings, and where.

use std::fmt;

use figment::error::{Actual, Kind};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct ConfigError {
    /// The file, the environment or the command line.
    pub origin: Option<String>,
    pub key: Option<String>,
    pub problem: String,
}

impl ConfigError {
    pub fn at(key: impl Into<String>, problem: impl Into<String>) -> Self {
        Self { origin: None, key: Some(key.into()), problem: problem.into() }
    }

    /// For a problem that no one key has, or that names its place itself.
    pub(super) fn of_all(problem: impl Into<String>) -> Self {
        Self { origin: None, key: None, problem: problem.into() }
    }

    pub(super) fn in_source(origin: impl fmt::Display, problem: impl fmt::Display) -> Self {
        Self { origin: Some(origin.to_string()), key: None, problem: problem.to_string() }
    }

    /// Puts `parent` in front of the key.
    pub(super) fn under(mut self, parent: &str) -> Self {
        self.key = Some(self.key.map_or_else(|| parent.into(), |key| format!("{parent}.{key}")));
        self
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<&str> =
            [self.origin.as_deref(), self.key.as_deref(), Some(&self.problem)].into_iter().flatten().collect();
        // A key's name is the user's text, and may hold control characters.
        parts
            .join(": ")
            .chars()
            .try_for_each(|c| if c.is_control() { write!(f, "{}", c.escape_default()) } else { write!(f, "{c}") })
    }
}

impl From<figment::Error> for ConfigError {
    fn from(error: figment::Error) -> Self {
        let problem = match &error.kind {
            Kind::UnknownField(found, known) => {
                let hint = match closest(found, known) {
                    hint if hint.is_empty() && error.path.len() > 1 && super::Settings::has_key(found) => {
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

/// "; did you mean `x`?", or nothing if no word is near. What follows a colon in a known word is not compared.
pub(super) fn closest(found: &str, known: &[&str]) -> String {
    let found = found.to_ascii_lowercase().replace('-', "_");
    let likeness = |word: &str| {
        let word = word.split(':').next().unwrap_or(word);
        let by_edits = if strsim::damerau_levenshtein(&found, word) <= 1 { 0.95 } else { 0.0 };
        let by_part = if found.len() > 3 && word.len() > 3 && (found.contains(word) || word.contains(&found)) {
            0.85
        } else {
            0.0
        };
        strsim::jaro_winkler(&found, word).max(by_edits).max(by_part)
    };
    let best = known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|word| likeness(word) > 0.8);
    best.map(|word| format!("; did you mean `{word}`?")).unwrap_or_default()
}
