//! What an operator asks and does, on the shared logs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::Value;

use super::cluster::State;
use super::link::{self, BACKGROUND_TIMEOUT, Connection, Result, StoreError, within};
use super::op::{Edit, Op, Terms};
use super::resync::policy_of;
use super::{Link, Shared};
use crate::keyspace::{Companion, LOG_PREFIX, LogName};
use crate::limiter::local::BanAndOverride;
use crate::limiter::{BLOCKS_KEY, ClientStatus, LogSize, Usage};
use crate::policy::{Limits, Name, Policy, Span};
use crate::zset::{Entry, Millis};

const KEYS_PER_SCAN: usize = 250;
/// A count of all logs that took longer than this is reused, for [`SCAN_REUSE`] times as long as it took.
const QUICK_SCAN: Duration = Duration::from_millis(100);
const SCAN_REUSE: u32 = 10;

pub(super) struct CachedTop {
    query: (Option<String>, usize),
    longest: Vec<LogSize>,
    good_until: Instant,
}

/// A place in a scan of the store. The default is its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ScanCursor {
    pub primary: usize,
    pub position: u64,
}

impl Shared {
    pub(super) fn link(&self) -> Result<Arc<Link>> {
        self.link.load_full().ok_or(StoreError::Unavailable)
    }

    pub(in crate::limiter) async fn status(&self, policy: &Policy, client: &[u8], tier: u16) -> Result<ClientStatus> {
        let op = Op::status(&policy.log_name(client), policy, policy.limits_of(tier));
        read_status(self.run_one(&self.link()?.connection, op).await?, policy, tier)
    }

    pub(in crate::limiter) async fn ban(&self, log: &[u8], length: Span, reason: &str) -> Result<()> {
        self.edit(Op::set_companion(log, Companion::Ban, reason.as_bytes(), length)).await.map(drop)
    }

    pub(in crate::limiter) async fn extend_ban(&self, log: &[u8], length: Span) -> Result<()> {
        self.edit(Op::extend_ban(log, length)).await.map(drop)
    }

    pub(in crate::limiter) async fn reset(&self, log: &[u8]) -> Result<usize> {
        self.edit(Op::delete(log, &[None, Some(Companion::Ban)])).await
    }

    pub(in crate::limiter) async fn set_override(&self, log: &[u8], limits: Option<(&Limits, Span)>) -> Result<()> {
        let op = match limits {
            Some((limits, length)) => {
                Op::set_companion(log, Companion::Override, limits.to_string().as_bytes(), length)
            }
            None => Op::delete(log, &[Some(Companion::Override)]),
        };
        self.edit(op).await.map(drop)
    }

    pub(super) async fn edit(&self, op: Op) -> Result<usize> {
        let link = self.link()?;
        let log = Name::from_slice(op.first_log());
        let answer = self.run_one(&link.connection, op).await?;
        self.after_edit(&link.connection, log, Edit::Companion).await;
        Ok(answer)
    }

    /// The edit is in force whether or not this succeeds, and each replica's audit finds it in time.
    async fn after_edit(&self, connection: &Connection, log: Name, edit: Edit) {
        self.cached_top.lock().take();
        if let Err(error) = self.announce_edit(connection, &log, edit).await {
            tracing::warn!(%error, key = %log.escape_ascii(), "the edit is in force, but replicas may learn of it late");
        }
        self.recheck(&log);
    }

    /// Tells this replica at once, and the others by their next heartbeat, so that none adds back what was removed.
    async fn announce_edit(&self, connection: &Connection, log: &Name, edit: Edit) -> Result<()> {
        if let Some(policy) = policy_of(&self.mirror.policies(), log) {
            self.run(connection, &[Op::edited(log, Terms::of(policy), edit)]).await?;
        }
        let noted_at: Millis = self.run_one(connection, Op::note_edit(log)).await?;
        for stored in self.inspect(connection, std::slice::from_ref(log)).await?.into_iter().flatten() {
            self.mirror.reconcile(log, &stored, noted_at + 1, !self.backlog.has_entries());
        }
        Ok(())
    }

    /// Runs a command whose first argument is one of the limiter's keys, as the admin port names them.
    pub async fn forward(&self, name: &[&str], key: &[u8], rest: &[Vec<u8>], writes: bool) -> Result<Value> {
        let link = self.link()?;
        let stored = self.names.in_store(key);
        // Freeing a long log at once would stop the store.
        let name = if name == ["del"] { &["unlink"] } else { name };
        let command = redis::Cmd::new().arg(name).arg(&stored).arg(rest).take();
        let log = LogName::parse(key).map_or(key, |name| name.log);
        let answer = within(BACKGROUND_TIMEOUT, link.connection.send(&self.names, log, &command)).await?;
        if writes && key == BLOCKS_KEY {
            self.after_edit_of_blocks(&link.connection).await;
        }
        if let Some(LogName { log, companion, .. }) = LogName::parse(key).filter(|_| writes) {
            let is_weighted = |argument: &Vec<u8>| Entry::parse(argument).is_some_and(|entry| entry.weight() > 1);
            let edit = match companion {
                Some(_) => Edit::Companion,
                None if !name.iter().all(|name| name.starts_with('z')) => Edit::Key,
                None if rest.iter().any(is_weighted) => Edit::Weights,
                None => Edit::Entries,
            };
            self.after_edit(&link.connection, Name::from_slice(log), edit).await;
        }
        Ok(answer)
    }

    /// One step of a scan of the limiter's keys, and where the next starts, if there is one.
    pub async fn scan(&self, cursor: ScanCursor, count: usize) -> Result<(Vec<Vec<u8>>, Option<ScanCursor>)> {
        let link = self.link()?;
        self.scan_step(&link.connection, "", cursor, count.min(10 * KEYS_PER_SCAN)).await
    }

    async fn scan_step(
        &self,
        connection: &Connection,
        start: &str,
        cursor: ScanCursor,
        count: usize,
    ) -> Result<(Vec<Vec<u8>>, Option<ScanCursor>)> {
        let primaries = connection.primaries(State::Down);
        let Some(primary) = primaries.get(cursor.primary) else { return Ok((Vec::new(), None)) };
        let mut command = redis::cmd("SCAN");
        command.arg(cursor.position).arg("MATCH").arg(self.names.pattern(start)).arg("COUNT").arg(count);
        let address = primary.as_ref().map(|primary| &primary.address);
        let (position, keys): (u64, Vec<Vec<u8>>) =
            link::read(within(BACKGROUND_TIMEOUT, connection.send_to(address, &command)).await?)?;
        let next = ScanCursor { primary: cursor.primary + usize::from(position == 0), position };
        let keys = keys.iter().filter_map(|key| self.names.in_admin(key)).collect();
        Ok((keys, Some(next).filter(|next| next.primary < primaries.len())))
    }

    /// Runs an operation on every log of one policy or of all, a few at a time. A log may come up twice.
    pub(super) async fn for_each_log(
        &self,
        connection: &Connection,
        policy: Option<&Policy>,
        op_for: impl Fn(&[u8]) -> Option<Op>,
        mut answered: impl FnMut(&[u8], Value),
    ) -> Result<()> {
        let start = policy.map_or(LOG_PREFIX.into(), |policy| format!("{LOG_PREFIX}{}:", policy.name));
        let mut next = Some(ScanCursor::default());
        while let Some(cursor) = next {
            let keys;
            (keys, next) = self.scan_step(connection, &start, cursor, KEYS_PER_SCAN).await?;
            let logs = keys.iter().filter(|key| LogName::parse(key).is_some_and(|name| name.companion.is_none()));
            let ops: Vec<Op> = logs.filter_map(|log| op_for(log)).collect();
            let answers = self.run(connection, &ops).await?;
            ops.iter().zip(answers).for_each(|(op, answer)| answered(op.first_log(), answer));
        }
        Ok(())
    }

    pub(in crate::limiter) async fn top(&self, policy: Option<&Policy>, count: usize) -> Result<Vec<LogSize>> {
        let started = Instant::now();
        let query = (policy.map(|policy| policy.name.clone()), count);
        if let Some(cached) = self.cached_top.lock().as_ref().filter(|it| it.query == query && started < it.good_until)
        {
            return Ok(cached.longest.clone());
        }
        let mut longest = std::collections::BTreeSet::new();
        let rank = |log: &[u8], used| {
            if used > 0 {
                longest.insert(LogSize { used, log: Name::from_slice(log) });
            }
            if longest.len() > count {
                longest.pop_first();
            }
        };
        self.for_each_use(policy, rank).await?;
        let mut seen = ahash::AHashSet::new();
        let longest: Vec<LogSize> = longest.into_iter().rev().filter(|size| seen.insert(size.log.clone())).collect();
        let took = started.elapsed();
        let cached = || CachedTop { query, longest: longest.clone(), good_until: Instant::now() + took * SCAN_REUSE };
        *self.cached_top.lock() = (took > QUICK_SCAN).then(cached);
        Ok(longest)
    }
}

pub(super) fn read_status(answer: Value, policy: &Policy, tier: u16) -> Result<ClientStatus> {
    let (now, numbers, in_flight, banned_until, overridden_until, text): (_, Vec<u64>, _, _, _, Vec<u8>) =
        link::read(answer)?;
    let companions = BanAndOverride::new(banned_until, overridden_until, &text);
    let usages = companions.limits(policy.limits_of(tier)).as_slice().iter().zip(numbers.as_chunks().0);
    let usages = usages.map(|(&limit, &[used, frees_at])| Usage { limit, used, frees_at }).collect();
    Ok(ClientStatus { now, tier, usages, in_flight, companions })
}
