//! Reading what every log in the store has used.

use futures_util::future::try_join_all;

use super::call::is_unfinished;
use super::link::{self, Result, StoreError};
use super::op::{Op, Terms};
use super::operate::read_status;
use super::resync::policy_of;
use super::{ScanCursor, Shared};
use crate::limiter::ClientStatus;
use crate::limiter::local::owner;
use crate::policy::Policy;
use crate::zset::Weight;

const KEYS_PER_SCAN: usize = 100;

impl Shared {
    /// Shows `visit` each log with its use of its policy's longest window. A log may come up twice.
    pub(in crate::limiter) async fn for_each_use(
        &self,
        policy: Option<&Policy>,
        mut visit: impl FnMut(&[u8], Weight),
    ) -> Result<()> {
        let policies = self.mirror.policies();
        let op_for = |log: &[u8]| Some(Op::count(log, Terms::of(policy_of(&policies, log)?)));
        let answered = |log: &[u8], answer| link::read(answer).into_iter().for_each(|used| visit(log, used));
        self.for_each_log(&self.link()?.connection, policy, op_for, answered).await
    }

    /// As [`Self::for_each_use`], with each log's status under the tier that `tier_of` gives its client.
    pub(in crate::limiter) async fn for_each_status(
        &self,
        only: Option<&Policy>,
        tier_of: impl AsyncFn(&Policy, &[u8]) -> Result<u16>,
        mut visit: impl FnMut(&[u8], ClientStatus),
    ) -> Result<()> {
        let policies = self.mirror.policies();
        let connection = &self.link()?.connection;
        let mut next = Some(ScanCursor::default());
        while let Some(cursor) = next {
            let keys;
            (keys, next) = self.scan(cursor, KEYS_PER_SCAN).await?;
            let owners = keys.iter().filter_map(|key| Some((key, owner(&policies, only, key)?)));
            let with_tier =
                async |(log, (policy, client))| Ok::<_, StoreError>((log, policy, tier_of(policy, client).await?));
            let logs: Vec<(&Vec<u8>, &Policy, u16)> = try_join_all(owners.map(with_tier)).await?;
            let ops: Vec<Op> =
                logs.iter().map(|(log, policy, tier)| Op::status(log, policy, policy.limits_of(*tier))).collect();
            let answers = self.run(connection, &ops).await?;
            for (((log, policy, tier), op), answer) in logs.into_iter().zip(ops).zip(answers) {
                // The store counts a long log of weights in several steps.
                let answer = if is_unfinished(&answer) { self.run_one(connection, op).await? } else { answer };
                read_status(answer, policy, tier).into_iter().for_each(|status| visit(log, status));
            }
        }
        Ok(())
    }
}
