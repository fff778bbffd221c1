//! Asking the application whose a key is, and what it can answer.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use super::fingerprint::Fingerprint;
use crate::limiter::Limiter;

/// The account that a key belongs to.
#[derive(Debug, PartialEq, Eq)]
pub struct Owner {
    pub account: Box<str>,
    pub plan: Option<Box<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    Known(Arc<Owner>),
    Unknown,
    /// The application gave no answer, now or earlier.
    Failed,
    /// It was not asked, because the client's address has sent too many unknown keys.
    OverBudget,
}

pub type PendingAnswer = Pin<Box<dyn Future<Output = Answer> + Send>>;

pub trait Lookups: Send + Sync {
    /// `None` if the application must be asked first. An answer that is getting old is refreshed in the background.
    fn cached(&self, fingerprint: Fingerprint, key: &[u8]) -> Option<Answer>;
    /// Asks at once, for a client at `ip`. The future needs no runtime, and ends within the lookup's timeout.
    fn ask(&self, key: &[u8], ip: IpAddr) -> PendingAnswer;
    /// Why the last question that failed did so.
    fn last_error(&self) -> Option<String>;
    /// Drops the answers that name this account, and says how many there were.
    fn forget(&self, account: &str) -> usize;
    /// Gives it the limiter in whose store plans are noted and replicas say what to forget.
    fn attach(&self, limiter: &Arc<Limiter>);
}
