//! Commands on all keys. They hold one shard at a time, and only to copy names out of it.

use super::sample::{ScanOptions, cursor, reply_with_step};
use crate::admin::args::{Args, is_flush_mode};
use crate::admin::error::{Error, Result};
use crate::admin::glob::Glob;
use crate::admin::resp::Reply;
use crate::admin::session::Session;
use crate::admin::words::Words;
use crate::keyspace::{Keyspace, ShardId, Shards};

/// A cursor is a position in a shard above the shard's index.
const SHARD_BITS: u32 = 7;

/// Copies the names among the `count` records before `position`, and gives the positions that it covered.
fn fill(
    names: &mut Words,
    keyspace: &Keyspace,
    shard: ShardId,
    position: usize,
    count: usize,
) -> std::ops::Range<usize> {
    names.clear();
    let locked = keyspace.lock(shard.into());
    let end = position.min(locked.slots(shard));
    locked.scan(shard, end, count, |record| names.push(record.name()))..end
}

/// Writes the names that are wanted, and counts them.
pub fn write_names(
    names: impl IntoIterator<Item: AsRef<[u8]>>,
    reply: &mut Reply,
    is_wanted: impl Fn(&[u8]) -> Result<bool>,
) -> Result<usize> {
    let mut count = 0;
    for name in names {
        if is_wanted(name.as_ref())? {
            reply.bulk(name);
            count += 1;
        }
    }
    Ok(count)
}

pub fn scan(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let (cursor, options) = (cursor(args[0])?, ScanOptions::read(&args[1..], true)?);
    let (first, mut position) = match cursor {
        0 => (usize::MAX, usize::MAX),
        _ => (cursor as usize % (1 << SHARD_BITS), (cursor >> SHARD_BITS) as usize),
    };
    let (mut names, mut items) = (Words::default(), Reply::new(reply.protocol));
    let (mut budget, mut length, mut next) = (options.count, 0, 0);
    for shard in Shards::ALL.iter().filter(|shard| shard.index() <= first) {
        let covered = fill(&mut names, &session.server.keyspace, shard, position, budget);
        length += write_names(names.iter(), &mut items, |name| options.admits(name))?;
        if covered.start > 0 {
            next = (covered.start << SHARD_BITS | shard.index()) as u64;
            break;
        }
        (budget, position) = (budget - covered.len(), usize::MAX);
    }
    reply_with_step(reply, next, length, &items)
}

pub fn keys(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let (mut names, mut items, mut length) = (Words::default(), Reply::new(reply.protocol), 0);
    let pattern = Glob::new(args[0]);
    for shard in Shards::ALL.iter() {
        fill(&mut names, &session.server.keyspace, shard, usize::MAX, usize::MAX);
        length += write_names(names.iter(), &mut items, |name| pattern.matches(name))?;
        items.check_size(0)?;
    }
    reply.check_size(items.bytes().len())?;
    reply.array(length);
    reply.append(&items);
    Ok(())
}

pub fn size(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    reply.count(session.server.keyspace.totals(Shards::ALL).keys);
    Ok(())
}

pub fn random_key(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    let keyspace = &session.server.keyspace;
    let sizes: Vec<_> = Shards::ALL.iter().map(|shard| (shard, keyspace.totals(shard.into()).keys)).collect();
    let mut pick = fastrand::usize(..sizes.iter().map(|(_, size)| size).sum::<usize>().max(1));
    let chosen = sizes.iter().find(|(_, size)| pick.checked_sub(*size).map(|rest| pick = rest).is_none());
    // The chosen record may have expired. Then any live key will do.
    let others = Shards::ALL.iter().map(|shard| (shard, usize::MAX, usize::MAX));
    let mut names = Words::default();
    for (shard, position, count) in chosen.map(|(shard, _)| (*shard, pick + 1, 1)).into_iter().chain(others) {
        fill(&mut names, keyspace, shard, position, count);
        if let Some(name) = names.iter().next() {
            reply.bulk(name);
            return Ok(());
        }
    }
    reply.null();
    Ok(())
}

pub fn flush(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    if !is_flush_mode(args) {
        return Err(Error::SYNTAX);
    }
    session.server.keyspace.retain(Shards::ALL, |_, _| false);
    tracing::info!(peer = session.client.peer, command = "flushall", key = "*", "admin write");
    reply.ok();
    Ok(())
}
