//! `RL.FORGET`.

use super::target::account_of;
use crate::admin::protocol::{Args, Error, Result};
use crate::admin::state::Run::Async;
use crate::admin::state::{Command, Flags, Keys, Later, Session, later, row};
use crate::policy::Source;

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.forget", -2, Keys::None, Flags::WRITE,
        ["account [plan]", "Makes every replica ask the application again about an account's keys."],
        Async(forget)),
];

const LONGEST_ARGUMENT: usize = 4096;

fn forget(session: &Session, args: Args) -> Result<Later> {
    let text = |argument: &[u8]| {
        let text = std::str::from_utf8(argument).ok().filter(|text| (1..=LONGEST_ARGUMENT).contains(&text.len()));
        text.map(str::to_owned).ok_or(Error::SYNTAX)
    };
    let (name, plan) = match *args {
        [name] => (name, None),
        [name, plan] => (name, Some(text(plan)?)),
        _ => return Err(Error::SYNTAX),
    };
    let account = account_of(session, &Source::Account, name).map_or_else(|| text(name), Ok)?;
    let limiter = session.server.limiter.clone();
    let peer = session.client.peer.clone();
    later(session, async move |reply| {
        let keys =
            limiter.forget_account(&account).await?.ok_or("ERR there is no `accounts.lookup_url` to ask again")?;
        if let Some(plan) = &plan {
            limiter.note_plan_of_client(&account, plan).await?;
        }
        // A name that matches nothing may be a key, given by mistake.
        tracing::info!(peer, command = "rl.forget", account = (keys > 0).then_some(account), keys, "admin write");
        reply.count(keys);
        Ok(())
    })
}
