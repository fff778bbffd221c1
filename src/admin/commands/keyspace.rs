//! Commands that list keys. They lock one shard at a time, and only to copy names out of it.

use std::ops::Range;

use super::sample::{ScanOptions, begin_step, cursor};
use crate::admin::protocol::{Args, Glob, Result};
use crate::admin::state::Run::OnSession;
use crate::admin::state::{Command, Flags, Keys, SessionCall, row};
use crate::keyspace::{Keyspace, ShardId, Shards};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("scan", -2, Keys::None, Flags::READ,
        ["cursor [MATCH pattern] [COUNT count] [TYPE type]", "Lists keys, a step at a time."],
        OnSession(scan)),
    row("keys", 2, Keys::None, Flags::READ, ["pattern", "Lists the keys that fit a pattern."], OnSession(keys)),
    row("randomkey", 1, Keys::None, Flags::READ, ["", "Picks a key at random."], OnSession(random_key)),
];

/// A cursor's low bits are a shard's index, and the rest a position in that shard.
const SHARD_BITS: u32 = 7;
/// A position at or beyond the end of any shard.
const END: usize = usize::MAX;

/// The names among the `count` records before `position`, and the positions that those records cover.
fn names_before(keyspace: &Keyspace, shard: ShardId, position: usize, count: usize) -> (Vec<Vec<u8>>, Range<usize>) {
    let locked = keyspace.lock(shard.into());
    let end = position.min(locked.slots(shard));
    let mut names = Vec::new();
    let start = locked.scan(shard, end, count, |record| names.push(record.name().to_vec()));
    (names, start..end)
}

fn scan(call: &mut SessionCall, args: Args) -> Result {
    let cursor = cursor(args[0])? as usize;
    let options = ScanOptions::read(&args[1..], true)?;
    let first_shard = if cursor == 0 { usize::MAX } else { cursor % (1 << SHARD_BITS) };
    let mut position = if cursor == 0 { END } else { cursor >> SHARD_BITS };
    let mut next = 0;
    let mut left = options.count;
    let mut found = Vec::new();
    for shard in Shards::ALL.iter().filter(|shard| shard.index() <= first_shard) {
        let (names, covered) = names_before(&call.session.server.keyspace, shard, position, left);
        found.extend(options.filter(names)?);
        if covered.start > 0 {
            next = covered.start << SHARD_BITS | shard.index();
            break;
        }
        left -= covered.len();
        position = END;
    }
    begin_step(call.reply, next as u64);
    call.reply.bulks(&found);
    Ok(())
}

fn keys(call: &mut SessionCall, args: Args) -> Result {
    let pattern = Glob::new(args[0]);
    let mut found = Vec::new();
    for shard in Shards::ALL.iter() {
        let (names, _) = names_before(&call.session.server.keyspace, shard, END, usize::MAX);
        found.extend(pattern.filter(names)?);
    }
    call.reply.bulks(&found);
    Ok(())
}

fn random_key(call: &mut SessionCall, _: Args) -> Result {
    let keyspace = &call.session.server.keyspace;
    let sizes: Vec<_> = Shards::ALL.iter().map(|shard| (shard, keyspace.totals(shard.into()).keys)).collect();
    let mut pick = fastrand::usize(..sizes.iter().map(|(_, size)| size).sum::<usize>().max(1));
    let chosen = sizes.iter().find(|(_, size)| pick.checked_sub(*size).map(|rest| pick = rest).is_none());
    let one_before = |shard, position, count| names_before(keyspace, shard, position, count).0.into_iter().next();
    // The chosen record may have expired. Then any live key will do.
    let any = || Shards::ALL.iter().find_map(|shard| one_before(shard, END, usize::MAX));
    match chosen.and_then(|(shard, _)| one_before(*shard, pick + 1, 1)).or_else(any) {
        Some(name) => call.reply.bulk(name),
        None => call.reply.null(),
    }
    Ok(())
}
