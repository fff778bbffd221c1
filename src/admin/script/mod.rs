//! Lua scripts: `EVAL`, and the scripts that the server remembers.

mod budget;
mod convert;
mod json;
mod pattern;
mod sandbox;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};

use mlua::Function;

use super::args::{Args, integer, is_flush_mode};
use super::dispatch::Call;
use super::error::{Error, Result, excerpt};
use super::limits::{MAX_SCRIPT, MAX_SCRIPT_CACHE, SCRIPT, SCRIPT_HOLDING_LOGS};
use super::resp::Reply;
use super::session::Session;
use super::table::{self, Flags, Run, Unresolved};
use sandbox::Sandbox;

const NO_SCRIPT: Error = Error::fixed("NOSCRIPT No matching script. Please use EVAL.");

/// Lua starts with the first script.
#[derive(Default)]
pub struct Scripts(RefCell<Option<Engine>>);

struct Engine {
    sandbox: Sandbox,
    scripts: HashMap<String, Script>,
    /// Scripts that came by `EVAL`, oldest first. They make room for others; loaded ones never do.
    passing: VecDeque<String>,
    bytes: usize,
}

struct Script {
    /// An error is remembered too, so that `prepare` leaves nothing to compile.
    function: Result<Function>,
    bytes: usize,
    is_loaded: bool,
    is_read_only: bool,
}

fn sha1(text: &[u8]) -> String {
    sha1_smol::Sha1::from(text).digest().to_string()
}

impl Scripts {
    /// Compiles a script ahead of its `EVAL`, which reports any error. Compiling can be slow, and has no budget.
    pub fn prepare(&self, source: &[u8]) {
        _ = self.with(|engine| engine.remember(source, false));
    }

    fn with<R>(&self, work: impl FnOnce(&mut Engine) -> Result<R>) -> Result<R> {
        let mut engine = self.0.borrow_mut();
        match &mut *engine {
            Some(engine) => work(engine),
            None => {
                let sandbox = Sandbox::new()?;
                work(engine.insert(Engine { sandbox, scripts: HashMap::new(), passing: VecDeque::new(), bytes: 0 }))
            }
        }
    }
}

impl Engine {
    fn remember(&mut self, source: &[u8], is_loaded: bool) -> Result<String> {
        if source.len() > MAX_SCRIPT {
            return Err(format!("ERR a script may be {} KiB long", MAX_SCRIPT >> 10).into());
        }
        let sha = sha1(source);
        if let Some(script) = self.scripts.get_mut(&sha) {
            script.is_loaded |= is_loaded && script.function.is_ok();
            script.function.as_ref().map_err(Error::clone)?;
            return Ok(sha);
        }
        // A first line such as `#!lua flags=no-writes` is not Lua.
        let header = source.starts_with(b"#!lua").then(|| memchr::memchr(b'\n', source).unwrap_or(source.len()));
        let (header, body) = source.split_at(header.unwrap_or(0));
        let is_read_only = memchr::memmem::find(header, b"no-writes").is_some();
        let (function, bytes) = (self.sandbox.compile(body), source.len().max(1024));
        let (is_loaded, outcome) = (is_loaded && function.is_ok(), function.as_ref().map(drop).map_err(Error::clone));
        while self.bytes + bytes > MAX_SCRIPT_CACHE {
            let oldest = self.passing.pop_front().ok_or("OOM too many loaded scripts: use SCRIPT FLUSH")?;
            if self.scripts.get(&oldest).is_some_and(|script| !script.is_loaded) {
                self.bytes -= self.scripts.remove(&oldest).map_or(0, |script| script.bytes);
            }
        }
        self.bytes += bytes;
        self.passing.extend((!is_loaded).then(|| sha.clone()));
        self.scripts.insert(sha.clone(), Script { function, bytes, is_loaded, is_read_only });
        outcome.map(|()| sha)
    }

    fn run(&self, call: &mut Call, sha: &str, keys: Args, args: Args) -> Result {
        let Some(Script { function: Ok(function), is_read_only, .. }) = self.scripts.get(sha) else {
            return Err(NO_SCRIPT);
        };
        let is_read_only = *is_read_only || call.command.flags.has(Flags::READ);
        let budget = if call.db.holds_logs() { SCRIPT_HOLDING_LOGS } else { SCRIPT };
        let (declared, server, db): (HashSet<_>, _, _) = (keys.iter().copied().collect(), call.server, &mut *call.db);
        db.in_script = true;
        let run_command = |words: Args, reply: &mut Reply| {
            let (command, args) = table::resolve(words).map_err(|unresolved| match unresolved {
                Unresolved::Unknown(_) => "ERR Unknown Redis command called from script",
                Unresolved::Arity(_) => "ERR Wrong number of args calling Redis command from script",
            })?;
            let (Run::Held(run), false) = (command.run, command.flags.has(Flags::NO_SCRIPT)) else {
                return Err("ERR This Redis command is not allowed from script".into());
            };
            if is_read_only && command.flags.has(Flags::WRITE) {
                return Err("ERR Write commands are not allowed from read-only scripts.".into());
            }
            server.check_writable(command)?;
            if let Some(key) = command.keys.of(args).find(|key| !declared.contains(key)) {
                return Err(
                    format!("ERR Script attempted to access key '{}', which is not in KEYS", excerpt(key)).into()
                );
            }
            Call { command, server, db, reply, wait: None }.run(run, args)
        };
        let invocation = sandbox::Invocation { function, sha, keys, args, budget };
        let result = self.sandbox.run(invocation, run_command, call.reply);
        call.db.in_script = false;
        // A microsecond is about four entries' work.
        call.db.charge(self.sandbox.time_spent().as_micros() as usize * 4);
        result
    }
}

/// Splits `numkeys key... arg...`.
fn keys_and_args(args: Args<'_>) -> Result<(Args<'_>, Args<'_>)> {
    let count = integer(args[0])?.try_into().map_err(|_| "ERR Number of keys can't be negative")?;
    args[1..].split_at_checked(count).ok_or("ERR Number of keys can't be greater than number of args".into())
}

pub fn eval(call: &mut Call, args: Args) -> Result {
    let (keys, rest) = keys_and_args(&args[1..])?;
    call.server.scripts.with(|engine| {
        let sha = engine.remember(args[0], false)?;
        engine.run(call, &sha, keys, rest)
    })
}

pub fn eval_sha(call: &mut Call, args: Args) -> Result {
    if args[0].len() != 40 {
        return Err(NO_SCRIPT);
    }
    let (keys, rest) = keys_and_args(&args[1..])?;
    call.server.scripts.with(|engine| engine.run(call, &excerpt(args[0]).to_ascii_lowercase(), keys, rest))
}

pub fn load(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    session.server.scripts.with(|engine| engine.remember(args[0], true)).map(|sha| reply.bulk(sha))
}

pub fn exists(session: &mut Session, shas: Args, reply: &mut Reply) -> Result {
    reply.array(shas.len());
    session.server.scripts.with(|engine| {
        let find = |sha: &[u8]| engine.scripts.get(&excerpt(sha).to_ascii_lowercase());
        shas.iter().for_each(|sha| reply.count(find(sha).is_some_and(|script| script.function.is_ok()).into()));
        Ok(())
    })
}

pub fn flush(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    if !is_flush_mode(args) {
        return Err("ERR SCRIPT FLUSH only support SYNC|ASYNC option".into());
    }
    session.server.scripts.0.take();
    reply.ok();
    Ok(())
}
