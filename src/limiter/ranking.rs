//! Which networks use most, and which clients are nearest their limits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use super::{ClientStatus, Limiter, LogSize, StoreError, Usage};
use crate::keyspace::LogName;
use crate::policy::{Name, Policies, Policy, Prefixes};

/// The clients of one policy in one network, together.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkTotal {
    pub policy: String,
    pub network: IpNet,
    pub clients: u64,
    /// What they have used, or how often they were refused.
    pub amount: u64,
    /// Of the amount of all the policy's clients, with an address or without.
    pub percent: u128,
}

/// Adds clients up by network. Its maps are trees, which never pause to grow while a shard is held.
pub struct NetworkTotals<'p> {
    policies: &'p Policies,
    prefixes: Prefixes,
    by_policy: BTreeMap<&'p str, PolicyTotals>,
}

#[derive(Default)]
struct PolicyTotals {
    amount: u128,
    networks: BTreeMap<IpNet, Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    clients: u64,
    amount: u64,
}

impl<'p> NetworkTotals<'p> {
    pub fn new(policies: &'p Policies, prefixes: Prefixes) -> Self {
        Self { policies, prefixes, by_policy: BTreeMap::new() }
    }

    pub fn add(&mut self, log: &[u8], amount: u64) {
        let Some(name) = LogName::parse(log).filter(|_| amount > 0) else { return };
        let Some(policy) = self.policies.named(name.policy) else { return };
        let totals = self.by_policy.entry(&policy.name).or_default();
        totals.amount += u128::from(amount);
        if let Some(own) = policy.key.network_in(name.client) {
            let tally = totals.networks.entry(self.prefixes.widen(own)).or_default();
            tally.clients += 1;
            tally.amount = tally.amount.saturating_add(amount);
        }
    }

    /// By share of their policy's total, since policies count in different units.
    pub fn greatest(&self, count: usize) -> Vec<NetworkTotal> {
        let mut greatest = BTreeSet::new();
        for (policy, totals) in &self.by_policy {
            for (network, &Tally { clients, amount }) in &totals.networks {
                let share = u128::from(amount) * Usage::WHOLE / totals.amount;
                keep_first(&mut greatest, (Reverse((share, amount)), *policy, *network, clients), count);
            }
        }
        let totals = greatest.into_iter().map(|(Reverse((share, amount)), policy, network, clients)| NetworkTotal {
            policy: policy.into(),
            network,
            clients,
            amount,
            percent: share * 100 / Usage::WHOLE,
        });
        totals.collect()
    }
}

/// Adds an item, and keeps only the `count` that sort first.
pub(super) fn keep_first<T: Ord>(first: &mut BTreeSet<T>, item: T, count: usize) {
    if first.len() < count || first.last().is_some_and(|last| item < *last) {
        first.insert(item);
    }
    if first.len() > count {
        first.pop_last();
    }
}

impl Usage {
    /// The [`Self::share`] of a limit that is just used up.
    pub const WHOLE: u128 = 1_000_000_000;

    pub fn share(&self) -> u128 {
        u128::from(self.used) * Self::WHOLE / u128::from(self.limit.count().max(1))
    }
}

impl Limiter {
    /// The networks whose clients have used most of their policy's total, in its longest window.
    pub async fn top_networks(
        &self,
        policy: Option<&Policy>,
        prefixes: Prefixes,
        count: usize,
    ) -> Result<Vec<NetworkTotal>, StoreError> {
        let rules = self.rules();
        let mut totals = NetworkTotals::new(&rules.policies, prefixes);
        let add = |log: &[u8], used| totals.add(log, used);
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => shared.for_each_use(policy, add).await?,
            _ => self.local.for_each_use(policy, add),
        }
        Ok(totals.greatest(count))
    }

    /// The logs that have used the greatest share of one of their limits, the greatest first.
    pub async fn top_by_share(&self, policy: Option<&Policy>, count: usize) -> Result<Vec<LogSize>, StoreError> {
        let mut fullest = BTreeSet::new();
        let rank = |log: &[u8], status: ClientStatus| {
            if let Some(usage) = status.usages.into_iter().filter(|usage| usage.used > 0).max_by_key(Usage::share) {
                keep_first(&mut fullest, (Reverse(usage.share()), Name::from_slice(log), usage.used), count);
            }
        };
        match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => {
                let tier_of = async |policy: &Policy, client: &[u8]| self.tier_of_client(policy, client).await;
                shared.for_each_status(policy, tier_of, rank).await?;
            }
            _ => self.local.for_each_status(policy, rank),
        }
        // A scan may meet a log twice.
        let mut seen = BTreeSet::new();
        let once = fullest.into_iter().filter(|(_, log, _)| seen.insert(log.clone()));
        Ok(once.map(|(_, log, used)| LogSize { used, log }).collect())
    }
}
