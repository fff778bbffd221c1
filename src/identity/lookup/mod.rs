//! Accounts from the application: `accounts.lookup_url`.
//!
//! A request reads the `cache`. If that will not do, it queues a question, which all requests with that key share. One
//! thread (`asker`) puts the questions to the `application`. A question that finds no account spends the `budget` of
//! the address that caused it.

mod application;
mod asker;
mod budget;
mod cache;
mod state;

use std::future::ready;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};

use http::HeaderValue;
use tokio::sync::{mpsc, watch};

pub use state::LookupState;

use super::answer::{Answer, Lookups, PendingAnswer};
use super::fingerprint::Fingerprint;
use super::http_client::HttpClient;
use crate::limiter::Limiter;
use crate::net::spawn_runtime;
use crate::policy::Span;
use crate::zset::Millis;
use application::Application;
use asker::Asker;
use cache::Cached;
use state::Question;

/// A longer key, or one that is not UTF-8, is unknown without a question.
const LONGEST_KEY: usize = 4096;
const MOST_QUEUED: usize = 4096;

pub struct LookupSettings {
    pub client: HttpClient,
    pub authorization: Option<HeaderValue>,
    pub ttl: Span,
    pub timeout: Span,
}

/// Dropping it ends its thread.
pub struct Lookup {
    state: Arc<LookupState>,
    questions: mpsc::Sender<Question>,
    limiter: Arc<OnceLock<Weak<Limiter>>>,
}

impl Lookup {
    pub fn start(settings: LookupSettings, state: Arc<LookupState>) -> std::io::Result<Self> {
        let (questions, queue) = mpsc::channel(MOST_QUEUED);
        let limiter = Arc::<OnceLock<_>>::default();
        let asker = Asker {
            state: state.clone(),
            application: Application::new(settings.client, settings.authorization),
            ttl: settings.ttl.millis(),
            timeout: settings.timeout.millis(),
            limiter: limiter.clone(),
            next_warning: Default::default(),
            plans_warned_of: Default::default(),
        };
        spawn_runtime("lookup", move || Ok(asker.run(queue)))?;
        Ok(Self { state, questions, limiter })
    }

    /// Joins the question about this key, or queues one. `None` if the queue is full.
    fn question(&self, key: &str, payer: Option<IpAddr>, now: Millis) -> Option<watch::Receiver<Option<Answer>>> {
        let fingerprint = Fingerprint::of_key(key.as_bytes());
        let mut pending = self.state.pending.lock();
        if let Some(waiters) = pending.get(&fingerprint) {
            return Some(waiters.subscribe());
        }
        let (waiters, receiver) = watch::channel(None);
        let question = Question { key: key.into(), fingerprint, payer, asked_at: now, waiters: waiters.clone() };
        self.questions.try_send(question).ok()?;
        pending.insert(fingerprint, waiters);
        Some(receiver)
    }
}

fn askable(key: &[u8]) -> Option<&str> {
    std::str::from_utf8(key).ok().filter(|key| key.len() <= LONGEST_KEY)
}

impl Lookups for Lookup {
    fn cached(&self, fingerprint: Fingerprint, key: &[u8]) -> Option<Answer> {
        let now = self.state.clock.now();
        let owner = match self.state.cache.get(fingerprint, now) {
            Cached::Fresh(answer) => return Some(answer),
            Cached::Aging(owner) => owner,
            // Otherwise every customer would wait out the timeout once.
            Cached::Expired(Answer::Known(owner)) if self.state.hanging.lasts(now) => owner,
            Cached::Expired(_) | Cached::Absent => return None,
        };
        self.question(askable(key)?, None, now);
        Some(Answer::Known(owner))
    }

    fn ask(&self, key: &[u8], ip: IpAddr) -> PendingAnswer {
        let at_once = |answer| -> PendingAnswer { Box::pin(ready(answer)) };
        let Some(text) = askable(key) else { return at_once(Answer::Unknown) };
        let now = self.state.clock.now();
        let last = match self.state.cache.get(Fingerprint::of_key(key), now) {
            Cached::Fresh(answer) => return at_once(answer),
            Cached::Aging(owner) => return at_once(Answer::Known(owner)),
            Cached::Expired(answer) => Some(answer),
            Cached::Absent => None,
        };
        let payer = Some(ip).filter(|_| !matches!(last, Some(Answer::Known(_))));
        if payer.is_some_and(|ip| !self.state.budgets.has_room(ip, now)) {
            return at_once(last.unwrap_or_else(|| self.state.over_budget(now)));
        }
        let Some(mut receiver) = self.question(text, payer, now) else {
            metrics::counter!("weirgate_account_lookups_total", "outcome" => "failed").increment(1);
            return at_once(last.unwrap_or(Answer::Failed));
        };
        Box::pin(async move {
            let answer = receiver.wait_for(Option::is_some).await;
            answer.ok().and_then(|answer| answer.clone()).unwrap_or(Answer::Failed)
        })
    }

    fn last_error(&self) -> Option<String> {
        self.state.last_error.lock().clone()
    }

    fn forget(&self, account: &str) -> usize {
        self.state.forget(|other| other == account)
    }

    fn attach(&self, limiter: &Arc<Limiter>) {
        let _ = self.limiter.set(Arc::downgrade(limiter));
    }
}
