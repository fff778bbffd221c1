//! `COMMAND`: the table, as clients read it.

use crate::admin::args::Args;
use crate::admin::error::Result;
use crate::admin::resp::Reply;
use crate::admin::session::Session;
use crate::admin::table::syntax::{self, Argument, Kind};
use crate::admin::table::{self, Command, Flags, Keys};

fn top_level() -> impl Iterator<Item = &'static Command> {
    table::commands().filter(|command| !command.name.contains('|'))
}

/// The commands that are named, or all if none is.
fn named(names: Args) -> Vec<Option<&'static Command>> {
    if names.is_empty() { top_level().map(Some).collect() } else { names.iter().map(|name| table::get(name)).collect() }
}

pub fn count(_: &mut Session, _: Args, reply: &mut Reply) -> Result {
    reply.count(top_level().count());
    Ok(())
}

pub fn list(_: &mut Session, args: Args, reply: &mut Reply) -> Result {
    if !args.is_empty() {
        return Err("ERR FILTERBY is not supported".into());
    }
    reply.array(table::commands().count());
    table::commands().for_each(|command| reply.bulk(command.name));
    Ok(())
}

pub fn help(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    let container = session.client.last_command.get().split('|').next().and_then(|name| table::get(name.as_bytes()));
    let subcommands: Vec<_> = container.iter().flat_map(|container| container.subcommands()).collect();
    reply.array(2 * subcommands.len());
    for command in subcommands {
        reply.status(&command.usage());
        reply.status(&format!("    {}", command.summary));
    }
    Ok(())
}

pub fn get_keys(_: &mut Session, words: Args, reply: &mut Reply) -> Result {
    let (command, args) = table::resolve(words).map_err(|_| "ERR Invalid command specified")?;
    let keys: Vec<_> = command.keys.of(args).collect();
    if keys.is_empty() {
        return Err("ERR The command has no key arguments".into());
    }
    reply.array(keys.len());
    keys.iter().for_each(|key| reply.bulk(key));
    Ok(())
}

pub fn info(_: &mut Session, names: Args, reply: &mut Reply) -> Result {
    let commands = named(names);
    reply.array(commands.len());
    for command in commands {
        match command {
            Some(command) => write_info(command, reply),
            None => reply.null(),
        }
        reply.check_size(0)?;
    }
    Ok(())
}

fn write_statuses(reply: &mut Reply, statuses: &[impl AsRef<str>]) {
    reply.set(statuses.len());
    statuses.iter().for_each(|status| reply.status(status.as_ref()));
}

fn write_info(command: &'static Command, reply: &mut Reply) {
    reply.array(10);
    reply.bulk(command.name);
    reply.integer(command.arity.into());
    let mut flags: Vec<_> = command.flags.names().collect();
    let (first, last) = match command.keys {
        Keys::None | Keys::Counted(_) => (0, 0),
        Keys::One | Keys::OneThenCounted => (1, 1),
        Keys::Two => (1, 2),
        Keys::All => (1, -1),
        Keys::AllButLast => (1, -2),
    };
    flags.extend(matches!(command.keys, Keys::Counted(_) | Keys::OneThenCounted).then_some("movablekeys"));
    write_statuses(reply, &flags);
    let shift = first * i64::from(command.name.contains('|'));
    [first + shift, last + shift, first].into_iter().for_each(|number| reply.integer(number));
    let access = [(Flags::WRITE, "@write"), (Flags::READ, "@read")].into_iter();
    let categories = access.filter(|(flag, _)| command.flags.has(*flag)).map(|(_, name)| name);
    write_statuses(reply, &categories.collect::<Vec<_>>());
    // No tips and no key specifications: they serve the routing of a cluster.
    reply.set(0);
    reply.set(0);
    reply.array(command.subcommands().count());
    command.subcommands().for_each(|subcommand| write_info(subcommand, reply));
}

pub fn docs(_: &mut Session, names: Args, reply: &mut Reply) -> Result {
    write_docs(&named(names).into_iter().flatten().collect::<Vec<_>>(), reply)
}

fn write_docs(commands: &[&'static Command], reply: &mut Reply) -> Result {
    reply.map(commands.len());
    for command in commands {
        let (arguments, subcommands) = (syntax::parse(command.syntax), command.subcommands().collect::<Vec<_>>());
        reply.bulk(command.name);
        reply.map(2 + usize::from(!arguments.is_empty()) + usize::from(!subcommands.is_empty()));
        ["summary", command.summary, "group", command.group()].iter().for_each(|text| reply.bulk(text));
        if !arguments.is_empty() {
            write_arguments(&arguments, reply);
        }
        if !subcommands.is_empty() {
            reply.bulk("subcommands");
            write_docs(&subcommands, reply)?;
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
