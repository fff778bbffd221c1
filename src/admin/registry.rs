//! Gathers every command's row. Dispatch, locking, `COMMAND` and the list in `docs/admin.md` all read this table.

use std::sync::LazyLock;

use super::commands::{
    algebra, connection, expiry, introspection, keys, keyspace, members, pop, range, rl, sample, scripting, server,
    transaction,
};
use super::state::{Command, Group, Run, Table};

const GROUPS: &[Group] = &[
    ("sorted-set", &[members::COMMANDS, range::COMMANDS, pop::COMMANDS, algebra::COMMANDS, sample::COMMANDS]),
    (
        "limiter",
        &[
            rl::take::COMMANDS,
            rl::report::COMMANDS,
            rl::ranking::COMMANDS,
            rl::bans::COMMANDS,
            rl::edit::COMMANDS,
            rl::forget::COMMANDS,
        ],
    ),
    ("generic", &[keys::COMMANDS, keyspace::COMMANDS, expiry::COMMANDS]),
    ("transactions", &[transaction::COMMANDS]),
    ("scripting", &[scripting::COMMANDS]),
    ("connection", &[connection::COMMANDS]),
    ("server", &[server::COMMANDS, introspection::COMMANDS]),
];

pub static TABLE: LazyLock<Table> = LazyLock::new(|| Table::new(GROUPS));

/// The commands as a Markdown table, for the manual.
pub fn command_list() -> String {
    let is_listed = |command: &&Command| !matches!(command.run, Run::Container) && !command.name.ends_with("|help");
    let rows = TABLE
        .commands()
        .filter(is_listed)
        .map(|command| format!("| `{}` | {} |\n", command.usage().replace('|', "\\|"), command.summary));
    ["| Command | What it does |\n|---|---|\n".to_owned()].into_iter().chain(rows).collect()
}

/// The `RL.` commands with their syntax, for `weirgate admin help`.
pub fn limiter_help() -> String {
    let commands = TABLE.commands().filter(|command| command.name.starts_with("rl."));
    let mut help: String = commands.map(|command| format!("{}\n    {}\n", command.usage(), command.summary)).collect();
    help.push_str("\nRedis's commands for sorted sets and keys work too: COMMAND LIST names them all.\n");
    help
}
