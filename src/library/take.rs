//! Quota for work that is not an HTTP request.

use std::time::Duration;

use super::RateLimiter;
use crate::engine::Check;
use crate::http::refusal::Refusal;
use crate::limiter::Ticket;
use crate::policy::{Identities, KeySpec, Source};

/// Why [`RateLimiter::take`] took nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TakeError {
    /// The client is over a limit, is banned, or has too much in flight.
    #[error("over the limit: retry in {retry_after:?}")]
    OverLimit { retry_after: Duration },
    #[error("the policy denies everything")]
    Forbidden,
    #[error("{0}")]
    Unavailable(&'static str),
    #[error("no policy is named {0:?}")]
    UnknownPolicy(String),
    #[error("the client's name is empty")]
    EmptyClient,
}

/// Quota that was taken. Dropping it leaves the cost spent, and frees a `concurrent` slot.
#[derive(Debug)]
pub struct Permit {
    /// What is left of the tightest limit. `None` for a client without limits.
    pub remaining: Option<u64>,
    ticket: Ticket,
}

impl Permit {
    /// Ends the work, and corrects its cost. 0 gives all of it back.
    pub fn settle(mut self, cost: u64) {
        self.ticket.on_cost(cost);
    }
}

impl RateLimiter {
    /// Spends `cost` of a client's quota in one policy, whatever its `match`. It waits for up to the policy's `max_wait`.
    ///
    /// `client` is any text that is not empty. If it is a value of the policy's key, such as an address or an API key, the work shares
    /// its quota with the requests that carry that value.
    pub async fn take(&self, policy: &str, client: &str, cost: u64) -> Result<Permit, TakeError> {
        let mut policies = self.engine.config.policies.all().iter().enumerate();
        let (index, policy) =
            policies.find(|(_, known)| known.name == policy).ok_or_else(|| TakeError::UnknownPolicy(policy.into()))?;
        let account_of =
            |key: &str| Some(self.engine.config.identities.current().account(key.as_bytes())?.name.to_owned());
        let account = Some(client).filter(|_| policy.key.sources == [Source::Account]).and_then(account_of);
        let value = [account.as_deref().unwrap_or(client).as_bytes()];
        let as_plain_name = |_| KeySpec { sources: vec![Source::Account], ..policy.key.clone() }.client_of(&value);
        let name = policy.key.client_of(&value).or_else(as_plain_name).map_err(|_| TakeError::EmptyClient)?;

        let mut check = Check::new(&self.engine);
        check.charge_client(index, name.as_bytes(), cost).map_err(|_| TakeError::Forbidden)?;
        for charge in &mut check.bill.charges {
            charge.tier = self.engine.limiter.tier_for_work(policy, name.as_bytes()).await;
        }
        let decided = check.decide().await;
        match (decided, check.verdict) {
            (Ok(_), Some(verdict)) => Ok(Permit {
                remaining: verdict.results.first().and_then(|result| Some(result.tightest?.remaining())),
                ticket: check.ticket.or_open(&self.engine.limiter, &check.bill.charges, &verdict),
            }),
            (Err(Refusal::OverLimit { retry_at }), Some(verdict)) => {
                Err(TakeError::OverLimit { retry_after: Duration::from_millis(retry_at.saturating_sub(verdict.now)) })
            }
            (Err(Refusal::Unavailable(reason)), _) => Err(TakeError::Unavailable(reason)),
            _ => Err(TakeError::Forbidden),
        }
    }
}
