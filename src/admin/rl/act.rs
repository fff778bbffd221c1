//! The `RL.` commands that change something.

use std::str::FromStr;

use super::{Subject, later};
use crate::admin::args::{Args, is};
use crate::admin::error::{Error, Result, excerpt};
use crate::admin::resp::Protocol;
use crate::admin::session::Session;
use crate::admin::table::Later;
use crate::policy::{Limits, Span};

fn parse<T: FromStr<Err = String>>(argument: &[u8]) -> Result<T> {
    let text = excerpt(argument);
    if text.len() != argument.len() {
        return Err(Error::SYNTAX);
    }
    text.parse().map_err(|problem| format!("ERR {problem}").into())
}

fn duration(argument: &[u8]) -> Result<Span> {
    Some(parse::<Span>(argument)?).filter(|span| !span.is_zero()).ok_or("ERR expected a duration above zero".into())
}

pub fn ban(session: &Session, args: Args, protocol: Protocol) -> Result<Later> {
    let (who, length) = (Subject::read(session, args)?, duration(args[2])?);
    later(protocol, async move |reply| {
        who.limiter.ban(&who.policy, &who.client, length).await?;
        who.log_write("rl.ban", &format!("for {length}"));
        reply.ok();
        Ok(())
    })
}

pub fn reset(session: &Session, args: Args, protocol: Protocol) -> Result<Later> {
    let who = Subject::read(session, args)?;
    later(protocol, async move |reply| {
        let removed = who.limiter.reset(&who.policy, &who.client).await?;
        if removed > 0 {
            who.log_write("rl.reset", "");
        }
        reply.count(removed);
        Ok(())
    })
}

pub fn set_override(session: &Session, args: Args, protocol: Protocol) -> Result<Later> {
    let who = Subject::read(session, args)?;
    let given: Option<(Limits, Span)> = match args[2..] {
        [off] if is(off, "off") => None,
        [limits, length] => Some((parse(limits)?, duration(length)?)),
        _ => return Err("ERR expected a limit and a duration, such as 1000/h 2d, or OFF".into()),
    };
    let cost = who.policy.highest_cost();
    if let Some(count) = given.as_ref().and_then(|(limits, _)| limits.smallest_count()).filter(|count| *count < cost) {
        return Err(format!("ERR a request of this policy can cost {cost}, which never fits a limit of {count}").into());
    }
    later(protocol, async move |reply| {
        let limits = given.as_ref().map(|(limits, length)| (limits, *length));
        who.limiter.set_override(&who.policy, &who.client, limits).await?;
        who.log_write("rl.override", &limits.map_or("off".into(), |(limits, length)| format!("{limits} for {length}")));
        reply.ok();
        Ok(())
    })
}

pub fn reload(session: &Session, _: Args, protocol: Protocol) -> Result<Later> {
    let reload = session.server.reload.clone();
    tracing::info!(peer = session.client.peer, command = "rl.reload", "admin write");
    later(protocol, async move |reply| {
        let outcome =
            tokio::task::spawn_blocking(move || reload()).await.unwrap_or_else(|error| Err(error.to_string()));
        reply.status(&outcome.map_err(|problem| format!("ERR {problem}"))?);
        Ok(())
    })
}
