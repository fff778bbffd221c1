//! Brings the store up to date with this replica, and the mirror with the store.

use super::Shared;
use super::link::{self, Connection, Result};
use super::op::Op;
use crate::keyspace::{Companion, LogName, Record, Shards};
use crate::limiter::local::Marks;
use crate::policy::{Name, Span};
use crate::zset::Millis;

/// Entries in one operation, and the weight sent at once: other replicas' calls get their turn in between.
const STEP: usize = 1000;

/// A log in the store: the time of its oldest entry, and its ban and override.
pub(super) type Finding = Option<(Millis, Marks)>;

impl Shared {
    /// Sends the entries and corrections that the store has missed, and returns the number of entries.
    pub(super) async fn repay(&self, connection: &Connection, renew_leases: bool) -> Result<usize> {
        self.send_deferred(connection).await?;
        let since = self.debts.start_repaying();
        if since.is_none() && !(renew_leases && self.mirror.policies().all().iter().any(|it| it.tracks_flight())) {
            return Ok(0);
        }
        self.debts.set_copying(true);
        let copied = self.copy(connection, since).await;
        self.debts.set_copying(false);
        let entries = copied?;
        self.debts.repaid();
        self.send_deferred(connection).await.map(|()| entries)
    }

    /// Sends the last corrections, once the threads that served requests have stopped.
    pub async fn finish(&self) {
        if let Some(link) = self.link.load_full()
            && let Err(error) = self.send_deferred(&link.connection).await
        {
            tracing::warn!(%error, "the last corrections did not reach the shared store");
        }
    }

    async fn send_deferred(&self, connection: &Connection) -> Result<()> {
        let (mut deferred, now) = (self.debts.take_deferred(), self.now());
        let ops: Vec<Op> = deferred.iter().map(|(op, _)| op.clone()).collect();
        let sent = self.run_in_steps(connection, &ops).await;
        deferred.retain(|(_, repeat_until)| sent.is_err() || *repeat_until >= now);
        self.debts.put_back(deferred);
        sent
    }

    /// Renews the leases of own requests in flight, and adds back all that is own from `since` on.
    async fn copy(&self, connection: &Connection, since: Option<Millis>) -> Result<usize> {
        let (mut entries, mut ops) = (0, Vec::new());
        for shard in Shards::LOGS.iter() {
            self.mirror.keyspace().for_each(shard.into(), |record, _| entries += self.ops_for(record, since, &mut ops));
            if ops.iter().map(Op::weight).sum::<usize>() >= STEP {
                self.run_in_steps(connection, &std::mem::take(&mut ops)).await?;
            }
        }
        self.run_in_steps(connection, &ops).await.map(|()| entries)
    }

    fn ops_for(&self, record: &Record, since: Option<Millis>, ops: &mut Vec<Op>) -> usize {
        let Some(LogName { log, policy, companion, .. }) = LogName::parse(record.name()) else { return 0 };
        let (set, ids) = (&record.set, || record.set.ids().into_iter().flatten());
        match (companion, since) {
            (Some(Companion::Busy), _) => ops.push(Op::hold(log, ids(), since.is_some())),
            (None, Some(since)) => {
                let missing: Vec<_> = ids().skip(set.len() - set.count_after(since as i64 - 1)).collect();
                let lasts = record.expires_at().zip(missing.last()).map(|(end, id)| end.saturating_sub(id.millis()));
                let retention = Span::from_millis(lasts.unwrap_or(0));
                ops.extend(missing.chunks(STEP).map(|ids| Op::add(log, ids.iter().copied(), retention)));
                return missing.len();
            }
            (Some(companion), Some(since)) => set.for_each(0..set.len(), |member, until| {
                let length = self.mirror.policies().named(policy).and_then(|policy| policy.ban);
                let began_since = length.is_some_and(|length| until as Millis >= since + length.millis());
                if since == 0 || (companion == Companion::Ban && began_since) {
                    ops.push(Op::restore(log, companion, member, until as Millis));
                }
            }),
            (_, None) => {}
        }
        0
    }

    async fn run_in_steps(&self, connection: &Connection, mut ops: &[Op]) -> Result<()> {
        while !ops.is_empty() {
            let mut weight = 0;
            let fitting = ops.iter().take_while(|op| {
                weight += op.weight();
                weight <= STEP
            });
            let (step, rest) = ops.split_at(fitting.count().max(1));
            self.run(connection, step).await?;
            ops = rest;
        }
        Ok(())
    }

    /// Makes the logs of policies whose window has grown last that long.
    pub(super) async fn lengthen_logs(&self, connection: &Connection) -> Result<()> {
        loop {
            let Some(name) = self.lengthened.lock().first().cloned() else { return Ok(()) };
            if let Some(policy) = self.mirror.policies().named(name.as_bytes()) {
                let lengthen = |log: &[u8]| Some(Op::add(log, [], policy.retention()));
                self.for_each_log(connection, Some(policy), lengthen, |_, _| {}).await?;
            }
            self.lengthened.lock().remove(0);
        }
    }

    pub(super) async fn inspect(&self, connection: &Connection, logs: &[(Name, Millis)]) -> Result<Vec<Finding>> {
        let ops: Vec<Op> = logs.iter().map(|(log, _)| Op::inspect(log)).collect();
        let finding = |answer| {
            let (oldest, banned_until, overridden_until, text): (_, _, _, Vec<u8>) = link::read(answer).ok()?;
            Some((oldest, Marks::new(banned_until, overridden_until, &text)))
        };
        Ok(self.run(connection, &ops).await?.into_iter().map(finding).collect())
    }

    /// Each log comes with a time before which the store has seen all own entries: those that it lacks were removed.
    pub(super) fn believe(&self, logs: &[(Name, Millis)], findings: Vec<Finding>) {
        for ((log, seen_before), finding) in logs.iter().zip(findings) {
            if let Some((oldest, marks)) = finding {
                self.mirror.conform(log, oldest.min(*seen_before), &marks);
            }
        }
    }
}
