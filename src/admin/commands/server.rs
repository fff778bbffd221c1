//! `INFO` and `CONFIG`.

use bytesize::ByteSize;

use crate::admin::args::{Args, at_least, is, one_of};
use crate::admin::error::{Error, Result, excerpt};
use crate::admin::glob::Glob;
use crate::admin::limits::{AUTHENTICATED, SCRIPT, max_connections};
use crate::admin::resp::Reply;
use crate::admin::session::Session;
use crate::admin::{REDIS_VERSION, Server};
use crate::keyspace::Shards;

/// Redis's thresholds between its two encodings, by their present and former names, as indexes of `listpack_limits`.
const LISTPACK_LIMITS: [(&str, usize); 4] = [
    ("zset-max-listpack-entries", 0),
    ("zset-max-listpack-value", 1),
    ("zset-max-ziplist-entries", 0),
    ("zset-max-ziplist-value", 1),
];

fn sections(server: &Server) -> [(&'static str, Vec<String>); 7] {
    let (keyspace, uptime) = (&server.keyspace, server.started.elapsed().as_secs());
    let (totals, clients) = (keyspace.totals(Shards::ALL), server.clients.borrow());
    let memory = [
        ("used_memory", keyspace.used_memory()),
        ("used_memory_operators", keyspace.operator_memory()),
        ("maxmemory", keyspace.max_memory()),
    ];
    let in_both_forms = |(name, bytes)| [format!("{name}:{bytes}"), format!("{name}_human:{}", ByteSize(bytes as u64))];
    [
        (
            "Server",
            vec![
                format!("redis_version:{REDIS_VERSION}"),
                format!("weirgate_version:{}", env!("CARGO_PKG_VERSION")),
                "redis_mode:standalone".into(),
                format!("arch_bits:{}", usize::BITS),
                format!("process_id:{}", std::process::id()),
                format!("uptime_in_seconds:{uptime}"),
                format!("uptime_in_days:{}", uptime / 86_400),
            ],
        ),
        (
            "Clients",
            vec![
                format!("connected_clients:{}", clients.len()),
                format!("maxclients:{}", max_connections()),
                format!("blocked_clients:{}", clients.values().filter(|client| client.is_blocked.get()).count()),
            ],
        ),
        ("Memory", memory.into_iter().flat_map(in_both_forms).chain(["maxmemory_policy:noeviction".into()]).collect()),
        ("Persistence", vec!["loading:0".into(), "aof_enabled:0".into()]),
        (
            "Stats",
            vec![
                format!("total_connections_received:{}", server.connections_received.get()),
                format!("total_commands_processed:{}", server.commands_processed.get()),
                format!("total_entries:{}", totals.entries),
            ],
        ),
        ("Replication", vec!["role:master".into(), "connected_slaves:0".into()]),
        ("Keyspace", Vec::from_iter((totals.keys > 0).then(|| format!("db0:keys={}", totals.keys)))),
    ]
}

pub fn info(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let is_wanted = |title: &str| {
        args.is_empty()
            || args.iter().any(|arg| [title, "all", "default", "everything"].iter().any(|name| is(arg, name)))
    };
    let wanted = sections(&session.server).into_iter().filter(|(title, _)| is_wanted(title));
    let texts =
        wanted.map(|(title, lines)| lines.iter().fold(format!("# {title}\r\n"), |text, line| text + line + "\r\n"));
    reply.verbatim(&texts.collect::<Vec<_>>().join("\r\n"));
    Ok(())
}

pub fn config_get(session: &mut Session, patterns: Args, reply: &mut Reply) -> Result {
    let server = &session.server;
    let mut settings = vec![
        ("appendonly", "no".into()),
        ("busy-reply-threshold", SCRIPT.time.as_millis().to_string()),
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
    reply.map(settings.len());
    for (name, value) in settings {
        reply.bulk(name);
        reply.bulk(value);
    }
    Ok(())
}

pub fn config_set(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let mut limits = session.server.listpack_limits.get();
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
    session.server.listpack_limits.set(limits);
    reply.ok();
    Ok(())
}

pub fn reset_counts(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    session.server.connections_received.take();
    session.server.commands_processed.take();
    reply.ok();
    Ok(())
}
