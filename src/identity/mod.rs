//! Turns credentials into who holds them: a key into an account, and a token into its claims.

mod accounts;
mod accounts_csv;
#[cfg(feature = "jwt")]
mod jwks;
#[cfg(feature = "jwt")]
mod keys;
#[cfg(feature = "jwt")]
mod tokens;

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};

pub use accounts::Accounts;
#[cfg(feature = "jwt")]
pub use {
    jwks::RemoteKeys,
    keys::KeySet,
    tokens::{Expectations, Keys, Verifier},
};

use crate::policy::{Account, Claims, Identities};

pub trait Tokens: Send + Sync {
    /// `None` unless the token is valid.
    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>>;
}

/// Everyone whom the settings know.
pub struct Directory {
    /// Every version of the settings shares the newest table, so a long request keeps no old one alive.
    accounts: Option<Arc<ArcSwap<Accounts>>>,
    tokens: Option<Box<dyn Tokens>>,
}

impl Directory {
    pub fn new(accounts: Option<Arc<Accounts>>, tokens: Option<Box<dyn Tokens>>) -> Self {
        Self { accounts: accounts.map(|table| Arc::new(ArcSwap::new(table))), tokens }
    }

    /// Puts this directory's accounts in force for `earlier` too, which frees the table that it had.
    pub fn take_over_from(&mut self, earlier: &Self) {
        if let (Some(own), Some(shared)) = (&mut self.accounts, &earlier.accounts) {
            shared.store(own.load_full());
            *own = shared.clone();
        }
    }

    /// Do not hold it across an `await`: it keeps the table of accounts alive.
    pub fn current(&self) -> Snapshot<'_> {
        Snapshot { accounts: self.accounts.as_ref().map(|table| table.load()), tokens: self.tokens.as_deref() }
    }
}

/// A [`Directory`] at one moment.
pub struct Snapshot<'a> {
    accounts: Option<Guard<Arc<Accounts>>>,
    tokens: Option<&'a dyn Tokens>,
}

impl Identities for Snapshot<'_> {
    fn account(&self, credential: &[u8]) -> Option<Account<'_>> {
        self.accounts.as_ref()?.find(credential)
    }

    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>> {
        self.tokens?.claims(token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_newest_table_stays_alive_however_many_old_settings_do() {
        let mut directories = Vec::<Directory>::new();
        let mut tables = Vec::new();
        for version in 0..5 {
            let table = Arc::new(Accounts::parse(&format!("key,account\nk,v{version}")).unwrap());
            tables.push(Arc::downgrade(&table));
            let mut directory = Directory::new(Some(table), None);
            if let Some(earlier) = directories.last() {
                directory.take_over_from(earlier);
            }
            directories.push(directory);
        }
        assert_eq!(tables.iter().map(|table| table.strong_count()).collect::<Vec<_>>(), [0, 0, 0, 0, 1]);
        assert_eq!(directories[0].current().account(b"k").unwrap().name, "v4");
    }
}
