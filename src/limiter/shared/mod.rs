//! The limiter on Redis or Valkey, which many replicas share.
//!
//! A script decides (`lua/`). Each thread sends it whatever requests are waiting (`batcher`), unless it has a recent
//! refusal for them (`refusal_cache`). The replica's own keyspace mirrors what it has admitted. One thread (`monitor`)
//! watches the store, and moves the replica between these states:
//!
//! | state | decisions come from | it ends when |
//! |---|---|---|
//! | up | the store | a call fails or is late: *down*. The store restarts, or its clock steps forward: *behind* |
//! | down | the mirror, as `on_failure` says; what is admitted joins the `backlog` | the store answers in time and has been sent the backlog (`resync`): *behind* or *up* |
//! | behind | the store, but the mirror may overrule an admission | the rest of the backlog has been sent: *up* |
//!
//! On a Cluster, each primary goes down and comes back on its own (`cluster`, `partial`). The store is down once all are.

mod backlog;
mod bans;
mod batcher;
mod blocks;
mod call;
mod clock;
mod cluster;
mod correct;
mod decide;
mod diagnosis;
mod dial;
mod discovery;
mod link;
mod long_logs;
mod monitor;
mod names;
mod nodes;
mod op;
mod operate;
mod partial;
mod probe;
mod ranking;
mod refusal_cache;
mod resync;
mod shapes;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::{ArcSwap, ArcSwapOption};
use metrics::{Counter, Gauge, Histogram};
use parking_lot::Mutex;
use redis::Value;
use tokio::sync::Notify;

pub use operate::ScanCursor;

use super::{
    Decision, Intent, Local, OnFailure, PolicyResult, Settlement, StoreError, StoreSettings, Verdict, fresh_id,
};
use crate::policy::{Charge, Policies};
use crate::zset::{Entry, Millis};
use backlog::Backlog;
use batcher::Batcher;
use blocks::BlockSync;
use call::{Days, Preamble, is_unfinished};
use clock::CLOCK_SLACK;
use cluster::{Cluster, State};
use decide::PendingDecision;
use discovery::{Discovery, Target};
use link::{BACKGROUND_TIMEOUT, Batch, Connection, Result, within};
use long_logs::LongLogs;
use names::Names;
use op::{Addition, Kind, Op, Terms, holds_slot};
use refusal_cache::Changes;

pub struct Shared {
    settings: StoreSettings,
    names: Arc<Names>,
    mirror: Arc<Local>,
    /// The breaker: without a link, no request waits for the store.
    link: ArcSwapOption<Link>,
    changes: Changes,
    backlog: Backlog,
    /// What cancels the steps that the store's clock has made.
    clock_offset: AtomicI64,
    days: ArcSwap<Days>,
    long_logs: LongLogs,
    /// Policies whose logs must now last longer.
    lengthened: Mutex<Vec<String>>,
    cached_top: Mutex<Option<operate::CachedTop>>,
    block_sync: tokio::sync::Mutex<BlockSync>,
    /// The last settings that a reload brought. Only their credentials can differ from `settings`.
    reloaded: ArcSwap<StoreSettings>,
    wake_monitor: Arc<Notify>,
    meters: Meters,
}

/// A store that is in use.
struct Link {
    target: Target,
    connection: Connection,
}

struct Meters {
    up: Gauge,
    outages: Counter,
    fallbacks: Counter,
    operations: Counter,
    call_seconds: Histogram,
}

impl Meters {
    fn new() -> Self {
        Self {
            up: metrics::gauge!("weirgate_store_up"),
            outages: metrics::counter!("weirgate_store_outages_total"),
            fallbacks: metrics::counter!("weirgate_store_fallback_decisions_total"),
            operations: metrics::counter!("weirgate_store_operations_total"),
            call_seconds: metrics::histogram!("weirgate_store_call_duration_seconds"),
        }
    }

    fn called(&self, operations: usize, took: Duration) {
        self.operations.increment(operations as u64);
        self.call_seconds.record(took);
    }
}

impl StoreSettings {
    /// Whether a client can be made of them. It does not connect.
    pub fn check(&self) -> Result<()> {
        Discovery::new(self).map(drop)
    }
}

impl Shared {
    /// Returns once the store has answered, or has had its chance to. It fails if the store can never work.
    pub(super) fn start(settings: StoreSettings, mirror: Arc<Local>) -> Result<Arc<Self>> {
        let discovery = Discovery::new(&settings)?;
        let names = Arc::new(Names::new(&settings));
        let shared = Arc::new(Self {
            block_sync: BlockSync::new(names.clone()).into(),
            names,
            backlog: Backlog::new(mirror.keyspace().max_memory()),
            reloaded: ArcSwap::from_pointee(settings.clone()),
            settings,
            mirror,
            link: ArcSwapOption::empty(),
            changes: Changes::default(),
            clock_offset: AtomicI64::new(0),
            days: ArcSwap::default(),
            long_logs: LongLogs::default(),
            lengthened: Mutex::default(),
            cached_top: Mutex::default(),
            wake_monitor: Arc::default(),
            meters: Meters::new(),
        });
        monitor::start(&shared, discovery)?;
        Ok(shared)
    }

    /// Whether decisions come from the store at present.
    pub fn is_up(&self) -> bool {
        self.link.load().is_some()
    }

    pub(super) fn lacks_entries(&self) -> bool {
        !self.is_up() || self.backlog.has_entries()
    }

    pub(super) fn resend_entries(&self) {
        self.backlog.add_entries_since(0);
        self.wake_monitor.notify_one();
    }

    pub fn settings(&self) -> &StoreSettings {
        &self.settings
    }

    /// Connects anew if the passwords or certificates in `reloaded` are new. The rest of it needs a restart.
    pub fn renew_credentials(&self, reloaded: &StoreSettings) {
        // Another server's password must not be sent to this one.
        if reloaded.url.is_same_store(&self.settings.url) {
            self.reloaded.store(Arc::new(self.settings.with_credentials_of(reloaded)));
            self.wake_monitor.notify_one();
        }
    }

    /// Makes the next request on this log ask the store, even if it was just refused.
    pub fn recheck(&self, log: &[u8]) {
        self.changes.note(log);
    }

    pub(super) fn set_policies(&self, old: &Policies, new: &Policies) {
        self.changes.note_all();
        let lengthened = new
            .all()
            .iter()
            .filter(|policy| old.named(policy.name.as_bytes()).is_some_and(|old| policy.outlasts(Some(old))));
        self.lengthened.lock().extend(lengthened.map(|policy| policy.name.clone()));
        self.wake_monitor.notify_one();
    }

    /// The verdict, if it needs no call.
    pub(super) fn decide_at_once(self: &Arc<Self>, intent: Intent, charges: &[Charge<'_>]) -> Option<Verdict> {
        if charges.is_empty() {
            return Some(self.mirror.decide(charges));
        }
        let cache_key = self.changes.cache_key(charges);
        let cached = Batcher::with(self, |batcher| batcher.refusals.get(charges, cache_key, self.now())).flatten();
        cached.or_else(|| match self.is_up() {
            true => {
                self.mirror.refuses_new_log(charges).then(|| self.uniform_verdict(Decision::NoRoom, intent, charges))
            }
            false => Some(self.decide_in_outage(intent, charges, true)),
        })
    }

    pub(super) async fn decide(self: &Arc<Self>, intent: Intent, charges: &[Charge<'_>]) -> Verdict {
        if let Some(reached) = self.reached(charges) {
            return Box::pin(self.decide_in_part(intent, charges, &reached)).await;
        }
        let cache_key = self.changes.cache_key(charges);
        let asked_at = self.now();
        let is_behind = self.backlog.has_entries();
        let Some(mut pending) =
            Batcher::with(self, |batcher| PendingDecision::ask(self, batcher, intent, charges, asked_at))
        else {
            return self.decide_in_outage(intent, charges, true);
        };
        pending.answered().await;
        let Some((verdict, companions)) = pending.verdict() else {
            return self.decide_in_outage(intent, charges, !pending.met_wrong_type());
        };
        // Until the store has all own entries, it may admit what they alone rule out.
        if !self.mirror.mirror(charges, &verdict, &companions, is_behind) {
            drop(pending);
            return self.decide_locally(charges);
        }
        if verdict.decision == Decision::Admitted && intent == Intent::Spend {
            pending.accept(&verdict);
        } else {
            drop(pending);
            Batcher::with(self, |batcher| batcher.refusals.insert(charges, cache_key, &verdict, asked_at, self.now()));
        }
        verdict
    }

    #[cold]
    fn decide_in_outage(&self, intent: Intent, charges: &[Charge<'_>], add_back: bool) -> Verdict {
        self.meters.fallbacks.increment((intent == Intent::Spend).into());
        let on_failure = self.settings.on_failure;
        let verdict = if on_failure == OnFailure::Local || charges.iter().all(|charge| charge.policy.shadow) {
            self.mirror.decide_with(intent, charges)
        } else {
            let decision = if on_failure == OnFailure::Allow { Decision::Admitted } else { Decision::Unavailable };
            let verdict = self.uniform_verdict(decision, intent, charges);
            self.mirror.mirror(charges, &verdict, &[], false);
            verdict
        };
        if add_back {
            self.backlog.add_entries_since(verdict.now);
        }
        verdict
    }

    /// A verdict that no log was read for.
    fn uniform_verdict(&self, decision: Decision, intent: Intent, charges: &[Charge<'_>]) -> Verdict {
        let clock = self.mirror.keyspace().clock();
        let now = clock.now();
        let recorded = decision == Decision::Admitted && intent == Intent::Spend;
        let results = charges.iter().map(|_| PolicyResult { recorded, ..PolicyResult::default() }).collect();
        Verdict { decision, now, wall_offset: clock.wall_offset(), id: fresh_id(now), results }
    }

    fn decide_locally(&self, charges: &[Charge<'_>]) -> Verdict {
        let verdict = self.mirror.decide(charges);
        if verdict.decision == Decision::Admitted {
            self.backlog.add_entries_since(verdict.now);
        }
        verdict
    }

    /// `excess` is the entry that the mirror added for a request that cost more than it reserved.
    pub(super) fn settle(self: &Arc<Self>, settlement: &Settlement<'_>, excess: Option<Entry>) {
        let Settlement { hold, spent, releases_slot } = *settlement;
        let terms = Terms { policy: &hold.policy, retention: hold.retention };
        if let Some(entry) = excess {
            self.correct(Op::add(&hold.log, terms, &[Addition { entry, day_total: 0 }]));
        }
        let releases_slot = releases_slot && holds_slot(&hold.policy);
        if releases_slot || spent < hold.reserved {
            self.recheck(&hold.log);
            self.correct(Op::settle(&hold.log, terms, hold.id, [hold.reserved, spent], releases_slot));
        }
    }

    /// Sends a correction, now or when the store is back.
    fn correct(self: &Arc<Self>, op: Op) {
        let mut unsent = Some(op);
        if self.is_up() {
            // A copy that is on its way could bring back what this gives back. Giving back twice changes nothing.
            let repeat = self.backlog.is_copying() && unsent.as_ref().is_some_and(|op| op.kind == Kind::GivesBack);
            Batcher::with(self, |batcher| {
                if repeat { unsent.clone() } else { unsent.take() }.map(|op| batcher.send(op))
            });
        }
        if let Some(op) = unsent {
            self.backlog.defer(op, 0);
        }
    }

    /// Opens the breaker, unless another link has taken this one's place, or a primary of a Cluster is still up.
    fn open_breaker(&self, link: &Arc<Link>, error: &StoreError) {
        if link.connection.cluster().is_some_and(Cluster::is_any_up) {
            return;
        }
        if self.link.compare_and_swap(link, None).as_ref().is_some_and(|was| Arc::ptr_eq(was, link)) {
            self.report_outage(error);
            self.wake_monitor.notify_one();
        }
    }

    fn report_outage(&self, error: &StoreError) {
        self.meters.up.set(0);
        self.meters.outages.increment(1);
        let meanwhile = match self.settings.on_failure {
            OnFailure::Local => "this replica enforces the limits alone",
            OnFailure::Allow => "every request is admitted",
            OnFailure::Deny => "every request that a policy applies to gets 503",
        };
        tracing::warn!(store = %self.settings.url, %error, "the shared store is unavailable: until it is back, {meanwhile}");
    }

    /// The store's time, as well as this replica knows it.
    fn now(&self) -> Millis {
        self.mirror.keyspace().clock().now()
    }

    fn preamble(&self, valid: RangeInclusive<Millis>) -> Preamble {
        let keyspace = self.mirror.keyspace();
        let now = self.now();
        let policies = self.mirror.policies();
        let calendar = self.mirror.calendar(&policies);
        if !self.days.load().are_for(now, calendar) {
            self.days.store(Arc::new(Days::around(now, calendar)));
        }
        Preamble {
            now: keyspace.clock().is_virtual().then_some(now),
            clock_offset: self.clock_offset.load(Relaxed),
            valid: if keyspace.clock().is_virtual() { now..=now } else { valid },
            lease: self.settings.lease,
            replica: keyspace.id() as u32,
            days: self.days.load_full(),
        }
    }

    /// For work that no request waits on.
    async fn run(&self, connection: &Connection, ops: &[Op]) -> Result<Vec<Value>> {
        let now = self.now();
        let deadline = now + BACKGROUND_TIMEOUT.as_millis() as Millis;
        let batch = self.background_batch(now.saturating_sub(CLOCK_SLACK)..=deadline + CLOCK_SLACK);
        self.run_despite_step(connection, batch, &ops.iter().collect::<Vec<_>>()).await.into_iter().collect()
    }

    fn background_batch(&self, valid: RangeInclusive<Millis>) -> Batch<'_> {
        Batch {
            names: &self.names,
            preamble: self.preamble(valid),
            deadline: tokio::time::Instant::now() + BACKGROUND_TIMEOUT,
            least_state: State::CatchingUp,
        }
    }

    /// False for a log on a primary of a Cluster that is down.
    fn can_run(&self, connection: &Connection, log: &[u8]) -> bool {
        connection.reaches(&self.names, log, State::CatchingUp)
    }

    async fn run_one<T: redis::FromRedisValue>(&self, connection: &Connection, op: Op) -> Result<T> {
        let finish = async {
            loop {
                let answer = self.run(connection, std::slice::from_ref(&op)).await?.pop().unwrap_or_default();
                if !is_unfinished(&answer) {
                    return link::read(answer);
                }
            }
        };
        within(5 * BACKGROUND_TIMEOUT, finish).await
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.wake_monitor.notify_one();
    }
}
