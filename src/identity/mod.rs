//! Turns credentials into who holds them: a key into an account, and a token into its claims.

mod accounts;
mod jwks;
mod keys;
mod sheet;
mod tokens;

use std::sync::Arc;

pub use accounts::Accounts;
pub use jwks::{JwksUrl, RemoteKeys};
pub use keys::KeySet;
pub use tokens::{Expectations, Keys, Verifier};

use crate::policy::{Account, Claims, Identities};

/// Everyone whom one version of the settings knows.
pub struct Directory {
    pub accounts: Option<Arc<Accounts>>,
    pub tokens: Option<Verifier>,
}

impl Identities for Directory {
    fn account(&self, credential: &[u8]) -> Option<Account<'_>> {
        self.accounts.as_ref()?.find(credential)
    }

    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>> {
        self.tokens.as_ref()?.claims(token)
    }
}
