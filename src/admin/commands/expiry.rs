//! The `EXPIRE` and `TTL` families.

use crate::admin::protocol::{Args, Result, excerpt, integer, is};
use crate::admin::state::Run::OnKeys;
use crate::admin::state::{Call, Command, Flags, Keys, row};
use crate::limiter::BLOCKS_KEY;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("expire", -3, Keys::One, Flags::WRITE,
        ["key seconds [NX | XX | GT | LT]", "Makes a key expire after some seconds."],
        OnKeys(|call, args| set(call, args, Unit::Seconds, Since::Now))),
    row("pexpire", -3, Keys::One, Flags::WRITE,
        ["key milliseconds [NX | XX | GT | LT]", "Makes a key expire after some milliseconds."],
        OnKeys(|call, args| set(call, args, Unit::Millis, Since::Now))),
    row("expireat", -3, Keys::One, Flags::WRITE,
        ["key seconds [NX | XX | GT | LT]", "Makes a key expire at a Unix time in seconds."],
        OnKeys(|call, args| set(call, args, Unit::Seconds, Since::Epoch))),
    row("pexpireat", -3, Keys::One, Flags::WRITE,
        ["key milliseconds [NX | XX | GT | LT]", "Makes a key expire at a Unix time in milliseconds."],
        OnKeys(|call, args| set(call, args, Unit::Millis, Since::Epoch))),
    row("ttl", 2, Keys::One, Flags::READ,
        ["key", "Gives the seconds until a key expires."],
        OnKeys(|call, args| get(call, args, Unit::Seconds, Since::Now))),
    row("pttl", 2, Keys::One, Flags::READ,
        ["key", "Gives the milliseconds until a key expires."],
        OnKeys(|call, args| get(call, args, Unit::Millis, Since::Now))),
    row("expiretime", 2, Keys::One, Flags::READ,
        ["key", "Gives the Unix second at which a key expires."],
        OnKeys(|call, args| get(call, args, Unit::Seconds, Since::Epoch))),
    row("pexpiretime", 2, Keys::One, Flags::READ,
        ["key", "Gives the Unix millisecond at which a key expires."],
        OnKeys(|call, args| get(call, args, Unit::Millis, Since::Epoch))),
    row("persist", 2, Keys::One, Flags::WRITE, ["key", "Stops a key from expiring."], OnKeys(persist)),
];

/// The unit of a command's time, in milliseconds.
#[derive(Clone, Copy)]
enum Unit {
    Seconds = 1000,
    Millis = 1,
}

/// What a command's time counts from.
#[derive(Clone, Copy)]
enum Since {
    Now,
    Epoch,
}

impl Since {
    fn origin(self, call: &Call) -> i64 {
        if matches!(self, Self::Now) { call.db.now() as i64 } else { 0 }
    }
}

/// An expiry of the set of blocks would cut short those added later, and replicas' copies would not know of it.
pub fn check_key(command: &Command, key: &[u8]) -> Result {
    match key == BLOCKS_KEY && matches!(command.name, "expire" | "pexpire" | "expireat" | "pexpireat") {
        true => Err("ERR rate:blocks cannot expire: each block ends at its own score".into()),
        false => Ok(()),
    }
}

fn set(call: &mut Call, args: Args, unit: Unit, since: Since) -> Result {
    const CONDITIONS: [&str; 4] = ["nx", "xx", "gt", "lt"];
    let key = args[0];
    check_key(call.command, key)?;
    let options = &args[2..];
    if let Some(unknown) = options.iter().find(|option| !CONDITIONS.iter().any(|name| is(option, name))) {
        return Err(format!("ERR Unsupported option {}", excerpt(unknown)).into());
    }
    let [if_none, if_any, if_later, if_sooner] = CONDITIONS.map(|name| options.iter().any(|option| is(option, name)));
    if if_none && (if_any || if_later || if_sooner) {
        return Err("ERR NX and XX, GT or LT options at the same time are not compatible".into());
    }
    if if_later && if_sooner {
        return Err("ERR GT and LT options at the same time are not compatible".into());
    }
    let at = integer(args[1])?.checked_mul(unit as i64).and_then(|millis| millis.checked_add(since.origin(call)));
    let at = at.ok_or_else(|| format!("ERR invalid expire time in '{}' command", call.command.name))?;
    let is_refused = match call.db.expires_at(key) {
        Some(old) => if_none || (if_later && at <= old as i64) || (if_sooner && at >= old as i64),
        None => if_any || if_later || !call.db.exists(key),
    };
    if !is_refused && at <= call.db.now() as i64 {
        call.db.delete(key);
    } else if !is_refused {
        call.db.edit(key, |_, expires_at| {
            *expires_at = Some(at as u64);
            true
        });
    }
    call.reply.count((!is_refused).into());
    Ok(())
}

fn get(call: &mut Call, args: Args, unit: Unit, since: Since) -> Result {
    let time = match call.db.expires_at(args[0]) {
        Some(at) => (at.saturating_sub(since.origin(call) as u64).saturating_add(unit as u64 / 2) / unit as u64) as i64,
        None if call.db.exists(args[0]) => -1,
        None => -2,
    };
    call.reply.integer(time);
    Ok(())
}

fn persist(call: &mut Call, args: Args) -> Result {
    call.reply.count(call.db.edit(args[0], |_, expires_at| expires_at.take().is_some()).into());
    Ok(())
}
