//! Each thread's own batches of operations for the store. Whatever gathers while one call is out goes as the next, with no timer added.

use std::cell::RefCell;
use std::sync::{Arc, Weak};
use std::time::Duration;

use redis::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use super::call::is_unfinished;
use super::clock::CLOCK_SLACK;
use super::cluster::State;
use super::link::{Batch, Connection, Result, StoreError};
use super::op::{Kind, Op};
use super::refusal_cache::RefusalCache;
use super::shapes::ShapeCache;
use super::{Link, Shared};
use crate::zset::Millis;

/// A call gets this long even if its requests spent their time waiting for this thread.
const SHORTEST_CALL: Duration = Duration::from_millis(20);
/// The store must answer a whole batch within the timeout, so a burst goes as several.
const LARGEST_BATCH: usize = 256;
/// Servers and firewalls close idle connections, and a request should not be the one to find out.
const LONGEST_IDLE: Duration = Duration::from_secs(20);
/// An operation that needs many steps, such as counting a long log again, is given up after this long.
const LONGEST_OPERATION: Duration = Duration::from_secs(10);

/// A call that failed. If it was sent, it may have run between two times.
#[derive(Clone, Copy)]
pub(super) struct Unanswered(pub Option<(Millis, Millis)>);

pub(super) type Answer = std::result::Result<Value, Unanswered>;

struct Job {
    op: Op,
    /// Nobody waits for a correction. If it fails, it is sent again later.
    waiter: Option<oneshot::Sender<Answer>>,
    queued: Instant,
    first_queued: Instant,
}

impl Job {
    fn new(op: Op, waiter: Option<oneshot::Sender<Answer>>) -> Self {
        let queued = Instant::now();
        Self { op, waiter, queued, first_queued: queued }
    }
}

pub(super) struct Batcher {
    owner: Weak<Shared>,
    jobs: mpsc::UnboundedSender<Job>,
    pub refusals: RefusalCache,
    pub shapes: ShapeCache,
}

thread_local! {
    /// One for each limiter that this thread has used.
    static BATCHERS: RefCell<Vec<Batcher>> = const { RefCell::new(Vec::new()) };
}

impl Batcher {
    /// `None` outside a runtime.
    pub fn with<R>(shared: &Arc<Shared>, work: impl FnOnce(&mut Self) -> R) -> Option<R> {
        let run = |batchers: &RefCell<Vec<Self>>| {
            let mut batchers = batchers.try_borrow_mut().ok()?;
            let is_own = |batcher: &Self| batcher.owner.as_ptr() == Arc::as_ptr(shared) && !batcher.jobs.is_closed();
            if !batchers.iter().any(is_own) {
                batchers.retain(|batcher| batcher.owner.strong_count() > 0 && !batcher.jobs.is_closed());
                let (jobs, queue) = mpsc::unbounded_channel();
                let job_queue = JobQueue { owner: Arc::downgrade(shared), queue, jobs: Vec::new() };
                tokio::runtime::Handle::try_current().ok()?.spawn(serve(job_queue));
                batchers.push(Self {
                    owner: Arc::downgrade(shared),
                    jobs,
                    refusals: RefusalCache::new(shared.mirror.keyspace().max_memory()),
                    shapes: ShapeCache::default(),
                });
            }
            batchers.iter_mut().find(|batcher| is_own(batcher)).map(work)
        };
        BATCHERS.try_with(run).ok().flatten()
    }

    pub fn ask(&self, op: Op) -> oneshot::Receiver<Answer> {
        let (waiter, answer) = oneshot::channel();
        let _ = self.jobs.send(Job::new(op, Some(waiter)));
        answer
    }

    pub fn send(&self, op: Op) {
        let _ = self.jobs.send(Job::new(op, None));
    }
}

/// When its thread stops, the corrections that are still in it pass to the monitor.
struct JobQueue {
    owner: Weak<Shared>,
    queue: mpsc::UnboundedReceiver<Job>,
    jobs: Vec<Job>,
}

impl Drop for JobQueue {
    fn drop(&mut self) {
        let Some(shared) = self.owner.upgrade() else { return };
        let left = self.jobs.drain(..).chain(std::iter::from_fn(|| self.queue.try_recv().ok()));
        left.filter(|job| job.waiter.is_none()).for_each(|job| shared.backlog.defer(job.op, 0));
    }
}

async fn serve(mut job_queue: JobQueue) {
    let JobQueue { owner, queue, jobs } = &mut job_queue;
    let mut own = None;
    let mut is_busy = false;
    let mut was_full = false;
    while !jobs.is_empty() || queue.recv_many(jobs, LARGEST_BATCH).await > 0 {
        // The requests that have arrived meanwhile share the call, whose fixed cost is that of several decisions.
        // Looking for them takes a system call, which a quiet thread spares.
        if is_busy {
            tokio::task::yield_now().await;
            jobs.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(LARGEST_BATCH - jobs.len()));
        }
        // Waiting behind full batches says nothing against the store, so it does not count towards the timeout.
        let waiting_since = jobs.first().filter(|_| !was_full).map(|job| job.queued);
        was_full = jobs.len() == LARGEST_BATCH;
        let Some(shared) = owner.upgrade() else { return };
        let answers = send(&shared, &mut own, jobs, waiting_since).await;
        is_busy = jobs.len() + queue.len() > 1;
        let mut unfinished = Vec::new();
        for (job, answer) in jobs.drain(..).zip(answers) {
            if answer.as_ref().is_ok_and(is_unfinished) && job.first_queued.elapsed() < LONGEST_OPERATION {
                unfinished.push(Job { op: Op { is_plain: false, ..job.op }, queued: Instant::now(), ..job });
                continue;
            }
            match job.waiter {
                Some(waiter) => _ = waiter.send(answer),
                None if answer.is_err() => shared.backlog.defer(job.op, 0),
                None if job.op.kind == Kind::GivesBack => shared.recheck(job.op.first_log()),
                None => {}
            }
        }
        is_busy |= !unfinished.is_empty();
        jobs.append(&mut unfinished);
    }
}

async fn send(
    shared: &Shared,
    own: &mut Option<OwnConnection>,
    jobs: &[Job],
    waiting_since: Option<Instant>,
) -> Vec<Answer> {
    let Some(link) = shared.link.load_full() else { return vec![Err(Unanswered(None)); jobs.len()] };
    let started = Instant::now();
    let sent_at = shared.now();
    let allowed = shared.settings.timeout;
    let own = match own.take().filter(|own| own.serves(&link, started)) {
        Some(kept) => own.insert(kept),
        None => own.insert(OwnConnection::start(&link)),
    };
    let deadline =
        (waiting_since.unwrap_or(started) + allowed.duration()).max(started + SHORTEST_CALL.min(allowed.duration()));
    let latest = sent_at + allowed.millis() + CLOCK_SLACK;
    let ops: Vec<&Op> = jobs.iter().map(|job| &job.op).collect();
    let connection = own.get(started).unwrap_or(&link.connection);
    let earliest = sent_at.saturating_sub(CLOCK_SLACK);
    let preamble = shared.preamble(earliest..=latest);
    let batch = Batch { names: &shared.names, preamble, deadline, least_state: State::Up };
    let answers = shared.run_despite_step(connection, batch, &ops).await;
    shared.meters.called(ops.len(), started.elapsed());
    let unanswered = |error| {
        shared.open_breaker(&link, &error);
        Unanswered((error != StoreError::Unavailable).then_some((earliest, latest)))
    };
    answers.into_iter().map(|answer| answer.map_err(unanswered)).collect()
}

/// A connection that this thread drives, so that no call crosses threads. Until it is up, the link's serves.
struct OwnConnection {
    link: Weak<Link>,
    receiver: oneshot::Receiver<Result<Connection>>,
    ready: Option<Connection>,
    /// The last use, or else the start of the attempt: one that failed is thus repeated in time.
    since: Instant,
}

impl OwnConnection {
    fn start(link: &Arc<Link>) -> Self {
        let (done, receiver) = oneshot::channel();
        let target = link.target.clone();
        tokio::spawn(async move { done.send(target.connect().await).is_ok() });
        Self { link: Arc::downgrade(link), receiver, ready: None, since: Instant::now() }
    }

    fn serves(&self, link: &Arc<Link>, now: Instant) -> bool {
        self.link.as_ptr() == Arc::as_ptr(link) && now < self.since + LONGEST_IDLE
    }

    fn get(&mut self, now: Instant) -> Option<&Connection> {
        if self.ready.is_none() {
            self.ready = Some(self.receiver.try_recv().ok()?.ok()?);
        }
        self.since = now;
        self.ready.as_ref()
    }
}
