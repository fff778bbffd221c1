//! `MULTI`, `EXEC` and `WATCH`.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::args::{Args, is};
use super::db::{Db, has_room};
use super::dispatch::Call;
use super::error::{Error, Result};
use super::limits::MAX_INPUT;
use super::resp::Reply;
use super::session::Session;
use super::table::{Command, Flags, Run};
use super::words::Words;
use crate::keyspace::{Keyspace, Observer};

/// What keeping an argument or a watched key costs beyond its bytes.
const OVERHEAD: usize = 32;

#[derive(Default)]
pub struct Queue {
    /// Each with its number of arguments.
    commands: Vec<(&'static Command, usize)>,
    arguments: Words,
    is_spoiled: bool,
}

#[derive(Default)]
pub struct Watch {
    changed: Arc<Changed>,
    /// Each key, and whether it existed: a key that expires tells nobody.
    keys: HashMap<Box<[u8]>, bool>,
    bytes: usize,
}

#[derive(Default)]
struct Changed(AtomicBool);

impl Observer for Changed {
    fn changed(&self, _: &[u8]) {
        self.0.store(true, Relaxed);
    }
}

impl Watch {
    fn add(&mut self, keyspace: &Keyspace, name: &[u8]) -> Result {
        if self.keys.contains_key(name) {
            return Ok(());
        }
        self.bytes += name.len() + 4 * OVERHEAD;
        if self.bytes > MAX_INPUT {
            self.changed.0.store(true, Relaxed);
            return Err(format!("ERR a connection may watch {} MiB of keys", MAX_INPUT >> 20).into());
        }
        let key = keyspace.key(name);
        let mut locked = keyspace.lock(key.shard().into());
        // This also frees a key that has expired already, whose sweep would look like a change.
        self.keys.insert(name.into(), locked.edit(key, |record| !record.set.is_empty()));
        locked.observe(key, self.changed.clone());
        Ok(())
    }

    fn is_broken(&self, db: &Db) -> bool {
        self.changed.0.load(Relaxed) || self.keys.iter().any(|(name, existed)| *existed && !db.exists(name))
    }

    fn end(self, keyspace: &Keyspace) {
        let observer: Arc<dyn Observer> = self.changed;
        for key in self.keys.keys().map(|name| keyspace.key(name)) {
            keyspace.lock(key.shard().into()).stop_observing(key, &observer);
        }
    }
}

/// Drops the queue and the watches.
pub fn abandon(session: &mut Session) {
    session.queue = None;
    if let Some(watch) = session.watch.take() {
        watch.end(&session.server.keyspace);
    }
}

/// Notes that a command was turned away, which dooms a transaction in progress, and gives the error to send.
#[cold]
pub fn spoil(session: &mut Session, words: Args, error: Error) -> Error {
    if is(words[0], "exec") {
        abandon(session);
        let cause = error.text().strip_prefix("ERR ").unwrap_or(error.text());
        return format!("EXECABORT Transaction discarded because of: {cause}").into();
    }
    if let Some(queue) = &mut session.queue {
        *queue = Queue { is_spoiled: true, ..Queue::default() };
    }
    error
}

pub fn enqueue(session: &mut Session, command: &'static Command, args: Args, reply: &mut Reply) -> Result {
    let queue = session.queue.get_or_insert_default();
    let size = args.iter().map(|arg| arg.len()).sum::<usize>() + queue.arguments.total_bytes();
    let result = if matches!(command.run, Run::Async(_)) {
        Err("ERR Command not allowed inside a transaction".into())
    } else if size + (queue.arguments.count() + args.len() + queue.commands.len()) * OVERHEAD > MAX_INPUT {
        Err(format!("ERR a transaction may queue {} MiB", MAX_INPUT >> 20).into())
    } else if command.flags.has(Flags::GROW) && !has_room(&session.server.keyspace, args[0], 0) {
        Err(Error::OUT_OF_MEMORY)
    } else {
        Ok(())
    };
    queue.is_spoiled |= result.is_err();
    if !queue.is_spoiled {
        queue.commands.push((command, args.len()));
        args.iter().for_each(|arg| queue.arguments.push(arg));
    }
    result.map(|()| reply.status("QUEUED"))
}

pub fn multi(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    if session.queue.is_some() {
        return Err("ERR MULTI calls can not be nested".into());
    }
    session.queue = Some(Queue::default());
    reply.ok();
    Ok(())
}

pub fn discard(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    session.queue.as_ref().ok_or("ERR DISCARD without MULTI")?;
    unwatch(session, args, reply)
}

pub fn watch(session: &mut Session, keys: Args, reply: &mut Reply) -> Result {
    if session.queue.is_some() {
        return Err("ERR WATCH inside MULTI is not allowed".into());
    }
    let watch = session.watch.get_or_insert_default();
    keys.iter().try_for_each(|key| watch.add(&session.server.keyspace, key)).map(|()| reply.ok())
}

pub fn unwatch(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    abandon(session);
    reply.ok();
    Ok(())
}

pub fn exec(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    let queue = session.queue.take().ok_or("ERR EXEC without MULTI")?;
    let watch = session.watch.take();
    if !queue.is_spoiled {
        run(session, &queue, watch.as_ref(), reply);
    }
    if let Some(watch) = watch {
        watch.end(&session.server.keyspace);
    }
    if queue.is_spoiled { Err("EXECABORT Transaction discarded because of previous errors.".into()) } else { Ok(()) }
}

/// No other connection runs in between, since they share this thread. The limiter is kept out by holding the keys
/// of the whole transaction, which are let go only around a command that takes locks of its own.
fn run(session: &mut Session, queue: &Queue, watch: Option<&Watch>, reply: &mut Reply) {
    let words: Vec<_> = queue.arguments.iter().collect();
    let mut rest = &words[..];
    let with_args = |(command, count): &(&'static Command, usize)| (*command, rest.split_off(..*count).unwrap_or(&[]));
    let commands: Vec<_> = queue.commands.iter().map(with_args).collect();
    let (server, client) = (session.server.clone(), session.client.clone());
    let mut runs = commands.split_inclusive(|(command, _)| !matches!(command.run, Run::Held(_)));
    let (mut run, mut is_first) = (runs.next().unwrap_or_default(), true);
    loop {
        let watch = watch.filter(|_| is_first);
        let watched = watch.into_iter().flat_map(|watch| watch.keys.keys()).map(|name| &**name);
        let keys = run.iter().flat_map(|(command, args)| command.keys.of(args));
        let mut db = Db::open(server.limiter.local(), keys.chain(watched));
        if watch.is_some_and(|watch| watch.is_broken(&db)) {
            return reply.null_array();
        }
        if is_first {
            reply.array(commands.len());
        }
        for (command, args) in run {
            if let Run::Held(run) = command.run {
                let start = reply.bytes().len();
                let result = Call { command, server: &server, db: &mut db, reply, wait: None }.run(run, args);
                reply.settle(start, result);
            }
        }
        db.close(&client.peer);
        if let Some((Command { name, run: Run::Free(run), .. }, args)) = run.last() {
            client.last_command.set(name);
            let start = reply.bytes().len();
            let result = run(session, args, reply);
            reply.settle(start, result);
        }
        let Some(next) = runs.next() else { return };
        (run, is_first) = (next, false);
    }
}
