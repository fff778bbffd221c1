//! With a shared store, commands on the limiter's keys go there. The keys here only mirror what this replica admitted.

use std::sync::Arc;

use redis::Value;

use super::later;
use crate::admin::args::{Args, is, is_flush_mode};
use crate::admin::commands::keyspace::write_names;
use crate::admin::commands::sample::{ScanOptions, cursor, reply_with_step};
use crate::admin::db::is_log_key;
use crate::admin::error::{Error, Result};
use crate::admin::resp::{Protocol, Reply};
use crate::admin::session::Session;
use crate::admin::shown::as_text;
use crate::admin::table::{Command, Flags, Keys, Later, Run};
use crate::keyspace::{ShardId, Shards};
use crate::limiter::{ScanCursor, Shared};

const ASK_THE_STORE: Error = Error::fixed(
    "ERR rate: keys are in the shared store, which this port reaches only with SCAN and single-key, non-blocking \
     commands outside transactions and scripts: ask the store directly",
);
/// A cursor is a position above the number of its source: 0 for the operator's own sets, then the store's primaries.
const SOURCE_BITS: u32 = 10;

pub enum Route {
    Here,
    Elsewhere(Later),
}

/// Fails for what can be served neither here nor there. That needs no call, so it can spoil a transaction.
pub fn check(session: &Session, command: &Command, args: Args) -> Result {
    let is_queued = session.queue.is_some() && !command.flags.has(Flags::NO_QUEUE);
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
    has_one_key && matches!(command.run, Run::Held(_)) && !command.flags.has(Flags::BLOCK)
}

fn may_match_logs(pattern: &[u8]) -> bool {
    let mut literal =
        pattern.iter().take_while(|byte| !b"*?[\\".contains(byte)).zip(crate::keyspace::LOG_PREFIX.bytes());
    literal.all(|(a, b)| *a == b)
}

/// For a command that passed [`check`].
pub fn route(
    session: &Session,
    shared: &Arc<Shared>,
    command: &'static Command,
    args: Args,
    reply: &Reply,
) -> Result<Route> {
    let (shared, protocol, keyspace) = (shared.clone(), reply.protocol, session.server.keyspace.clone());
    let peer = session.client.peer.clone();
    let work = match command.name {
        "scan" => scan(session, shared, args, protocol),
        "flushall" | "flushdb" if is_flush_mode(args) => later(protocol, async move |reply| {
            keyspace.retain(Shards::OPERATOR, |_, _| false);
            tracing::info!(peer, command = command.name, "admin write: the shared store is left as it is");
            reply.ok();
            Ok(())
        }),
        "dbsize" => later(protocol, async move |reply| {
            reply.count(keyspace.totals(Shards::OPERATOR).keys);
            Ok(())
        }),
        "randomkey" => Err(ASK_THE_STORE),
        _ if command.keys.of(args).any(is_log_key) => {
            let (key, rest) = (args[0].to_vec(), args[1..].iter().map(|arg| arg.to_vec()).collect::<Vec<_>>());
            later(protocol, async move |reply| {
                let (name, writes) = (command.name.split('|').collect::<Vec<_>>(), command.flags.has(Flags::WRITE));
                let answer = shared.forward(&name, &key, &rest, writes).await?;
                if writes {
                    tracing::info!(peer, command = command.name, key = %key.escape_ascii(), "admin write");
                }
                let answer = if reply.is_resp3() { in_resp3(command.name, &rest, answer) } else { answer };
                write(reply, &answer);
                Ok(())
            })
        }
        _ => return Ok(Route::Here),
    };
    work.map(Route::Elsewhere)
}

fn scan(session: &Session, shared: Arc<Shared>, args: Args, protocol: Protocol) -> Result<Later> {
    let (cursor, keyspace) = (cursor(args[0])?, session.server.keyspace.clone());
    let (source, position) = ((cursor % (1 << SOURCE_BITS)) as usize, cursor >> SOURCE_BITS);
    let options: Vec<Vec<u8>> = args[1..].iter().map(|arg| arg.to_vec()).collect();
    later(protocol, async move |reply| {
        let options: Vec<&[u8]> = options.iter().map(Vec::as_slice).collect();
        let (options, mut names) = (ScanOptions::read(&options, true)?, Vec::new());
        let mut next = 0;
        if source == 0 {
            let from = if position == 0 { usize::MAX } else { position as usize };
            let locked = keyspace.lock(Shards::OPERATOR);
            next = (locked.scan(ShardId::OPERATOR, from, options.count, |it| names.push(it.name().to_vec())) as u64)
                << SOURCE_BITS;
        }
        if next == 0 {
            let from = source.checked_sub(1).map(|primary| ScanCursor { primary, position }).unwrap_or_default();
            // Others' keys are passed over, so that a few logs come in one step even from a store that holds more.
            let (keys, further) = shared.scan(from, options.count.max(100)).await?;
            names.extend(keys);
            if let Some(ScanCursor { primary, position }) = further {
                next = position.checked_mul(1 << SOURCE_BITS).ok_or(ASK_THE_STORE)? + primary as u64 + 1;
            }
        }
        let mut items = Reply::new(protocol);
        let length = write_names(&names, &mut items, |name| options.admits(name))?;
        reply_with_step(reply, next, length, &items)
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

fn write(reply: &mut Reply, value: &Value) {
    match value {
        Value::Int(number) => reply.integer(*number),
        Value::Double(number) => reply.double(*number),
        Value::BulkString(text) => reply.bulk(text),
        Value::SimpleString(text) => reply.status(text),
        Value::Okay => reply.ok(),
        Value::Array(items) => {
            reply.array(items.len());
            items.iter().for_each(|item| write(reply, item));
        }
        Value::ServerError(_) => reply.error(&as_text(value).into()),
        _ => reply.null(),
    }
}
