//! Asking the application whose a key is, and what it can answer.

use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fingerprint::Fingerprint;
use crate::limiter::{Limiter, Successor};
use crate::zset::Millis;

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

/// What the application said of a key, for another process. Its times count from now.
#[derive(Serialize, Deserialize)]
pub struct SentAnswer {
    pub(super) account: Box<str>,
    pub(super) plan: Option<Box<str>>,
    pub(super) refresh_in: Millis,
    pub(super) expires_in: Millis,
}

/// A part of the cache, on its way to another process.
#[derive(Serialize, Deserialize)]
pub struct SentAnswers {
    /// Of the URL that gave them.
    pub(super) url: Fingerprint,
    pub(super) as_of: Millis,
    /// `None` for a key that no longer has an owner.
    pub(super) answers: Vec<(Fingerprint, Option<SentAnswer>)>,
}

pub type PendingAnswer = Pin<Box<dyn Future<Output = Answer> + Send>>;

pub trait Lookups: Send + Sync {
    /// `None` if the application must be asked first. An answer that is getting old is refreshed in the background.
    fn cached(&self, fingerprint: Fingerprint, key: &[u8]) -> Option<Answer>;
    /// Asks at once, for a client at `ip`. The future needs no runtime, and ends within the lookup's timeout.
    fn ask(&self, key: &[u8], ip: IpAddr) -> PendingAnswer;
    /// Why the last question that failed did so.
    fn last_error(&self) -> Option<String>;
    /// Drops the answers whose account `is_meant`, and says how many there were.
    fn forget(&self, is_meant: &dyn Fn(&str) -> bool) -> usize;
    /// Gives it the limiter in whose store plans are noted and replicas say what to forget.
    fn attach(&self, limiter: &Arc<Limiter>);

    /// Rises whenever a key gets an owner, or another, or loses it.
    fn version(&self) -> u64;
    fn export(&self, key: Fingerprint) -> Option<SentAnswer>;
    /// The answers that name an account.
    fn export_all(&self) -> Box<dyn Iterator<Item = SentAnswers> + '_>;
    fn track_changes(&self, is_on: bool);
    /// What has changed since the last call, or since tracking began.
    fn export_changes(&self) -> SentAnswers;
    /// Passes over the answers of another URL.
    fn import(&self, answers: SentAnswers);
    /// Makes that process's answers count in place of this one's; `None` ends that.
    fn set_successor(&self, successor: Option<Arc<dyn Successor>>);
}
