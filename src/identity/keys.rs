//! The keys that tokens may be signed with. A key decides its algorithms; a token only picks among them.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jsonwebtoken::jwk::{Jwk, KeyOperations, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use serde::Deserialize;
use serde_json::Value;

struct Key {
    id: Option<String>,
    /// `None`: any of its family.
    algorithm: Option<Algorithm>,
    material: DecodingKey,
}

impl Key {
    fn unnamed(material: DecodingKey) -> Self {
        Self { id: None, algorithm: None, material }
    }

    fn from_jwk(mut jwk: Value) -> Option<Self> {
        respell_numbers(&mut jwk)?;
        let jwk: Jwk = serde_json::from_value(jwk).ok()?;
        let is_for_signatures = |operation| matches!(operation, &KeyOperations::Verify | &KeyOperations::Sign);
        let signs = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature))
            && jwk.common.key_operations.as_ref().is_none_or(|operations| operations.iter().any(is_for_signatures));
        let material = DecodingKey::from_jwk(&jwk).ok().filter(|_| signs)?;
        let algorithm = jwk.common.key_algorithm.map(Algorithm::try_from).transpose().ok()?;
        Some(Self { id: jwk.common.key_id, algorithm, material })
    }

    fn allows(&self, algorithm: Algorithm) -> bool {
        self.material.family() == algorithm.family() && self.algorithm.is_none_or(|only| only == algorithm)
    }
}

/// Some issuers write padding, the other Base64 alphabet, or Java's leading zero, and drop the zeros of a coordinate.
fn respell_numbers(jwk: &mut Value) -> Option<()> {
    let length = match jwk["crv"].as_str() {
        Some("P-256") => Some(32),
        Some("P-384") => Some(48),
        Some(_) => None,
        None => Some(0),
    };
    for name in ["n", "e", "x", "y", "k"] {
        let Some(Value::String(text)) = jwk.get_mut(name) else { continue };
        let mut bytes = URL_SAFE_NO_PAD.decode(text.trim_end_matches('=').replace('+', "-").replace('/', "_")).ok()?;
        if let Some(length) = length.filter(|_| name != "k") {
            let zeros = bytes.iter().take_while(|byte| **byte == 0).count();
            bytes.splice(..zeros, vec![0; usize::saturating_sub(length, bytes.len() - zeros)]);
        }
        *text = URL_SAFE_NO_PAD.encode(bytes);
    }
    Some(())
}

#[derive(Default)]
pub struct KeySet(Vec<Key>);

impl KeySet {
    pub fn from_secret(secret: &str) -> Result<Self, String> {
        if secret.contains("-----BEGIN") {
            return Err("it is a PEM key, not a shared secret: name its file in `public_key_file`".into());
        }
        let material = DecodingKey::from_secret(secret.as_bytes()).map_err(|_| "it is empty")?;
        Ok(Self(vec![Key::unnamed(material)]))
    }

    /// One public key or several, so that an old and a new one can overlap.
    pub fn from_pem(text: &str) -> Result<Self, String> {
        if text.contains("PRIVATE KEY-----") {
            return Err("it holds a private key; `openssl pkey -pubout` gives the public one".into());
        }
        if text.contains("CERTIFICATE-----") {
            return Err("it holds a certificate; `openssl x509 -pubkey -noout` gives its public key".into());
        }
        let readers = [DecodingKey::from_rsa_pem, DecodingKey::from_ec_pem, DecodingKey::from_ed_pem];
        let keys: Option<Vec<Key>> = (text.match_indices("-----BEGIN"))
            .map(|(at, _)| readers.iter().find_map(|read| read(&text.as_bytes()[at..]).ok()).map(Key::unnamed))
            .collect();
        let keys = keys.filter(|keys| !keys.is_empty());
        keys.map(Self).ok_or_else(|| "expected RSA, P-256, P-384 or Ed25519 public keys in PEM".into())
    }

    /// An empty list revokes every key. A list of only unusable keys is taken for a mistake.
    pub fn from_jwks(text: &str) -> Result<Self, String> {
        let listed = Self::listed_in(text)?;
        let is_emptied = listed.is_empty();
        let keys = Self(listed.into_iter().filter_map(Key::from_jwk).collect());
        if keys.is_empty() && !is_emptied { Err("it holds no usable key for signatures".into()) } else { Ok(keys) }
    }

    /// Keys for encryption and of unknown kinds are passed over, as RFC 7517 asks. So are secrets: anyone could sign
    /// with one that is published.
    pub(super) fn from_published_jwks(text: &str) -> Result<Self, String> {
        let keys = Self::listed_in(text)?.into_iter().filter_map(Key::from_jwk);
        Ok(Self(keys.filter(|key| key.material.family() != AlgorithmFamily::Hmac).collect()))
    }

    fn listed_in(text: &str) -> Result<Vec<Value>, String> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<Value>,
        }
        // The parser's own message could quote a secret.
        let document: Document = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("line {}: expected a JWKS, which is JSON with a list of `keys`", error.line()))?;
        Ok(document.keys)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn allows(&self, algorithm: Algorithm) -> bool {
        self.0.iter().any(|key| key.allows(algorithm))
    }

    pub(super) fn candidates(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let is_named = |key: &Key| key.id.is_none() || header.kid.is_none() || key.id == header.kid;
        self.0.iter().filter(move |key| key.allows(header.alg) && is_named(key)).map(|key| &key.material)
    }
}
