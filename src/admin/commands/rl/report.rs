//! The `RL.` commands that describe a policy or one client.

use std::sync::Arc;

use redis::Value;

use super::rows::{list, map, number, text, time_left};
use super::target::{Target, account_of, policy_named};
use crate::admin::protocol::{Args, Result};
use crate::admin::state::Run::{Async, OnSession};
use crate::admin::state::{Command, Flags, Keys, Later, Session, SessionCall, later, row};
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
];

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
        let from_now = |time: Millis| time_left(time, status.now);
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
