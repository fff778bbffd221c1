//! The one table of commands. Dispatch, locking, `COMMAND` and the list in `docs/admin.md` all come from it.

mod others;
mod sorted_sets;
pub mod syntax;

use std::pin::Pin;
use std::sync::LazyLock;

use ahash::AHashMap;

use super::args::Args;
use super::dispatch::Call;
use super::error::{Error, Result, excerpt};
use super::resp::{Protocol, Reply, parser};
use super::session::Session;

/// Each group under the name that Redis gives it.
static GROUPS: &[(&str, &[Command])] = &[
    ("sorted-set", sorted_sets::COMMANDS),
    ("limiter", super::rl::COMMANDS),
    ("generic", others::KEYS),
    ("transactions", others::TRANSACTIONS),
    ("scripting", others::SCRIPTS),
    ("connection", others::CONNECTION),
    ("server", others::SERVER),
];

const LONGEST_NAME: usize = 32;

type Index = AHashMap<&'static [u8], &'static Command>;

static TOP_LEVEL: LazyLock<Index> = LazyLock::new(|| index(false));
static SUBCOMMANDS: LazyLock<Index> = LazyLock::new(|| index(true));

fn index(of_subcommands: bool) -> Index {
    let wanted = commands().filter(|command| command.name.contains('|') == of_subcommands);
    wanted.map(|command| (command.name.as_bytes(), command)).collect()
}

pub struct Command {
    /// In lower case. A subcommand is `client|list`.
    pub name: &'static str,
    /// The number of words, the name included. If negative, at least that many.
    pub arity: i8,
    pub keys: Keys,
    pub flags: Flags,
    /// In the notation of [`syntax`].
    pub syntax: &'static str,
    pub summary: &'static str,
    pub run: Run,
}

/// A reply that is still to come.
pub type Later = Pin<Box<dyn Future<Output = Result<Reply>>>>;

#[derive(Clone, Copy)]
pub enum Run {
    /// With the command's keys held. Only these commands can be called from a script.
    Held(fn(&mut Call, Args) -> Result),
    /// With nothing held.
    Free(fn(&mut Session, Args, &mut Reply) -> Result),
    /// With nothing held, and awaited before the connection's next command. It cannot be part of a transaction.
    Async(fn(&Session, Args, Protocol) -> Result<Later>),
    /// Only its subcommands run.
    Container,
}

/// Which arguments are keys.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keys {
    None,
    One,
    Two,
    All,
    AllButLast,
    /// The argument at this index says how many keys follow it.
    Counted(usize),
    /// A destination, then counted keys.
    OneThenCounted,
}

impl Keys {
    /// A count that is wrong selects no keys; the command then fails before it uses any.
    pub fn of<'a>(self, args: Args<'a>) -> impl Iterator<Item = &'a [u8]> + Clone {
        let counted = |at: usize| args[at + 1..].get(..parser::integer(args[at])?.try_into().ok()?);
        let (fixed, more) = match self {
            Self::None => (0, None),
            Self::One => (1, None),
            Self::Two => (2, None),
            Self::All => (args.len(), None),
            Self::AllButLast => (args.len() - 1, None),
            Self::Counted(at) => (0, counted(at)),
            Self::OneThenCounted => (1, counted(1)),
        };
        args[..fixed].iter().chain(more.unwrap_or_default()).copied()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Flags(u8);

impl Flags {
    pub const NONE: Self = Self(0);
    pub const WRITE: Self = Self(1);
    pub const READ: Self = Self(1 << 1);
    /// A write that can take more memory.
    pub const GROW: Self = Self(1 << 2 | Self::WRITE.0);
    /// A write that can wait.
    pub const BLOCK: Self = Self(1 << 3 | Self::WRITE.0);
    pub const NO_SCRIPT: Self = Self(1 << 4);
    pub const NO_AUTH: Self = Self(1 << 5);
    /// Runs at once inside `MULTI`.
    pub const NO_QUEUE: Self = Self(1 << 6);
    /// The first argument is a script, to be compiled before any log is held.
    pub const COMPILE: Self = Self(1 << 7);

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 == flag.0
    }

    /// As Redis names them.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let names = [
            (Self::WRITE, "write"),
            (Self::READ, "readonly"),
            (Self::GROW, "denyoom"),
            (Self::BLOCK, "blocking"),
            (Self::NO_SCRIPT, "noscript"),
            (Self::NO_AUTH, "no_auth"),
        ];
        names.into_iter().filter(move |(flag, _)| self.has(*flag)).map(|(_, name)| name)
    }
}

/// A row of the table. `usage` is the syntax and the summary.
pub const fn row(
    name: &'static str,
    arity: i8,
    keys: Keys,
    flags: Flags,
    usage: [&'static str; 2],
    run: Run,
) -> Command {
    Command { name, arity, keys, flags, syntax: usage[0], summary: usage[1], run }
}

impl Command {
    pub fn group(&self) -> &'static str {
        let has_this = |commands: &[Self]| commands.iter().any(|command| command.name == self.name);
        GROUPS.iter().find(|(_, commands)| has_this(commands)).map_or("", |(group, _)| group)
    }

    pub fn usage(&self) -> String {
        format!("{} {}", self.name.replace('|', " ").to_uppercase(), self.syntax).trim_end().into()
    }

    pub fn subcommands(&self) -> impl Iterator<Item = &'static Self> {
        commands().filter(|other| other.name.split_once('|').is_some_and(|(parent, _)| parent == self.name))
    }

    fn takes(&self, words: usize) -> bool {
        let arity = usize::from(self.arity.unsigned_abs());
        words == arity || (self.arity < 0 && words > arity)
    }
}

pub fn commands() -> impl Iterator<Item = &'static Command> {
    GROUPS.iter().flat_map(|(_, commands)| *commands)
}

pub fn get(name: &[u8]) -> Option<&'static Command> {
    look_up(&TOP_LEVEL, name).or_else(|| look_up(&SUBCOMMANDS, name))
}

fn look_up(index: &Index, name: &[u8]) -> Option<&'static Command> {
    let mut buffer = [0; LONGEST_NAME];
    buffer.get_mut(..name.len())?.copy_from_slice(name);
    buffer.make_ascii_lowercase();
    index.get(&buffer[..name.len()]).copied()
}

/// Why some words are no command.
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

/// The command that these words name, and its arguments. There must be a word.
pub fn resolve(words: Args<'_>) -> std::result::Result<(&'static Command, Args<'_>), Unresolved> {
    let (command, args) = (look_up(&TOP_LEVEL, words[0]).ok_or_else(|| unknown(words))?, &words[1..]);
    if let Run::Container = command.run {
        return subcommand(command, words);
    }
    if command.takes(words.len()) { Ok((command, args)) } else { Err(Unresolved::Arity(command)) }
}

#[cold]
fn subcommand<'a>(
    container: &'static Command,
    words: Args<'a>,
) -> std::result::Result<(&'static Command, Args<'a>), Unresolved> {
    let Some(name) = words.get(1) else {
        // `COMMAND` is the one container that means something alone.
        let all = get(b"command|info").filter(|_| container.name == "command");
        return all.map(|all| (all, &[][..])).ok_or(Unresolved::Arity(container));
    };
    let found = get(&[words[0], name].join(&b'|')).ok_or_else(|| {
        let (name, container) = (excerpt(name), container.name.to_uppercase());
        Unresolved::Unknown(format!("ERR unknown subcommand '{name}'. Try {container} HELP.").into())
    })?;
    if found.takes(words.len()) { Ok((found, &words[2..])) } else { Err(Unresolved::Arity(found)) }
}

#[cold]
fn unknown(words: Args) -> Unresolved {
    let mut shown = String::new();
    for word in &words[1..] {
        let Some(room @ 1..) = 128usize.checked_sub(shown.len()) else { break };
        shown += &format!("'{}' ", excerpt(&word[..word.len().min(room)]));
    }
    let lead = if shown.is_empty() { "" } else { ", with args beginning with: " };
    Unresolved::Unknown(format!("ERR unknown command '{}'{lead}{shown}", excerpt(words[0])).into())
}

/// The commands as a Markdown table, for the manual.
pub fn command_list() -> String {
    let is_listed = |command: &&Command| !matches!(command.run, Run::Container) && !command.name.ends_with("|help");
    let rows = commands()
        .filter(is_listed)
        .map(|command| format!("| `{}` | {} |\n", command.usage().replace('|', "\\|"), command.summary));
    ["| Command | What it does |\n|---|---|\n".to_owned()].into_iter().chain(rows).collect()
}
