//! The `RL.` commands that block networks and ban clients.

use ipnet::IpNet;
use redis::Value;

use super::rows::{Row, list, row_count, text, time_left};
use super::target::{Target, duration};
use crate::admin::db::has_room;
use crate::admin::protocol::{Args, Error, Result, excerpt};
use crate::admin::state::Run::Async;
use crate::admin::state::{Command, Flags, Keys, Later, Session, later, row};
use crate::keyspace::LogName;
use crate::limiter::{BLOCKS_KEY, Ban, Block};
use crate::policy::parse_network;
use crate::zset::Millis;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.block", -3, Keys::None, Flags::GROW,
        ["network duration [reason]", "Answers 403 to every request from a network, for a time."],
        Async(block)),
    row("rl.unblock", 2, Keys::None, Flags::WRITE, ["network", "Lifts a network's block."], Async(unblock)),
    row("rl.ban", -4, Keys::None, Flags::WRITE,
        ["policy client duration [reason]", "Refuses a client for a time."],
        Async(ban)),
    row("rl.unban", 3, Keys::None, Flags::WRITE,
        ["policy client", "Lifts a client's ban, and keeps its log."],
        Async(unban)),
    row("rl.bans", -1, Keys::None, Flags::READ,
        ["[count]", "Lists the blocks and bans, with the time left and the reason."],
        Async(bans)),
];

const USUAL_ROWS: usize = 100;
const LONGEST_REASON: usize = 200;

fn network(argument: &[u8]) -> Result<IpNet> {
    parse_network(argument).ok_or_else(|| {
        format!("ERR '{}' is not an address or a network, such as 203.0.113.0/24", excerpt(argument)).into()
    })
}

/// The remaining arguments, so that a reason needs no quotes.
fn reason(words: Args) -> Result<Option<String>> {
    match String::from_utf8(words.join(&b' ')) {
        Ok(reason) if reason.len() <= LONGEST_REASON && !reason.contains(char::is_control) => {
            Ok(Some(reason).filter(|reason| !reason.is_empty()))
        }
        _ => Err(format!("ERR a reason is one line of text, of at most {LONGEST_REASON} bytes").into()),
    }
}

fn block(session: &Session, args: Args) -> Result<Later> {
    let network = network(args[0])?;
    let length = duration(args[1])?;
    let reason = reason(&args[2..])?;
    if !has_room(&session.server.keyspace, BLOCKS_KEY, 0) {
        return Err(Error::OUT_OF_MEMORY);
    }
    let limiter = session.server.limiter.clone();
    let peer = session.client.peer.clone();
    later(session, async move |reply| {
        limiter.block(network, length, reason.clone()).await?;
        tracing::info!(peer, command = "rl.block", %network, detail = format!("for {length}"), reason, "admin write");
        reply.ok();
        Ok(())
    })
}

fn unblock(session: &Session, args: Args) -> Result<Later> {
    let network = network(args[0])?;
    let limiter = session.server.limiter.clone();
    let peer = session.client.peer.clone();
    later(session, async move |reply| {
        let was_blocked = limiter.unblock(network).await?;
        if was_blocked {
            tracing::info!(peer, command = "rl.unblock", %network, "admin write");
        }
        reply.count(was_blocked.into());
        Ok(())
    })
}

fn ban(session: &Session, args: Args) -> Result<Later> {
    let target = Target::read(session, args)?;
    let length = duration(args[2])?;
    let reason = reason(&args[3..])?.unwrap_or_else(|| "by an operator".into());
    later(session, async move |reply| {
        target.limiter.ban(&target.policy, &target.client, length, &reason).await?;
        target.log_write("rl.ban", &format!("for {length}"));
        reply.ok();
        Ok(())
    })
}

fn unban(session: &Session, args: Args) -> Result<Later> {
    let target = Target::read(session, args)?;
    later(session, async move |reply| {
        let was_banned = target.limiter.unban(&target.policy, &target.client).await?;
        if was_banned {
            target.log_write("rl.unban", "");
        }
        reply.count(was_banned.into());
        Ok(())
    })
}

fn bans(session: &Session, args: Args) -> Result<Later> {
    let count = match args {
        [] => USUAL_ROWS,
        [count] => row_count(count)?,
        _ => return Err(Error::SYNTAX),
    };
    let limiter = session.server.limiter.clone();
    later(session, async move |reply| {
        let bans = limiter.bans(count).await?;
        // Neither a long list of blocks nor a flood of bans may hide the other.
        let blocks = limiter.local().blocks().list(count - bans.len().min(count / 2));
        let now = limiter.local().keyspace().clock().now();
        let ending = |until: Millis, reason: Option<String>| {
            [("left_ms", time_left(until, now)), ("reason", reason.map_or(Value::Nil, text))]
        };
        let block_row = |Block { network, until, reason }| -> Row {
            [("kind", text("block")), ("network", text(network))].into_iter().chain(ending(until, reason)).collect()
        };
        let policies = &limiter.rules().policies;
        let ban_row = |Ban { log, until, reason }| -> Option<Row> {
            let LogName { policy, client, .. } = LogName::parse(&log)?;
            let by_policy = || policies.named(policy)?.ban.map(|_| "over the limit".into());
            let [policy, client] = [policy, client].map(|name| Value::BulkString(name.into()));
            let named = [("kind", text("ban")), ("policy", policy), ("client", client)];
            Some(named.into_iter().chain(ending(until, reason.or_else(by_policy))).collect())
        };
        let rows = blocks.into_iter().map(block_row).chain(bans.into_iter().filter_map(ban_row));
        reply.value(&list(rows.take(count)));
        Ok(())
    })
}
