//! The `RL.` commands that only read. A field's name says its unit.

use std::sync::Arc;

use redis::Value;

use super::target::{Target, account_of, policy_named};
use crate::admin::protocol::{Args, Error, Result, at_least, parser};
use crate::admin::state::Run::{Async, OnSession};
use crate::admin::state::{Command, Flags, Keys, Later, Session, SessionCall, later, row};
use crate::keyspace::LogName;
use crate::limiter::Outcome;
use crate::policy::{Policy, Source};
use crate::zset::Millis;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.policies", 1, Keys::None, Flags::READ,
        ["", "Lists the policies, with what each has decided."],
        OnSession(policies)),
    row("rl.client", -2, Keys::None, Flags::READ,
        ["policy [value...]", "Gives the name of the client with these raw values."],
        OnSession(client)),
    row("rl.status", 3, Keys::None, Flags::READ,
        ["policy client", "Shows a client's use of each limit, and its tier, ban and override."],
        Async(status)),
    row("rl.top", -1, Keys::None, Flags::READ,
        ["[policy] [count]", "Lists the clients that have used most."],
        Async(top)),
    row("rl.refused", -1, Keys::None, Flags::READ,
        ["[policy] [count]", "Lists the clients that were refused most in the last ten minutes."],
        OnSession(refused)),
];

const USUAL_ROWS: usize = 10;
const MOST_ROWS: usize = 1000;

type Row = Vec<(&'static str, Value)>;

fn text(value: impl ToString) -> Value {
    Value::BulkString(value.to_string().into())
}

fn number(value: impl TryInto<i64>) -> Value {
    Value::Int(value.try_into().unwrap_or(i64::MAX))
}

fn map(row: Row) -> Value {
    Value::Map(row.into_iter().map(|(name, value)| (text(name), value)).collect())
}

fn list(rows: impl Iterator<Item = Row>) -> Value {
    Value::Array(rows.map(map).collect())
}

fn row_for(name: LogName<'_>) -> Row {
    vec![("policy", Value::BulkString(name.policy.into())), ("client", Value::BulkString(name.client.into()))]
}

fn policies(call: &mut SessionCall, _: Args) -> Result {
    let rules = call.session.server.limiter.rules();
    let row = |(index, policy): (usize, &Arc<Policy>)| {
        let mode = match (policy.shadow, policy.deny) {
            (true, _) => "shadow",
            (_, true) => "deny",
            _ => "enforce",
        };
        let settings = [
            ("policy", text(&policy.name)),
            ("key", text(policy.key.describe(", "))),
            ("limit", text(&policy.limits)),
            ("mode", text(mode)),
        ];
        let totals = Outcome::ALL.map(|outcome| (outcome.name(), number(rules.total(index, outcome))));
        settings.into_iter().chain(totals).collect()
    };
    call.reply.value(&list(rules.policies.all().iter().enumerate().map(row)));
    Ok(())
}

fn client(call: &mut SessionCall, args: Args) -> Result {
    let key = &policy_named(call.session, args[0])?.key;
    let mut values = args[1..].to_vec();
    let sources = key.sources.iter().filter(|source| **source != Source::Global);
    let accounts: Vec<_> =
        sources.zip(&values).map(|(source, value)| account_of(call.session, source, value)).collect();
    for (value, account) in values.iter_mut().zip(&accounts) {
        *value = account.as_ref().map_or(*value, |account| account.as_bytes());
    }
    let name = key.client_of(&values);
    call.reply.bulk(name.map_err(|problem| format!("ERR {problem}"))?);
    Ok(())
}

fn status(session: &Session, args: Args) -> Result<Later> {
    let Target { limiter, policy, client, .. } = Target::read(session, args)?;
    later(session, async move |reply| {
        let status = limiter.status(&policy, &client).await?;
        let from_now = |time: Millis| number(time.saturating_sub(status.now));
        let limits = status.usages.iter().map(|usage| {
            vec![
                ("limit", text(usage.limit)),
                ("used", number(usage.used)),
                ("remaining", number(usage.remaining())),
                ("next_slot_ms", from_now(usage.frees_at)),
            ]
        });
        let overridden = status.companions.overridden_until.as_ref();
        let row = vec![
            ("tier", policy.tier(status.tier).map_or(Value::Nil, |tier| text(&tier.name))),
            ("limits", list(limits)),
            ("in_flight", number(status.in_flight)),
            ("ban_left_ms", status.companions.banned_until.map_or(Value::Nil, from_now)),
            ("override", overridden.map_or(Value::Nil, |(limits, _)| text(limits))),
            ("override_left_ms", overridden.map_or(Value::Nil, |(_, until)| from_now(*until))),
        ];
        reply.value(&map(row));
        Ok(())
    })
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
