//! `EVAL` and `SCRIPT`.

use std::collections::HashSet;

use crate::admin::limits::{SCRIPT, SCRIPT_HOLDING_LOGS};
use crate::admin::lua::{Invocation, NO_SCRIPT, Scripts};
use crate::admin::protocol::{Args, Reply, Result, excerpt, integer, is_flush_mode};
use crate::admin::state::Run::{OnKeys, OnSession};
use crate::admin::state::{Call, Command, Flags, Keys, SessionCall, Unresolved, container, help, row};

const READ_ONLY: Flags = Flags::READ.and(Flags::NO_SCRIPT);

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("eval", -3, Keys::Counted(1), Flags::NO_SCRIPT.and(Flags::COMPILE),
        ["script numkeys [key...] [arg...]", "Runs a Lua script."],
        OnKeys(eval)),
    row("evalsha", -3, Keys::Counted(1), Flags::NO_SCRIPT,
        ["sha1 numkeys [key...] [arg...]", "Runs a remembered script."],
        OnKeys(eval_sha)),
    row("eval_ro", -3, Keys::Counted(1), READ_ONLY.and(Flags::COMPILE),
        ["script numkeys [key...] [arg...]", "As EVAL, without writes."],
        OnKeys(eval)),
    row("evalsha_ro", -3, Keys::Counted(1), READ_ONLY,
        ["sha1 numkeys [key...] [arg...]", "As EVALSHA, without writes."],
        OnKeys(eval_sha)),
    container("script", "Manages remembered scripts."),
    help("script|help"),
    row("script|load", 3, Keys::None, Flags::NONE, ["script", "Remembers a script."], OnSession(load)),
    row("script|exists", -3, Keys::None, Flags::NONE,
        ["sha1...", "Says which scripts are remembered."],
        OnSession(exists)),
    row("script|flush", -2, Keys::None, Flags::NONE, ["[ASYNC | SYNC]", "Forgets all scripts."], OnSession(flush)),
    container("function", "Redis's stored functions, of which there are none here."),
    help("function|help"),
    row("function|flush", -2, Keys::None, Flags::NONE,
        ["[ASYNC | SYNC]", "Succeeds, for tools that clear a server before use."],
        OnSession(flush_functions)),
];

/// Splits `numkeys key... arg...`.
fn keys_and_args(args: Args<'_>) -> Result<(Args<'_>, Args<'_>)> {
    let count = integer(args[0])?.try_into().map_err(|_| "ERR Number of keys can't be negative")?;
    args[1..].split_at_checked(count).ok_or("ERR Number of keys can't be greater than number of args".into())
}

fn eval(call: &mut Call, args: Args) -> Result {
    let (keys, rest) = keys_and_args(&args[1..])?;
    call.server.with_scripts(|scripts| {
        let sha = scripts.remember(args[0], false)?;
        run(scripts, call, &sha, keys, rest)
    })
}

fn eval_sha(call: &mut Call, args: Args) -> Result {
    if args[0].len() != 40 {
        return Err(NO_SCRIPT);
    }
    let (keys, rest) = keys_and_args(&args[1..])?;
    call.server.with_scripts(|scripts| run(scripts, call, &excerpt(args[0]).to_ascii_lowercase(), keys, rest))
}

fn run(scripts: &Scripts, call: &mut Call, sha: &str, keys: Args, args: Args) -> Result {
    let (function, forbids_writes) = scripts.get(sha).ok_or(NO_SCRIPT)?;
    let Call { command, table, server, db, reply, .. } = call;
    let is_read_only = forbids_writes || command.flags.has(Flags::READ);
    let budget = if db.holds_logs() { SCRIPT_HOLDING_LOGS } else { SCRIPT };
    let declared: HashSet<_> = keys.iter().copied().collect();
    db.in_script = true;
    let run_command = |argv: Args, reply: &mut Reply| {
        let (command, args) = table.resolve(argv).map_err(|unresolved| match unresolved {
            Unresolved::Unknown(_) => "ERR Unknown Redis command called from script",
            Unresolved::Arity(_) => "ERR Wrong number of args calling Redis command from script",
        })?;
        let (OnKeys(run), false) = (command.run, command.flags.has(Flags::NO_SCRIPT)) else {
            return Err("ERR This Redis command is not allowed from script".into());
        };
        if is_read_only && command.flags.has(Flags::WRITE) {
            return Err("ERR Write commands are not allowed from read-only scripts.".into());
        }
        server.check_writable(command.flags)?;
        if let Some(key) = command.keys.of(args).find(|key| !declared.contains(key)) {
            return Err(format!("ERR Script attempted to access key '{}', which is not in KEYS", excerpt(key)).into());
        }
        Call { command, table, server, db, reply, wait: None }.run(run, args)
    };
    let result = scripts.sandbox.run(Invocation { function, sha, keys, args, budget }, run_command, reply);
    db.in_script = false;
    // A microsecond is about four entries' work.
    db.after_work(scripts.sandbox.time_spent().as_micros() as usize * 4);
    result
}

fn load(call: &mut SessionCall, args: Args) -> Result {
    call.session.server.with_scripts(|scripts| scripts.remember(args[0], true)).map(|sha| call.reply.bulk(sha))
}

fn exists(call: &mut SessionCall, shas: Args) -> Result {
    let scripts = call.session.server.scripts.borrow();
    let find = |sha: &[u8]| scripts.as_ref()?.get(&excerpt(sha).to_ascii_lowercase());
    call.reply.array(shas.len());
    shas.iter().for_each(|sha| call.reply.count(find(sha).is_some().into()));
    Ok(())
}

fn flush(call: &mut SessionCall, args: Args) -> Result {
    if !is_flush_mode(args) {
        return Err("ERR SCRIPT FLUSH only support SYNC|ASYNC option".into());
    }
    call.session.server.scripts.take();
    call.reply.ok();
    Ok(())
}

fn flush_functions(call: &mut SessionCall, _: Args) -> Result {
    call.reply.ok();
    Ok(())
}
