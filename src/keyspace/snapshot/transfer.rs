//! Copying a keyspace that is in use to another process: first every key, then those that have changed since.
//!
//! A batch is `keyspace_id:u64 record* END`, with the state file's records. A key that has gone is an empty record.
//! Unlike the file it has the requests in flight, and times stay as they are, since both processes keep one clock.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::format::{self, BUFFER_BYTES, END, ReadError};
use crate::keyspace::shard::Shard;
use crate::keyspace::{Keyspace, Record, ShardId, Shards};
use crate::zset::ZSet;

/// While it lasts, the keyspace notes which keys change.
pub struct Export<'k>(&'k Keyspace);

/// Every shard, locked: nothing is decided or edited while it lasts.
pub struct LockedExport<'k> {
    keyspace: &'k Keyspace,
    shards: Vec<MutexGuard<'k, Shard>>,
}

/// A key's name, and its record unless it has gone.
type Change = (Vec<u8>, Option<Record>);

impl<'k> Export<'k> {
    pub fn start(keyspace: &'k Keyspace) -> Self {
        let export = Self(keyspace);
        Shards::ALL.iter().for_each(|id| export.shard(id).changed_names = Some(Default::default()));
        export
    }

    pub fn write_all(&self, out: impl Write) -> io::Result<()> {
        write_batch(self.0, out, |out| {
            let mut records = self.0.copies(Shards::ALL, |_| true);
            records.try_for_each(|record| format::put_record(out, record.name(), record.expires_at(), &record.set))
        })
    }

    pub fn write_changes(&self, out: impl Write) -> io::Result<()> {
        write_changes(self.0, out, Shards::ALL.iter().flat_map(|id| take_changes(self.0, &mut self.shard(id))))
    }

    pub fn lock(&self) -> LockedExport<'_> {
        LockedExport { keyspace: self.0, shards: Shards::ALL.iter().map(|id| self.shard(id)).collect() }
    }

    fn shard(&self, id: ShardId) -> MutexGuard<'k, Shard> {
        self.0.shards[id.index()].0.lock()
    }
}

impl Drop for Export<'_> {
    fn drop(&mut self) {
        Shards::ALL.iter().for_each(|id| self.shard(id).changed_names = None);
    }
}

impl LockedExport<'_> {
    pub fn write_changes(&mut self, out: impl Write) -> io::Result<()> {
        write_changes(self.keyspace, out, self.shards.iter_mut().flat_map(|shard| take_changes(self.keyspace, shard)))
    }
}

fn take_changes(keyspace: &Keyspace, shard: &mut Shard) -> Vec<Change> {
    let names = shard.changed_names.replace(Default::default()).unwrap_or_default();
    let with_record = |name: Vec<u8>| {
        let record = shard.position(keyspace.key(&name)).map(|position| shard.record(position).clone());
        (name, record)
    };
    names.into_iter().map(with_record).collect()
}

fn write_changes(keyspace: &Keyspace, out: impl Write, mut changes: impl Iterator<Item = Change>) -> io::Result<()> {
    write_batch(keyspace, out, |out| {
        changes.try_for_each(|(name, record)| match record {
            Some(record) => format::put_record(out, &name, record.expires_at(), &record.set),
            None => format::put_record(out, &name, None, &ZSet::new()),
        })
    })
}

fn write_batch<W: Write>(
    keyspace: &Keyspace,
    out: W,
    write_records: impl FnOnce(&mut BufWriter<W>) -> io::Result<()>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(BUFFER_BYTES, out);
    let written = (|| {
        out.write_all(&keyspace.id().to_le_bytes())?;
        write_records(&mut out)?;
        out.write_all(&[END])?;
        out.flush()
    })();
    // Dropping it whole would try a failed write again, and wait as long again.
    drop(out.into_parts());
    written
}

/// Applies one batch, and names each key after writing it. It reads ahead, so nothing may follow the batch yet.
pub fn import(keyspace: &Keyspace, input: impl Read, on_key: impl FnMut(&[u8])) -> io::Result<()> {
    let mut input = BufReader::with_capacity(BUFFER_BYTES, input);
    keyspace.id.store(u64::from_le_bytes(format::take(&mut input)?), Relaxed);
    format::read_records(keyspace, &mut input, 0, on_key).map_err(|error| match error {
        ReadError::Io(error) => error,
        other => io::Error::other(format!("cannot read the state: {other}")),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::keyspace::Clock;
    use crate::zset::{Entry, EntryId, Score};

    fn contents(keyspace: &Keyspace) -> BTreeMap<Vec<u8>, impl PartialEq + std::fmt::Debug> {
        let content = |record: Record| {
            let mut members = Vec::new();
            record.set.for_each(0..record.set.len(), |member, score| members.push((member.to_vec(), score)));
            (record.name().to_vec(), (record.expires_at(), members))
        };
        keyspace.copies(Shards::ALL, |_| true).map(content).collect()
    }

    fn edit_at_random(keyspace: &Keyspace, random: &mut fastrand::Rng) {
        for _ in 0..100 {
            let name = ["rate:a:#", "rate:a:#:busy", "rate:a:#:ban", "set#"][random.usize(..4)];
            let name = name.replace('#', &random.u8(..20).to_string());
            let key = keyspace.key(name.as_bytes());
            let mut locked = keyspace.lock(key.shard().into());
            let entry = Entry::new(EntryId::new(random.u64(1..99), random.u128(..999)), random.u64(1..3));
            match random.u8(..6) {
                0 => _ = locked.remove(key),
                1 => locked.update(key, |record| record.set.insert(b"member", Score::or_zero(random.f64()))),
                2 => locked.update(key, |record| record.set_expiry(Some(random.u64(2000..3000)))),
                _ => locked.update(key, |record| record.set.record(entry)),
            }
        }
    }

    #[test]
    fn the_copy_ends_equal_whatever_is_edited_between_batches() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let [old, new] = [(); 2].map(|()| Keyspace::new(Clock::virtual_at(1000), 1 << 30));
            edit_at_random(&old, &mut random);
            let export = Export::start(&old);
            let mut batches = [const { Vec::new() }; 3];
            export.write_all(&mut batches[0]).unwrap();
            edit_at_random(&old, &mut random);
            export.write_changes(&mut batches[1]).unwrap();
            edit_at_random(&old, &mut random);
            export.lock().write_changes(&mut batches[2]).unwrap();
            batches.iter().for_each(|batch| import(&new, batch.as_slice(), |_| {}).unwrap());
            assert_eq!(contents(&new), contents(&old), "seed {seed}");
            assert_eq!(new.id(), old.id());
        }
    }
}
