//! A command's row, what its function is given, and the table in which a name is looked up.

use std::pin::Pin;

use ahash::AHashMap;

use super::{Flags, Keys, Server, Session, Wait};
use crate::admin::db::Db;
use crate::admin::protocol::{Args, Error, Reply, Result, excerpt};

const LONGEST_NAME: usize = 32;

pub struct Command {
    /// In lower case. A subcommand is `client|list`.
    pub name: &'static str,
    /// The number of arguments, the name included. If negative, at least that many.
    pub arity: i8,
    pub keys: Keys,
    pub flags: Flags,
    /// In the notation of `commands/syntax.rs`.
    pub syntax: &'static str,
    pub summary: &'static str,
    pub run: Run,
}

#[derive(Clone, Copy)]
pub enum Run {
    /// With the command's keys locked. Only these commands can be called from a script.
    OnKeys(fn(&mut Call, Args) -> Result),
    /// With nothing locked.
    OnSession(fn(&mut SessionCall, Args) -> Result),
    /// With nothing locked, and awaited before the connection's next command. It cannot be part of a transaction.
    Async(fn(&Session, Args) -> Result<Later>),
    /// As `Async`, but the next such command of a pipeline starts before this one has its reply. With `None`
    /// it has joined the session's gathered takes.
    Batched(fn(&mut Session, Args) -> Result<Option<Started>>),
    /// Only its subcommands run.
    Container,
}

/// What an `OnKeys` command works with.
pub struct Call<'c, 'db> {
    pub command: &'static Command,
    pub table: &'static Table,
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
            self.db.before_work(args.iter().map(|arg| 1 + arg.len() / 256).sum())?;
        }
        run(self, args)
    }
}

/// What an `OnSession` command works with.
pub struct SessionCall<'c> {
    pub command: &'static Command,
    pub table: &'static Table,
    pub session: &'c mut Session,
    pub reply: &'c mut Reply,
}

/// The reply of an `Async` command.
pub type Later = Pin<Box<dyn Future<Output = Result<Reply>>>>;

pub struct Started {
    pub reply: Later,
    /// It may wait for long, so nothing starts after it, and it is dropped if its connection closes.
    pub may_block: bool,
}

pub fn later(session: &Session, work: impl AsyncFnOnce(&mut Reply) -> Result + 'static) -> Result<Later> {
    let mut reply = Reply::new(session.client.protocol.get());
    Ok(Box::pin(async move {
        work(&mut reply).await?;
        reply.check_size(0).map(|()| reply)
    }))
}

pub const fn row(
    name: &'static str,
    arity: i8,
    keys: Keys,
    flags: Flags,
    [syntax, summary]: [&'static str; 2],
    run: Run,
) -> Command {
    Command { name, arity, keys, flags, syntax, summary, run }
}

/// The row of a command such as `CLIENT`, which has only subcommands.
pub const fn container(name: &'static str, summary: &'static str) -> Command {
    row(name, -2, Keys::None, Flags::NONE, ["", summary], Run::Container)
}

/// The row of a container's `HELP`.
pub const fn help(name: &'static str) -> Command {
    row(name, 2, Keys::None, Flags::NONE, ["", "Lists the subcommands."], Run::OnSession(list_subcommands))
}

fn list_subcommands(call: &mut SessionCall, _: Args) -> Result {
    let subcommands = call.table.subcommands(call.command.name.trim_end_matches("|help"));
    call.reply.array(2 * subcommands.len());
    for command in subcommands {
        call.reply.status(&command.usage());
        call.reply.status(&format!("    {}", command.summary));
    }
    Ok(())
}

impl Command {
    pub fn usage(&self) -> String {
        format!("{} {}", self.name.replace('|', " ").to_uppercase(), self.syntax).trim_end().into()
    }

    pub fn is_subcommand(&self) -> bool {
        self.name.contains('|')
    }

    /// As `COMMAND INFO` gives them.
    pub fn reported_flags(&self) -> Flags {
        match self.run {
            Run::OnKeys(_) | Run::Container => self.flags,
            Run::OnSession(_) | Run::Async(_) | Run::Batched(_) => self.flags.and(Flags::NO_SCRIPT),
        }
    }

    fn takes(&self, count: usize) -> bool {
        let arity = usize::from(self.arity.unsigned_abs());
        count == arity || (self.arity < 0 && count > arity)
    }
}

/// The name that Redis gives a group of commands, and the rows of each of its files.
pub type Group = (&'static str, &'static [&'static [Command]]);

type Index = AHashMap<&'static [u8], &'static Command>;

pub struct Table {
    /// Each with its group's name.
    rows: Vec<(&'static str, &'static Command)>,
    top_level: Index,
    subcommands: Index,
}

impl Table {
    pub fn new(groups: &[Group]) -> Self {
        let mut table = Self { rows: Vec::new(), top_level: Index::new(), subcommands: Index::new() };
        for (group, files) in groups {
            for command in files.iter().copied().flatten() {
                let index = if command.is_subcommand() { &mut table.subcommands } else { &mut table.top_level };
                index.insert(command.name.as_bytes(), command);
                table.rows.push((group, command));
            }
        }
        table
    }

    pub fn commands(&self) -> impl Iterator<Item = &'static Command> {
        self.rows.iter().map(|(_, command)| *command)
    }

    pub fn subcommands(&self, container: &str) -> Vec<&'static Command> {
        self.commands().filter(|it| it.name.split_once('|').is_some_and(|(parent, _)| parent == container)).collect()
    }

    pub fn group_of(&self, command: &Command) -> &'static str {
        self.rows.iter().find(|(_, other)| other.name == command.name).map_or("", |(group, _)| group)
    }

    pub fn get(&self, name: &[u8]) -> Option<&'static Command> {
        look_up(&self.top_level, name).or_else(|| look_up(&self.subcommands, name))
    }

    /// The command that `argv` starts with, and its arguments. `argv` must not be empty.
    pub fn resolve<'a>(&self, argv: Args<'a>) -> std::result::Result<(&'static Command, Args<'a>), Unresolved> {
        let first = look_up(&self.top_level, argv[0]).ok_or_else(|| unknown(argv))?;
        let (command, args) = match (first.run, &argv[1..]) {
            (Run::Container, [name, args @ ..]) => {
                (self.get(&[argv[0], name].join(&b'|')).ok_or_else(|| unknown_subcommand(first, name))?, args)
            }
            (_, args) => (first, args),
        };
        match command.name {
            // The one container that means something alone.
            "command" => self.resolve(&[b"command", b"info"]),
            _ if command.takes(argv.len()) => Ok((command, args)),
            _ => Err(Unresolved::Arity(command)),
        }
    }
}

fn look_up(index: &Index, name: &[u8]) -> Option<&'static Command> {
    let mut buffer = [0; LONGEST_NAME];
    buffer.get_mut(..name.len())?.copy_from_slice(name);
    buffer.make_ascii_lowercase();
    index.get(&buffer[..name.len()]).copied()
}

/// Why a request names no command that can run.
pub enum Unresolved {
    Unknown(Error),
    Arity(&'static Command),
}

impl From<Unresolved> for Error {
    fn from(unresolved: Unresolved) -> Self {
        match unresolved {
            Unresolved::Unknown(error) => error,
            Unresolved::Arity(command) => Self::arity(command.name),
        }
    }
}

fn unknown(argv: Args) -> Unresolved {
    let mut quoted = String::new();
    for arg in &argv[1..] {
        let Some(room @ 1..) = 128usize.checked_sub(quoted.len()) else { break };
        quoted += &format!("'{}' ", excerpt(&arg[..arg.len().min(room)]));
    }
    let lead = if quoted.is_empty() { "" } else { ", with args beginning with: " };
    Unresolved::Unknown(format!("ERR unknown command '{}'{lead}{quoted}", excerpt(argv[0])).into())
}

fn unknown_subcommand(container: &Command, name: &[u8]) -> Unresolved {
    let container = container.name.to_uppercase();
    Unresolved::Unknown(format!("ERR unknown subcommand '{}'. Try {container} HELP.", excerpt(name)).into())
}
