//! The keys of one command, script or transaction, held so that requests never wait long for them.
//!
//! Light work happens under the locks of the keys' shards, and is atomic. Work that would hold logs for more than a
//! few milliseconds *detaches*: it copies its logs, lets their shards go, and carries on with the copies. At the end a
//! copy that changed replaces its log, together with the entries that the limiter has added meanwhile.

use std::collections::HashMap;
use std::mem::take;
use std::sync::LazyLock;

use smallvec::SmallVec;

use super::limits::WORK_WHILE_HOLDING_LOGS;
use super::protocol::{Error, Result};
use crate::keyspace::{Keyspace, LOG_PREFIX, Locked, ShardId, Shards};
use crate::limiter::Local;
use crate::zset::{Millis, Score, ZSet};

/// How many entries of a log are copied in the time that one entry's work takes.
pub const COPIED_PER_ENTRY: usize = 16;

static NO_SET: LazyLock<ZSet> = LazyLock::new(ZSet::new);

/// What a key holds. An empty set is a key that does not exist.
#[derive(Clone, Default)]
pub struct Value {
    pub set: ZSet,
    pub expires_at: Option<Millis>,
}

struct Detached {
    value: Value,
    /// The set as it was copied; kept from the first write on.
    original: Option<ZSet>,
    changed: bool,
}

pub struct Db<'a> {
    limiter: &'a Local,
    keyspace: &'a Keyspace,
    locked: Locked<'a>,
    now: Millis,
    /// The `rate:` keys whose shards are held.
    held_logs: SmallVec<[&'a [u8]; 2]>,
    detached: Option<HashMap<&'a [u8], Detached>>,
    /// Entries handled while logs were held.
    work: usize,
    /// A script is atomic or fails: it may not detach.
    pub in_script: bool,
    /// The command at work, for the record of writes to logs.
    pub command: &'static str,
    log_writes: Vec<(&'static str, Box<[u8]>)>,
    /// `rate:` keys whose members were written, and whose expiry was not set afterwards.
    edited_logs: Vec<Box<[u8]>>,
    /// Sets to free once no log is held.
    garbage: Vec<ZSet>,
}

pub fn is_log_key(name: &[u8]) -> bool {
    name.starts_with(LOG_PREFIX.as_bytes())
}

/// Whether `more` bytes fit under this key. The limiter keeps logs at the limit under a flood, which is when an
/// operator most needs to write a ban, so those get a little beyond it.
pub fn has_room(keyspace: &Keyspace, name: &[u8], more: usize) -> bool {
    let max = keyspace.max_memory();
    if is_log_key(name) {
        keyspace.used_memory() + more <= max.saturating_add(max / 16)
    } else {
        keyspace.operator_memory() + more <= max / 2
    }
}

impl<'a> Db<'a> {
    /// Only these keys may be used.
    pub fn open(limiter: &'a Local, names: impl Iterator<Item = &'a [u8]>) -> Self {
        let keyspace = &**limiter.keyspace();
        let mut shards = Shards::NONE;
        let mut held_logs = SmallVec::new();
        for name in names {
            shards = shards.with(if is_log_key(name) {
                held_logs.push(name);
                keyspace.key(name).shard()
            } else {
                ShardId::OPERATOR
            });
        }
        let locked = keyspace.lock(shards);
        Self {
            limiter,
            keyspace,
            now: locked.now(),
            locked,
            held_logs,
            detached: None,
            work: 0,
            in_script: false,
            command: "",
            log_writes: Vec::new(),
            edited_logs: Vec::new(),
            garbage: Vec::new(),
        }
    }

    /// Commits and unlocks, then logs each write to a `rate:` key.
    pub fn close(self, peer: &str) {
        if !self.holds_logs() && self.detached.is_none() {
            return;
        }
        let Self { limiter, keyspace, locked, now, detached, work, log_writes, edited_logs, mut garbage, .. } = self;
        locked.hand_over();
        if let Some(detached) = detached {
            commit(keyspace, detached, now, &mut garbage);
        }
        edited_logs.iter().for_each(|name| limiter.extend_expiry(name));
        for (command, key) in log_writes {
            tracing::info!(peer, command, key = %key.escape_ascii(), "admin write");
        }
        // Pausing lets the requests that queued for the shard through, before the next command holds it again.
        if work > WORK_WHILE_HOLDING_LOGS / 8 {
            std::thread::sleep(std::time::Duration::from_micros(work.min(2 * WORK_WHILE_HOLDING_LOGS) as u64 / 4));
        }
    }

    pub fn now(&self) -> Millis {
        self.now
    }

    pub fn holds_logs(&self) -> bool {
        !self.held_logs.is_empty()
    }

    /// Call this before work on about this many entries. If that would hold logs for too long, it detaches.
    pub fn before_work(&mut self, entries: usize) -> Result {
        if !self.holds_logs() {
            return Ok(());
        }
        if self.work.saturating_add(entries) <= WORK_WHILE_HOLDING_LOGS {
            self.work += entries;
        } else if self.in_script {
            let limit = WORK_WHILE_HOLDING_LOGS;
            return Err(format!("ERR a script that holds a '{LOG_PREFIX}' key may handle {limit} entries").into());
        } else {
            self.detach();
        }
        Ok(())
    }

    /// Counts work that is already done.
    pub fn after_work(&mut self, entries: usize) {
        self.work = self.work.saturating_add(entries);
    }

    fn detach(&mut self) {
        let mut detached = HashMap::new();
        for name in take(&mut self.held_logs) {
            detached.entry(name).or_insert_with(|| Detached { value: self.copy(name), original: None, changed: false });
        }
        self.after_work(detached.values().map(|copy| copy.value.set.len() / COPIED_PER_ENTRY).sum());
        self.detached = Some(detached);
        std::mem::replace(&mut self.locked, self.keyspace.lock(Shards::NONE)).hand_over();
        self.locked = self.keyspace.lock(Shards::OPERATOR);
    }

    fn get(&self, name: &[u8]) -> (&ZSet, Option<Millis>) {
        if let Some(copy) = self.detached.as_ref().and_then(|detached| detached.get(name)) {
            return (&copy.value.set, copy.value.expires_at);
        }
        self.locked
            .get(self.keyspace.key(name))
            .map_or_else(|| (&*NO_SET, None), |record| (&record.set, record.expires_at()))
    }

    /// The key's set, which is empty if there is no such key.
    pub fn set(&self, name: &[u8]) -> &ZSet {
        self.get(name).0
    }

    pub fn exists(&self, name: &[u8]) -> bool {
        !self.set(name).is_empty()
    }

    pub fn expires_at(&self, name: &[u8]) -> Option<Millis> {
        self.get(name).1
    }

    pub fn copy(&self, name: &[u8]) -> Value {
        let (set, expires_at) = self.get(name);
        Value { set: set.clone(), expires_at }
    }

    /// Edits the key's set and its expiry. `edit` says whether it changed anything, and so does this.
    pub fn edit(&mut self, name: &[u8], edit: impl FnOnce(&mut ZSet, &mut Option<Millis>) -> bool) -> bool {
        let old_expiry = is_log_key(name).then(|| self.expires_at(name));
        let changed = if let Some(copy) = self.detached.as_mut().and_then(|detached| detached.get_mut(name)) {
            copy.original.get_or_insert_with(|| copy.value.set.clone());
            let changed = edit(&mut copy.value.set, &mut copy.value.expires_at);
            copy.value.expires_at.take_if(|_| copy.value.set.is_empty());
            copy.changed |= changed;
            changed
        } else {
            let key = self.keyspace.key(name);
            let changed = self.locked.edit(key, |record| {
                let mut expires_at = record.expires_at();
                let changed = edit(&mut record.set, &mut expires_at);
                record.set_expiry(expires_at);
                changed
            });
            if changed {
                self.locked.touch(key);
            }
            changed
        };
        if let Some(old_expiry) = old_expiry.filter(|_| changed) {
            self.log_writes.push((self.command, name.into()));
            self.edited_logs.retain(|other| **other != *name);
            if self.expires_at(name) == old_expiry {
                self.edited_logs.push(name.into());
            }
        }
        changed
    }

    /// Puts `value` under the key, and gives back what was there.
    pub fn swap(&mut self, name: &[u8], mut value: Value) -> Value {
        self.edit(name, |set, expires_at| {
            std::mem::swap(set, &mut value.set);
            std::mem::swap(expires_at, &mut value.expires_at);
            !(set.is_empty() && value.set.is_empty())
        });
        value
    }

    /// As `swap`, and says whether the key existed.
    pub fn overwrite(&mut self, name: &[u8], value: Value) -> bool {
        let old = self.swap(name, value).set;
        let existed = !old.is_empty();
        if self.holds_logs() {
            self.garbage.push(old);
        }
        existed
    }

    pub fn delete(&mut self, name: &[u8]) -> bool {
        self.overwrite(name, Value::default())
    }

    /// Fails unless a set of `bytes` may take the place of this key's.
    pub fn check_room_for(&self, name: &[u8], bytes: usize) -> Result {
        let more = (bytes + name.len()).saturating_sub(self.set(name).heap_bytes());
        let fits = bytes == 0 || (has_room(self.keyspace, name, more) && bytes as u64 <= ZSet::MAX_BYTES);
        if fits { Ok(()) } else { Err(Error::OUT_OF_MEMORY) }
    }

    /// Fails unless the key's set may gain these members.
    pub fn check_room_to_add(&self, name: &[u8], entries: &[(&[u8], f64)]) -> Result {
        let bytes = entries.iter().map(|(member, _)| member.len() + 128).sum::<usize>();
        // No write grows a set more than sixfold, so the exact size matters only when memory is tight. Always
        // working it out makes ZADD 11% slower.
        let upper_bound = (self.keyspace.used_memory() + bytes + name.len()) * 6;
        if has_room(self.keyspace, name, upper_bound) && (upper_bound as u64) < ZSet::MAX_BYTES {
            return Ok(());
        }
        self.check_room_for(name, self.set(name).heap_bytes_after_adding(entries))
    }
}

/// Replaces each log whose copy changed, and keeps the entries that the limiter added to it from `since` on.
fn commit(keyspace: &Keyspace, mut detached: HashMap<&[u8], Detached>, since: Millis, garbage: &mut Vec<ZSet>) {
    detached.retain(|_, copy| copy.changed);
    let mut locked = keyspace.lock(detached.keys().map(|name| keyspace.key(name).shard()).collect());
    let now = locked.now() as f64;
    for (name, Detached { mut value, original, .. }) in detached {
        let original = original.unwrap_or_default();
        locked.update(keyspace.key(name), |record| {
            let live = &record.set;
            let future = live.count_scores(|score| score <= now);
            let recent = live.count_scores(|score| score < since as f64)..future;
            // A request that waits for its slot is scored in the future, after all others.
            let waiting = future.max(live.len().saturating_sub(WORK_WHILE_HOLDING_LOGS))..live.len();
            for ranks in [recent, waiting] {
                live.for_each(ranks, |member, score| {
                    if let (None, Some(score)) = (original.score(member), Score::new(score)) {
                        value.expires_at = value.expires_at.max(record.expires_at());
                        value.set.insert(member, score);
                    }
                });
            }
            record.set_expiry(value.expires_at);
            garbage.push(std::mem::replace(&mut record.set, value.set));
        });
        garbage.push(original);
    }
}
