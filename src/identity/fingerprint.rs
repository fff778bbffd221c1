//! What is kept of a key.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The first half of a SHA-256.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "u128", into = "u128")]
pub struct Fingerprint([u8; 16]);

impl From<u128> for Fingerprint {
    fn from(number: u128) -> Self {
        Self(number.to_be_bytes())
    }
}

impl From<Fingerprint> for u128 {
    fn from(fingerprint: Fingerprint) -> Self {
        Self::from_be_bytes(fingerprint.0)
    }
}

impl Fingerprint {
    pub(super) fn of_key(key: &[u8]) -> Self {
        let digest = Sha256::digest(key);
        Self(std::array::from_fn(|at| digest[at]))
    }

    pub(super) fn from_hex(text: &[u8]) -> Option<Self> {
        let is_digest = text.len() == 64 && text.iter().all(u8::is_ascii_hexdigit);
        let digit = |at: usize| (text[at] & 0xf) + 9 * (text[at] >> 6);
        is_digest.then(|| Self(std::array::from_fn(|at| digit(2 * at) << 4 | digit(2 * at + 1))))
    }

    pub(super) fn of_cell(cell: &str) -> Self {
        Self::from_hex(cell.as_bytes()).unwrap_or_else(|| Self::of_key(cell.as_bytes()))
    }
}
