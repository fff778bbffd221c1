//! The limiter on Redis or Valkey, which many replicas share.
//!
//! `rule.lua` decides. Each thread sends it whatever requests are waiting (`lane`), unless it remembers their refusal
//! (`memory`). The replica's own keyspace mirrors what it admitted: it enforces the limits on that while the store is
//! away, and one thread (`keeper`) watches the store and gives it back what it missed (`debts`, `repay`).

mod debts;
mod decide;
mod finder;
mod keeper;
mod lane;
mod link;
mod memory;
mod names;
mod op;
mod operate;
mod repay;
mod settings;
mod url;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use metrics::{Counter, Gauge, Histogram};
use parking_lot::Mutex;
use redis::Value;
use tokio::sync::Notify;

pub use link::StoreError;
pub use operate::ScanCursor;
pub use settings::{OnFailure, StoreSettings};
pub use url::{Login, StoreUrl, Topology};

use super::{Decision, Local, Settlement, Standing, Verdict, fresh_id};
use crate::policy::{Charge, Policies};
use crate::zset::{EntryId, Millis};
use debts::Debts;
use decide::Question;
use finder::{Finder, Target};
use lane::Lane;
use link::{Connection, PATIENCE, Result, within};
use memory::Changes;
use names::Names;
use op::{Op, Preamble};

pub struct Shared {
    settings: StoreSettings,
    names: Names,
    mirror: Arc<Local>,
    /// The breaker: without a link, no request waits for the store.
    link: ArcSwapOption<Link>,
    changes: Changes,
    debts: Debts,
    /// Policies whose logs must now last longer.
    lengthened: Mutex<Vec<String>>,
    last_census: Mutex<Option<operate::Census>>,
    wake_keeper: Arc<Notify>,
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
    alone: Counter,
    operations: Counter,
    call_seconds: Histogram,
}

impl Meters {
    fn new() -> Self {
        Self {
            up: metrics::gauge!("weirgate_store_up"),
            outages: metrics::counter!("weirgate_store_outages_total"),
            alone: metrics::counter!("weirgate_store_fallback_decisions_total"),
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
        Finder::new(self).map(drop)
    }
}

impl Shared {
    /// Returns once the store has answered, or has had its chance to.
    pub(super) fn start(settings: StoreSettings, mirror: Arc<Local>) -> Result<Arc<Self>> {
        let finder = Finder::new(&settings)?;
        let shared = Arc::new(Self {
            names: Names::new(&settings),
            settings,
            mirror,
            link: ArcSwapOption::empty(),
            changes: Changes::default(),
            debts: Debts::default(),
            lengthened: Mutex::default(),
            last_census: Mutex::default(),
            wake_keeper: Arc::default(),
            meters: Meters::new(),
        });
        keeper::start(&shared, finder).map_err(|error| StoreError::Failed(error.to_string()))?;
        Ok(shared)
    }

    /// Whether decisions come from the store at present.
    pub fn is_up(&self) -> bool {
        self.link.load().is_some()
    }

    pub fn settings(&self) -> &StoreSettings {
        &self.settings
    }

    /// Makes the next request on this log ask the store, even if it was just refused.
    pub fn recheck(&self, log: &[u8]) {
        self.changes.note(log);
    }

    pub(super) fn adopt(&self, old: &Policies, new: &Policies) {
        self.changes.note_all();
        let lengthened = new
            .all()
            .iter()
            .filter(|policy| old.named(policy.name.as_bytes()).is_some_and(|old| old.retention() < policy.retention()));
        self.lengthened.lock().extend(lengthened.map(|policy| policy.name.clone()));
        self.wake_keeper.notify_one();
    }

    /// The verdict, if it needs no call.
    #[inline]
    pub(super) fn decide_at_once(self: &Arc<Self>, charges: &[Charge<'_>]) -> Option<Verdict> {
        if charges.is_empty() {
            return Some(self.mirror.decide(charges));
        }
        let (stamp, now) = (self.changes.stamp(charges), self.now());
        let recalled = Lane::with(self, |lane| lane.refusals.recall(charges, stamp, now)).flatten();
        recalled.or_else(|| (!self.is_up()).then(|| self.decide_alone(charges, true)))
    }

    pub(super) async fn decide(self: &Arc<Self>, charges: &[Charge<'_>]) -> Verdict {
        let (stamp, asked_at, owes) = (self.changes.stamp(charges), self.now(), self.debts.owes_entries());
        let Some(mut question) = Lane::with(self, |lane| Question::ask(self, lane, charges, asked_at)) else {
            return self.decide_alone(charges, true);
        };
        question.answered().await;
        let Some((verdict, marks)) = question.verdict() else {
            return self.decide_alone(charges, !question.met_wrong_type());
        };
        // Until the store has all own entries, it may admit what they alone rule out.
        if !self.mirror.mirror(charges, &verdict, &marks, owes) {
            drop(question);
            return self.decide_locally(charges);
        }
        if verdict.decision == Decision::Admitted {
            question.accept(&verdict);
        } else {
            drop(question);
            Lane::with(self, |lane| lane.refusals.keep(charges, stamp, &verdict, asked_at, self.now()));
        }
        verdict
    }

    #[cold]
    fn decide_alone(&self, charges: &[Charge<'_>], add_back: bool) -> Verdict {
        self.meters.alone.increment(1);
        let on_failure = self.settings.on_failure;
        let verdict = if on_failure == OnFailure::Local || charges.iter().all(|charge| charge.policy.shadow) {
            self.mirror.decide(charges)
        } else {
            let (now, recorded) = (self.now(), on_failure == OnFailure::Allow);
            let verdict = Verdict {
                decision: if recorded { Decision::Admitted } else { Decision::Unavailable },
                now,
                id: fresh_id(now, charges.iter().map(|charge| charge.cost).max().unwrap_or(1)),
                standings: charges.iter().map(|_| Standing { recorded, ..Standing::default() }).collect(),
            };
            self.mirror.mirror(charges, &verdict, &[], false);
            verdict
        };
        if add_back {
            self.debts.owe_since(verdict.now);
        }
        verdict
    }

    fn decide_locally(&self, charges: &[Charge<'_>]) -> Verdict {
        let verdict = self.mirror.decide(charges);
        if verdict.decision == Decision::Admitted {
            self.debts.owe_since(verdict.now);
        }
        verdict
    }

    /// `extra` is the first of the entries that the mirror added for a request that cost more than it reserved.
    pub(super) fn settle(self: &Arc<Self>, settlement: &Settlement<'_>, extra: Option<EntryId>) {
        let Settlement { hold, spent, lands } = *settlement;
        if let Some(first) = extra {
            let ids = (0..spent - hold.reserved).map(|step| first.plus(step));
            self.correct(Op::add(&hold.log, ids, hold.retention));
        }
        if lands || spent < hold.reserved {
            self.recheck(&hold.log);
            self.correct(Op::remove(&hold.log, hold.id, spent..hold.reserved, hold.retention, lands).lifting());
        }
    }

    /// Sends a correction, now or when the store is back. Making one twice changes nothing.
    fn correct(self: &Arc<Self>, op: Op) {
        let mut unsent = Some(op);
        if self.is_up() {
            let repeat = self.debts.is_copying();
            Lane::with(self, |lane| if repeat { unsent.clone() } else { unsent.take() }.map(|op| lane.tell(op)));
        }
        if let Some(op) = unsent {
            self.debts.defer(op, 0);
        }
    }

    /// Opens the breaker, unless another link has taken this one's place.
    fn lose(&self, link: &Arc<Link>, error: &StoreError) {
        if self.link.compare_and_swap(link, None).as_ref().is_some_and(|was| Arc::ptr_eq(was, link)) {
            self.report_outage(error);
            self.wake_keeper.notify_one();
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
    #[inline]
    fn now(&self) -> Millis {
        self.mirror.keyspace().clock().now()
    }

    fn preamble(&self, deadline: Millis) -> Preamble {
        let clock = self.mirror.keyspace().clock();
        Preamble { now: clock.is_virtual().then(|| clock.now()), deadline, lease: self.settings.lease }
    }

    /// For work that no request waits on.
    async fn run(&self, connection: &Connection, ops: &[Op]) -> Result<Vec<Value>> {
        let (preamble, ops) = (self.preamble(EntryId::MAX_MILLIS), ops.iter().collect::<Vec<_>>());
        within(PATIENCE, connection.run(&self.names, preamble, &ops)).await
    }

    async fn run_one<T: redis::FromRedisValue>(&self, connection: &Connection, op: Op) -> Result<T> {
        link::read(self.run(connection, &[op]).await?.pop().unwrap_or_default())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.wake_keeper.notify_one();
    }
}
