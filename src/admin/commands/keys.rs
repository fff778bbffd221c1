//! Commands on whole keys.

use crate::admin::db::{COPIED_PER_ENTRY, Value, is_log_key};
use crate::admin::protocol::{Args, Error, Result, args, is};
use crate::admin::state::Run::OnKeys;
use crate::admin::state::{Call, Command, Flags, Keys, container, help, row};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("del", -2, Keys::All, Flags::WRITE, ["key...", "Deletes keys."], OnKeys(delete)),
    row("unlink", -2, Keys::All, Flags::WRITE, ["key...", "As DEL."], OnKeys(delete)),
    row("exists", -2, Keys::All, Flags::READ, ["key...", "Counts the keys that exist."], OnKeys(exists)),
    row("type", 2, Keys::One, Flags::READ, ["key", "Answers zset or none."], OnKeys(kind)),
    row("rename", 3, Keys::Two, Flags::WRITE, ["source destination", "Renames a key."], OnKeys(rename)),
    row("renamenx", 3, Keys::Two, Flags::WRITE,
        ["source destination", "Renames a key, unless the new name is taken."],
        OnKeys(rename_if_free)),
    row("copy", -3, Keys::Two, Flags::GROW, ["source destination [DB index] [REPLACE]", "Copies a key."], OnKeys(copy)),
    container("object", "Looks inside a key."),
    help("object|help"),
    row("object|encoding", 3, Keys::One, Flags::READ, ["key", "Answers log, listpack or skiplist."], OnKeys(encoding)),
];

fn delete(call: &mut Call, keys: Args) -> Result {
    call.reply.count(keys.iter().filter(|key| call.db.delete(key)).count());
    Ok(())
}

fn exists(call: &mut Call, keys: Args) -> Result {
    call.reply.count(keys.iter().filter(|key| call.db.exists(key)).count());
    Ok(())
}

fn kind(call: &mut Call, args: Args) -> Result {
    call.reply.status(if call.db.exists(args[0]) { "zset" } else { "none" });
    Ok(())
}

fn rename(call: &mut Call, args: Args) -> Result {
    move_key(call, args[0], args[1])?;
    call.reply.ok();
    Ok(())
}

fn rename_if_free(call: &mut Call, args: Args) -> Result {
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

fn copy(call: &mut Call, args: Args) -> Result {
    let from = args[0];
    let to = args[1];
    let mut options = &args[2..];
    let mut replace = false;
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
        call.db.before_work(call.db.set(from).len() / COPIED_PER_ENTRY)?;
        call.db.overwrite(to, call.db.copy(from));
    }
    call.reply.count(copies.into());
    Ok(())
}

/// Tools know a sorted set's encodings only by Redis's names, so a general set goes by the one that it would have there.
fn encoding(call: &mut Call, args: Args) -> Result {
    let [most_entries, longest] = call.server.listpack_limits.get();
    let len = call.db.set(args[0]).len();
    let mut is_compact = len <= most_entries;
    call.db.before_work(if is_compact { len } else { 0 })?;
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
