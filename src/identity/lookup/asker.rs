//! The thread that asks the application, a few questions at a time, and hears from other replicas what to forget.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ahash::AHashSet;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::application::Application;
use super::cache::Cached;
use super::state::{LookupState, Question};
use crate::identity::answer::{Answer, Owner};
use crate::identity::http_client::HttpError;
use crate::limiter::{FORGET_POLL, ForgetCursor, Limiter};
use crate::zset::Millis;

const MOST_AT_ONCE: u32 = 16;
const BETWEEN_WARNINGS: Millis = 10_000;
const MOST_PLANS_WARNED_OF: usize = 100;

pub(super) struct Asker {
    pub state: Arc<LookupState>,
    pub application: Application,
    pub ttl: Millis,
    pub timeout: Millis,
    pub limiter: Arc<OnceLock<Weak<Limiter>>>,
    pub next_warning: Cell<Millis>,
    pub plans_warned_of: RefCell<AHashSet<Box<str>>>,
}

impl Asker {
    /// Ends when the sender of `questions` is gone, and all are answered.
    pub async fn run(self, mut questions: mpsc::Receiver<Question>) {
        let asker = Rc::new(self);
        spawn_local(asker.clone().upkeep());
        let turns = Arc::new(Semaphore::new(MOST_AT_ONCE as usize));
        while let Some(question) = questions.recv().await {
            let turn = turns.clone().acquire_owned().await;
            let asker = asker.clone();
            spawn_local(async move {
                let answer = asker.answer(&question).await;
                question.waiters.send_replace(Some(answer.clone()));
                drop(turn);
                if let Answer::Known(owner) = answer {
                    asker.note_plan(&owner).await;
                }
            });
        }
        let _ = turns.acquire_many(MOST_AT_ONCE).await;
    }

    async fn answer(&self, question: &Question) -> Answer {
        let state = &self.state;
        let Question { fingerprint, payer, asked_at, .. } = *question;
        // Checked again here, so that a burst overdraws the budget by no more than the questions under way.
        let has_budget = payer.is_none_or(|ip| state.budgets.has_room(ip, state.clock.now()));
        let outcome = if has_budget { Some(self.ask(question).await) } else { None };

        let now = state.clock.now();
        let mut pending = state.pending.lock();
        let is_current = pending.get(&fingerprint).is_some_and(|waiters| waiters.same_channel(&question.waiters));
        if is_current {
            pending.remove(&fingerprint);
        }
        match outcome {
            Some(Ok(Some(owner))) => {
                let owner = Arc::new(owner);
                match is_current {
                    true => state.cache.set_known(fingerprint, owner.clone(), asked_at, self.ttl),
                    false => state.cache.expire(fingerprint),
                }
                Answer::Known(owner)
            }
            Some(Ok(None)) => {
                state.cache.set_unknown(fingerprint, asked_at, self.ttl);
                Answer::Unknown
            }
            Some(Err(())) => state.cache.set_failed(fingerprint, now, self.ttl),
            None => match state.cache.get(fingerprint, now) {
                Cached::Expired(last) => last,
                _ => state.over_budget(now),
            },
        }
    }

    /// The timeout counts from when the request asked, so it bounds the request's wait.
    async fn ask(&self, question: &Question) -> Result<Option<Owner>, ()> {
        let state = &self.state;
        let left = (question.asked_at + self.timeout).saturating_sub(state.clock.now());
        let timed = match left {
            0 => None,
            _ => timeout(Duration::from_millis(left), self.application.whose(&question.key)).await.ok(),
        };
        let now = state.clock.now();
        state.hanging.set(timed.is_none(), now);
        let outcome = timed.unwrap_or_else(|| Err("it did not answer within `lookup_timeout`".into()));
        state.failing.set(outcome.is_err(), now);
        let label = match &outcome {
            Ok(Some(_)) => "known",
            Ok(None) => "unknown",
            Err(_) => "failed",
        };
        metrics::counter!("weirgate_account_lookups_total", "outcome" => label).increment(1);
        if let (Some(ip), 1.., Ok(None) | Err(_)) = (question.payer, left, &outcome) {
            state.budgets.spend(ip, now);
        }
        outcome.map_err(|error| self.report(&error, now))
    }

    fn report(&self, error: &HttpError, now: Millis) {
        *self.state.last_error.lock() = Some(error.to_string());
        if now >= self.next_warning.get() {
            self.next_warning.set(now + BETWEEN_WARNINGS);
            let url = &self.application.client.url;
            tracing::warn!(%url, %error, "cannot look up an account: the last answers stand, and other keys get 503");
        }
    }

    async fn note_plan(&self, owner: &Owner) {
        let Some(limiter) = self.limiter() else { return };
        if let Some(plan) = &owner.plan
            && !limiter.rules().policies.names_plan(plan)
            && self.plans_warned_of.borrow().len() < MOST_PLANS_WARNED_OF
            && self.plans_warned_of.borrow_mut().insert(plan.clone())
        {
            tracing::warn!("no tier names the plan {plan:?}, which the application gave, so it has the base limits");
        }
        // Only reports read the note, and the key's next answer tries again.
        let _ = limiter.note_plan(&owner.account, owner.plan.as_deref()).await;
    }

    async fn upkeep(self: Rc<Self>) {
        let mut cursor = ForgetCursor::default();
        loop {
            sleep(FORGET_POLL).await;
            self.application.close_idle();
            if let Some(limiter) = self.limiter()
                && let Ok(accounts) = limiter.accounts_to_forget(&mut cursor).await
                && !accounts.is_empty()
            {
                self.state.forget(|account| accounts.contains(account));
            }
        }
    }

    fn limiter(&self) -> Option<Arc<Limiter>> {
        self.limiter.get()?.upgrade()
    }
}
