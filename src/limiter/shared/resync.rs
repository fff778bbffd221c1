//! Brings the store up to date with this replica, and the mirror with the store.

use super::Shared;
use super::cluster::Cluster;
use super::link::{self, Connection, Result};
use super::op::{Addition, Edit, Op, Terms, holds_slot};
use crate::keyspace::{Companion, LogName, Record, Shards};
use crate::limiter::local::{BanAndOverride, StoredLog};
use crate::policy::{Calendar, Name, Period, Policies, Policy};
use crate::zset::Millis;

/// The work sent at once: other replicas' calls get their turn in between.
const STEP: usize = 1000;
const ENTRIES_PER_OP: usize = 300;

impl Shared {
    /// Sends the entries and corrections that the store has missed, and returns the number of entries.
    pub(super) async fn resync(&self, connection: &Connection, renew_leases: bool) -> Result<usize> {
        self.send_deferred(connection).await?;
        let since = self.backlog.start_resync();
        if since.is_none() && !(renew_leases && self.mirror.policies().all().iter().any(|policy| holds_slot(policy))) {
            return Ok(0);
        }
        self.backlog.set_copying(true);
        let copied = self.copy(connection, since).await;
        self.backlog.set_copying(false);
        let entries = copied?;
        self.backlog.finish_resync();
        self.send_deferred(connection).await.map(|()| entries)
    }

    /// Sends the last corrections, once the threads that served requests have stopped.
    pub async fn finish(&self) {
        if let Some(link) = self.link.load_full()
            && let Err(error) = self.resync(&link.connection, false).await
        {
            tracing::warn!(%error, "the last corrections did not reach the shared store");
        }
    }

    async fn send_deferred(&self, connection: &Connection) -> Result<()> {
        let mut deferred = self.backlog.take_deferred();
        let now = self.now();
        let are_due: Vec<bool> = deferred.iter().map(|(op, _)| self.can_run(connection, op.first_log())).collect();
        let due = deferred.iter().zip(&are_due).filter(|(_, is_due)| **is_due).map(|((op, _), _)| op.clone());
        let sent = self.run_in_steps(connection, due.collect()).await;
        let mut were_sent = are_due.into_iter().map(|is_due| is_due && sent.is_ok());
        deferred.retain(|(_, repeat_until)| were_sent.next() != Some(true) || *repeat_until >= now);
        self.backlog.put_back(deferred);
        sent
    }

    /// Renews the leases of own requests in flight, and adds back all that is own from `since` on.
    async fn copy(&self, connection: &Connection, since: Option<Millis>) -> Result<usize> {
        let policies = self.mirror.policies();
        let is_wanted =
            |record: &Record| since.is_some() || record.name().ends_with(Companion::Busy.suffix().as_bytes());
        let mut entries = 0;
        let mut ops = Vec::new();
        for record in self.mirror.keyspace().copies(Shards::LOGS, is_wanted) {
            let Some(LogName { log, policy, companion, .. }) = LogName::parse(record.name()) else { continue };
            let Some(policy) = policies.named(policy) else { continue };
            if !self.can_run(connection, log) {
                since.iter().for_each(|&since| self.backlog.hold_back_entries_since(since));
                continue;
            }
            let Some(companion) = companion else {
                let terms = Terms { policy, retention: self.mirror.retention(policy, log) };
                let mut missing = additions(&record, terms, since.unwrap_or(0), self.mirror.calendar(&policies));
                while let part @ [_, ..] = &missing.by_ref().take(ENTRIES_PER_OP).collect::<Vec<_>>()[..] {
                    entries += part.len();
                    self.enqueue(connection, &mut ops, Op::add(log, terms, part)).await?;
                }
                continue;
            };
            for op in companion_ops(&record, log, companion, policy, since) {
                self.enqueue(connection, &mut ops, op).await?;
            }
        }
        self.run(connection, &ops).await.map(|_| entries)
    }

    /// Adds to `ops`, and sends them once they are a step's worth.
    async fn enqueue(&self, connection: &Connection, ops: &mut Vec<Op>, op: Op) -> Result<()> {
        ops.push(op);
        if ops.iter().map(Op::work).sum::<usize>() >= STEP / 2 {
            self.run(connection, &std::mem::take(ops)).await?;
        }
        Ok(())
    }

    async fn run_in_steps(&self, connection: &Connection, all: Vec<Op>) -> Result<()> {
        let mut ops = Vec::new();
        for op in all {
            self.enqueue(connection, &mut ops, op).await?;
        }
        self.run(connection, &ops).await.map(drop)
    }

    /// Makes the logs of policies whose window has grown last that long.
    pub(super) async fn lengthen_logs(&self, connection: &Connection) -> Result<()> {
        while connection.cluster().is_none_or(Cluster::are_all_up) {
            let Some(name) = self.lengthened.lock().first().cloned() else { return Ok(()) };
            if let Some(policy) = self.mirror.policies().named(name.as_bytes()) {
                let lengthen = |log: &[u8]| Some(Op::edited(log, Terms::of(policy), Edit::Companion));
                self.for_each_log(connection, Some(policy), lengthen, |_, _| {}).await?;
            }
            self.lengthened.lock().remove(0);
        }
        Ok(())
    }

    /// `None` for a log whose policy is unknown, or that is not a sorted set.
    pub(super) async fn inspect(&self, connection: &Connection, logs: &[Name]) -> Result<Vec<Option<StoredLog>>> {
        let policies = self.mirror.policies();
        let op_for = |log: &Name| Some(Op::inspect(log, Terms::of(policy_of(&policies, log)?)));
        let ops: Vec<Op> = logs.iter().filter_map(op_for).collect();
        let mut answers = self.run(connection, &ops).await?.into_iter();
        let stored = |log: &Name| {
            policy_of(&policies, log)?;
            let (oldest, own_weight_today, banned_until, overridden_until, text): (_, _, _, _, Vec<u8>) =
                link::read(answers.next()?).ok()?;
            Some(StoredLog {
                oldest,
                own_weight_today,
                companions: BanAndOverride::new(banned_until, overridden_until, &text),
            })
        };
        Ok(logs.iter().map(stored).collect())
    }
}

pub(super) fn policy_of<'p>(policies: &'p Policies, log: &[u8]) -> Option<&'p Policy> {
    Some(policies.named(LogName::parse(log)?.policy)?)
}

/// The log's entries from `since` on.
fn additions(log: &Record, terms: Terms<'_>, since: Millis, calendar: Calendar<'_>) -> impl Iterator<Item = Addition> {
    let has_calendar = terms.retention.has_calendar();
    // A day's total counts from its start.
    let from = if has_calendar { calendar.period_at(Period::Day, since).start } else { since };
    let mut day_end = 0;
    let mut day_total = 0;
    let entries = log.set.log_entries(log.set.count_through(from as i64 - 1)..log.set.len()).into_iter().flatten();
    let with_total = move |entry: crate::zset::Entry| {
        if has_calendar && entry.id().millis() >= day_end {
            day_end = calendar.period_at(Period::Day, entry.id().millis()).end;
            day_total = 0;
        }
        day_total = if has_calendar { entry.weight().saturating_add(day_total) } else { 0 };
        Addition { entry, day_total }
    };
    entries.map(with_total).filter(move |addition| addition.entry.id().millis() >= since)
}

fn companion_ops(record: &Record, log: &[u8], companion: Companion, policy: &Policy, since: Option<Millis>) -> Vec<Op> {
    let set = &record.set;
    let mut ops = Vec::new();
    match (companion, since) {
        (Companion::Busy, _) if holds_slot(policy) => {
            let ids: Vec<_> = set.log_entries(0..set.len()).into_iter().flatten().map(|entry| entry.id()).collect();
            ops.extend(ids.chunks(ENTRIES_PER_OP).map(|ids| Op::hold(log, ids.iter().copied(), since.is_some())));
        }
        (Companion::Ban | Companion::Override, Some(since)) => set.for_each(0..set.len(), |member, ends| {
            let began_since = policy.ban.is_some_and(|length| ends as Millis >= since + length.millis());
            if since == 0 || (companion == Companion::Ban && began_since) {
                ops.push(Op::restore_companion(log, companion, member, ends as Millis));
            }
        }),
        _ => {}
    }
    ops
}
