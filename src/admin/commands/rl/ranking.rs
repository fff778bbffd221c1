//! The `RL.` commands that list who uses most, and who is refused most.

use std::sync::Arc;

use redis::Value;

use super::rows::{Row, list, number, text};
use super::target::policy_named;
use crate::admin::protocol::{Args, Error, Result, at_least, parser};
use crate::admin::state::Run::{Async, OnSession};
use crate::admin::state::{Command, Flags, Keys, Later, Session, SessionCall, later, row};
use crate::keyspace::LogName;
use crate::policy::Policy;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.top", -1, Keys::None, Flags::READ,
        ["[policy] [count]", "Lists the clients that have used most."],
        Async(top)),
    row("rl.refused", -1, Keys::None, Flags::READ,
        ["[policy] [count]", "Lists the clients that were refused most in the last ten minutes."],
        OnSession(refused)),
];

const USUAL_ROWS: usize = 10;
const MOST_ROWS: usize = 1000;

fn row_for(name: LogName<'_>) -> Row {
    vec![("policy", Value::BulkString(name.policy.into())), ("client", Value::BulkString(name.client.into()))]
}

/// `[policy] [count]`. A lone number is a count, unless a policy has that name.
fn selection(session: &Session, args: Args) -> Result<(Option<Arc<Policy>>, usize)> {
    let count = |argument| at_least(1, argument, "ERR the count must be a whole number above zero");
    let (policy, count) = match *args {
        [] => (None, USUAL_ROWS),
        [lone] => match policy_named(session, lone) {
            Err(_) if parser::integer(lone).is_some() => (None, count(lone)?),
            policy => (Some(policy?), USUAL_ROWS),
        },
        [policy, rows] => (Some(policy_named(session, policy)?), count(rows)?),
        _ => return Err(Error::SYNTAX),
    };
    Ok((policy, count.min(MOST_ROWS)))
}

fn top(session: &Session, args: Args) -> Result<Later> {
    let (policy, count) = selection(session, args)?;
    let limiter = session.server.limiter.clone();
    later(session, async move |reply| {
        let rules = limiter.rules();
        let mut rows = Vec::new();
        for size in limiter.top(policy.as_deref(), count).await? {
            let Some(name) = LogName::parse(&size.log) else { continue };
            let Some(policy) = rules.policies.named(name.policy) else { continue };
            let longest = limiter.status(policy, name.client).await?.usages.pop();
            let used = longest.map_or(size.used, |usage| usage.used);
            let mut row = row_for(name);
            row.push(("used", number(used)));
            row.push(("limit", longest.map_or(text("unlimited"), |usage| text(usage.limit))));
            rows.push((used, row));
        }
        rows.sort_by_key(|(used, _)| std::cmp::Reverse(*used));
        reply.value(&list(rows.into_iter().map(|(_, row)| row)));
        Ok(())
    })
}

fn refused(call: &mut SessionCall, args: Args) -> Result {
    let (policy, count) = selection(call.session, args)?;
    let now = call.session.server.keyspace.clock().now();
    let all = call.session.server.limiter.refused().list(now);
    let rows = all.iter().filter_map(|refusals| {
        let name = LogName::parse(&refusals.log)?;
        let mut row =
            policy.as_ref().is_none_or(|wanted| wanted.name.as_bytes() == name.policy).then(|| row_for(name))?;
        row.push(("refused", number(refusals.count)));
        row.push(("last_ms_ago", number(now.saturating_sub(refusals.last_at))));
        Some(row)
    });
    call.reply.value(&list(rows.take(count)));
    Ok(())
}
