//! Commands about the server as a whole.

use std::time::SystemTime;

use bytesize::ByteSize;

use crate::admin::limits::{AUTHENTICATED, SCRIPT, max_connections};
use crate::admin::protocol::{Args, Error, Glob, Result, at_least, excerpt, integer, is, is_flush_mode, one_of};
use crate::admin::state::Run::{OnKeys, OnSession};
use crate::admin::state::{Call, Command, Flags, Keys, REDIS_VERSION, Server, SessionCall, container, help, row};
use crate::keyspace::{Record, Shards};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("dbsize", 1, Keys::None, Flags::READ, ["", "Counts the keys."], OnSession(size)),
    row("flushdb", -1, Keys::None, Flags::WRITE, ["[ASYNC | SYNC]", "Deletes every key, logs too."], OnSession(flush)),
    row("flushall", -1, Keys::None, Flags::WRITE, ["[ASYNC | SYNC]", "As FLUSHDB."], OnSession(flush)),
    row("time", 1, Keys::None, Flags::NONE, ["", "Gives the limiter's time."], OnKeys(time)),
    row("info", -1, Keys::None, Flags::NONE, ["[section...]", "Describes the server."], OnSession(info)),
    container("memory", "Reports on memory."),
    help("memory|help"),
    row("memory|usage", -3, Keys::One, Flags::READ,
        ["key [SAMPLES count]", "Gives the bytes that a key takes."],
        OnKeys(memory_usage)),
    container("config", "Settings, under Redis's names."),
    help("config|help"),
    row("config|get", -3, Keys::None, Flags::NONE,
        ["pattern...", "Gives the settings that Redis tools ask for."],
        OnSession(config_get)),
    row("config|set", -4, Keys::None, Flags::WRITE,
        ["(name value)...", "Sets the zset-max-listpack-* sizes, which only OBJECT ENCODING heeds."],
        OnSession(config_set)),
    row("config|resetstat", 2, Keys::None, Flags::NONE,
        ["", "Sets INFO's counts of connections and commands to zero."],
        OnSession(reset_counts)),
];

/// Redis's thresholds between its two encodings, by their present and former names, as indexes of `listpack_limits`.
const LISTPACK_LIMITS: [(&str, usize); 4] = [
    ("zset-max-listpack-entries", 0),
    ("zset-max-listpack-value", 1),
    ("zset-max-ziplist-entries", 0),
    ("zset-max-ziplist-value", 1),
];

fn size(call: &mut SessionCall, _: Args) -> Result {
    call.reply.count(call.session.server.keyspace.totals(Shards::ALL).keys);
    Ok(())
}

fn flush(call: &mut SessionCall, args: Args) -> Result {
    if !is_flush_mode(args) {
        return Err(Error::SYNTAX);
    }
    call.session.server.keyspace.retain(Shards::ALL, |_, _| false);
    tracing::info!(peer = call.session.client.peer, command = "flushall", key = "*", "admin write");
    call.reply.ok();
    Ok(())
}

/// The limiter's time, by which logs are scored. Its clock counts milliseconds; the wall clock adds the rest.
fn time(call: &mut Call, _: Args) -> Result {
    let millis = call.server.keyspace.clock().now();
    let wall = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
    let micros = wall.clamp(millis.saturating_mul(1000), millis.saturating_mul(1000).saturating_add(999));
    call.reply.array(2);
    call.reply.bulk((micros / 1_000_000).to_string());
    call.reply.bulk((micros % 1_000_000).to_string());
    Ok(())
}

fn memory_usage(call: &mut Call, args: Args) -> Result {
    for option in args[1..].chunks(2) {
        match option {
            [name, samples] if is(name, "samples") && integer(samples)? >= 0 => {}
            _ => return Err(Error::SYNTAX),
        }
    }
    match call.db.set(args[0]) {
        set if set.is_empty() => call.reply.null(),
        set => call.reply.count(size_of::<Record>() + args[0].len() + set.heap_bytes()),
    }
    Ok(())
}

/// Each of `INFO`'s sections, as its title and its lines.
fn sections(server: &Server) -> [(&'static str, Vec<String>); 7] {
    let keyspace = &server.keyspace;
    let uptime = server.started.elapsed().as_secs();
    let totals = keyspace.totals(Shards::ALL);
    let clients = server.clients.by_id.borrow();
    let about = vec![
        format!("redis_version:{REDIS_VERSION}"),
        format!("weirgate_version:{}", env!("CARGO_PKG_VERSION")),
        "redis_mode:standalone".into(),
        format!("arch_bits:{}", usize::BITS),
        format!("process_id:{}", std::process::id()),
        format!("uptime_in_seconds:{uptime}"),
        format!("uptime_in_days:{}", uptime / 86_400),
    ];
    let connections = vec![
        format!("connected_clients:{}", clients.len()),
        format!("maxclients:{}", max_connections()),
        format!("blocked_clients:{}", clients.values().filter(|client| client.is_blocked.get()).count()),
    ];
    let size = |name, bytes: usize| format!("{name}:{bytes}\r\n{name}_human:{}", ByteSize(bytes as u64));
    let memory = vec![
        size("used_memory", keyspace.used_memory()),
        size("used_memory_operators", keyspace.operator_memory()),
        size("maxmemory", keyspace.max_memory()),
        "maxmemory_policy:noeviction".into(),
    ];
    let stats = vec![
        format!("total_connections_received:{}", server.connections_received.get()),
        format!("total_commands_processed:{}", server.commands_processed.get()),
        format!("total_entries:{}", totals.entries),
    ];
    [
        ("Server", about),
        ("Clients", connections),
        ("Memory", memory),
        ("Persistence", vec!["loading:0".into(), "aof_enabled:0".into()]),
        ("Stats", stats),
        ("Replication", vec!["role:master".into(), "connected_slaves:0".into()]),
        ("Keyspace", Vec::from_iter((totals.keys > 0).then(|| format!("db0:keys={}", totals.keys)))),
    ]
}

fn info(call: &mut SessionCall, args: Args) -> Result {
    let is_wanted = |title: &str| {
        args.is_empty()
            || args.iter().any(|arg| [title, "all", "default", "everything"].iter().any(|name| is(arg, name)))
    };
    let wanted = sections(&call.session.server).into_iter().filter(|(title, _)| is_wanted(title));
    let texts =
        wanted.map(|(title, lines)| lines.iter().fold(format!("# {title}\r\n"), |text, line| text + line + "\r\n"));
    call.reply.verbatim(&texts.collect::<Vec<_>>().join("\r\n"));
    Ok(())
}

fn config_get(call: &mut SessionCall, patterns: Args) -> Result {
    let server = &call.session.server;
    let mut settings = vec![
        ("appendonly", "no".into()),
        ("busy-call.reply-threshold", SCRIPT.time.as_millis().to_string()),
        ("databases", "1".into()),
        ("maxclients", max_connections().to_string()),
        ("maxmemory", server.keyspace.max_memory().to_string()),
        ("maxmemory-policy", "noeviction".into()),
        ("proto-max-bulk-len", AUTHENTICATED.argument_bytes.to_string()),
        ("save", String::new()),
        ("timeout", "0".into()),
    ];
    settings.extend(LISTPACK_LIMITS.map(|(name, index)| (name, server.listpack_limits.get()[index].to_string())));
    let mut wanted = Vec::new();
    for pattern in patterns {
        let pattern = pattern.to_ascii_lowercase();
        let pattern = Glob::new(&pattern);
        for (name, _) in &settings {
            if !wanted.contains(name) && pattern.matches(name.as_bytes())? {
                wanted.push(*name);
            }
        }
    }
    settings.retain(|(name, _)| wanted.contains(name));
    call.reply.map(settings.len());
    for (name, value) in settings {
        call.reply.bulk(name);
        call.reply.bulk(value);
    }
    Ok(())
}

fn config_set(call: &mut SessionCall, args: Args) -> Result {
    let mut limits = call.session.server.listpack_limits.get();
    for pair in args.chunks(2) {
        let [name, value] = pair else { return Err(Error::SYNTAX) };
        let index = one_of(name, &LISTPACK_LIMITS).ok_or_else(|| {
            let name = excerpt(name);
            format!(
                "ERR Unknown option or number of arguments for CONFIG SET - '{name}'; edit weirgate's settings file"
            )
        })?;
        limits[index] = at_least(0, value, "ERR CONFIG SET failed - argument couldn't be parsed into an integer")?;
    }
    call.session.server.listpack_limits.set(limits);
    call.reply.ok();
    Ok(())
}

fn reset_counts(call: &mut SessionCall, _: Args) -> Result {
    call.session.server.connections_received.take();
    call.session.server.commands_processed.take();
    call.reply.ok();
    Ok(())
}
