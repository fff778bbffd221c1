//! The keys that tokens may be signed with. A key decides its algorithms; a token only picks among them.

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Header};
use serde::Deserialize;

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

    fn from_jwk(jwk: Jwk) -> Option<Self> {
        let signs = matches!(jwk.common.public_key_use, None | Some(PublicKeyUse::Signature));
        let material = DecodingKey::from_jwk(&jwk).ok().filter(|_| signs)?;
        let algorithm = jwk.common.key_algorithm.map(Algorithm::try_from).transpose().ok()?;
        Some(Self { id: jwk.common.key_id, algorithm, material })
    }

    fn allows(&self, algorithm: Algorithm) -> bool {
        self.material.family() == algorithm.family() && self.algorithm.is_none_or(|only| only == algorithm)
    }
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

    /// Keys for encryption and of unknown kinds are passed over, as RFC 7517 asks.
    pub fn from_jwks(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<serde_json::Value>,
        }
        // The parser's own message could quote a secret.
        let document: Document = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("line {}: expected a JWKS, which is JSON with a list of `keys`", error.line()))?;
        Self(document.keys.into_iter().filter_map(|key| Key::from_jwk(serde_json::from_value(key).ok()?)).collect())
            .unless_empty()
    }

    /// Anyone could sign with a secret that is published.
    pub(super) fn without_secrets(mut self) -> Result<Self, String> {
        self.0.retain(|key| key.material.family() != AlgorithmFamily::Hmac);
        self.unless_empty()
    }

    fn unless_empty(self) -> Result<Self, String> {
        if self.0.is_empty() { Err("it holds no usable key for signatures".into()) } else { Ok(self) }
    }

    pub fn allows(&self, algorithm: Algorithm) -> bool {
        self.0.iter().any(|key| key.allows(algorithm))
    }

    pub(super) fn candidates(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let is_named = |key: &Key| key.id.is_none() || header.kid.is_none() || key.id == header.kid;
        self.0.iter().filter(move |key| key.allows(header.alg) && is_named(key)).map(|key| &key.material)
    }
}
