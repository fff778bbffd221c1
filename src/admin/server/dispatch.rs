//! From a command's name and arguments to its reply.

use super::forward;
use crate::admin::commands::rl::take::answer_gathered;
use crate::admin::commands::transaction;
use crate::admin::db::{Db, is_log_key};
use crate::admin::protocol::{Args, Error, Reply, Result, is};
use crate::admin::registry::TABLE;
use crate::admin::state::{Call, Command, Flags, Later, Role, Run, Session, SessionCall, Started, Wait};

/// What a worker's password allows, beside the commands that need no password. A transaction may be opened so that a
/// pipeline which does so fails whole, and does not take quota behind an error.
#[rustfmt::skip]
const FOR_WORKERS: &[&str] = &[
    "rl.take", "rl.settle", "rl.status", "rl.client", "rl.policies", "ping", "echo", "select", "info", "multi", "exec",
    "discard", "client|id", "client|setname", "client|getname", "client|setinfo",
];

/// Deciding this many takes together lets their logs be read from memory at once. One by one, that is 30% of a take.
const MOST_GATHERED: usize = 16;

/// A command whose reply is not written yet.
pub enum Pending {
    Blocked(Wait),
    Later { reply: Later, writes: bool },
    Batched(Started),
}

impl Pending {
    fn later(command: &Command, reply: Later) -> Self {
        Self::Later { reply, writes: command.flags.has(Flags::WRITE) }
    }
}

/// Whether the command may start while earlier ones of its kind wait for their replies.
pub fn is_batched(argv: Args) -> bool {
    argv.first().and_then(|name| TABLE.get(name)).is_some_and(|command| matches!(command.run, Run::Batched(_)))
}

/// Runs or queues one command. An empty one gets no reply. After the last, call [`answer_gathered`].
pub fn execute(session: &mut Session, argv: Args, reply: &mut Reply) -> Option<Pending> {
    let name = argv.first()?;
    if !is(name, "rl.take") || session.gathered_takes.len() == MOST_GATHERED {
        answer_gathered(session, reply);
    }
    let mut start = reply.bytes().len();
    reply.begin();
    let mut result = match check(session, argv) {
        Ok((command, args)) if transaction::queues(session, command) => {
            transaction::enqueue(session, command, argv, args, reply).map(|()| None)
        }
        Ok((command, args)) => run(session, command, args, reply),
        Err(error) => Err(transaction::fail(session, name, error)),
    };
    if !session.gathered_takes.is_empty() && !matches!(result, Ok(None)) {
        // This take could not join the others, and its reply comes after theirs.
        answer_gathered(session, reply);
        start = reply.bytes().len();
    }
    let pending = result.as_mut().ok().and_then(Option::take);
    reply.finish(start, result.map(drop));
    let server = &session.server;
    server.commands_processed.update(|count| count + 1);
    server.blocked.serve(server.limiter.local());
    pending
}

/// Finds the command, and fails unless this connection may run it.
fn check<'a>(session: &Session, argv: Args<'a>) -> Result<(&'static Command, Args<'a>)> {
    let (command, args) = TABLE.resolve(argv)?;
    if !session.is_authenticated() && !command.flags.has(Flags::NO_AUTH) {
        return Err("NOAUTH Authentication required.".into());
    }
    if session.role == Role::Worker && !command.flags.has(Flags::NO_AUTH) && !FOR_WORKERS.contains(&command.name) {
        return Err(format!("NOPERM a worker's password does not allow the '{}' command", command.name).into());
    }
    if session.role == Role::Worker && transaction::queues(session, command) {
        return Err("NOPERM a worker's password allows no command inside a transaction".into());
    }
    session.server.check_writable(command.flags)?;
    if session.server.limiter.shared().is_some() {
        forward::check(command, args, transaction::queues(session, command))?;
    }
    session.client.last_command.set(command.name);
    if command.flags.has(Flags::COMPILE) && (session.is_in_transaction() || command.keys.of(args).any(is_log_key)) {
        // The command itself reports any error.
        _ = session.server.with_scripts(|scripts| scripts.remember(args[0], false));
    }
    Ok((command, args))
}

fn run(session: &mut Session, command: &'static Command, args: Args, reply: &mut Reply) -> Result<Option<Pending>> {
    if let Some(shared) = session.server.limiter.shared()
        && let Some(later) = forward::start(session, shared, command, args)?
    {
        return Ok(Some(Pending::later(command, later)));
    }
    let table = &*TABLE;
    match command.run {
        Run::OnKeys(run) => {
            let server = &*session.server;
            let mut wait = None;
            let mut db = Db::open(server.limiter.local(), command.keys.of(args));
            let result = Call { command, table, server, db: &mut db, reply, wait: Some(&mut wait) }.run(run, args);
            db.close(&session.client.peer);
            result.map(|()| wait.map(Pending::Blocked))
        }
        Run::OnSession(run) => run(&mut SessionCall { command, table, session, reply }, args).map(|()| None),
        Run::Async(start) => Ok(Some(Pending::later(command, start(session, args)?))),
        Run::Batched(start) => Ok(start(session, args)?.map(Pending::Batched)),
        Run::Container => Err(Error::arity(command.name)),
    }
}
