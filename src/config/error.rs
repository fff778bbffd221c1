//! Saying what is wrong with the settings, and where.

use std::fmt;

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

pub(super) fn require(holds: bool, key: &str, problem: &str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::at(key, problem)) }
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
