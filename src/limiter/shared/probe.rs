//! Tries all that the limiter will ask of a server, so that one that can never work is found out before it is used.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::cluster_routing::Slot;
use redis::{RedisError, Script, Value};
use tokio::time::timeout;

use super::cluster::{Primary, State};
use super::diagnosis::{refused_commands, unusable};
use super::dial::Dialer;
use super::discovery::Discovery;
use super::link::{self, BACKGROUND_TIMEOUT, Connection, Result, StoreError, within};
use super::names::{Names, StoreKey};
use crate::keyspace::Companion;
use crate::limiter::{Login, StoreSettings, StoreUrl};
use crate::policy::Name;

const SOURCE: &str = include_str!("lua/probe.lua");
/// Twice this is less than a start waits for the store.
const USUAL_CONNECT: Duration = Duration::from_millis(450);
/// So many keys are all but sure to include one that another node of a Cluster holds.
const SCATTERED_KEYS: usize = 32;
/// So many names are all but sure to include one in any given slot.
const MOST_NAMES: usize = 400_000;

impl StoreSettings {
    /// Connects, and tries every primary. It leaves nothing in the store.
    pub async fn test(&self) -> Result<()> {
        let names = Names::new(self);
        let connection = self.checking_scheme(async { Discovery::new(self)?.find().await?.connect().await }).await?;
        let primaries = connection.primaries(State::Down);
        let probes = primaries.iter().map(|primary| probe(&connection, &names, primary.as_ref()));
        within(BACKGROUND_TIMEOUT, try_join_all(probes)).await.map(drop)
    }

    /// TLS on only one side looks like an outage. So if a first `attempt` fails or is slow, this tries the other way.
    pub(super) async fn checking_scheme<T>(&self, attempt: impl Future<Output = Result<T>>) -> Result<T> {
        let is_answer = |error: Option<&StoreError>| matches!(error, None | Some(StoreError::Unusable(_)));
        let mut attempt = pin!(attempt);
        let early = timeout(USUAL_CONNECT, &mut attempt).await;
        if !early.as_ref().is_ok_and(|result| is_answer(result.as_ref().err())) {
            // Without the login, which must not travel in the clear.
            let url = StoreUrl { tls: !self.url.tls, login: Login::default(), database: 0, ..self.url.clone() };
            let dialer = Dialer::new(&Self { url, ..self.clone() });
            let ping = async {
                let mut connection = dialer.connect(self.url.hosts.first().ok_or(StoreError::Unavailable)?).await?;
                Ok(connection.send_packed_command(&redis::cmd("PING")).await?)
            };
            // An attempt that is still under way must not wait long.
            let allowed = if early.is_ok() { BACKGROUND_TIMEOUT } else { USUAL_CONNECT };
            if is_answer(within(allowed, ping).await.err().as_ref()) {
                return Err(match self.url.tls {
                    true => unusable("it has no TLS on this port", "start `store.url` with redis, not rediss"),
                    false => unusable("it needs TLS", "start `store.url` with rediss, not redis"),
                });
            }
        }
        match early {
            Ok(result) => result,
            Err(_) => attempt.await,
        }
    }
}

/// Returns the name of an unused log that the primary holds.
pub(super) async fn probe(connection: &Connection, names: &Names, primary: Option<&Arc<Primary>>) -> Result<Name> {
    let address = primary.map(|primary| &primary.address);
    let send = async |command| connection.send_to(address, &command).await;
    let is_held = |log: &Name| {
        let holder = connection.cluster().and_then(|cluster| cluster.primary_of(Slot::for_key(names.of_log(log))));
        holder.as_ref().map(|holder| &holder.address) == address
    };
    let log = unused_logs().take(MOST_NAMES).find(is_held).ok_or(StoreError::Unavailable)?;
    if primary.is_none() {
        let exists = |log: Name| send(redis::cmd("EXISTS").arg(&names.of_log(&log)[..]).take());
        let answers = try_join_all(unused_logs().take(SCATTERED_KEYS).map(exists)).await?;
        if answers.iter().any(|answer| has_error(answer, "MOVED")) {
            return Err(unusable("it is one node of a Cluster", "start `store.url` with redis+cluster://"));
        }
    }
    let script = |command: &str, script: &str| {
        let keys = [StoreKey::Log, StoreKey::Sums, StoreKey::Companion(Companion::Ban)].map(|key| names.of(&log, key));
        redis::cmd(command).arg(script).arg(keys.len()).arg(&keys[..]).take()
    };
    let mut answer = send(script("EVAL", SOURCE)).await?;
    if has_error(&answer, "CROSSSLOT") {
        names.spread_over_slots();
        answer = send(script("EVAL", SOURCE)).await?;
    }
    if primary.is_none() && has_error(&answer, "READONLY") {
        return Err(unusable("it is a read-only replica", "name the primary in `store.url`"));
    }
    let refused: Vec<String> = link::read(answer.extract_error()?)?;
    if !refused.is_empty() {
        return Err(refused_commands(&refused));
    }
    let by_hash = send(script("EVALSHA", Script::new(SOURCE).get_hash())).await?;
    if !has_error(&by_hash, "NOSCRIPT") {
        by_hash.extract_error()?;
    }
    send(redis::cmd("SCAN").arg(0).arg("COUNT").arg(1).take()).await?.extract_error()?;
    Ok(log)
}

fn unused_logs() -> impl Iterator<Item = Name> {
    (0..).map(|number| Name::from_slice(format!("probe:{number}").as_bytes()))
}

/// Some servers put `ERR` before the code.
fn has_error(answer: &Value, code: &str) -> bool {
    let Value::ServerError(error) = answer else { return false };
    error.code() == code || RedisError::from(error.clone()).to_string().contains(code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_tries_every_command_of_the_script() {
        for call in super::super::call::SOURCE.split("call('").skip(1) {
            let command = call.split('\'').next().unwrap();
            assert!(command == "TIME" || SOURCE.contains(&format!("{{ '{command}'")), "add {command} to probe.lua");
        }
    }
}
