//! What the limiter needs of the accounts, which are loaded above it.

use crate::policy::KeySpec;

pub trait AccountSource: Send + Sync {
    /// `account` is spelled as `key` spells it. The plan is empty if the account has none, and `None` if the file
    /// lacks the account or gives its keys different plans.
    fn plan_in_file(&self, key: &KeySpec, account: &[u8]) -> Option<String>;
    fn has_lookups(&self) -> bool;
    /// Drops the application's answers whose account `is_meant`, and says how many there were.
    fn forget(&self, is_meant: &dyn Fn(&str) -> bool) -> usize;
    /// The answer for the key with this digest, in a form that only the source in an old process reads.
    fn cached_answer(&self, key: u128) -> serde_json::Value;
}
