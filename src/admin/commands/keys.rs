//! Commands on whole keys.

use crate::admin::args::{self, Args, integer, is};
use crate::admin::db::{COPIED_PER_ENTRY, Value, is_log_key};
use crate::admin::dispatch::Call;
use crate::admin::error::{Error, Result};
use crate::keyspace::Record;

pub fn delete(call: &mut Call, keys: Args) -> Result {
    call.reply.count(keys.iter().filter(|key| call.db.delete(key)).count());
    Ok(())
}

pub fn exists(call: &mut Call, keys: Args) -> Result {
    call.reply.count(keys.iter().filter(|key| call.db.exists(key)).count());
    Ok(())
}

pub fn kind(call: &mut Call, args: Args) -> Result {
    call.reply.status(if call.db.exists(args[0]) { "zset" } else { "none" });
    Ok(())
}

pub fn rename(call: &mut Call, args: Args) -> Result {
    move_key(call, args[0], args[1])?;
    call.reply.ok();
    Ok(())
}

pub fn rename_if_free(call: &mut Call, args: Args) -> Result {
    let is_taken = call.db.exists(args[0]) && call.db.exists(args[1]);
    if !is_taken {
        move_key(call, args[0], args[1])?;
    }
    call.reply.count((!is_taken).into());
    Ok(())
}

fn move_key(call: &mut Call, from: &[u8], to: &[u8]) -> Result {
    if !call.db.exists(from) {
        return Err("ERR no such key".into());
    }
    if is_log_key(from) && !is_log_key(to) {
        call.db.check_room_for(to, call.db.set(from).heap_bytes())?;
    }
    if from != to {
        let value = call.db.swap(from, Value::default());
        call.db.overwrite(to, value);
    }
    Ok(())
}

pub fn copy(call: &mut Call, args: Args) -> Result {
    let (from, to, mut options, mut replace) = (args[0], args[1], &args[2..], false);
    while let [option, rest @ ..] = options {
        options = match rest {
            _ if is(option, "replace") => {
                replace = true;
                rest
            }
            [database, rest @ ..] if is(option, "db") => args::database(database).map(|()| rest)?,
            _ => return Err(Error::SYNTAX),
        };
    }
    if from == to {
        return Err("ERR source and destination objects are the same".into());
    }
    let copies = call.db.exists(from) && (replace || !call.db.exists(to));
    if copies {
        call.db.check_room_for(to, call.db.set(from).heap_bytes())?;
        call.db.afford(call.db.set(from).len() / COPIED_PER_ENTRY)?;
        call.db.overwrite(to, call.db.copy(from));
    }
    call.reply.count(copies.into());
    Ok(())
}

pub fn memory_usage(call: &mut Call, args: Args) -> Result {
    for option in args[1..].chunks(2) {
        match option {
            [name, samples] if is(name, "samples") && integer(samples)? >= 0 => {}
            _ => return Err(Error::SYNTAX),
        }
    }
    match call.db.set(args[0]) {
        set if set.is_empty() => call.reply.null(),
        set => call.reply.count(size_of::<Record>() + args[0].len() + set.heap_bytes()),
    }
    Ok(())
}

/// Tools know a sorted set's encodings only by Redis's names, so a general set goes by the one that it would have there.
pub fn encoding(call: &mut Call, args: Args) -> Result {
    let [most_entries, longest] = call.server.listpack_limits.get();
    let len = call.db.set(args[0]).len();
    let mut is_compact = len <= most_entries;
    call.db.afford(if is_compact { len } else { 0 })?;
    let set = call.db.set(args[0]);
    if is_compact {
        set.for_each(0..len, |member, _| is_compact &= member.len() <= longest);
    }
    match len {
        0 => call.reply.null(),
        _ if set.is_log() => call.reply.bulk("log"),
        _ => call.reply.bulk(if is_compact { "listpack" } else { "skiplist" }),
    }
    Ok(())
}
