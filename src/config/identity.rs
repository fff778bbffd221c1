//! `[accounts]` and `[jwt]`, as users write them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use jsonwebtoken::Algorithm;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::value::{ConfigValue, List, Secret, Text};
use super::watch::{Stamp, stamp};
use super::{ConfigError, Files, Mode, Settings};
use crate::identity::{Accounts, Directory, Expectations, JwksUrl, KeySet, Keys, RemoteKeys, Verifier};
use crate::policy::{Credentials, Policies, Source, Span};
use crate::text_file::{self, LARGEST};

/// Maps credentials to accounts.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AccountsSettings {
    /// Where a request carries its credential.
    #[serde(default = "bearer")]
    from: Text<Source>,
    /// A CSV file with the columns key (raw, or its SHA-256), account and plan.
    file: Text<PathBuf>,
}

/// How tokens are verified. Give one of secret, secret_file, public_key_file, jwks_file and jwks_url.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JwtSettings {
    /// Where a request carries its token.
    #[serde(default = "bearer")]
    from: Text<Source>,
    /// The shared secret of HS256, HS384 or HS512.
    secret: Option<Secret>,
    /// A file that holds the secret.
    secret_file: Option<Text<PathBuf>>,
    /// One or more public keys, in PEM.
    public_key_file: Option<Text<PathBuf>>,
    /// A JSON Web Key Set.
    jwks_file: Option<Text<PathBuf>>,
    /// Where the issuer publishes its JSON Web Key Set.
    jwks_url: Option<Text<JwksUrl>>,
    /// The authorities that jwks_url is checked against, in place of the system's.
    jwks_ca_file: Option<Text<PathBuf>>,
    /// How often jwks_url is fetched. The default is 5min.
    jwks_refresh: Option<Text<Span>>,
    /// The algorithms to accept. The default is those that fit the key.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    algorithms: List<Text<Algorithm>>,
    /// What the `iss` claim must be.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    issuer: List<Text<String>>,
    /// What the `aud` claim must include.
    #[serde(default, skip_serializing_if = "List::is_empty")]
    audience: List<Text<String>>,
    /// How long a token is still accepted after it expires.
    #[serde(default)]
    leeway: Text<Span>,
    /// The claim that a tier's `plan` is matched against.
    plan_claim: Option<Text<String>>,
}

const JWKS_REFRESH: Span = Span::from_secs(300);

fn bearer() -> Text<Source> {
    Text(Source::Bearer)
}

impl ConfigValue for Algorithm {
    const EXPECTED: &'static str = "HS256, RS256 or PS256 (or 384 or 512), ES256, ES384 or EdDSA";

    fn read(text: &str) -> Result<Self, String> {
        let name = text.to_ascii_uppercase().replace("EDDSA", "EdDSA");
        name.parse().map_err(|_| format!("expected {}, found {text:?}", Self::EXPECTED))
    }

    fn to_text(&self) -> String {
        format!("{self:?}")
    }
}

pub(super) fn credentials(settings: &Settings) -> Result<Credentials, ConfigError> {
    let account_from = settings.accounts.as_ref().map(|accounts| accounts.from.0.clone());
    let token_from = settings.jwt.as_ref().map(|jwt| jwt.from.0.clone());
    for (key, source) in [("accounts.from", &account_from), ("jwt.from", &token_from)] {
        let problem = match source {
            Some(source) if source.reads_body() && *settings.mode == Mode::Decide => {
                "it needs the body, which mode \"decide\" never sees"
            }
            Some(Source::Jwt(_)) if token_from.is_none() => "\"jwt:\" needs a [jwt] section",
            Some(Source::Jwt(_) | Source::Host) if key == "accounts.from" => continue,
            Some(source) if !source.is_credential() => {
                "expected where a request carries its credential, such as \"bearer\" or \"header:X-Api-Key\""
            }
            _ => continue,
        };
        return Err(ConfigError::at(key, problem));
    }
    let plan_claim = settings.jwt.as_ref().and_then(|jwt| jwt.plan_claim.clone()).map(|claim| claim.0);
    Ok(Credentials { account_from, token_from, plan_claim })
}

pub(super) fn directory(
    settings: &mut Settings,
    policies: &Policies,
    files: &mut Files<'_>,
) -> Result<Directory, ConfigError> {
    let accounts = settings.accounts.as_mut().map(|accounts| accounts.load(policies, files));
    let tokens = settings.jwt.as_mut().map(|jwt| jwt.verifier(policies, files));
    Ok(Directory::new(accounts.transpose()?, tokens.transpose()?))
}

impl AccountsSettings {
    fn load(&mut self, policies: &Policies, files: &mut Files<'_>) -> Result<Arc<Accounts>, ConfigError> {
        static IN_USE: InUse<Stamp, Accounts> = InUse::new();
        let fail = |problem| ConfigError::at("accounts.file", problem);
        let path = files.input("accounts.file", &mut self.file);
        let accounts = IN_USE.get_or_make(stamp(path), || Accounts::load(path)).map_err(fail)?;
        let needs_plans = policies.all().iter().flat_map(|policy| &policy.tiers).any(|tier| !tier.plans.is_empty());
        if needs_plans && !accounts.has_plans() && policies.credentials().plan_claim.is_none() {
            return Err(fail(format!("a tier names a plan, but {} has no `plan` column", path.display())));
        }
        Ok(accounts)
    }
}

impl JwtSettings {
    fn verifier(&mut self, policies: &Policies, files: &mut Files<'_>) -> Result<Verifier, ConfigError> {
        let keys = self.keys(files)?;
        let expected = Expectations {
            algorithms: self.algorithms.values(),
            issuers: self.issuer.values(),
            audiences: self.audience.values(),
            leeway: self.leeway.duration(),
        };
        if let Keys::Fixed(keys) = &keys
            && !expected.algorithms.is_empty()
            && !expected.algorithms.iter().any(|&algorithm| keys.allows(algorithm))
        {
            return Err(ConfigError::at("jwt.algorithms", "none of them fits the key, so no token could verify"));
        }
        let credentials = policies.credentials();
        let sources = policies.all().iter().flat_map(|policy| &policy.key.sources).chain(&credentials.account_from);
        let claims = sources.filter_map(|source| if let Source::Jwt(claim) = source { Some(claim) } else { None });
        let mut wanted: Vec<String> = claims.chain(&credentials.plan_claim).cloned().collect();
        wanted.sort();
        wanted.dedup();
        Ok(Verifier::new(keys, expected, wanted))
    }

    fn keys(&mut self, files: &mut Files<'_>) -> Result<Keys, ConfigError> {
        static IN_USE: InUse<(JwksUrl, Stamp, Span), RemoteKeys> = InUse::new();
        files.secret("jwt.secret", &mut self.secret, &mut self.secret_file)?;
        if self.jwks_url.is_none() && (self.jwks_ca_file.is_some() || self.jwks_refresh.is_some()) {
            return Err(ConfigError::at("jwt", "`jwks_ca_file` and `jwks_refresh` need `jwks_url`"));
        }
        let mut read = |key, file, parse| (key, read_keys(files.input(key, file), parse));
        let (key, keys) = match (&self.secret, &mut self.public_key_file, &mut self.jwks_file, &self.jwks_url) {
            (Some(secret), None, None, None) => ("jwt.secret", KeySet::from_secret(secret.expose())),
            (None, Some(file), None, None) => read("jwt.public_key_file", file, KeySet::from_pem),
            (None, None, Some(file), None) => read("jwt.jwks_file", file, KeySet::from_jwks),
            (None, None, None, Some(url)) => {
                let every = self.jwks_refresh.get_or_insert(Text(JWKS_REFRESH)).0;
                if every < Span::from_secs(1) {
                    return Err(ConfigError::at("jwt.jwks_refresh", "expected at least \"1s\""));
                }
                let ca_file = self.jwks_ca_file.as_mut().map(|file| files.input("jwt.jwks_ca_file", file));
                let follow = || RemoteKeys::follow(url, ca_file, every.duration());
                let remote = IN_USE.get_or_make((url.0.clone(), ca_file.and_then(stamp), every), follow);
                return remote.map(Keys::Remote).map_err(|problem| ConfigError::at("jwt.jwks_url", problem));
            }
            _ => (
                "jwt",
                Err("give one of `secret`, `secret_file`, `public_key_file`, `jwks_file` and `jwks_url`".into()),
            ),
        };
        keys.map(|keys| Keys::Fixed(Arc::new(keys))).map_err(|problem| ConfigError::at(key, problem))
    }
}

fn read_keys(path: &Path, parse: fn(&str) -> Result<KeySet, String>) -> Result<KeySet, String> {
    parse(&text_file::read(path, LARGEST)?).map_err(|problem| format!("{}: {problem}", path.display()))
}

/// What settings in force have loaded, by where it came from. A reload shares it rather than read a million rows
/// again, or lose keys to a provider that is down just then. It keeps nothing alive.
struct InUse<K, T>(Mutex<Vec<(K, Weak<T>)>>);

impl<K: PartialEq, T> InUse<K, T> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn get_or_make(&self, origin: K, make: impl FnOnce() -> Result<T, String>) -> Result<Arc<T>, String> {
        if let Some(found) = self.0.lock().iter().filter(|entry| entry.0 == origin).find_map(|entry| entry.1.upgrade())
        {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        let mut entries = self.0.lock();
        entries.retain(|entry| entry.1.strong_count() > 0);
        entries.push((origin, Arc::downgrade(&made)));
        Ok(made)
    }
}
