//! From a command's words to its reply.

use super::Server;
use super::args::Args;
use super::blocking::Wait;
use super::db::{Db, is_log_key};
use super::error::{Error, Result};
use super::resp::Reply;
use super::rl::forward::{self, Route};
use super::session::Session;
use super::table::{self, Command, Flags, Later, Run};
use super::transaction;

/// What a command works with while its keys are held.
pub struct Call<'c, 'db> {
    pub command: &'static Command,
    pub server: &'c Server,
    pub db: &'c mut Db<'db>,
    pub reply: &'c mut Reply,
    /// Where a blocking command says what it waits for. In a transaction or script it may not wait.
    pub wait: Option<&'c mut Option<Wait>>,
}

impl Call<'_, '_> {
    pub fn run(&mut self, run: fn(&mut Call, Args) -> Result, args: Args) -> Result {
        self.db.command = self.command.name;
        if self.db.holds_logs() {
            self.db.afford(args.iter().map(|arg| 1 + arg.len() / 256).sum())?;
        }
        run(self, args)
    }
}

/// A command whose reply is not written yet.
pub enum Pending {
    Blocked(Wait),
    Later { reply: Later, writes: bool },
}

impl Pending {
    fn later(command: &Command, reply: Later) -> Self {
        Self::Later { reply, writes: command.flags.has(Flags::WRITE) }
    }
}

/// Runs one command. There must be a word.
pub fn execute(session: &mut Session, words: Args, reply: &mut Reply) -> Option<Pending> {
    reply.begin();
    let (start, mut pending) = (reply.bytes().len(), None);
    let result = match admit(session, words) {
        Ok((command, args)) if session.queue.is_some() && !command.flags.has(Flags::NO_QUEUE) => {
            transaction::enqueue(session, command, args, reply)
        }
        Ok((command, args)) => run(session, command, args, reply, &mut pending),
        Err(error) => Err(transaction::spoil(session, words, error)),
    };
    reply.settle(start, result);
    session.server.commands_processed.update(|count| count + 1);
    session.server.serve_blocked();
    pending
}

fn admit<'a>(session: &Session, words: Args<'a>) -> Result<(&'static Command, Args<'a>)> {
    let (command, args) = table::resolve(words)?;
    if !session.is_authenticated && !command.flags.has(Flags::NO_AUTH) {
        return Err("NOAUTH Authentication required.".into());
    }
    session.server.check_writable(command)?;
    if session.server.limiter.shared().is_some() {
        forward::check(session, command, args)?;
    }
    session.client.last_command.set(command.name);
    if command.flags.has(Flags::COMPILE) && (session.queue.is_some() || command.keys.of(args).any(is_log_key)) {
        session.server.scripts.prepare(args[0]);
    }
    Ok((command, args))
}

fn run(
    session: &mut Session,
    command: &'static Command,
    args: Args,
    reply: &mut Reply,
    pending: &mut Option<Pending>,
) -> Result {
    if let Some(shared) = session.server.limiter.shared()
        && let Route::Elsewhere(later) = forward::route(session, shared, command, args, reply)?
    {
        *pending = Some(Pending::later(command, later));
        return Ok(());
    }
    match command.run {
        Run::Held(run) => {
            let (server, mut wait) = (&*session.server, None);
            let mut db = Db::open(server.limiter.local(), command.keys.of(args));
            let result = Call { command, server, db: &mut db, reply, wait: Some(&mut wait) }.run(run, args);
            db.close(&session.client.peer);
            *pending = wait.map(Pending::Blocked);
            result
        }
        Run::Free(run) => run(session, args, reply),
        Run::Async(start) => {
            start(session, args, reply.protocol).map(|later| *pending = Some(Pending::later(command, later)))
        }
        Run::Container => Err(Error::arity(command.name)),
    }
}
