//! `[store]`: the Redis or Valkey that replicas share.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::require;
use super::kinds::words;
use super::value::{Secret, Text};
use super::{ConfigError, Files};
use crate::limiter::{Login, OnFailure, StoreSettings, StoreUrl, Topology};
use crate::policy::Span;

/// Renewals come on the store's half-second beat.
const SHORTEST_LEASE: Span = Span::from_secs(2);

words!(OnFailure { Local = "local", Allow = "allow", Deny = "deny" });

/// A Redis or Valkey that holds the logs, so that the limits hold across replicas.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StoreSection {
    /// The server, the sentinels and their primary's name, or some nodes of a Cluster.
    pub url: Option<Text<StoreUrl>>,
    /// What every key starts with. Replicas with the same prefix share their quotas.
    pub prefix: Option<Text<String>>,
    /// The ACL user, unless the URL names one.
    pub user: Option<Text<String>>,
    /// The password, unless the URL has one.
    pub password: Option<Secret>,
    /// A file that holds the password.
    pub password_file: Option<Text<PathBuf>>,
    /// The longest that a request waits for the store.
    pub timeout: Text<Span>,
    /// Without the store: "local" enforces the limits on each replica alone, "allow" admits all, "deny" answers 503.
    pub on_failure: Text<OnFailure>,
    /// How long the requests in flight of a replica that died keep their slots.
    pub lease: Text<Span>,
    /// The ACL user of the sentinels themselves.
    pub sentinel_user: Option<Text<String>>,
    /// The password of the sentinels themselves.
    pub sentinel_password: Option<Secret>,
    /// A file that holds the sentinels' password.
    pub sentinel_password_file: Option<Text<PathBuf>>,
    /// The authorities that the store's certificate is checked against, in place of the system's.
    pub ca_file: Option<Text<PathBuf>>,
    /// A certificate chain to present to the store, in PEM.
    pub cert_file: Option<Text<PathBuf>>,
    /// Its private key, in PEM.
    pub key_file: Option<Text<PathBuf>>,
}

impl Default for StoreSection {
    fn default() -> Self {
        Self {
            url: None,
            prefix: None,
            user: None,
            password: None,
            password_file: None,
            timeout: Text(StoreSettings::DEFAULT_TIMEOUT),
            on_failure: Text::default(),
            lease: Text(StoreSettings::DEFAULT_LEASE),
            sentinel_user: None,
            sentinel_password: None,
            sentinel_password_file: None,
            ca_file: None,
            cert_file: None,
            key_file: None,
        }
    }
}

impl StoreSection {
    /// What only a restart can change: all but the logins and certificates.
    pub(super) fn fixed_part(&self) -> impl PartialEq + use<'_> {
        let url = self.url.as_deref().map(|url| StoreUrl { login: Login::default(), ..url.clone() });
        (url, &self.prefix, self.timeout, self.on_failure, self.lease)
    }

    pub(super) fn build(&mut self, files: &mut Files<'_>) -> Result<StoreSettings, ConfigError> {
        let missing = |key, example| ConfigError::at(key, format!("it is required: {example}"));
        let url =
            self.url.clone().ok_or_else(|| missing("store.url", "name the server, as in \"redis://10.0.0.5\""))?;
        let prefix = self.prefix.clone().filter(|prefix| !prefix.is_empty()).ok_or_else(|| {
            missing("store.prefix", "name this service, as in \"orders:\", so that it shares no quota with another")
        })?;
        require(is_prefix(&prefix), "store.prefix", "braces may only form one hash tag, as in \"{orders}:\"")?;
        require(!self.timeout.is_zero(), "store.timeout", "expected a duration above zero")?;
        require(*self.lease >= SHORTEST_LEASE, "store.lease", "expected at least \"2s\"")?;
        files.secret("store.password", &mut self.password, &mut self.password_file)?;
        files.secret("store.sentinel_password", &mut self.sentinel_password, &mut self.sentinel_password_file)?;

        let mut store = StoreSettings::new(url.0, &prefix);
        let given = login(&self.user, &self.password);
        let in_url = &mut store.url.login;
        require(given.user.is_none() || in_url.user.is_none(), "store.user", "the URL names one too: keep one")?;
        require(
            given.password.is_none() || in_url.password.is_none(),
            "store.password",
            "the URL has one too: keep one",
        )?;
        *in_url =
            Login { user: given.user.or(in_url.user.take()), password: given.password.or(in_url.password.take()) };
        require(
            in_url.user.is_none() || in_url.password.is_some(),
            "store.password",
            "a user needs one; for a password alone, the URL is redis://:password@host",
        )?;
        store.sentinel_login = login(&self.sentinel_user, &self.sentinel_password);
        require(
            store.sentinel_login == Login::default() || matches!(store.url.topology, Topology::Sentinel(_)),
            "store.sentinel_password",
            "it needs a redis+sentinel:// URL",
        )?;

        let mut read = |key: &str, file: &mut Option<Text<PathBuf>>| -> Result<_, ConfigError> {
            let Some(file) = file else { return Ok(None) };
            require(store.url.tls, key, "it needs a URL that starts with rediss")?;
            let text = files.text(key, file)?;
            require(text.contains("-----BEGIN "), key, "the file holds nothing in PEM")?;
            Ok(Some(text.into_bytes()))
        };
        store.authorities = read("store.ca_file", &mut self.ca_file)?;
        let cert = read("store.cert_file", &mut self.cert_file)?;
        let key = read("store.key_file", &mut self.key_file)?;
        require(cert.is_some() == key.is_some(), "store.cert_file", "it goes with `key_file`: set both or neither")?;
        (store.identity, store.timeout, store.lease) = (cert.zip(key), *self.timeout, *self.lease);
        store.on_failure = *self.on_failure;
        require(cfg!(feature = "store"), "store", "it needs weirgate's Cargo feature `store`")?;
        // The parser's own message could quote a line of the key.
        #[cfg(feature = "store")]
        require(store.check().is_ok(), "store", "the certificates or the key cannot be used")?;
        Ok(store)
    }
}

fn login(user: &Option<Text<String>>, password: &Option<Secret>) -> Login {
    Login { user: user.as_deref().cloned(), password: password.as_ref().map(|password| password.expose().into()) }
}

/// Other braces would part a log from its companions on a Cluster.
fn is_prefix(prefix: &str) -> bool {
    let braces: String = prefix.matches(['{', '}']).collect();
    braces.is_empty() || (braces == "{}" && !prefix.contains("{}"))
}
