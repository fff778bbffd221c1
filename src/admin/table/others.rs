//! The rows of the commands on keys, transactions, scripts, the connection and the server.

use super::Run::{Container, Free, Held};
use super::{Command, Flags, Keys, row};
use crate::admin::commands::expiry::{Since, Unit};
use crate::admin::commands::{connection, expiry, introspection, keys, keyspace, server};
use crate::admin::{script, transaction};

const OPENING: Flags = Flags::NO_SCRIPT.and(Flags::NO_AUTH);
const CONTROL: Flags = Flags::NO_SCRIPT.and(Flags::NO_QUEUE);
const READ_ALL: Flags = Flags::READ.and(Flags::NO_SCRIPT);
const WRITE_ALL: Flags = Flags::WRITE.and(Flags::NO_SCRIPT);

const fn container(name: &'static str, summary: &'static str) -> Command {
    row(name, -2, Keys::None, Flags::NONE, ["", summary], Container)
}

const fn help(name: &'static str) -> Command {
    row(name, 2, Keys::None, Flags::NO_SCRIPT, ["", "Lists the subcommands."], Free(introspection::help))
}

#[rustfmt::skip]
pub const KEYS: &[Command] = &[
    row("del", -2, Keys::All, Flags::WRITE, ["key...", "Deletes keys."], Held(keys::delete)),
    row("unlink", -2, Keys::All, Flags::WRITE, ["key...", "As DEL."], Held(keys::delete)),
    row("exists", -2, Keys::All, Flags::READ, ["key...", "Counts the keys that exist."], Held(keys::exists)),
    row("type", 2, Keys::One, Flags::READ, ["key", "Answers zset or none."], Held(keys::kind)),
    row("rename", 3, Keys::Two, Flags::WRITE, ["source destination", "Renames a key."], Held(keys::rename)),
    row("renamenx", 3, Keys::Two, Flags::WRITE,
        ["source destination", "Renames a key, unless the new name is taken."],
        Held(keys::rename_if_free)),
    row("copy", -3, Keys::Two, Flags::GROW, ["source destination [DB index] [REPLACE]", "Copies a key."], Held(keys::copy)),
    row("scan", -2, Keys::None, READ_ALL,
        ["cursor [MATCH pattern] [COUNT count] [TYPE type]", "Lists keys, a step at a time."],
        Free(keyspace::scan)),
    row("keys", 2, Keys::None, READ_ALL, ["pattern", "Lists the keys that fit a pattern."], Free(keyspace::keys)),
    row("randomkey", 1, Keys::None, READ_ALL, ["", "Picks a key at random."], Free(keyspace::random_key)),
    row("expire", -3, Keys::One, Flags::WRITE,
        ["key seconds [NX | XX | GT | LT]", "Makes a key expire after some seconds."],
        Held(|call, args| expiry::set(call, args, Unit::Seconds, Since::Now))),
    row("pexpire", -3, Keys::One, Flags::WRITE,
        ["key milliseconds [NX | XX | GT | LT]", "Makes a key expire after some milliseconds."],
        Held(|call, args| expiry::set(call, args, Unit::Millis, Since::Now))),
    row("expireat", -3, Keys::One, Flags::WRITE,
        ["key seconds [NX | XX | GT | LT]", "Makes a key expire at a Unix time in seconds."],
        Held(|call, args| expiry::set(call, args, Unit::Seconds, Since::Epoch))),
    row("pexpireat", -3, Keys::One, Flags::WRITE,
        ["key milliseconds [NX | XX | GT | LT]", "Makes a key expire at a Unix time in milliseconds."],
        Held(|call, args| expiry::set(call, args, Unit::Millis, Since::Epoch))),
    row("ttl", 2, Keys::One, Flags::READ,
        ["key", "Gives the seconds until a key expires."],
        Held(|call, args| expiry::get(call, args, Unit::Seconds, Since::Now))),
    row("pttl", 2, Keys::One, Flags::READ,
        ["key", "Gives the milliseconds until a key expires."],
        Held(|call, args| expiry::get(call, args, Unit::Millis, Since::Now))),
    row("expiretime", 2, Keys::One, Flags::READ,
        ["key", "Gives the Unix second at which a key expires."],
        Held(|call, args| expiry::get(call, args, Unit::Seconds, Since::Epoch))),
    row("pexpiretime", 2, Keys::One, Flags::READ,
        ["key", "Gives the Unix millisecond at which a key expires."],
        Held(|call, args| expiry::get(call, args, Unit::Millis, Since::Epoch))),
    row("persist", 2, Keys::One, Flags::WRITE, ["key", "Stops a key from expiring."], Held(expiry::persist)),
    container("object", "Looks inside a key."),
    help("object|help"),
    row("object|encoding", 3, Keys::One, Flags::READ, ["key", "Answers log, listpack or skiplist."], Held(keys::encoding)),
];

#[rustfmt::skip]
pub const TRANSACTIONS: &[Command] = &[
    row("multi", 1, Keys::None, CONTROL, ["", "Starts to queue commands."], Free(transaction::multi)),
    row("exec", 1, Keys::None, CONTROL, ["", "Runs the queued commands as one."], Free(transaction::exec)),
    row("discard", 1, Keys::None, CONTROL, ["", "Drops the queued commands."], Free(transaction::discard)),
    row("watch", -2, Keys::All, CONTROL, ["key...", "Makes EXEC fail if these keys change."], Free(transaction::watch)),
    row("unwatch", 1, Keys::None, Flags::NO_SCRIPT, ["", "Forgets the watched keys."], Free(transaction::unwatch)),
];

#[rustfmt::skip]
pub const SCRIPTS: &[Command] = &[
    row("eval", -3, Keys::Counted(1), Flags::NO_SCRIPT.and(Flags::COMPILE),
        ["script numkeys [key...] [arg...]", "Runs a Lua script."],
        Held(script::eval)),
    row("evalsha", -3, Keys::Counted(1), Flags::NO_SCRIPT,
        ["sha1 numkeys [key...] [arg...]", "Runs a remembered script."],
        Held(script::eval_sha)),
    row("eval_ro", -3, Keys::Counted(1), READ_ALL.and(Flags::COMPILE),
        ["script numkeys [key...] [arg...]", "As EVAL, without writes."],
        Held(script::eval)),
    row("evalsha_ro", -3, Keys::Counted(1), READ_ALL,
        ["sha1 numkeys [key...] [arg...]", "As EVALSHA, without writes."],
        Held(script::eval_sha)),
    container("script", "Manages remembered scripts."),
    help("script|help"),
    row("script|load", 3, Keys::None, Flags::NO_SCRIPT, ["script", "Remembers a script."], Free(script::load)),
    row("script|exists", -3, Keys::None, Flags::NO_SCRIPT,
        ["sha1...", "Says which scripts are remembered."],
        Free(script::exists)),
    row("script|flush", -2, Keys::None, Flags::NO_SCRIPT, ["[ASYNC | SYNC]", "Forgets all scripts."], Free(script::flush)),
    container("function", "Redis's stored functions, of which there are none here."),
    help("function|help"),
    row("function|flush", -2, Keys::None, Flags::NO_SCRIPT,
        ["[ASYNC | SYNC]", "Succeeds, for tools that clear a server before use."],
        Free(|_, _, reply| { reply.ok(); Ok(()) })),
];

#[rustfmt::skip]
pub const CONNECTION: &[Command] = &[
    row("hello", -1, Keys::None, OPENING,
        ["[protover [AUTH username password] [SETNAME name]]", "Chooses RESP2 or RESP3."],
        Free(connection::hello)),
    row("auth", -2, Keys::None, OPENING, ["[username] password", "Gives the password."], Free(connection::auth)),
    row("ping", -1, Keys::None, Flags::NONE, ["[message]", "Answers PONG, or the message."], Held(connection::ping)),
    row("echo", 2, Keys::None, Flags::NONE, ["message", "Answers the message."], Held(connection::ping)),
    row("quit", -1, Keys::None, OPENING.and(CONTROL), ["", "Closes the connection."], Free(connection::quit)),
    row("reset", 1, Keys::None, OPENING.and(CONTROL), ["", "Makes the connection as new."], Free(connection::reset)),
    row("select", 2, Keys::None, Flags::NONE, ["index", "Accepts 0, the only database."], Held(connection::select)),
    container("client", "Names and lists connections."),
    help("client|help"),
    row("client|id", 2, Keys::None, Flags::NO_SCRIPT, ["", "Gives this connection's id."], Free(connection::client_id)),
    row("client|setname", 3, Keys::None, Flags::NO_SCRIPT, ["name", "Names this connection."], Free(connection::set_name)),
    row("client|getname", 2, Keys::None, Flags::NO_SCRIPT, ["", "Gives that name."], Free(connection::get_name)),
    row("client|setinfo", 4, Keys::None, Flags::NO_SCRIPT,
        ["(LIB-NAME name | LIB-VER version)", "Notes the client library."],
        Free(connection::set_info)),
    row("client|info", 2, Keys::None, Flags::NO_SCRIPT, ["", "Describes this connection."], Free(connection::client_info)),
    row("client|list", -2, Keys::None, Flags::NO_SCRIPT,
        ["[TYPE type | ID id...]", "Describes all connections."],
        Free(connection::client_list)),
];

#[rustfmt::skip]
pub const SERVER: &[Command] = &[
    row("dbsize", 1, Keys::None, READ_ALL, ["", "Counts the keys."], Free(keyspace::size)),
    row("flushdb", -1, Keys::None, WRITE_ALL, ["[ASYNC | SYNC]", "Deletes every key, logs too."], Free(keyspace::flush)),
    row("flushall", -1, Keys::None, WRITE_ALL, ["[ASYNC | SYNC]", "As FLUSHDB."], Free(keyspace::flush)),
    row("time", 1, Keys::None, Flags::NONE, ["", "Gives the limiter's time."], Held(connection::time)),
    row("info", -1, Keys::None, Flags::NO_SCRIPT, ["[section...]", "Describes the server."], Free(server::info)),
    container("memory", "Reports on memory."),
    help("memory|help"),
    row("memory|usage", -3, Keys::One, Flags::READ,
        ["key [SAMPLES count]", "Gives the bytes that a key takes."],
        Held(keys::memory_usage)),
    container("config", "Settings, under Redis's names."),
    help("config|help"),
    row("config|get", -3, Keys::None, Flags::NO_SCRIPT,
        ["pattern...", "Gives the settings that Redis tools ask for."],
        Free(server::config_get)),
    row("config|set", -4, Keys::None, WRITE_ALL,
        ["(name value)...", "Sets the zset-max-listpack-* sizes, which only OBJECT ENCODING heeds."],
        Free(server::config_set)),
    row("config|resetstat", 2, Keys::None, Flags::NO_SCRIPT,
        ["", "Sets INFO's counts of connections and commands to zero."],
        Free(server::reset_counts)),
    row("command", -1, Keys::None, Flags::NONE, ["", "Describes the commands."], Container),
    help("command|help"),
    row("command|count", 2, Keys::None, Flags::NO_SCRIPT, ["", "Counts the commands."], Free(introspection::count)),
    row("command|list", -2, Keys::None, Flags::NO_SCRIPT, ["", "Names the commands."], Free(introspection::list)),
    row("command|info", -2, Keys::None, Flags::NO_SCRIPT,
        ["[name...]", "Gives commands' arity, flags and key positions."],
        Free(introspection::info)),
    row("command|docs", -2, Keys::None, Flags::NO_SCRIPT,
        ["[name...]", "Gives commands' syntax and summary."],
        Free(introspection::docs)),
    row("command|getkeys", -3, Keys::None, Flags::NO_SCRIPT,
        ["command [arg...]", "Picks the keys out of a command."],
        Free(introspection::get_keys)),
];
