//! `COMMAND`: the table, as clients read it.

use super::syntax::{self, Argument, Kind};
use crate::admin::protocol::{Args, Reply, Result};
use crate::admin::state::Run::{Container, OnSession};
use crate::admin::state::{Command, Flags, Keys, SessionCall, Table, help, row};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("command", -1, Keys::None, Flags::NONE, ["", "Describes the commands."], Container),
    help("command|help"),
    row("command|count", 2, Keys::None, Flags::NONE, ["", "Counts the commands."], OnSession(count)),
    row("command|list", -2, Keys::None, Flags::NONE, ["", "Names the commands."], OnSession(list)),
    row("command|info", -2, Keys::None, Flags::NONE,
        ["[name...]", "Gives commands' arity, flags and key positions."],
        OnSession(info)),
    row("command|docs", -2, Keys::None, Flags::NONE,
        ["[name...]", "Gives commands' syntax and summary."],
        OnSession(docs)),
    row("command|getkeys", -3, Keys::None, Flags::NONE,
        ["command [arg...]", "Picks the keys out of a command."],
        OnSession(get_keys)),
];

fn top_level(table: &Table) -> impl Iterator<Item = &'static Command> {
    table.commands().filter(|command| !command.is_subcommand())
}

/// The commands that are named, or all if none is.
fn named(table: &Table, names: Args) -> Vec<Option<&'static Command>> {
    if names.is_empty() {
        top_level(table).map(Some).collect()
    } else {
        names.iter().map(|name| table.get(name)).collect()
    }
}

fn count(call: &mut SessionCall, _: Args) -> Result {
    call.reply.count(top_level(call.table).count());
    Ok(())
}

fn list(call: &mut SessionCall, args: Args) -> Result {
    if !args.is_empty() {
        return Err("ERR FILTERBY is not supported".into());
    }
    call.reply.bulks(&Vec::from_iter(call.table.commands().map(|command| command.name)));
    Ok(())
}

fn get_keys(call: &mut SessionCall, argv: Args) -> Result {
    let (command, args) = call.table.resolve(argv).map_err(|_| "ERR Invalid command specified")?;
    let keys: Vec<_> = command.keys.of(args).collect();
    if keys.is_empty() {
        return Err("ERR The command has no key arguments".into());
    }
    call.reply.bulks(&keys);
    Ok(())
}

fn info(call: &mut SessionCall, names: Args) -> Result {
    let commands = named(call.table, names);
    call.reply.array(commands.len());
    for command in commands {
        match command {
            Some(command) => write_info(call.table, command, call.reply),
            None => call.reply.null(),
        }
        call.reply.check_size(0)?;
    }
    Ok(())
}

fn write_statuses(reply: &mut Reply, statuses: &[impl AsRef<str>]) {
    reply.set(statuses.len());
    statuses.iter().for_each(|status| reply.status(status.as_ref()));
}

fn write_info(table: &Table, command: &'static Command, reply: &mut Reply) {
    reply.array(10);
    reply.bulk(command.name);
    reply.integer(command.arity.into());
    let mut flags: Vec<_> = command.reported_flags().names().collect();
    let (first, last) = match command.keys {
        Keys::None | Keys::Counted(_) => (0, 0),
        Keys::One | Keys::OneThenCounted => (1, 1),
        Keys::Two => (1, 2),
        Keys::All => (1, -1),
        Keys::AllButLast => (1, -2),
    };
    flags.extend(matches!(command.keys, Keys::Counted(_) | Keys::OneThenCounted).then_some("movablekeys"));
    write_statuses(reply, &flags);
    let shift = first * i64::from(command.is_subcommand());
    [first + shift, last + shift, first].into_iter().for_each(|number| reply.integer(number));
    let access = [(Flags::WRITE, "@write"), (Flags::READ, "@read")].into_iter();
    let categories = access.filter(|(flag, _)| command.flags.has(*flag)).map(|(_, name)| name);
    write_statuses(reply, &categories.collect::<Vec<_>>());
    // No tips and no key specifications: they serve the routing of a cluster.
    reply.set(0);
    reply.set(0);
    let subcommands = table.subcommands(command.name);
    reply.array(subcommands.len());
    subcommands.iter().for_each(|subcommand| write_info(table, subcommand, reply));
}

fn docs(call: &mut SessionCall, names: Args) -> Result {
    write_docs(call.table, &named(call.table, names).into_iter().flatten().collect::<Vec<_>>(), call.reply)
}

fn write_docs(table: &Table, commands: &[&'static Command], reply: &mut Reply) -> Result {
    reply.map(commands.len());
    for command in commands {
        let arguments = syntax::parse(command.syntax);
        let subcommands = table.subcommands(command.name);
        reply.bulk(command.name);
        reply.map(2 + usize::from(!arguments.is_empty()) + usize::from(!subcommands.is_empty()));
        ["summary", command.summary, "group", table.group_of(command)].iter().for_each(|text| reply.bulk(text));
        if !arguments.is_empty() {
            write_arguments(&arguments, reply);
        }
        if !subcommands.is_empty() {
            reply.bulk("subcommands");
            write_docs(table, &subcommands, reply)?;
        }
        reply.check_size(0)?;
    }
    Ok(())
}

fn write_arguments(arguments: &[Argument], reply: &mut Reply) {
    reply.bulk("arguments");
    reply.array(arguments.len());
    for argument in arguments {
        let (kind, parts) = match &argument.kind {
            Kind::Value(kind) => (*kind, None),
            Kind::Keyword => ("pure-token", None),
            Kind::OneOf(parts) => ("oneof", Some(parts)),
            Kind::Block(parts) => ("block", Some(parts)),
        };
        let flags = [(argument.is_optional, "optional"), (argument.repeats, "multiple")];
        let flags: Vec<_> = flags.into_iter().filter_map(|(is_set, name)| is_set.then_some(name)).collect();
        reply.map(3 + usize::from(argument.token.is_some()) + usize::from(parts.is_some()));
        ["name", &argument.name.to_lowercase(), "type", kind].iter().for_each(|text| reply.bulk(text));
        argument.token.iter().flat_map(|token| ["token", token]).for_each(|text| reply.bulk(text));
        reply.bulk("flags");
        write_statuses(reply, &flags);
        if let Some(parts) = parts {
            write_arguments(parts, reply);
        }
    }
}
