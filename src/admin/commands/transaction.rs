//! `MULTI`, `EXEC` and `WATCH`.

use crate::admin::db::{Db, has_room};
use crate::admin::limits::MAX_INPUT;
use crate::admin::protocol::{Args, Error, Reply, Result, args, is};
use crate::admin::state::Run::{Async, Batched, OnKeys, OnSession};
use crate::admin::state::{Call, Command, Flags, Keys, Queue, Session, SessionCall, State, Watch, row};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("multi", 1, Keys::None, Flags::NO_QUEUE, ["", "Starts to queue commands."], OnSession(multi)),
    row("exec", 1, Keys::None, Flags::NO_QUEUE, ["", "Runs the queued commands as one."], OnSession(exec)),
    row("discard", 1, Keys::None, Flags::NO_QUEUE, ["", "Drops the queued commands."], OnSession(discard)),
    row("watch", -2, Keys::All, Flags::NO_QUEUE, ["key...", "Makes EXEC fail if these keys change."], OnSession(watch)),
    row("unwatch", 1, Keys::None, Flags::NONE, ["", "Forgets the watched keys."], OnSession(unwatch)),
];

/// What queueing an argument costs beyond its bytes.
const BYTES_PER_ARGUMENT: usize = 32;

/// Whether the command is to be queued, not run.
pub fn queues(session: &Session, command: &Command) -> bool {
    session.is_in_transaction() && !command.flags.has(Flags::NO_QUEUE)
}

/// `argv` is the whole command, and `args` what follows its name.
pub fn enqueue(session: &mut Session, command: &Command, argv: Args, args: Args, reply: &mut Reply) -> Result {
    let queued = if let State::InTransaction(queue) = &session.state { queue.bytes } else { 0 };
    let bytes = queued + argv.iter().map(|arg| arg.len() + BYTES_PER_ARGUMENT).sum::<usize>();
    let error = if matches!(command.run, Async(_) | Batched(_)) {
        "ERR Command not allowed inside a transaction".into()
    } else if bytes > MAX_INPUT {
        format!("ERR a transaction may queue {} MiB", MAX_INPUT >> 20).into()
    } else if command.flags.has(Flags::GROW) && !has_room(&session.server.keyspace, args[0], 0) {
        Error::OUT_OF_MEMORY
    } else {
        if let State::InTransaction(queue) = &mut session.state {
            queue.commands.push(args::owned(argv));
            queue.bytes = bytes;
        }
        reply.status("QUEUED");
        return Ok(());
    };
    Err(fail(session, argv[0], error))
}

/// Makes any open transaction fail, because the command of this name was refused. Gives the error to send.
pub fn fail(session: &mut Session, name: &[u8], error: Error) -> Error {
    if is(name, "exec") {
        session.discard_transaction();
        let cause = error.text().strip_prefix("ERR ").unwrap_or(error.text());
        return format!("EXECABORT Transaction discarded because of: {cause}").into();
    }
    if session.is_in_transaction() {
        session.state = State::InFailedTransaction;
    }
    error
}

fn multi(call: &mut SessionCall, _: Args) -> Result {
    if call.session.is_in_transaction() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    call.session.state = State::InTransaction(Queue::default());
    call.reply.ok();
    Ok(())
}

fn discard(call: &mut SessionCall, args: Args) -> Result {
    if call.session.is_in_transaction() { unwatch(call, args) } else { Err("ERR DISCARD without MULTI".into()) }
}

fn watch(call: &mut SessionCall, keys: Args) -> Result {
    if call.session.is_in_transaction() {
        return Err("ERR WATCH inside MULTI is not allowed".into());
    }
    let watch = call.session.watch.get_or_insert_with(|| Watch::new(call.session.server.keyspace.clone()));
    keys.iter().try_for_each(|key| watch.add(key)).map(|()| call.reply.ok())
}

fn unwatch(call: &mut SessionCall, _: Args) -> Result {
    call.session.discard_transaction();
    call.reply.ok();
    Ok(())
}

fn exec(call: &mut SessionCall, _: Args) -> Result {
    if !call.session.is_in_transaction() {
        return Err("ERR EXEC without MULTI".into());
    }
    let watch = call.session.watch.take();
    let State::InTransaction(queue) = std::mem::replace(&mut call.session.state, State::Ready) else {
        return Err("EXECABORT Transaction discarded because of previous errors.".into());
    };
    let argvs: Vec<_> = queue.commands.iter().map(|argv| args::borrowed(argv)).collect();
    let commands = argvs.iter().map(|argv| Ok(call.table.resolve(argv)?)).collect::<Result<Vec<_>>>()?;
    run(call, &commands, watch.as_ref());
    Ok(())
}

/// No other connection runs in between, since they share this thread. The limiter is kept out by locking the keys
/// of the whole transaction, which are unlocked only around a command that takes locks of its own.
fn run(call: &mut SessionCall, commands: &[(&'static Command, Args)], watch: Option<&Watch>) {
    let SessionCall { table, session, reply, .. } = call;
    let server = &session.server.clone();
    let watched = watch.into_iter().flat_map(Watch::keys);
    let mut db = Db::open(server.limiter.local(), keys_locked_together(commands).chain(watched));
    if watch.is_some_and(|watch| watch.has_changed(&db)) {
        return reply.null_array();
    }
    reply.array(commands.len());
    for (index, &(command, args)) in commands.iter().enumerate() {
        let start = reply.bytes().len();
        let result = match command.run {
            OnKeys(run) => Call { command, table, server, db: &mut db, reply, wait: None }.run(run, args),
            OnSession(run) => {
                db.close(&session.client.peer);
                session.client.last_command.set(command.name);
                let result = run(&mut SessionCall { command, table, session, reply }, args);
                db = Db::open(server.limiter.local(), keys_locked_together(&commands[index + 1..]));
                result
            }
            _ => Err("ERR Command not allowed inside a transaction".into()),
        };
        reply.finish(start, result);
    }
    db.close(&session.client.peer);
}

/// The keys of the commands before the first that takes locks of its own.
fn keys_locked_together<'a>(commands: &[(&Command, Args<'a>)]) -> impl Iterator<Item = &'a [u8]> {
    let on_keys = commands.iter().take_while(|(command, _)| matches!(command.run, OnKeys(_)));
    on_keys.flat_map(|(command, args)| command.keys.of(args))
}
