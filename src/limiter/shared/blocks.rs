//! Keeps this replica's copy of the blocks true to the store's. Requests read only the copy, so blocks cost no call and
//! hold through an outage.
//!
//! A journal beside the set says what has changed, so a change costs the same whatever the size of the set. The whole
//! set is read when the journal cannot explain it, and now and then to find what was edited in the store directly.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use redis::Value;

use super::link::{self, BACKGROUND_TIMEOUT, Connection, Result, StoreError, within};
use super::names::{Names, StoreKey};
use crate::limiter::blocks::{BLOCKS_KEY, BLOCKS_PER_STEP, Blocks, Change};
use crate::zset::Millis;

const SCRIPT: &str = include_str!("lua/blocks.lua");
/// In the journal, it stands for any member.
const EVERY_MEMBER: &[u8] = b"*";
/// Between two readings of the whole set, the rest is this many times as long as one took: if it is known to differ...
const REST_IF_DIFFERENT: u32 = 4;
/// ...and if it is not.
const REST_IF_ALIKE: u32 = 200;

pub(super) struct BlockSync {
    names: Arc<Names>,
    /// The journal's last number that the copy has. `None` before the first contact.
    version: Option<u64>,
    is_different: bool,
    last_read: Instant,
    reading_took: Duration,
    last_error: Option<StoreError>,
}

impl BlockSync {
    pub fn new(names: Arc<Names>) -> Self {
        Self {
            names,
            version: None,
            is_different: false,
            last_read: Instant::now(),
            reading_took: Duration::ZERO,
            last_error: None,
        }
    }

    /// A failure leaves the copy in force, and is no outage: limits may still be shared.
    pub async fn on_heartbeat(&mut self, connection: &Connection, blocks: &Blocks) {
        let error = self.follow(connection, blocks).await.err();
        if let Some(error) = error.as_ref().filter(|error| self.last_error.as_ref() != Some(error)) {
            tracing::warn!(%error, "cannot read the blocks in the shared store: those known here stay in force");
        }
        self.last_error = error;
    }

    /// Brings the copy up to date.
    pub async fn follow(&mut self, connection: &Connection, blocks: &Blocks) -> Result<()> {
        self.write(connection, blocks, &[]).await?;
        let count = blocks.count();
        let is_due = |rest| self.last_read.elapsed() >= self.reading_took * rest;
        let must_read = match self.is_different {
            true => count <= BLOCKS_PER_STEP || is_due(REST_IF_DIFFERENT),
            false => count > 0 && is_due(REST_IF_ALIKE),
        };
        if must_read { self.read_all(connection, blocks).await } else { Ok(()) }
    }

    /// Makes the changes in the store, and gives the copy those and everyone else's.
    pub async fn write(&mut self, connection: &Connection, blocks: &Blocks, changes: &[Change]) -> Result<()> {
        let score = |until: Option<f64>| until.map_or("-".into(), |until| until.to_string());
        let writes: Vec<_> = changes.iter().map(|(member, until)| (&**member, score(*until))).collect();
        self.exchange(connection, blocks, &writes).await
    }

    /// After a raw command, tells every replica to read the whole set.
    pub async fn announce_edit(&mut self, connection: &Connection, blocks: &Blocks) -> Result<()> {
        self.exchange(connection, blocks, &[(EVERY_MEMBER, String::new())]).await?;
        self.follow(connection, blocks).await
    }

    async fn exchange(&mut self, connection: &Connection, blocks: &Blocks, writes: &[(&[u8], String)]) -> Result<()> {
        // Blocks from the state file belong in a store that has never had any, or has lost them.
        let seen = self.version.unwrap_or_else(|| u64::from(blocks.count() > 0));
        let mut answer = self.call(connection, blocks.now(), seen, writes).await?;
        if answer == Value::Nil {
            self.add_back(connection, blocks).await?;
            let writes = [&[(EVERY_MEMBER, String::new())], writes].concat();
            answer = self.call(connection, blocks.now(), 0, &writes).await?;
        }
        let (version, count, changes): (u64, usize, Vec<Change>) = link::read(answer)?;
        let is_complete =
            changes.len() < BLOCKS_PER_STEP && changes.iter().all(|(member, _)| **member != *EVERY_MEMBER);
        blocks.apply(&changes);
        let is_first = self.version.replace(version).is_none();
        self.is_different |= !is_complete || count != blocks.count() || (is_first && count > 0);
        Ok(())
    }

    async fn call(&self, connection: &Connection, now: Millis, seen: u64, writes: &[(&[u8], String)]) -> Result<Value> {
        let mut command = redis::cmd("EVAL");
        command.arg(SCRIPT).arg(2).arg(self.names.in_store(BLOCKS_KEY)).arg(self.names.of(BLOCKS_KEY, StoreKey::Sums));
        self.send(connection, command.arg(now).arg(seen).arg(BLOCKS_PER_STEP).arg(writes).take()).await
    }

    async fn send(&self, connection: &Connection, command: redis::Cmd) -> Result<Value> {
        Ok(within(BACKGROUND_TIMEOUT, connection.send(&self.names, BLOCKS_KEY, &command)).await?.extract_error()?)
    }

    async fn add_back(&self, connection: &Connection, blocks: &Blocks) -> Result<()> {
        let (set, in_force) = blocks.read(|set, in_force| (set.clone(), in_force));
        for first in in_force.step_by(BLOCKS_PER_STEP) {
            let mut command = redis::cmd("ZADD").arg(self.names.in_store(BLOCKS_KEY)).arg("GT").take();
            set.for_each(first..first + BLOCKS_PER_STEP, |member, until| _ = command.arg(until).arg(member));
            self.send(connection, command).await?;
        }
        Ok(())
    }

    async fn read_all(&mut self, connection: &Connection, blocks: &Blocks) -> Result<()> {
        let started = Instant::now();
        let mut stored = AHashMap::<Vec<u8>, f64>::new();
        let mut cursor = Some(0);
        while let Some(position) = cursor {
            let command = redis::cmd("ZSCAN")
                .arg(self.names.in_store(BLOCKS_KEY))
                .arg(position)
                .arg("COUNT")
                .arg(BLOCKS_PER_STEP)
                .take();
            let (next, members): (u64, Vec<(Vec<u8>, f64)>) = link::read(self.send(connection, command).await?)?;
            stored.extend(members);
            cursor = Some(next).filter(|next| *next != 0);
        }
        // A store that has restarted meanwhile is given the copy, and does not replace it.
        if self.call(connection, blocks.now(), self.version.unwrap_or(0), &[]).await? == Value::Nil {
            return Ok(());
        }
        let mut changes = Vec::<Change>::new();
        let own = blocks.read(|set, _| set.clone());
        own.for_each(0..own.len(), |member, until| {
            let stored = stored.remove(member);
            changes.extend((stored != Some(until)).then(|| (member.into(), stored)));
        });
        // Or the first write would copy the whole set.
        drop(own);
        changes.extend(stored.into_iter().map(|(member, until)| (member.into(), Some(until))));
        blocks.apply(&changes);
        self.is_different = false;
        self.reading_took = started.elapsed();
        self.last_read = Instant::now();
        // Without a journal, the loss of blocks that were put in the store directly would pass for their removal.
        if self.version == Some(0) && blocks.count() > 0 {
            self.exchange(connection, blocks, &[(EVERY_MEMBER, String::new())]).await?;
        }
        Ok(())
    }
}
