//! Keeping the fleet's time steady when the store's clock steps.
//!
//! Scores are the store's clock plus an offset, which the store keeps for all replicas. It is 0 until the clock steps.
//! The first replica to see a step, against its own steady clock, sets the offset that cancels it.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use redis::Value;
use tokio::time::timeout_at;

use super::Shared;
use super::link::{self, Batch, Connection, Result, StoreError};
use super::op::Op;
use crate::zset::{EntryId, Millis};

/// Clocks that are closer than this agree.
pub(super) const CLOCK_SLACK: Millis = 1000;
/// Each replica reports a time on the heartbeat after the one that read it.
const REPORT_AGE: Millis = 1500;

struct Reading {
    time: Millis,
    offset: i64,
    last_seen: Option<Millis>,
}

impl Shared {
    /// Runs the operations. A call that meets a step does nothing, so it is sent again once the step is cancelled.
    pub(super) async fn run_despite_step(
        &self,
        connection: &Connection,
        mut batch: Batch<'_>,
        ops: &[&Op],
    ) -> Vec<Result<Value>> {
        let answers = connection.run(&batch, ops).await;
        let is_late = |answer: &Result<Value>| matches!(answer, Err(StoreError::Late));
        if !answers.first().is_some_and(is_late) || !answers.iter().all(is_late) {
            return answers;
        }
        let Ok(Ok(_)) = timeout_at(batch.deadline, Box::pin(self.sync_clock(connection, 0))).await else {
            return answers;
        };
        self.wake_monitor.notify_one();
        batch.preamble = self.preamble(batch.preamble.valid);
        Box::pin(connection.run(&batch, ops)).await
    }

    /// Sets this replica's clock by the store's, and returns the time that it read, or 0. Pass that to the next call.
    pub(super) async fn sync_clock(&self, connection: &Connection, last_time: Millis) -> Result<Millis> {
        let clock = self.mirror.keyspace().clock();
        let read = Op::clock(last_time, None);
        if clock.is_virtual() || !self.can_run(connection, read.first_log()) {
            return Ok(0);
        }
        let mut asked = Instant::now();
        let asked_at = clock.now();
        let mut reading = self.read_clock(connection, read).await?;
        let expected = clock.follows_store().then(|| asked_at..=clock.now());
        if let Some(time) = reading.time_without_step(expected) {
            let offset = reading.offset + time as i64 - reading.time as i64;
            // A step that is taken back leaves only the error of measuring it.
            let offset = if offset.abs() < 100 { 0 } else { offset };
            asked = Instant::now();
            reading = self.read_clock(connection, Op::clock(time, Some(offset))).await?;
        }
        let step = self.clock_offset.swap(reading.offset, Relaxed) - reading.offset;
        if step > CLOCK_SLACK as i64 && clock.follows_store() {
            // The store has expired keys too soon.
            self.backlog.add_entries_since(0);
        }
        let before = clock.now();
        clock.follow_store(reading.time, asked.elapsed(), -reading.offset);
        if clock.now() < before {
            self.changes.note_all();
        }
        Ok(reading.time)
    }

    async fn read_clock(&self, connection: &Connection, op: Op) -> Result<Reading> {
        let mut answers = connection.run(&self.background_batch(0..=EntryId::MAX_MILLIS), &[&op]).await;
        let (time, offset, last_seen) = link::read(answers.pop().transpose()?.unwrap_or_default())?;
        Ok(Reading { time, offset, last_seen })
    }
}

impl Reading {
    /// What the time would be, if the store's clock has stepped. It was read at some moment of `expected`.
    fn time_without_step(&self, expected: Option<std::ops::RangeInclusive<Millis>>) -> Option<Millis> {
        let Some(expected) = expected else { return self.last_seen.filter(|seen| *seen > self.time + CLOCK_SLACK) };
        let agrees_with = |from: Millis, to| (from.saturating_sub(CLOCK_SLACK)..=to + CLOCK_SLACK).contains(&self.time);
        // If another replica has just seen this time, it is this one that has stood still.
        let is_confirmed =
            self.last_seen.is_some_and(|seen| seen > *expected.end() && agrees_with(seen, seen + REPORT_AGE));
        (!agrees_with(*expected.start(), *expected.end()) && !is_confirmed)
            .then(|| expected.start().midpoint(*expected.end()))
    }
}
