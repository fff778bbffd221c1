//! The `RL.` commands that reset a client, override its limit, or reload the settings.

use super::target::{Target, duration, parse};
use crate::admin::protocol::{Args, Result, is};
use crate::admin::state::Run::Async;
use crate::admin::state::{Command, Flags, Keys, Later, Session, later, row};
use crate::policy::{Limits, Span};

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.reset", 3, Keys::None, Flags::WRITE, ["policy client", "Forgets a client's log and ban."], Async(reset)),
    row("rl.override", -4, Keys::None, Flags::WRITE,
        ["policy client (limit duration | OFF)", "Gives a client another limit for a time."],
        Async(set_override)),
    row("rl.reload", 1, Keys::None, Flags::WRITE, ["", "Reads the settings again."], Async(reload)),
];

fn reset(session: &Session, args: Args) -> Result<Later> {
    let target = Target::read(session, args)?;
    later(session, async move |reply| {
        let removed = target.limiter.reset(&target.policy, &target.client).await?;
        if removed > 0 {
            target.log_write("rl.reset", "");
        }
        reply.count(removed);
        Ok(())
    })
}

fn set_override(session: &Session, args: Args) -> Result<Later> {
    let target = Target::read(session, args)?;
    let given: Option<(Limits, Span)> = match args[2..] {
        [off] if is(off, "off") => None,
        [limits, length] => Some((parse(limits)?, duration(length)?)),
        _ => return Err("ERR expected a limit and a duration, such as 1000/h 2d, or OFF".into()),
    };
    let cost = target.policy.highest_cost();
    if let Some(count) = given.as_ref().and_then(|(limits, _)| limits.smallest_count()).filter(|count| *count < cost) {
        return Err(format!("ERR a request of this policy can cost {cost}, which never fits a limit of {count}").into());
    }
    later(session, async move |reply| {
        let limits = given.as_ref().map(|(limits, length)| (limits, *length));
        target.limiter.set_override(&target.policy, &target.client, limits).await?;
        target.log_write(
            "rl.override",
            &limits.map_or("off".into(), |(limits, length)| format!("{limits} for {length}")),
        );
        reply.ok();
        Ok(())
    })
}

fn reload(session: &Session, _: Args) -> Result<Later> {
    let reload = session.server.reload.clone();
    tracing::info!(peer = session.client.peer, command = "rl.reload", "admin write");
    later(session, async move |reply| {
        let outcome =
            tokio::task::spawn_blocking(move || reload()).await.unwrap_or_else(|error| Err(error.to_string()));
        reply.status(&outcome.map_err(|problem| format!("ERR {problem}"))?);
        Ok(())
    })
}
