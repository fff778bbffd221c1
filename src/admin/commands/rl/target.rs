//! The arguments of `RL.` commands: a policy, a client, a duration.

use std::str::FromStr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::admin::protocol::{Args, Error, Result, excerpt};
use crate::admin::state::Session;
use crate::keyspace::LogName;
use crate::limiter::{Limiter, StoreError};
use crate::policy::{Name, Policies, Policy, Source, Span};

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        let code = if error == StoreError::WrongType { "WRONGTYPE" } else { "ERR" };
        format!("{code} {error}").into()
    }
}

pub fn place_of_policy(policies: &Policies, name: &[u8]) -> Result<usize> {
    let found = policies.all().binary_search_by(|policy| policy.name.as_bytes().cmp(name));
    found.map_err(|_| format!("ERR no policy is named '{}': RL.POLICIES lists them", excerpt(name)).into())
}

pub fn policy_named(session: &Session, name: &[u8]) -> Result<Arc<Policy>> {
    let policies = &session.server.limiter.rules().policies;
    Ok(policies.all()[place_of_policy(policies, name)?].clone())
}

pub fn parse<T: FromStr<Err = String>>(argument: &[u8]) -> Result<T> {
    let text = excerpt(argument);
    if text.len() != argument.len() {
        return Err(Error::SYNTAX);
    }
    text.parse().map_err(|problem| format!("ERR {problem}").into())
}

pub fn duration(argument: &[u8]) -> Result<Span> {
    Some(parse::<Span>(argument)?).filter(|span| !span.is_zero()).ok_or("ERR expected a duration above zero".into())
}

/// The account, if `value` is given for an `account` key and is one of its credentials.
pub fn account_of(session: &Session, source: &Source, value: &[u8]) -> Option<String> {
    session.server.settings.account_of.as_ref().filter(|_| *source == Source::Account)?(value)
}

/// Gives the name of the client's log, if the policy can have such a client.
pub fn check_name(session: &Session, policies: &Policies, policy: &Policy, client: &[u8]) -> Result<Name> {
    let name = policy.log_name(client);
    let is_log = || LogName::parse(&name).is_some_and(|name| name.companion.is_none());
    let is_printable =
        || !client.is_empty() && client.iter().all(|byte| byte.is_ascii_graphic() && !b"{}".contains(byte));
    let exists = || {
        let key = session.server.keyspace.key(&name);
        session.server.keyspace.lock(key.shard().into()).get(key).is_some()
    };
    // A raw API key in place of the client's name is refused: it would match no log, and be written to ours.
    let is_credential = || {
        let mut parts = policy.key.sources.iter().zip(client.split(|&byte| byte == b'|'));
        let has_accounts = !policies.credentials().account_from.is_empty();
        has_accounts
            && parts.any(|(source, part)| account_of(session, source, part).is_some_and(|name| name.as_bytes() != part))
    };
    if (policy.key.can_spell(client) && !is_credential()) || (is_log() && is_printable() && exists()) {
        return Ok(name);
    }
    // Where no request names clients, a worker may use any text. It means the log that `RL.CLIENT` names.
    let is_named_freely = policy.matchers.is_empty() || policies.credentials().account_from.is_empty();
    if is_named_freely
        && policy.key.sources == [Source::Account]
        && !is_credential()
        && let Ok(spelled) = policy.key.client_of(&[client])
    {
        return Ok(policy.log_name(spelled.as_bytes()));
    }
    Err(if excerpt(client).parse::<IpNet>().is_ok() { Target::A_NETWORK } else { Target::NOT_A_NAME })
}

/// The client that a command's first two arguments name.
pub struct Target {
    pub limiter: Arc<Limiter>,
    pub policy: Arc<Policy>,
    pub client: Name,
    peer: String,
}

impl Target {
    pub fn read(session: &Session, args: Args) -> Result<Self> {
        let policy = policy_named(session, args[0])?;
        let log = check_name(session, &session.server.limiter.rules().policies, &policy, args[1])?;
        let client = Name::from_slice(policy.client_in(&log));
        Ok(Self { limiter: session.server.limiter.clone(), policy, client, peer: session.client.peer.clone() })
    }

    const NOT_A_NAME: Error =
        Error::fixed("ERR no client of this policy is named so: RL.CLIENT turns one raw key or address into a name");

    const A_NETWORK: Error = Error::fixed("ERR that is a network, not one client: RL.BLOCK blocks it");

    pub fn log_write(&self, command: &str, detail: &str) {
        let key = self.policy.log_name(&self.client);
        let detail = Some(detail).filter(|detail| !detail.is_empty());
        tracing::info!(peer = self.peer, command, key = %key.escape_ascii(), detail, "admin write");
    }
}
