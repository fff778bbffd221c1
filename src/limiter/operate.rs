//! What an operator asks and does, on whichever store is in use.

use super::{ClientStatus, Limiter, LogSize, StoreError};
use crate::policy::{Charge, Limits, Policy, Span};

impl Limiter {
    pub async fn status(&self, policy: &Policy, client: &[u8]) -> Result<ClientStatus, StoreError> {
        self.status_in_tier(policy, client, self.tier_of_client(policy, client).await?).await
    }

    /// The status of a charge's log. After an upgrade, it is the new process's.
    pub async fn status_of(&self, charge: &Charge<'_>) -> Result<ClientStatus, StoreError> {
        match self.local.status_in_successor(charge) {
            Some(status) => Ok(status),
            None => self.status_in_tier(charge.policy, charge.client_bytes(), charge.tier).await,
        }
    }

    pub async fn status_in_tier(&self, policy: &Policy, client: &[u8], tier: u16) -> Result<ClientStatus, StoreError> {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.status(policy, client, tier).await,
            _ => Ok(self.local.status_in_tier(policy, client, tier)),
        }
    }

    pub async fn ban(&self, policy: &Policy, client: &[u8], length: Span, reason: &str) -> Result<(), StoreError> {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.ban(&policy.log_name(client), length, reason).await?,
            _ => self.local.ban(policy, client, length, reason),
        }
        Ok(())
    }

    /// Forgets the client's log and ban, and returns how many of the two there were.
    pub async fn reset(&self, policy: &Policy, client: &[u8]) -> Result<usize, StoreError> {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.reset(&policy.log_name(client)).await,
            _ => Ok(self.local.reset(policy, client)),
        }
    }

    /// Gives the client other limits for a time; `None` ends that.
    pub async fn set_override(
        &self,
        policy: &Policy,
        client: &[u8],
        limits: Option<(&Limits, Span)>,
    ) -> Result<(), StoreError> {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.set_override(&policy.log_name(client), limits).await?,
            _ => self.local.set_override(policy, client, limits),
        }
        Ok(())
    }

    /// The logs that have used most in their policy's longest window, the most first.
    pub async fn top(&self, policy: Option<&Policy>, count: usize) -> Result<Vec<LogSize>, StoreError> {
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.top(policy, count).await,
            _ => Ok(self.local.top(policy, count)),
        }
    }
}
