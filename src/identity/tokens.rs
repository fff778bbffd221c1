//! Verifying JSON Web Tokens, once each.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation, get_current_timestamp};
use parking_lot::Mutex;
use quick_cache::Weighter;
use quick_cache::sync::{Cache, DefaultLifecycle};
use serde_json::Value;

use super::{KeySet, PublishedKeys, RemoteKeys, Tokens};
use crate::policy::{Claims, LIST_ITEM};

const CACHE_BYTES: u64 = 64 << 20;
const BYTES_PER_ENTRY: usize = 160;
/// A token that was issued a moment ago must pass even if the issuer's clock is a little ahead.
const ISSUER_MAY_BE_AHEAD_SECS: u64 = 5;
/// A client that repeats a bad token costs one check in this time.
const FAILURE_STANDS_SECS: u64 = 1;

pub enum Keys {
    Fixed(Arc<KeySet>),
    Remote(Arc<RemoteKeys>),
}

/// What a token must show. An empty list allows anything.
#[derive(Default)]
pub struct Expectations {
    pub algorithms: Vec<Algorithm>,
    pub issuers: Vec<String>,
    pub audiences: Vec<String>,
    pub leeway: Duration,
}

#[derive(Clone)]
struct Finding {
    claims: Option<Arc<Claims>>,
    /// In Unix seconds.
    stands_until: u64,
    keys_version: u64,
}

#[derive(Clone)]
struct ByBytes;

impl Weighter<Box<[u8]>, Finding> for ByBytes {
    fn weight(&self, token: &Box<[u8]>, finding: &Finding) -> u64 {
        let claims = finding.claims.as_deref().unwrap_or_default().iter();
        let claims: usize = claims.map(|claim| size_of_val(claim) + claim.0.len() + claim.1.len()).sum();
        (BYTES_PER_ENTRY + token.len() + claims) as u64
    }
}

pub struct Verifier {
    keys: Keys,
    expected: Expectations,
    /// The claims that policies read; no others are kept.
    wanted: Vec<String>,
    findings: Cache<Box<[u8]>, Finding, ByBytes, ahash::RandomState>,
    /// The kinds of failure that have had their message.
    reported: Mutex<Vec<&'static str>>,
}

impl Tokens for Verifier {
    fn published_keys(&self) -> Option<PublishedKeys> {
        if let Keys::Remote(remote) = &self.keys { Some(remote.published()) } else { None }
    }

    fn inherit(&self, keys: PublishedKeys) {
        if let Keys::Remote(remote) = &self.keys {
            remote.inherit(&keys);
        }
    }

    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>> {
        self.claims_at(token, get_current_timestamp())
    }

    fn fault(&self, token: &[u8]) -> Option<&'static str> {
        self.verify(token, get_current_timestamp()).err()
    }
}

impl Verifier {
    pub fn new(keys: Keys, expected: Expectations, wanted: Vec<String>) -> Self {
        let usual_count = (CACHE_BYTES >> 10) as usize;
        let hasher = ahash::RandomState::new();
        let findings = Cache::with(usual_count, CACHE_BYTES, ByBytes, hasher, DefaultLifecycle::default());
        Self { keys, expected, wanted, findings, reported: Mutex::default() }
    }

    fn claims_at(&self, token: &[u8], now: u64) -> Option<Arc<Claims>> {
        let keys_version = match &self.keys {
            Keys::Fixed(_) => 0,
            Keys::Remote(remote) => remote.version(),
        };
        match self.findings.get(token) {
            Some(found) if now < found.stands_until && found.keys_version == keys_version => found.claims,
            _ => self.examine(token, now, keys_version),
        }
    }

    #[cold]
    fn examine(&self, token: &[u8], now: u64, keys_version: u64) -> Option<Arc<Claims>> {
        let outcome = self.verify(token, now);
        let named = outcome.as_ref().err().copied().unwrap_or("valid");
        metrics::counter!("weirgate_jwt_checks_total", "outcome" => named).increment(1);
        if outcome.is_err() {
            self.report_first(named, token);
        }
        let (claims, stands_until) = match outcome {
            Ok((claims, expiry)) => (Some(claims), expiry),
            // Cheap to find again, and it may be an API key, which is not to be kept.
            Err(MALFORMED) => return None,
            Err(_) => (None, now + FAILURE_STANDS_SECS),
        };
        self.findings.insert(token.into(), Finding { claims: claims.clone(), stands_until, keys_version });
        claims
    }

    /// A mistake in `[jwt]` makes every client anonymous, and no request fails to show it.
    fn report_first(&self, failure: &'static str, token: &[u8]) {
        let mut reported = self.reported.lock();
        if reported.contains(&failure) {
            return;
        }
        reported.push(failure);
        drop(reported);
        // Only these two come after the signature has verified, so that the claims are not a stranger's text.
        let is_signed = matches!(failure, WRONG_ISSUER | WRONG_AUDIENCE);
        let signed = jsonwebtoken::dangerous::insecure_decode::<Value>(token).ok().filter(|_| is_signed);
        let claims = signed.as_ref().map(|token| &token.claims);
        tracing::warn!(
            reason = failure,
            iss = claims.map(|claims| tracing::field::display(&claims["iss"])),
            aud = claims.map(|claims| tracing::field::display(audience(claims))),
            "a token did not verify, and counts as missing; weirgate_jwt_checks_total counts further ones"
        );
    }

    /// The wanted claims and when they expire, or the label of the failure.
    fn verify(&self, token: &[u8], now: u64) -> Result<(Arc<Claims>, u64), &'static str> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| MALFORMED)?;
        if !self.expected.algorithms.is_empty() && !self.expected.algorithms.contains(&header.alg) {
            return Err("wrong_algorithm");
        }
        let keys = match &self.keys {
            Keys::Fixed(keys) => keys.clone(),
            Keys::Remote(remote) => remote.keys(),
        };
        let validation = self.validation(header.alg);
        let mut failure = "unknown_key";
        for key in keys.candidates(&header) {
            match jsonwebtoken::decode::<Value>(token, key, &validation) {
                Ok(verified) => return self.read(&verified.claims, now),
                Err(error) if *error.kind() == ErrorKind::InvalidSignature => failure = "bad_signature",
                Err(error) => return Err(label(error.kind())),
            }
        }
        if let Keys::Remote(remote) = &self.keys {
            remote.refresh_soon();
        }
        Err(failure)
    }

    fn validation(&self, algorithm: Algorithm) -> Validation {
        let mut validation = Validation::new(algorithm);
        validation.leeway = self.expected.leeway.as_secs().max(ISSUER_MAY_BE_AHEAD_SECS);
        validation.validate_nbf = true;
        validation.validate_aud = false;
        validation.required_spec_claims.clear();
        validation
    }

    fn read(&self, all: &Value, now: u64) -> Result<(Arc<Claims>, u64), &'static str> {
        // Entra ID's issuer for many tenants.
        let for_tenant = |issuer: &String| match all["tid"].as_str() {
            Some(tenant) => issuer.replace("{tenantid}", tenant),
            None => issuer.clone(),
        };
        if !is_among(&all["iss"], &self.expected.issuers.iter().map(for_tenant).collect::<Vec<_>>()) {
            return Err(WRONG_ISSUER);
        }
        if !is_among(audience(all), &self.expected.audiences) {
            return Err(WRONG_AUDIENCE);
        }
        let expiry = all["exp"].as_f64().map_or(u64::MAX, |exp| exp as u64);
        let expiry = expiry.saturating_add(self.expected.leeway.as_secs());
        if expiry <= now {
            return Err("expired");
        }
        let mut claims = Vec::new();
        for (name, value) in self.wanted.iter().filter_map(|name| Some((name, claim(all, name)?))) {
            let name = if value.is_array() { format!("{name}{LIST_ITEM}") } else { name.clone() };
            claims.extend(items(value).iter().filter_map(text).map(|text| (name.as_str().into(), text.into())));
        }
        Ok((claims.into(), expiry))
    }
}

const MALFORMED: &str = "malformed";
const WRONG_ISSUER: &str = "wrong_issuer";
const WRONG_AUDIENCE: &str = "wrong_audience";

fn label(failure: &ErrorKind) -> &'static str {
    match failure {
        ErrorKind::ExpiredSignature => "expired",
        ErrorKind::ImmatureSignature => "not_yet_valid",
        _ => MALFORMED,
    }
}

/// Cognito's access tokens have no `aud`, and name the application in `client_id`.
fn audience(claims: &Value) -> &Value {
    claims.get("aud").unwrap_or(&claims["client_id"])
}

fn is_among(claim: &Value, allowed: &[String]) -> bool {
    allowed.is_empty() || items(claim).iter().any(|item| allowed.iter().any(|allowed| item == allowed))
}

fn items(claim: &Value) -> &[Value] {
    claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice)
}

/// A claim by its whole name, or else by a path such as `org.id`. A step may be a URL with dots of its own.
fn claim<'v>(within: &'v Value, name: &str) -> Option<&'v Value> {
    let by_path = || name.match_indices('.').find_map(|(dot, _)| claim(within.get(&name[..dot])?, &name[dot + 1..]));
    within.get(name).or_else(by_path)
}

fn text(claim: &Value) -> Option<String> {
    match claim {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(claim.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use jsonwebtoken::{EncodingKey, Header};
    use serde_json::json;

    use super::*;

    fn verifier(wanted: &[&str]) -> Verifier {
        let keys = Keys::Fixed(Arc::new(KeySet::from_secret("secret").unwrap()));
        Verifier::new(keys, Expectations::default(), wanted.iter().map(|name| name.to_string()).collect())
    }

    fn token(claims: Value) -> Vec<u8> {
        jsonwebtoken::encode(&Header::default(), &claims, &EncodingKey::from_secret(b"secret").unwrap()).unwrap().into()
    }

    #[test]
    fn a_cached_token_ends_at_its_expiry() {
        let verifier = verifier(&["sub"]);
        let exp = get_current_timestamp() + 1000;
        let token = token(json!({ "sub": "a", "exp": exp }));
        let first = verifier.claims(&token).unwrap();
        assert!(Arc::ptr_eq(&first, &verifier.claims_at(&token, exp - 1).unwrap()));
        assert!(verifier.claims_at(&token, exp).is_none());
    }

    #[test]
    fn claims_are_found_by_name_or_by_path() {
        let token = token(json!({ "org": { "id": 7 }, "https://a.example/plan": "pro", "roles": ["x"], "other": "y" }));
        let claims = verifier(&["org.id", "https://a.example/plan", "roles", "absent"]).claims(&token).unwrap();
        let found: Vec<_> = claims.iter().map(|(name, value)| (&**name, &**value)).collect();
        assert_eq!(found, [("org.id", "7"), ("https://a.example/plan", "pro"), ("roles[]", "x")]);
    }

    #[test]
    fn the_cache_stays_within_its_bytes() {
        let verifier = verifier(&[]);
        let mut token = token(json!({}));
        token.resize(60_000, b'A');
        let finding = Finding { claims: None, stands_until: u64::MAX, keys_version: 0 };
        for number in 0..2000u32 {
            token[..4].copy_from_slice(&number.to_le_bytes());
            verifier.findings.insert(token.as_slice().into(), finding.clone());
        }
        assert!((1..=CACHE_BYTES as usize / token.len()).contains(&verifier.findings.len()));
    }
}
