//! The `RL.` commands that only read. A field's name says its unit.

use std::sync::Arc;

use super::{Subject, account_of, later, policy_named};
use crate::admin::args::{Args, at_least};
use crate::admin::error::{Error, Result};
use crate::admin::resp::{Protocol, Reply, parser};
use crate::admin::session::Session;
use crate::admin::table::Later;
use crate::keyspace::LogName;
use crate::limiter::Outcome;
use crate::policy::{Policy, Source};
use crate::zset::Millis;

const USUAL_ROWS: usize = 10;
const MOST_ROWS: usize = 1000;

enum Field {
    Text(Vec<u8>),
    Number(u64),
    Absent,
    Rows(Vec<Row>),
}

type Row = Vec<(&'static str, Field)>;

fn text(value: impl ToString) -> Field {
    Field::Text(value.to_string().into())
}

fn number(value: impl TryInto<u64>) -> Field {
    value.try_into().map_or(Field::Absent, Field::Number)
}

fn write_row(reply: &mut Reply, row: Row) {
    reply.map(row.len());
    for (name, field) in row {
        reply.bulk(name);
        match field {
            Field::Text(text) => reply.bulk(text),
            Field::Number(number) => reply.integer(number.try_into().unwrap_or(i64::MAX)),
            Field::Absent => reply.null(),
            Field::Rows(rows) => write_rows(reply, rows),
        }
    }
}

fn write_rows(reply: &mut Reply, rows: Vec<Row>) {
    reply.array(rows.len());
    rows.into_iter().for_each(|row| write_row(reply, row));
}

fn who(name: LogName<'_>) -> Row {
    vec![("policy", Field::Text(name.policy.into())), ("client", Field::Text(name.client.into()))]
}

pub fn policies(session: &mut Session, _: Args, reply: &mut Reply) -> Result {
    let rules = session.server.limiter.rules();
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
    write_rows(reply, rules.policies.all().iter().enumerate().map(row).collect());
    Ok(())
}

pub fn client(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let (key, mut values) = (&policy_named(session, args[0])?.key, args[1..].to_vec());
    let sources = key.sources.iter().filter(|source| **source != Source::Global);
    let accounts: Vec<_> = sources.zip(&values).map(|(source, value)| account_of(session, source, value)).collect();
    for (value, account) in values.iter_mut().zip(&accounts) {
        *value = account.as_ref().map_or(*value, |account| account.as_bytes());
    }
    let name = key.client_of(&values);
    reply.bulk(name.map_err(|problem| format!("ERR {problem}"))?);
    Ok(())
}

pub fn status(session: &Session, args: Args, protocol: Protocol) -> Result<Later> {
    let Subject { limiter, policy, client, .. } = Subject::read(session, args)?;
    later(protocol, async move |reply| {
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
            ("tier", policy.tier(status.tier).map_or(Field::Absent, |tier| text(&tier.name))),
            ("limits", Field::Rows(limits.collect())),
            ("in_flight", number(status.in_flight)),
            ("ban_left_ms", status.companions.banned_until.map_or(Field::Absent, from_now)),
            ("override", overridden.map_or(Field::Absent, |(limits, _)| text(limits))),
            ("override_left_ms", overridden.map_or(Field::Absent, |(_, until)| from_now(*until))),
        ];
        write_row(reply, row);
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

pub fn top(session: &Session, args: Args, protocol: Protocol) -> Result<Later> {
    let ((policy, count), limiter) = (selection(session, args)?, session.server.limiter.clone());
    later(protocol, async move |reply| {
        let (rules, mut rows) = (limiter.rules(), Vec::new());
        for size in limiter.top(policy.as_deref(), count).await? {
            let Some(name) = LogName::parse(&size.log) else { continue };
            let Some(policy) = rules.policies.named(name.policy) else { continue };
            let longest = limiter.status(policy, name.client).await?.usages.pop();
            let (used, mut row) = (longest.map_or(size.used, |usage| usage.used), who(name));
            row.push(("used", number(used)));
            row.push(("limit", longest.map_or(text("unlimited"), |usage| text(usage.limit))));
            rows.push((used, row));
        }
        rows.sort_by_key(|(used, _)| std::cmp::Reverse(*used));
        write_rows(reply, rows.into_iter().map(|(_, row)| row).collect());
        Ok(())
    })
}

pub fn refused(session: &mut Session, args: Args, reply: &mut Reply) -> Result {
    let ((policy, count), now) = (selection(session, args)?, session.server.keyspace.clock().now());
    let all = session.server.limiter.refused().list(now);
    let rows = all.iter().filter_map(|refusals| {
        let name = LogName::parse(&refusals.log)?;
        let mut row = policy.as_ref().is_none_or(|wanted| wanted.name.as_bytes() == name.policy).then(|| who(name))?;
        row.push(("refused", number(refusals.count)));
        row.push(("last_ms_ago", number(now.saturating_sub(refusals.last_at))));
        Some(row)
    });
    write_rows(reply, rows.take(count).collect());
    Ok(())
}
