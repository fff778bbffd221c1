//! Blocking networks and lifting bans, and the list of bans, on whichever store is in use.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ipnet::IpNet;

use super::ranking::keep_first;
use super::{Block, Limiter, StoreError};
use crate::keyspace::{Companion, LogName, Shards};
use crate::policy::{Name, Policy, Span};
use crate::zset::{Entry, Millis};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ban {
    pub log: Name,
    pub until: Millis,
    /// An operator's words. `None` for a ban that a policy began.
    pub reason: Option<String>,
}

impl Limiter {
    /// It replaces any block of the very same network.
    pub async fn block(&self, network: IpNet, length: Span, reason: Option<String>) -> Result<(), StoreError> {
        let until = self.local.blocks().now() + length.millis();
        self.set_block(network, Some(&Block { network, until, reason })).await.map(drop)
    }

    /// Says whether this very network was blocked. Blocks of wider and narrower ones stay.
    pub async fn unblock(&self, network: IpNet) -> Result<bool, StoreError> {
        self.set_block(network, None).await
    }

    async fn set_block(&self, network: IpNet, block: Option<&Block>) -> Result<bool, StoreError> {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.set_block(network, block).await,
            _ => {
                let (changes, was_blocked) = self.local.blocks().replacement(network, block);
                self.local.blocks().apply(&changes);
                Ok(was_blocked)
            }
        }
    }

    /// Says whether there was a ban. The log stays.
    pub async fn unban(&self, policy: &Policy, client: &[u8]) -> Result<bool, StoreError> {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.unban(&policy.log_name(client)).await,
            _ => Ok(self.local.unban(policy, client)),
        }
    }

    /// The bans in force that end last.
    pub async fn bans(&self, count: usize) -> Result<Vec<Ban>, StoreError> {
        let now = self.local.keyspace().clock().now();
        let mut latest = BTreeSet::new();
        let mut rank = |key: &[u8], member: &[u8], until: f64| {
            if let Some(LogName { log, companion: Some(Companion::Ban), .. }) = LogName::parse(key)
                && until > now as f64
            {
                let reason = Entry::parse(member).is_none().then(|| String::from_utf8_lossy(member).into_owned());
                keep_first(&mut latest, (Reverse(until as Millis), Name::from_slice(log), reason), count);
            }
        };
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.for_each_ban(rank).await?,
            _ => self.local.keyspace().for_each(Shards::LOGS, |record, _| {
                if record.name().ends_with(Companion::Ban.suffix().as_bytes()) {
                    let last = record.set.len() - 1;
                    record.set.for_each(last..last + 1, |member, until| rank(record.name(), member, until));
                }
            }),
        }
        Ok(latest.into_iter().map(|(Reverse(until), log, reason)| Ban { log, until, reason }).collect())
    }
}
