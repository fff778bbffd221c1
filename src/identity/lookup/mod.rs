//! Accounts from the application: `accounts.lookup_url`.
//!
//! A request reads the `cache`. If that will not do, it queues a question, which all requests with that key share. One
//! thread (`asker`) puts the questions to the `application`. Addresses share its `slots`, and a question that finds
//! no account spends the `budget` of the address that caused it.

mod application;
mod asker;
mod budget;
mod cache;
mod slots;
mod state;

use std::future::ready;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};

use http::HeaderValue;
use tokio::sync::{mpsc, watch};

pub use state::LookupState;

use super::answer::{Answer, Lookups, PendingAnswer, SentAnswer, SentAnswers};
use super::fingerprint::Fingerprint;
use super::http_client::HttpClient;
use crate::limiter::{self, Call, Limiter, Successor};
use crate::net::spawn_runtime;
use crate::policy::Span;
use crate::zset::Millis;
use application::Application;
use asker::Asker;
use cache::Cached;
use state::Question;

/// A longer key, or one that is not UTF-8, is unknown without a question.
const LONGEST_KEY: usize = 4096;
const ANSWERS_PER_BATCH: usize = 4096;

pub struct LookupSettings {
    pub client: HttpClient,
    pub authorization: Option<HeaderValue>,
    pub ttl: Span,
    pub timeout: Span,
}

/// Dropping it ends its thread.
pub struct Lookup {
    state: Arc<LookupState>,
    url: Fingerprint,
    questions: mpsc::UnboundedSender<Question>,
    limiter: Arc<OnceLock<Weak<Limiter>>>,
}

impl Lookup {
    pub fn start(settings: LookupSettings, state: Arc<LookupState>) -> std::io::Result<Self> {
        let (questions, queue) = mpsc::unbounded_channel();
        let url = Fingerprint::of_key(settings.client.url.whole.to_string().as_bytes());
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
        Ok(Self { state, url, questions, limiter })
    }

    /// Joins the question about this key, or queues one. `None` if the queue is full.
    fn question(&self, key: &str, payer: Option<IpAddr>, now: Millis) -> Option<watch::Receiver<Option<Answer>>> {
        let fingerprint = Fingerprint::of_key(key.as_bytes());
        let mut pending = self.state.pending.lock();
        if let Some(waiters) = pending.get(&fingerprint) {
            return Some(waiters.subscribe());
        }
        let (waiters, receiver) = watch::channel(None);
        let place = self.state.slots.join(payer)?;
        let question = Question { key: key.into(), fingerprint, payer, asked_at: now, waiters: waiters.clone(), place };
        self.questions.send(question).ok()?;
        pending.insert(fingerprint, waiters);
        Some(receiver)
    }

    fn batch_of(&self, keys: impl IntoIterator<Item = Fingerprint>) -> SentAnswers {
        let now = self.state.clock.now();
        let answers = keys.into_iter().map(|key| (key, self.state.cache.export(key, now))).collect();
        SentAnswers { url: self.url, as_of: now, answers }
    }
}

fn askable(key: &[u8]) -> Option<&str> {
    std::str::from_utf8(key).ok().filter(|key| key.len() <= LONGEST_KEY)
}

impl Lookups for Lookup {
    fn cached(&self, fingerprint: Fingerprint, key: &[u8]) -> Option<Answer> {
        let now = self.state.clock.now();
        // After an upgrade, only the new process is told what to forget.
        if let Some(successor) = &*self.state.successor.load()
            && let Ok(limiter::Answer::Lookup(answer)) = successor.call(Call::Lookup { key: fingerprint.into() })
            && let Ok(answer) = serde_json::from_value(answer)
        {
            self.state.cache.import(fingerprint, answer, now);
        }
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

    fn forget(&self, is_meant: &dyn Fn(&str) -> bool) -> usize {
        self.state.forget(is_meant)
    }

    fn attach(&self, limiter: &Arc<Limiter>) {
        let _ = self.limiter.set(Arc::downgrade(limiter));
    }

    fn version(&self) -> u64 {
        self.state.cache.version()
    }

    fn export(&self, key: Fingerprint) -> Option<SentAnswer> {
        self.state.cache.export(key, self.state.clock.now())
    }

    fn export_all(&self) -> Box<dyn Iterator<Item = SentAnswers> + '_> {
        let mut keys = self.state.cache.keys();
        let batches = std::iter::repeat_with(move || self.batch_of(keys.by_ref().take(ANSWERS_PER_BATCH)));
        Box::new(batches.take_while(|batch| !batch.answers.is_empty()))
    }

    fn track_changes(&self, is_on: bool) {
        self.state.cache.track_changes(is_on);
    }

    fn export_changes(&self) -> SentAnswers {
        self.batch_of(self.state.cache.take_changes())
    }

    fn import(&self, SentAnswers { url, as_of, answers }: SentAnswers) {
        if url == self.url {
            let now = self.state.clock.now();
            answers.into_iter().for_each(|(key, answer)| self.state.cache.import(key, answer, now));
            let mut oldest = self.state.imported_as_of.lock();
            *oldest = Some(oldest.map_or(as_of, |oldest| oldest.min(as_of)));
        }
    }

    fn set_successor(&self, successor: Option<Arc<dyn Successor>>) {
        self.state.successor.store(successor.map(Arc::new));
    }
}
