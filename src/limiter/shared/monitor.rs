//! The thread that watches the store: it connects, notices restarts and failovers, keeps the mirror true to operators'
//! edits, and closes the breaker once the store has what it missed.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use redis::{InfoDict, Value};

use super::discovery::Discovery;
use super::link::{self, BACKGROUND_TIMEOUT, Connection, Result, StoreError, within};
use super::op::Op;
use super::{Link, Shared};
use crate::keyspace::{LogName, ShardId, Shards};
use crate::policy::Name;
use crate::zset::Millis;

const HEARTBEAT: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(200);
/// How many of the mirror's keys are compared with the store on each heartbeat, to learn of edits made there directly.
const AUDITED: usize = 64;

struct Monitor {
    discovery: Discovery,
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

pub(super) fn start(shared: &Arc<Shared>, discovery: Discovery) -> std::io::Result<()> {
    let mut monitor = Monitor {
        discovery,
        primaries: None,
        newest_restored: shared.mirror.newest_entry(),
        edits_read_until: 0,
        clock_read_at: 0,
        audit: (0, usize::MAX),
        leases_renewed: Instant::now(),
        last_error: None,
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let owner = Arc::downgrade(shared);
    let wake = shared.wake_monitor.clone();
    let (tried, first_try) = mpsc::channel::<()>();
    let keep = async move {
        let mut tried = Some(tried);
        while let Some(shared) = owner.upgrade() {
            monitor.step(&shared).await;
            shared.follow_blocks().await;
            let pause = if shared.is_up() { HEARTBEAT } else { RETRY };
            drop((shared, tried.take()));
            let _ = tokio::time::timeout(pause, wake.notified()).await;
        }
    };
    std::thread::Builder::new().name("store".into()).spawn(move || runtime.block_on(keep))?;
    let _ = first_try.recv_timeout(BACKGROUND_TIMEOUT / 2 + shared.settings.timeout.duration());
    Ok(())
}

impl Monitor {
    async fn step(&mut self, shared: &Shared) {
        if let Some(link) = shared.link.load_full() {
            if let Err(error) = self.heartbeat(shared, &link).await {
                shared.open_breaker(&link, &error);
            }
            return;
        }
        let is_first = self.primaries.is_none() && self.last_error.is_none();
        let error = self.reconnect(shared).await.err();
        match &error {
            Some(error) if is_first => shared.report_outage(error),
            Some(error) if self.last_error.as_ref() != Some(error) => {
                tracing::warn!(%error, "the shared store is still unavailable");
            }
            _ => {}
        }
        self.last_error = error;
    }

    async fn reconnect(&mut self, shared: &Shared) -> Result<()> {
        let target = self.discovery.find().await?;
        let link = Arc::new(Link { connection: target.connect().await?, target });
        let connection = &link.connection;
        self.read_store_state(shared, connection, None).await?;
        // A store that answers, but too slowly, would make requests wait again and again.
        let probe = shared.run_one::<Value>(connection, Op::edits(self.edits_read_until));
        within(shared.settings.timeout.duration(), probe).await?;
        let entries = shared.resync(connection, false).await?;
        shared.link.store(Some(link.clone()));
        shared.meters.up.set(1);
        tracing::info!(store = %shared.settings.url, entries_added_back = entries, "limits are shared through the store");
        // What was admitted during the first pass.
        shared.resync(connection, false).await.map(drop).inspect_err(|error| shared.open_breaker(&link, error))
    }

    async fn heartbeat(&mut self, shared: &Shared, link: &Link) -> Result<()> {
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

    /// Reads the store's time, its operators' edits and who it is. Nothing is `audited` on a new connection.
    async fn read_store_state(
        &mut self,
        shared: &Shared,
        connection: &Connection,
        audited: Option<Vec<Name>>,
    ) -> Result<()> {
        self.clock_read_at = shared.sync_clock(connection, self.clock_read_at).await?;
        let (now, edits): (Millis, Vec<(Vec<u8>, f64)>) =
            shared.run_one(connection, Op::edits(self.edits_read_until)).await?;
        let is_new = audited.is_none();
        let edited = edits.iter().map(|(log, _)| Name::from_slice(log));
        let logs: Vec<Name> = edited.chain(audited.into_iter().flatten()).collect();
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
        self.edits_read_until = now;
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
        let known = self.primaries.replace(primaries.clone());
        let has_changed = known.as_ref().is_none_or(|known| *known != primaries || (is_new && primaries.is_empty()));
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

/// A section of `INFO` from each primary. Empty if the user may not ask.
async fn info(connection: &Connection, section: &str) -> Result<Vec<InfoDict>> {
    let answers = within(BACKGROUND_TIMEOUT, connection.ask_primaries(redis::cmd("INFO").arg(section).take())).await?;
    Ok(answers.into_iter().filter_map(|(_, answer)| link::read(answer).ok()).collect())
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
