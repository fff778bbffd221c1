//! The `RL.` commands that list who uses most, and who is refused most.

use std::cmp::Reverse;
use std::sync::Arc;

use redis::Value;

use super::rows::{Row, list, number, row_count, text, time_left};
use super::target::{parse, policy_named};
use crate::admin::protocol::{Args, Error, Result, is, parser};
use crate::admin::state::Run::{Async, OnSession};
use crate::admin::state::{Command, Flags, Keys, Later, Session, SessionCall, later, row};
use crate::keyspace::LogName;
use crate::limiter::{Limiter, NetworkTotal, NetworkTotals, Usage};
use crate::policy::{Policy, Prefixes};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.top", -1, Keys::None, Flags::READ,
        ["[policy] [count] [BY (SHARE | NETWORK [prefixes])]", "Lists the clients or networks that have used most."],
        Async(top)),
    row("rl.refused", -1, Keys::None, Flags::READ,
        ["[policy] [count] [BY NETWORK [prefixes]]", "Lists who was refused most in the last ten minutes."],
        OnSession(refused)),
];

const USUAL_ROWS: usize = 10;

#[derive(Clone, Copy)]
enum By {
    Amount,
    Share,
    Network(Prefixes),
}

struct Query {
    policy: Option<Arc<Policy>>,
    count: usize,
    by: By,
}

impl Query {
    /// A lone number is a count, unless a policy has that name.
    fn read(session: &Session, args: Args) -> Result<Self> {
        let (selection, by) = match args {
            [rest @ .., by, order] if is(by, "by") && is(order, "share") => (rest, By::Share),
            [rest @ .., by, group] if is(by, "by") && is(group, "network") => (rest, By::Network(Prefixes::default())),
            [rest @ .., by, group, prefixes] if is(by, "by") && is(group, "network") => {
                (rest, By::Network(parse(prefixes)?))
            }
            _ => (args, By::Amount),
        };
        let (policy, count) = match *selection {
            [] => (None, USUAL_ROWS),
            [lone] => match policy_named(session, lone) {
                Err(_) if parser::integer(lone).is_some() => (None, row_count(lone)?),
                policy => (Some(policy?), USUAL_ROWS),
            },
            [policy, rows] => (Some(policy_named(session, policy)?), row_count(rows)?),
            _ => return Err(Error::SYNTAX),
        };
        Ok(Self { policy, count, by })
    }
}

fn client_row(name: LogName<'_>) -> Row {
    vec![("policy", Value::BulkString(name.policy.into())), ("client", Value::BulkString(name.client.into()))]
}

/// `amount` is the name for what is added up.
fn network_row(limiter: &Limiter, total: &NetworkTotal, amount: &'static str) -> Row {
    let now = limiter.local().keyspace().clock().now();
    let blocked_until = limiter.local().blocks().blocked_until(total.network);
    vec![
        ("policy", text(&total.policy)),
        ("network", text(total.network)),
        ("clients", number(total.clients)),
        (amount, number(total.amount)),
        ("percent", number(total.percent)),
        ("block_left_ms", blocked_until.map_or(Value::Nil, |until| time_left(until, now))),
    ]
}

fn top(session: &Session, args: Args) -> Result<Later> {
    let Query { policy, count, by } = Query::read(session, args)?;
    let limiter = session.server.limiter.clone();
    later(session, async move |reply| {
        let policy = policy.as_deref();
        let logs = match by {
            By::Network(prefixes) => {
                let totals = limiter.top_networks(policy, prefixes, count).await?;
                reply.value(&list(totals.iter().map(|total| network_row(&limiter, total, "used"))));
                return Ok(());
            }
            By::Amount => limiter.top(policy, count).await?,
            By::Share => limiter.top_by_share(policy, count).await?,
        };
        let rules = limiter.rules();
        let mut rows = Vec::new();
        for size in logs {
            let Some(name) = LogName::parse(&size.log) else { continue };
            let Some(policy) = rules.policies.named(name.policy) else { continue };
            let usages = limiter.status(policy, name.client).await?.usages.into_iter();
            let shown = if matches!(by, By::Share) { usages.max_by_key(Usage::share) } else { usages.last() };
            let used = shown.map_or(size.used, |usage| usage.used);
            let share = shown.filter(|_| matches!(by, By::Share)).map(|usage| usage.share());
            let mut row = client_row(name);
            row.push(("used", number(used)));
            row.push(("limit", shown.map_or(text("unlimited"), |usage| text(usage.limit))));
            row.extend(share.map(|share| ("percent", number(share / (Usage::WHOLE / 100)))));
            rows.push(((share, used), row));
        }
        rows.sort_by_key(|(rank, _)| Reverse(*rank));
        reply.value(&list(rows.into_iter().map(|(_, row)| row)));
        Ok(())
    })
}

fn refused(call: &mut SessionCall, args: Args) -> Result {
    let Query { policy, count, by } = Query::read(call.session, args)?;
    let limiter = &call.session.server.limiter;
    let now = call.session.server.keyspace.clock().now();
    let all = limiter.refused().list(now);
    let wanted = all.iter().filter_map(|refusals| {
        let name = LogName::parse(&refusals.log)?;
        policy.as_ref().is_none_or(|wanted| wanted.name.as_bytes() == name.policy).then_some((name, refusals))
    });
    let rows = match by {
        By::Amount => list(wanted.take(count).map(|(name, refusals)| {
            let mut row = client_row(name);
            row.push(("refused", number(refusals.count)));
            row.push(("last_ms_ago", number(now.saturating_sub(refusals.last_at))));
            row
        })),
        By::Network(prefixes) => {
            let rules = limiter.rules();
            let mut totals = NetworkTotals::new(&rules.policies, prefixes);
            wanted.for_each(|(name, refusals)| totals.add(name.log, refusals.count));
            list(totals.greatest(count).iter().map(|total| network_row(limiter, total, "refused")))
        }
        By::Share => return Err(Error::SYNTAX),
    };
    call.reply.value(&rows);
    Ok(())
}
