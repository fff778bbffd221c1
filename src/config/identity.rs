//! `[jwt]` as users write it, and how it combines with `[accounts]`.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::error::require;
use super::value::{List, Secret, Text};
use super::{ConfigError, Files, Mode, Settings};
use crate::address::HttpUrl;
use crate::identity::Directory;
use crate::policy::{Credentials, Policies, Source, Span};

/// How tokens are verified. Give one of secret, secret_file, public_key_file, jwks_file and jwks_url.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JwtSettings {
    /// Where a request carries its token.
    #[serde(default = "bearer")]
    pub(super) from: Text<Source>,
    /// The shared secret of HS256, HS384 or HS512.
    pub(super) secret: Option<Secret>,
    /// A file that holds the secret.
    pub(super) secret_file: Option<Text<PathBuf>>,
    /// One or more public keys, in PEM.
    pub(super) public_key_file: Option<Text<PathBuf>>,
    /// A JSON Web Key Set.
    pub(super) jwks_file: Option<Text<PathBuf>>,
    /// Where the issuer publishes its JSON Web Key Set.
    pub(super) jwks_url: Option<Text<HttpUrl>>,
    /// The authorities that jwks_url is checked against, in place of the system's.
    pub(super) jwks_ca_file: Option<Text<PathBuf>>,
    /// How often jwks_url is fetched. The default is 5min.
    pub(super) jwks_refresh: Option<Text<Span>>,
    /// The algorithms to accept. The default is those that fit the key.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    #[cfg(feature = "jwt")]
    pub(super) algorithms: List<Text<jsonwebtoken::Algorithm>>,
    /// What the `iss` claim must be.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub(super) issuer: List<Text<String>>,
    /// What the `aud` claim must include.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    pub(super) audience: List<Text<String>>,
    /// How long a token is still accepted after it expires.
    #[serde(default)]
    pub(super) leeway: Text<Span>,
    /// The claim that a tier's `plan` is matched against.
    pub(super) plan_claim: Option<Text<String>>,
}

fn bearer() -> Text<Source> {
    Text(Source::Bearer)
}

pub(super) fn credentials(settings: &Settings) -> Result<Credentials, ConfigError> {
    let account_from = settings.accounts.as_ref().map_or_else(Vec::new, |accounts| accounts.from.values());
    require(settings.accounts.is_none() || !account_from.is_empty(), "accounts.from", "expected at least one source")?;
    let token_from = settings.jwt.as_ref().map(|jwt| jwt.from.0.clone());
    let of_accounts = account_from.iter().map(|source| ("accounts.from", source));
    for (key, source) in of_accounts.chain(token_from.iter().map(|source| ("jwt.from", source))) {
        let problem = match source {
            source if source.reads_body() && *settings.mode == Mode::Decide => {
                "it needs the body, which mode \"decide\" never sees"
            }
            Source::Jwt(_) if token_from.is_none() => "\"jwt:\" needs a [jwt] section",
            Source::Jwt(_) | Source::Host if key == "accounts.from" => continue,
            source if !source.is_credential() => {
                "expected where a request carries its credential, such as \"bearer\" or \"header:X-Api-Key\""
            }
            _ => continue,
        };
        return Err(ConfigError::at(key, problem));
    }
    let plan_claim = settings.jwt.as_ref().and_then(|jwt| jwt.plan_claim.clone()).map(|claim| claim.0);
    let accounts = settings.accounts.as_ref();
    let account_headers =
        accounts.map(|accounts| accounts.headers(token_from.as_ref())).transpose()?.unwrap_or_default();
    let lookup_paths =
        accounts.map_or(Ok(Vec::new()), |accounts| accounts.private_paths(settings.upstream.as_deref()))?;
    Ok(Credentials { account_from, token_from, plan_claim, account_headers, lookup_paths })
}

pub(super) fn directory(
    settings: &mut Settings,
    policies: &Policies,
    files: &mut Files<'_>,
) -> Result<Directory, ConfigError> {
    let (table, lookups) = match &mut settings.accounts {
        Some(accounts) => (accounts.table(policies, files)?, accounts.lookups(files)?),
        None => (None, None),
    };
    let tokens = settings.jwt.as_mut().map(|jwt| jwt.verifier(policies, files));
    Ok(Directory::new(table, lookups, tokens.transpose()?))
}

#[cfg(not(feature = "jwt"))]
impl JwtSettings {
    fn verifier(&self, _: &Policies, _: &Files<'_>) -> Result<Box<dyn crate::identity::Tokens>, ConfigError> {
        Err(ConfigError::at("jwt", "it needs weirgate's Cargo feature `jwt`"))
    }
}
