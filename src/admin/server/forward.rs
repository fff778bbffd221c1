//! With a shared store, commands on the limiter's keys go there. The keys here only mirror what this replica admitted.

use std::sync::Arc;

use redis::Value;

use crate::admin::commands::expiry;
use crate::admin::commands::sample::{ScanOptions, begin_step, cursor};
use crate::admin::db::is_log_key;
use crate::admin::protocol::{Args, Error, Result, args, is, is_flush_mode};
use crate::admin::state::{Command, Flags, Keys, Later, Run, Session, later};
use crate::keyspace::{LOG_PREFIX, ShardId, Shards};
use crate::limiter::{ScanCursor, Shared};

const ASK_THE_STORE: Error = Error::fixed(
    "ERR rate: keys are in the shared store, which this port reaches only with SCAN and single-key, non-blocking \
     commands outside transactions and scripts: ask the store directly",
);
/// A cursor's low bits say where it is: 0 in the operator's own sets, n in the store's nth primary. The rest is a position.
const SOURCE_BITS: u32 = 10;

/// Fails for a command that neither this port nor the store can serve. It is known before a transaction queues it.
pub fn check(command: &Command, args: Args, is_queued: bool) -> Result {
    let is_possible = match command.name {
        "keys" => !may_match_logs(args[0]) && !is_queued,
        "scan" | "flushall" | "flushdb" | "dbsize" | "randomkey" => !is_queued,
        _ if !command.keys.of(args).any(is_log_key) => true,
        _ => is_forwarded(command, args) && !is_queued,
    };
    if is_possible { Ok(()) } else { Err(ASK_THE_STORE) }
}

fn is_forwarded(command: &Command, args: Args) -> bool {
    let has_one_key = command.keys == Keys::One || (command.keys == Keys::All && args.len() == 1);
    has_one_key && matches!(command.run, Run::OnKeys(_)) && !command.flags.has(Flags::BLOCK)
}

fn may_match_logs(pattern: &[u8]) -> bool {
    let mut literal = pattern.iter().take_while(|byte| !b"*?[\\".contains(byte)).zip(LOG_PREFIX.bytes());
    literal.all(|(a, b)| *a == b)
}

/// Starts a command that passed [`check`], or gives `None` if it runs as it would without a store.
pub fn start(session: &Session, shared: &Arc<Shared>, command: &'static Command, args: Args) -> Result<Option<Later>> {
    let shared = shared.clone();
    let keyspace = session.server.keyspace.clone();
    let peer = session.client.peer.clone();
    let work = match command.name {
        "scan" => scan(session, shared, args),
        "flushall" | "flushdb" if is_flush_mode(args) => later(session, async move |reply| {
            keyspace.retain(Shards::OPERATOR, |_, _| false);
            tracing::info!(peer, command = command.name, "admin write: the shared store is left as it is");
            reply.ok();
            Ok(())
        }),
        "dbsize" => later(session, async move |reply| {
            reply.count(keyspace.totals(Shards::OPERATOR).keys);
            Ok(())
        }),
        "randomkey" => Err(ASK_THE_STORE),
        _ if command.keys.of(args).any(is_log_key) => {
            expiry::check_key(command, args[0])?;
            let key = args[0].to_vec();
            let rest = args::owned(&args[1..]);
            later(session, async move |reply| {
                let name = command.name.split('|').collect::<Vec<_>>();
                let writes = command.flags.has(Flags::WRITE);
                let answer = shared.forward(&name, &key, &rest, writes).await?;
                if writes {
                    tracing::info!(peer, command = command.name, key = %key.escape_ascii(), "admin write");
                }
                reply.value(&if reply.is_resp3() { in_resp3(command.name, &rest, answer) } else { answer });
                Ok(())
            })
        }
        _ => return Ok(None),
    };
    work.map(Some)
}

fn scan(session: &Session, shared: Arc<Shared>, args: Args) -> Result<Later> {
    let cursor = cursor(args[0])?;
    let keyspace = session.server.keyspace.clone();
    let source = (cursor % (1 << SOURCE_BITS)) as usize;
    let position = cursor >> SOURCE_BITS;
    let options = args::owned(&args[1..]);
    later(session, async move |reply| {
        let options = args::borrowed(&options);
        let options = ScanOptions::read(&options, true)?;
        let mut names = Vec::new();
        let mut next = 0;
        if source == 0 {
            let from = if position == 0 { usize::MAX } else { position as usize };
            let locked = keyspace.lock(Shards::OPERATOR);
            let reached = locked.scan(ShardId::OPERATOR, from, options.count, |it| names.push(it.name().to_vec()));
            next = (reached as u64) << SOURCE_BITS;
        }
        if next == 0 {
            let from = source.checked_sub(1).map(|primary| ScanCursor { primary, position }).unwrap_or_default();
            // The store may hold other programs' keys too, which count towards a step without being listed.
            let (keys, further) = shared.scan(from, options.count.max(100)).await?;
            names.extend(keys);
            if let Some(ScanCursor { primary, position }) = further {
                next = position.checked_mul(1 << SOURCE_BITS).ok_or(ASK_THE_STORE)? + primary as u64 + 1;
            }
        }
        begin_step(reply, next);
        options.filter(names).map(|names| reply.bulks(&names))
    })
}

/// The store is asked in RESP2, where scores are text, and a member and its score are not paired.
fn in_resp3(name: &str, rest: &[Vec<u8>], answer: Value) -> Value {
    let score = |value: &Value| redis::from_redis_value_ref(value).map_or_else(|_| value.clone(), Value::Double);
    let pair = |pair: &[Value; 2]| Value::Array(vec![pair[0].clone(), score(&pair[1])]);
    let pops = matches!(name, "zpopmin" | "zpopmax");
    let with_scores = name != "zscan" && rest.iter().any(|argument| is(argument, "withscores"));
    match answer {
        Value::BulkString(_) if matches!(name, "zscore" | "zincrby" | "zadd") => score(&answer),
        Value::Array(scores) if name == "zmscore" => Value::Array(scores.iter().map(score).collect()),
        Value::Array(items) if matches!(name, "zrank" | "zrevrank") || (pops && rest.is_empty()) => {
            items.first_chunk().map_or(Value::Array(Vec::new()), pair)
        }
        Value::Array(items) if pops || with_scores => Value::Array(items.as_chunks().0.iter().map(pair).collect()),
        answer => answer,
    }
}
