//! The thread that watches the store: it connects, notices restarts and failovers, keeps the mirror true to operators'
//! edits, and closes the breaker once the store has what it missed.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_util::future::{join_all, try_join_all};
use redis::{InfoDict, Value};
use smallvec::smallvec;

use super::cluster::{Cluster, Primary, State};
use super::discovery::Discovery;
use super::link::{self, BACKGROUND_TIMEOUT, Connection, Result, StoreError, within};
use super::op::Op;
use super::probe::probe;
use super::{Link, Shared};
use crate::keyspace::{LogName, ShardId, Shards};
use crate::limiter::StoreSettings;
use crate::policy::Name;
use crate::zset::Millis;

const HEARTBEAT: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(200);
/// How many of the mirror's keys are compared with the store on each heartbeat, to learn of edits made there directly.
const AUDITED: usize = 64;

struct Monitor {
    discovery: Discovery,
    /// What `discovery` was made of.
    settings: Arc<StoreSettings>,
    /// The link in use was made with earlier credentials.
    link_is_outdated: bool,
    /// Who the primaries were. `None` before the first contact, and empty if they do not say.
    primaries: Option<Vec<String>>,
    /// The time of the newest entry that came from the state file.
    newest_restored: Option<Millis>,
    edits_read_until: Millis,
    clock_read_at: Millis,
    audit: (usize, usize),
    leases_renewed: Instant,
    last_error: Option<StoreError>,
}

pub(super) fn start(shared: &Arc<Shared>, discovery: Discovery) -> Result<()> {
    let mut monitor = Monitor {
        discovery,
        settings: shared.reloaded.load_full(),
        link_is_outdated: false,
        primaries: None,
        newest_restored: shared.mirror.newest_entry(),
        edits_read_until: 0,
        clock_read_at: 0,
        audit: (0, usize::MAX),
        leases_renewed: Instant::now(),
        last_error: None,
    };
    let failed = |error: std::io::Error| StoreError::Failed(error.to_string());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
    let owner = Arc::downgrade(shared);
    let wake = shared.wake_monitor.clone();
    let (tried, first_try) = mpsc::channel();
    let keep = async move {
        let mut tried = Some(tried);
        while let Some(shared) = owner.upgrade() {
            let error = monitor.step(&shared).await.err();
            let stops_start = |tried: mpsc::Sender<_>| match &error {
                Some(error @ StoreError::Unusable(_)) => tried.send(error.clone()).is_ok(),
                _ => false,
            };
            if !tried.clone().is_some_and(stops_start) {
                monitor.report(&shared, error);
            }
            shared.follow_blocks().await;
            let pause = if shared.is_up() { HEARTBEAT } else { RETRY };
            drop((shared, tried.take()));
            let _ = tokio::time::timeout(pause, wake.notified()).await;
        }
    };
    std::thread::Builder::new().name("store".into()).spawn(move || runtime.block_on(keep)).map_err(failed)?;
    first_try.recv_timeout(BACKGROUND_TIMEOUT / 2 + shared.settings.timeout.duration()).map_or(Ok(()), Err)
}

impl Monitor {
    /// The error is that of an attempt to connect.
    async fn step(&mut self, shared: &Shared) -> Result<()> {
        if let Some(link) = shared.link.load_full() {
            if let Err(error) = self.heartbeat(shared, &link).await {
                shared.open_breaker(&link, &error);
            }
            let is_whole = link.connection.cluster().is_none_or(Cluster::are_all_up);
            shared.meters.up.set(u8::from(shared.is_up() && is_whole));
        }
        let reloaded = shared.reloaded.load_full();
        if reloaded != self.settings {
            self.discovery = Discovery::new(&reloaded)?;
            self.settings = reloaded;
            self.link_is_outdated = true;
        }
        if shared.is_up() && !self.link_is_outdated {
            return Ok(());
        }
        let is_first_try = self.primaries.is_none() && self.last_error.is_none();
        let connect = async {
            let target = self.discovery.find().await?;
            Ok(Link { connection: target.connect().await?, target })
        };
        let link = if is_first_try { shared.settings.checking_scheme(connect).await } else { connect.await }?;
        let entries = self.bring_into_use(shared, link).await?;
        self.link_is_outdated = false;
        tracing::info!(store = %shared.settings.url, entries_added_back = entries, "limits are shared through the store");
        Ok(())
    }

    fn report(&mut self, shared: &Shared, error: Option<StoreError>) {
        match error.as_ref().filter(|_| error != self.last_error) {
            Some(error) if shared.is_up() => {
                tracing::warn!(%error, "the store's new credentials do not work yet: the open connections serve on");
            }
            Some(error) if self.primaries.is_none() && self.last_error.is_none() => shared.report_outage(error),
            Some(error) => tracing::warn!(%error, "the shared store is still unavailable"),
            None => {}
        }
        self.last_error = error;
    }

    /// Tries the server, or each primary of a Cluster that is not up. Those that work are sent what they have missed,
    /// and then get requests. Returns the number of entries sent.
    async fn bring_into_use(&mut self, shared: &Shared, link: Link) -> Result<usize> {
        let link = Arc::new(link);
        let connection = &link.connection;
        let mut absent = connection.primaries(State::Down);
        absent.retain(|primary| primary.as_ref().is_none_or(|primary| !primary.is_at_least(State::Up)));
        let is_new = absent.len() == connection.primaries(State::Down).len();
        let probed = join_all(absent.iter().map(|primary| start_catching_up(shared, connection, primary.as_ref())));
        let probed = probed.await;
        let mut errors = probed.iter().filter_map(|log| log.as_ref().err());
        if let Some(error) = errors.clone().find(|error| is_new && matches!(error, StoreError::Unusable(_))) {
            return Err(error.clone());
        }
        if !probed.iter().any(Result::is_ok) {
            return Err(errors.next().cloned().unwrap_or(StoreError::Unavailable));
        }
        self.clock_read_at = shared.sync_clock(connection, self.clock_read_at).await?;
        let timed = absent.iter().zip(probed).map(async |(primary, log)| {
            // A store that answers, but too slowly, would make requests wait again and again.
            let op = Op { logs: smallvec![log?], ..Op::edits(0) };
            let answer = within(shared.settings.timeout.duration(), shared.run_one::<Value>(connection, op)).await;
            answer.inspect_err(|error| primary.iter().for_each(|primary| primary.open_breaker(error)))
        });
        let timed = join_all(timed).await;
        if timed.iter().all(Result::is_err) {
            return timed.into_iter().try_fold(0, |none, answer| answer.map(|_| none));
        }

        shared.backlog.release_held_back();
        self.read_store_state(shared, connection, None).await?;
        let entries = shared.resync(connection, false).await?;
        for (primary, answer) in absent.iter().zip(&timed) {
            match (primary, answer) {
                (Some(primary), Err(error)) if is_new => primary.report(error),
                (Some(primary), _) => _ = primary.change(State::CatchingUp, State::Up),
                (None, _) => {}
            }
        }
        // Each thread makes new connections for a new link.
        shared.link.store(Some(link.clone()));
        shared.meters.up.set(u8::from(connection.cluster().is_none_or(Cluster::are_all_up)));
        // What was admitted during the first pass.
        shared.backlog.release_held_back();
        shared.resync(connection, false).await.inspect_err(|error| shared.open_breaker(&link, error))?;
        Ok(entries)
    }

    /// Follows slots that have moved, and takes back the primaries that work again.
    async fn repair_cluster(&mut self, shared: &Shared, link: &Link) -> Result<()> {
        let Connection::Cluster(nodes) = &link.connection else { return Ok(()) };
        if nodes.cluster.needs_new_table() {
            let has_moved = within(BACKGROUND_TIMEOUT, nodes.read_slots(&nodes.addresses_at_least(State::Up))).await?;
            if has_moved {
                shared.backlog.release_held_back();
            }
        }
        let again = Link { target: link.target.clone(), connection: link.connection.clone() };
        if nodes.cluster.are_all_up() {
            shared.backlog.release_held_back();
        } else if let Ok(entries) = self.bring_into_use(shared, again).await {
            tracing::info!(entries_added_back = entries, "a primary of the Cluster is in use again");
        }
        Ok(())
    }

    async fn heartbeat(&mut self, shared: &Shared, link: &Link) -> Result<()> {
        self.repair_cluster(shared, link).await?;
        self.clock_read_at = shared.sync_clock(&link.connection, self.clock_read_at).await?;
        let audited = self.next_audited(shared);
        self.read_store_state(shared, &link.connection, Some(audited)).await?;
        let renew = self.leases_renewed.elapsed() + HEARTBEAT >= shared.settings.lease.duration() / 3;
        shared.resync(&link.connection, renew).await?;
        if renew {
            self.leases_renewed = Instant::now();
        }
        shared.lengthen_logs(&link.connection).await?;
        shared.trim_long_logs(&link.connection).await?;
        // After a failover, the old primary takes writes for seconds before it is told.
        if link.target.address().is_some()
            && let Ok(Ok(target)) = tokio::time::timeout(2 * HEARTBEAT, self.discovery.find()).await
            && target.address() != link.target.address()
        {
            return Err(StoreError::Failed("the sentinels name another primary".into()));
        }
        Ok(())
    }

    /// Reads the operators' edits, and who the store is. Nothing is `audited` on a new connection.
    async fn read_store_state(
        &mut self,
        shared: &Shared,
        connection: &Connection,
        audited: Option<Vec<Name>>,
    ) -> Result<()> {
        let read_edits = Op::edits(self.edits_read_until);
        let has_edits = shared.can_run(connection, read_edits.first_log());
        let (now, mut edits): (Millis, Vec<(Vec<u8>, f64)>) =
            if has_edits { shared.run_one(connection, read_edits).await? } else { (shared.now(), Vec::new()) };
        let all_edits = edits.len();
        edits.retain(|(log, _)| shared.can_run(connection, log));
        let is_new = audited.is_none();
        let edited = edits.iter().map(|(log, _)| Name::from_slice(log));
        let audited = audited.into_iter().flatten().filter(|log| shared.can_run(connection, log));
        let logs: Vec<Name> = edited.chain(audited).collect();
        let mut stored = shared.inspect(connection, &logs).await?;
        // Asked last: a log that a restart emptied must not pass for one that an operator did.
        self.detect_restart(shared, connection, now, is_new).await?;
        if shared.backlog.has_entries() {
            stored.truncate(edits.len());
        }
        for (index, (log, stored)) in logs.iter().zip(&stored).enumerate() {
            let edited_at = edits.get(index).map(|(_, time)| *time as Millis);
            if let Some(stored) = stored {
                let was_edited = edited_at.is_some() && !shared.backlog.has_entries();
                shared.mirror.reconcile(log, stored, edited_at.map_or(now, |time| time + 1), was_edited);
            }
        }
        logs[..edits.len()].iter().for_each(|log| shared.recheck(log));
        if has_edits && edits.len() == all_edits {
            self.edits_read_until = now;
        }
        Ok(())
    }

    /// Puts every own entry in the backlog, if the store may have lost some.
    async fn detect_restart(
        &mut self,
        shared: &Shared,
        connection: &Connection,
        now: Millis,
        is_new: bool,
    ) -> Result<()> {
        let servers = info(connection, "server").await?;
        let primaries: Vec<String> = servers.iter().filter_map(|server| server.get("run_id")).collect();
        let known = self.primaries.take();
        let has_stranger = |known: &Vec<String>| primaries.iter().any(|id| !known.contains(id));
        let has_changed = known.as_ref().is_none_or(|known| has_stranger(known) || (is_new && primaries.is_empty()));
        // One that is down may come back as it was.
        let is_any_missing = servers.len() < connection.primaries(State::Down).len();
        let missing = known.iter().flatten().filter(|id| is_any_missing && !primaries.contains(id));
        self.primaries = Some(missing.chain(&primaries).cloned().collect());
        if has_changed && known.is_some() {
            shared.backlog.add_entries_since(0);
            metrics::counter!("weirgate_store_restarts_total").increment(1);
            tracing::warn!("the shared store has restarted or failed over: adding this replica's entries back");
        }
        if has_changed {
            warn_of_eviction(connection).await;
        }
        let uptime = servers.iter().filter_map(|server| server.get::<u64>("uptime_in_seconds")).min();
        let started = uptime.map(|seconds| now.saturating_sub(seconds.saturating_mul(1000)));
        if self.newest_restored.take().zip(started).is_some_and(|(newest, started)| newest < started) {
            shared.backlog.add_entries_since(0);
        }
        Ok(())
    }

    fn next_audited(&mut self, shared: &Shared) -> Vec<Name> {
        let mut logs = Vec::new();
        let (shard, cursor) = &mut self.audit;
        let shards: Vec<ShardId> = Shards::LOGS.iter().collect();
        for _ in 0..shards.len() {
            let locked = shared.mirror.keyspace().lock(shards[*shard].into());
            *cursor = locked.scan(shards[*shard], *cursor, AUDITED - logs.len(), |record| {
                logs.extend(LogName::parse(record.name()).map(|name| Name::from_slice(name.log)));
            });
            if *cursor > 0 {
                break;
            }
            (*shard, *cursor) = ((*shard + 1) % shards.len(), usize::MAX);
        }
        logs
    }
}

/// Returns the name of an unused log on the server, or on that primary of a Cluster.
async fn start_catching_up(shared: &Shared, connection: &Connection, primary: Option<&Arc<Primary>>) -> Result<Name> {
    let probed = probe(connection, &shared.names, primary);
    let (Connection::Cluster(nodes), Some(primary)) = (connection, primary) else {
        return within(BACKGROUND_TIMEOUT, probed).await;
    };
    primary.change(State::CatchingUp, State::Down);
    nodes.disconnect(&primary.address);
    // The heartbeat of the other primaries waits meanwhile.
    let log = within((8 * shared.settings.timeout.duration()).clamp(HEARTBEAT, BACKGROUND_TIMEOUT), probed).await?;
    primary.change(State::Down, State::CatchingUp);
    Ok(log)
}

/// A section of `INFO` from each primary that is not down. Empty if the user may not ask.
async fn info(connection: &Connection, section: &str) -> Result<Vec<InfoDict>> {
    let command = redis::cmd("INFO").arg(section).take();
    let primaries = connection.primaries(State::CatchingUp);
    let answers = try_join_all(primaries.iter().map(|primary| connection.ask(primary.as_deref(), &command))).await?;
    Ok(answers.into_iter().filter_map(|answer| link::read(answer).ok()).collect())
}

async fn warn_of_eviction(connection: &Connection) {
    let servers = info(connection, "memory").await.unwrap_or_default();
    let bounded = servers.iter().filter(|server| server.get::<u64>("maxmemory") != Some(0));
    if let Some(policy) =
        bounded.filter_map(|server| server.get::<String>("maxmemory_policy")).find(|it| it != "noeviction")
    {
        tracing::warn!(
            maxmemory_policy = policy,
            "the shared store may evict logs when it is full, which refills their quota: set maxmemory-policy to noeviction"
        );
    }
}
