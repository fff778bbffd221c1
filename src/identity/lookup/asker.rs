//! The thread that asks the application, a few questions at a time, and hears from other replicas what to forget.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use ahash::AHashSet;
use tokio::sync::mpsc;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::application::Application;
use super::state::{LookupState, Question};
use crate::identity::answer::{Answer, Owner};
use crate::identity::http_client::HttpError;
use crate::limiter::{FORGET_POLL, ForgetCursor, Limiter};
use crate::zset::Millis;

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
    pub async fn run(self, mut questions: mpsc::UnboundedReceiver<Question>) {
        let asker = Rc::new(self);
        spawn_local(asker.clone().upkeep());
        let mut tasks = JoinSet::new();
        while let Some(question) = questions.recv().await {
            while tasks.try_join_next().is_some() {}
            let asker = asker.clone();
            tasks.spawn_local(async move {
                let answer = asker.record(&question, asker.ask_in_turn(&question).await);
                question.waiters.send_replace(Some(answer.clone()));
                drop(question);
                if let Answer::Known(owner) = answer {
                    asker.note_plan(&owner).await;
                }
            });
        }
        while tasks.join_next().await.is_some() {}
    }

    /// `None` if the address's budget is spent.
    ///
    /// Requests wait for the timeout at most, but a question that is sent late still gets all of it. Otherwise a long
    /// queue would cut every question short, and nothing would be learnt.
    async fn ask_in_turn(&self, question: &Question) -> Option<Result<Option<Owner>, ()>> {
        let state = &self.state;
        let left = (question.asked_at + self.timeout).saturating_sub(state.clock.now());
        let deadline = Instant::now() + Duration::from_millis(left);
        let Ok(_slot) = timeout_at(deadline, state.slots.take(&question.place)).await else {
            metrics::counter!("weirgate_account_lookups_total", "outcome" => "failed").increment(1);
            self.report(&"more keys came at once than it answers within `lookup_timeout`".into(), state.clock.now());
            return Some(Err(()));
        };
        // Checked again here, so that a burst overdraws the budget by no more than the questions under way.
        if question.payer.is_some_and(|ip| !state.budgets.has_room(ip, state.clock.now())) {
            return None;
        }
        let mut asking = pin!(self.ask(question));
        if let Ok(outcome) = timeout_at(deadline, &mut asking).await {
            return Some(outcome);
        }
        question.waiters.send_replace(Some(state.cache.last(question.fingerprint).unwrap_or(Answer::Failed)));
        Some(asking.await)
    }

    fn record(&self, question: &Question, outcome: Option<Result<Option<Owner>, ()>>) -> Answer {
        let state = &self.state;
        let Question { fingerprint, asked_at, .. } = *question;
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
            None => state.cache.last(fingerprint).unwrap_or_else(|| state.over_budget(now)),
        }
    }

    async fn ask(&self, question: &Question) -> Result<Option<Owner>, ()> {
        let state = &self.state;
        let timed = timeout(Duration::from_millis(self.timeout), self.application.whose(&question.key)).await.ok();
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
        if let (Some(ip), Ok(None) | Err(_)) = (question.payer, &outcome) {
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
            self.state.imported_as_of.lock().take().into_iter().for_each(|time| cursor.rewind_to(time));
            if let Some(limiter) = self.limiter()
                && let Ok(accounts) = limiter.accounts_to_forget(&mut cursor).await
                && !accounts.is_empty()
            {
                self.state.forget(limiter.accounts_named(&accounts));
            }
        }
    }

    fn limiter(&self) -> Option<Arc<Limiter>> {
        self.limiter.get()?.upgrade()
    }
}
