//! Everyone whom the settings know: from the accounts file, from the application, and from tokens.

use std::cell::{OnceCell, RefCell};
use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use serde::{Deserialize, Serialize};

use super::accounts::Accounts;
use super::answer::{Answer, Lookups, Owner};
use super::fingerprint::Fingerprint;
use crate::limiter::{AccountSource, Limiter};
use crate::policy::{Account, Claims, Identities, KeySpec, Problem};

pub trait Tokens: Send + Sync {
    /// `None` unless the token is valid.
    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>>;
    /// Why the token is not valid, if it is not.
    fn fault(&self, token: &[u8]) -> Option<&'static str>;
    /// `None` unless the keys come from a URL.
    fn published_keys(&self) -> Option<PublishedKeys>;
    /// Uses the keys that another process has fetched from the same URL, until a fetch succeeds here.
    fn inherit(&self, keys: PublishedKeys);
}

/// What was last fetched from `jwks_url`.
#[derive(Clone, Serialize, Deserialize)]
pub struct PublishedKeys {
    pub url: String,
    /// Empty until a fetch has succeeded.
    pub document: String,
}

#[derive(Clone)]
pub struct Directory {
    /// Every version of the settings shares the newest table, so a long request keeps no old one alive.
    accounts: Option<Arc<ArcSwap<Accounts>>>,
    lookups: Option<Arc<dyn Lookups>>,
    tokens: Option<Arc<dyn Tokens>>,
}

type Key = Box<[u8]>;

impl Directory {
    pub fn new(
        accounts: Option<Arc<Accounts>>,
        lookups: Option<Arc<dyn Lookups>>,
        tokens: Option<Box<dyn Tokens>>,
    ) -> Self {
        Self { accounts: accounts.map(|table| Arc::new(ArcSwap::new(table))), lookups, tokens: tokens.map(Arc::from) }
    }

    /// Puts this directory's accounts in force for `earlier` too, which frees the table that it had.
    pub fn take_over_from(&mut self, earlier: &Self) {
        if let (Some(own), Some(shared)) = (&mut self.accounts, &earlier.accounts) {
            shared.store(own.load_full());
            *own = shared.clone();
        }
    }

    /// Lets `limiter` find a client's plan without a request.
    pub fn attach(&self, limiter: &Arc<Limiter>) {
        limiter.local().set_accounts(Box::new(self.clone()));
        self.lookups.iter().for_each(|lookups| lookups.attach(limiter));
    }

    pub fn file(&self) -> Option<Arc<Accounts>> {
        self.accounts.as_ref().map(|table| table.load_full())
    }

    pub fn lookups(&self) -> Option<&dyn Lookups> {
        self.lookups.as_deref()
    }

    pub fn tokens(&self) -> Option<&dyn Tokens> {
        self.tokens.as_deref()
    }

    pub fn token_fault(&self, token: &[u8]) -> Option<&'static str> {
        self.tokens.as_ref()?.fault(token)
    }

    /// A key that the application has yet to be asked about counts as unknown. Do not hold the result across an
    /// `await`: it keeps the table of accounts alive.
    pub fn current(&self) -> IdentitySnapshot<'_> {
        IdentitySnapshot {
            directory: self,
            accounts: self.accounts.as_ref().map(|table| table.load()),
            answers: &[],
            unasked: RefCell::default(),
            owners: Owners::default(),
        }
    }

    /// Calls `read`, and again whenever the application first had to be asked about a key of the client at `ip`.
    pub async fn read<T>(&self, ip: IpAddr, mut read: impl FnMut(&dyn Identities) -> T) -> T {
        let mut answers = Vec::new();
        loop {
            let (lookups, unasked) = {
                let snapshot = IdentitySnapshot { answers: &answers, ..self.current() };
                let result = read(&snapshot);
                match (&self.lookups, snapshot.unasked.into_inner()) {
                    (Some(lookups), unasked) if !unasked.is_empty() => (lookups, unasked),
                    _ => return result,
                }
            };
            let pending: Vec<_> = unasked.into_iter().map(|key| (lookups.ask(&key, ip), key)).collect();
            for (answer, key) in pending {
                answers.push((key, answer.await));
            }
        }
    }
}

impl AccountSource for Directory {
    fn plan_in_file(&self, key: &KeySpec, account: &[u8]) -> Option<String> {
        self.file()?.plan_of(key, account).map(Into::into)
    }

    fn has_lookups(&self) -> bool {
        self.lookups.is_some()
    }

    fn forget(&self, is_meant: &dyn Fn(&str) -> bool) -> usize {
        self.lookups.as_ref().map_or(0, |lookups| lookups.forget(is_meant))
    }

    fn cached_answer(&self, key: u128) -> serde_json::Value {
        serde_json::json!(self.lookups.as_ref().and_then(|lookups| lookups.export(key.into())))
    }
}

/// A [`Directory`] at one moment.
pub struct IdentitySnapshot<'a> {
    directory: &'a Directory,
    accounts: Option<Guard<Arc<Accounts>>>,
    /// What this request has waited for. The cache may not keep it.
    answers: &'a [(Key, Answer)],
    unasked: RefCell<Vec<Key>>,
    owners: Owners,
}

impl IdentitySnapshot<'_> {
    fn answer(&self, lookups: &dyn Lookups, fingerprint: Fingerprint, key: &[u8]) -> Answer {
        let awaited = self.answers.iter().find(|(asked, _)| **asked == *key).map(|(_, answer)| answer.clone());
        awaited.or_else(|| lookups.cached(fingerprint, key)).unwrap_or_else(|| {
            // Tokens and keys may share a header, and each new token would spend the address's budget.
            let is_token = self.claims(key).is_some();
            let mut unasked = self.unasked.borrow_mut();
            if !is_token && !unasked.iter().any(|other| **other == *key) {
                unasked.push(key.into());
            }
            Answer::Unknown
        })
    }
}

impl Identities for IdentitySnapshot<'_> {
    fn find_account(&self, credential: &[u8]) -> Result<Option<Account<'_>>, Problem> {
        let fingerprint = Fingerprint::of_key(credential);
        let listed = self.accounts.as_ref().and_then(|table| table.find(fingerprint, credential));
        let (None, Some(lookups)) = (listed, &self.directory.lookups) else { return Ok(listed) };
        match self.answer(&**lookups, fingerprint, credential) {
            Answer::Known(owner) => {
                let owner = self.owners.keep(owner);
                Ok(Some(Account { name: &owner.account, plan: owner.plan.as_deref() }))
            }
            Answer::Unknown => Ok(None),
            Answer::Failed => Err(Problem::LookupFailed),
            Answer::OverBudget => Err(Problem::TooManyUnknownKeys),
        }
    }

    fn claims(&self, token: &[u8]) -> Option<Arc<Claims>> {
        self.directory.tokens.as_ref()?.claims(token)
    }
}

/// A list that grows through a shared reference, so that accounts can borrow from it. Its first item allocates nothing.
#[derive(Default)]
struct Owners {
    first: OnceCell<Arc<Owner>>,
    rest: OnceCell<Box<Owners>>,
}

impl Owners {
    fn keep(&self, owner: Arc<Owner>) -> &Owner {
        match self.first.get() {
            None => self.first.get_or_init(|| owner),
            Some(first) if *first == owner => first,
            Some(_) => self.rest.get_or_init(Box::default).keep(owner),
        }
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
            let mut directory = Directory::new(Some(table), None, None);
            if let Some(earlier) = directories.last() {
                directory.take_over_from(earlier);
            }
            directories.push(directory);
        }
        assert_eq!(tables.iter().map(|table| table.strong_count()).collect::<Vec<_>>(), [0, 0, 0, 0, 1]);
        assert_eq!(directories[0].current().account(b"k").unwrap().name, "v4");
    }
}
