//! The `RL.` commands: the limiter's own view of policies and clients.

mod act;
pub mod forward;
mod report;

use std::sync::Arc;

use ipnet::IpNet;

use super::args::Args;
use super::error::{Error, Result, excerpt};
use super::resp::{Protocol, Reply};
use super::session::Session;
use super::table::Run::{Async, Free};
use super::table::{Command, Flags, Keys, Later, row};
use crate::keyspace::LogName;
use crate::limiter::{Limiter, StoreError};
use crate::policy::{Name, Policy, Source};

/// Reads the settings again, and says what came of it. It may block.
pub type Reload = Arc<dyn Fn() -> std::result::Result<String, String> + Send + Sync>;

const READ: Flags = Flags::READ.and(Flags::NO_SCRIPT);
const WRITE: Flags = Flags::WRITE.and(Flags::NO_SCRIPT);

#[rustfmt::skip]
pub const COMMANDS: &[Command] = &[
    row("rl.policies", 1, Keys::None, READ, ["", "Lists the policies, with what each has decided."], Free(report::policies)),
    row("rl.client", -2, Keys::None, READ,
        ["policy [value...]", "Gives the name of the client with these raw values."],
        Free(report::client)),
    row("rl.status", 3, Keys::None, READ,
        ["policy client", "Shows a client's use of each limit, and its tier, ban and override."],
        Async(report::status)),
    row("rl.top", -1, Keys::None, READ, ["[policy] [count]", "Lists the clients that have used most."], Async(report::top)),
    row("rl.refused", -1, Keys::None, READ,
        ["[policy] [count]", "Lists the clients that were refused most in the last ten minutes."],
        Free(report::refused)),
    row("rl.ban", 4, Keys::None, WRITE, ["policy client duration", "Refuses a client for a time."], Async(act::ban)),
    row("rl.reset", 3, Keys::None, WRITE, ["policy client", "Forgets a client's log and ban."], Async(act::reset)),
    row("rl.override", -4, Keys::None, WRITE,
        ["policy client (limit duration | OFF)", "Gives a client another limit for a time."],
        Async(act::set_override)),
    row("rl.reload", 1, Keys::None, WRITE, ["", "Reads the settings again."], Async(act::reload)),
];

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        let code = if error == StoreError::WrongType { "WRONGTYPE" } else { "ERR" };
        format!("{code} {error}").into()
    }
}

fn later(protocol: Protocol, work: impl AsyncFnOnce(&mut Reply) -> Result + 'static) -> Result<Later> {
    Ok(Box::pin(async move {
        let mut reply = Reply::new(protocol);
        work(&mut reply).await?;
        reply.check_size(0).map(|()| reply)
    }))
}

fn policy_named(session: &Session, name: &[u8]) -> Result<Arc<Policy>> {
    let found = session.server.limiter.rules().policies.named(name).cloned();
    found.ok_or_else(|| format!("ERR no policy is named '{}': RL.POLICIES lists them", excerpt(name)).into())
}

/// The account, if `value` is given for an `account` key and is one of its credentials.
fn account_of(session: &Session, source: &Source, value: &[u8]) -> Option<String> {
    session.server.settings.account_of.as_ref().filter(|_| *source == Source::Account)?(value)
}

/// The client that a command's first two arguments name.
struct Subject {
    limiter: Arc<Limiter>,
    policy: Arc<Policy>,
    client: Name,
    peer: String,
}

impl Subject {
    fn read(session: &Session, args: Args) -> Result<Self> {
        let (policy, client) = (policy_named(session, args[0])?, Name::from_slice(args[1]));
        let name = policy.log_name(&client);
        let is_log = LogName::parse(&name).is_some_and(|name| name.companion.is_none());
        let key = session.server.keyspace.key(&name);
        let exists = || session.server.keyspace.lock(key.shard().into()).get(key).is_some();
        let mut parts = policy.key.sources.iter().zip(client.split(|&byte| byte == b'|'));
        let is_credential =
            parts.any(|(source, part)| account_of(session, source, part).is_some_and(|name| name.as_bytes() != part));
        // For a raw key, any command would answer as if all were well, apply to nobody, and put the key in the log.
        let is_name = (policy.key.can_spell(&client) && !is_credential) || exists();
        if !is_log
            || !is_name
            || client.is_empty()
            || client.iter().any(|byte| !byte.is_ascii_graphic() || b"{}".contains(byte))
        {
            let is_network = excerpt(&client).parse::<IpNet>().is_ok();
            return Err(if is_network { Self::A_NETWORK } else { Self::NOT_A_NAME });
        }
        Ok(Self { limiter: session.server.limiter.clone(), policy, client, peer: session.client.peer.clone() })
    }

    const NOT_A_NAME: Error =
        Error::fixed("ERR no client of this policy is named so: RL.CLIENT turns one raw key or address into a name");

    const A_NETWORK: Error = Error::fixed(
        "ERR that is a network, not one client: to block it, add a policy with `match = { ip = ... }` and `deny = true`",
    );

    fn log_write(&self, command: &str, detail: &str) {
        let key = self.policy.log_name(&self.client);
        let detail = Some(detail).filter(|detail| !detail.is_empty());
        tracing::info!(peer = self.peer, command, key = %key.escape_ascii(), detail, "admin write");
    }
}
