//! What requests and the asking thread share. It outlives a reload that keeps the URL.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ahash::AHashMap;
use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::budget::MissBudgets;
use super::cache::AnswerCache;
use super::slots::{Place, Slots};
use crate::identity::answer::Answer;
use crate::identity::fingerprint::Fingerprint;
use crate::keyspace::Clock;
use crate::limiter::Successor;
use crate::zset::Millis;

/// How long the application counts as failing, or as not answering at all, after it last did so.
const TROUBLE_LASTS: Millis = 30_000;

/// Everyone who waits for one key's answer.
pub(super) type Waiters = watch::Sender<Option<Answer>>;

pub(super) struct Question {
    pub key: String,
    pub fingerprint: Fingerprint,
    /// The address that pays for a miss. `None` for a key that was good when last asked about.
    pub payer: Option<IpAddr>,
    pub asked_at: Millis,
    pub waiters: Waiters,
    pub place: Place,
}

pub struct LookupState {
    pub(super) clock: Clock,
    pub(super) cache: AnswerCache,
    pub(super) budgets: MissBudgets,
    pub(super) slots: Slots,
    /// The questions under way. Only the answer to one that is still here is cached.
    pub(super) pending: Mutex<AHashMap<Fingerprint, Waiters>>,
    pub(super) last_error: Mutex<Option<String>>,
    pub(super) failing: Trouble,
    pub(super) hanging: Trouble,
    /// When the oldest imported answers were copied. What other replicas were told to forget since has yet to be read.
    pub(super) imported_as_of: Mutex<Option<Millis>>,
    pub(super) successor: ArcSwapOption<Arc<dyn Successor>>,
}

impl Default for LookupState {
    fn default() -> Self {
        Self {
            clock: Clock::system(),
            cache: AnswerCache::default(),
            budgets: MissBudgets::default(),
            slots: Slots::default(),
            pending: Mutex::default(),
            last_error: Mutex::default(),
            failing: Trouble::default(),
            hanging: Trouble::default(),
            imported_as_of: Mutex::default(),
            successor: ArcSwapOption::empty(),
        }
    }
}

impl LookupState {
    /// The answer for a client whose address may cause no question. Failures spend the budget too, and must not be
    /// blamed on the client.
    pub(super) fn over_budget(&self, now: Millis) -> Answer {
        metrics::counter!("weirgate_account_lookups_total", "outcome" => "over_budget").increment(1);
        if self.failing.lasts(now) { Answer::Failed } else { Answer::OverBudget }
    }

    /// A question under way may have been answered before the change, so no later request gets its answer.
    pub(super) fn forget(&self, is_meant: impl Fn(&str) -> bool) -> usize {
        self.pending.lock().clear();
        self.cache.forget(is_meant)
    }
}

#[derive(Default)]
pub(super) struct Trouble {
    until: AtomicU64,
}

impl Trouble {
    pub fn set(&self, is_present: bool, now: Millis) {
        self.until.store(if is_present { now + TROUBLE_LASTS } else { 0 }, Relaxed);
    }

    pub fn lasts(&self, now: Millis) -> bool {
        now < self.until.load(Relaxed)
    }
}
