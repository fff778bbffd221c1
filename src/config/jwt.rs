//! Turns `[jwt]` into a verifier.

use std::path::Path;
use std::sync::Arc;

use jsonwebtoken::Algorithm;

use super::identity::JwtSettings;
use super::in_use::InUse;
use super::value::{ConfigValue, Text};
use super::watch::{Stamp, stamp};
use super::{ConfigError, Files};
use crate::address::HttpUrl;
use crate::identity::{Expectations, KeySet, Keys, RemoteKeys, Tokens, Verifier};
use crate::policy::{Policies, Source, Span};
use crate::text_file::{self, LARGEST};

const JWKS_REFRESH: Span = Span::from_secs(300);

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

impl JwtSettings {
    pub(super) fn verifier(
        &mut self,
        policies: &Policies,
        files: &mut Files<'_>,
    ) -> Result<Box<dyn Tokens>, ConfigError> {
        let keys = self.keys(files)?;
        let expected = Expectations {
            algorithms: self.algorithms.values(),
            issuers: self.issuer.values(),
            audiences: self.audience.values(),
            leeway: self.leeway.duration(),
        };
        if let Keys::Fixed(keys) = &keys
            && !keys.is_empty()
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
        Ok(Box::new(Verifier::new(keys, expected, wanted)))
    }

    fn keys(&mut self, files: &mut Files<'_>) -> Result<Keys, ConfigError> {
        static IN_USE: InUse<(HttpUrl, Stamp, Span), RemoteKeys> = InUse::new();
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
