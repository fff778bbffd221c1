//! The settings of the shared store.

use super::{Login, StoreUrl};
use crate::policy::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnFailure {
    /// Each replica enforces the limits on what it admits itself.
    #[default]
    Local,
    Allow,
    Deny,
}

#[derive(Clone, PartialEq, Eq)]
pub struct StoreSettings {
    pub url: StoreUrl,
    pub prefix: String,
    pub timeout: Span,
    pub on_failure: OnFailure,
    /// How long a request in flight keeps its slot after its replica was last heard from.
    pub lease: Span,
    pub sentinel_login: Login,
    /// In PEM. Without it, the system's authorities are trusted.
    pub authorities: Option<Vec<u8>>,
    /// A certificate chain and its key, in PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl StoreSettings {
    pub const DEFAULT_TIMEOUT: Span = Span::from_millis(100);
    pub const DEFAULT_LEASE: Span = Span::from_secs(10);

    pub fn new(url: StoreUrl, prefix: &str) -> Self {
        Self {
            url,
            prefix: prefix.into(),
            timeout: Self::DEFAULT_TIMEOUT,
            on_failure: OnFailure::default(),
            lease: Self::DEFAULT_LEASE,
            sentinel_login: Login::default(),
            authorities: None,
            identity: None,
        }
    }

    /// Whether the prefix keeps all keys in one slot of a Cluster.
    pub fn has_hash_tag(&self) -> bool {
        self.prefix.contains('{')
    }

    /// With the logins and certificates of `other`, which are what a reload can change.
    pub fn with_credentials_of(&self, other: &Self) -> Self {
        Self {
            url: StoreUrl { login: other.url.login.clone(), ..self.url.clone() },
            sentinel_login: other.sentinel_login.clone(),
            authorities: other.authorities.clone(),
            identity: other.identity.clone(),
            ..self.clone()
        }
    }
}
