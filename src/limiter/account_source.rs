//! What the limiter needs of the accounts, which are loaded above it.

use crate::policy::KeySpec;

pub trait AccountSource: Send + Sync {
    /// `account` is spelled as `key` spells it. The plan is empty if the account has none, and `None` if the file
    /// lacks the account or gives its keys different plans.
    fn plan_in_file(&self, key: &KeySpec, account: &[u8]) -> Option<String>;
    fn has_lookups(&self) -> bool;
    /// Drops the application's answers that name the account, and says how many there were.
    fn forget(&self, account: &str) -> usize;
}
