//! Logs so long that the store would stall if it freed one at its expiry. The script lets such a log outlive its
//! entries by a minute, and the replicas that have met it trim it in steps, and in the end unlink it.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::Shared;
use super::link::{self, Connection, Result};
use super::op::{Op, Terms};
use super::resync::policy_of;
use crate::policy::Name;

/// As in `call.lua`.
const LONG_LOG: u64 = 10_000;
const TRIMMED_PER_HEARTBEAT: usize = 64;
/// So many take half the script's minute to go round.
const MOST_TRACKED: usize = 60 * TRIMMED_PER_HEARTBEAT;

#[derive(Default)]
pub(super) struct LongLogs {
    logs: Mutex<BTreeSet<Name>>,
    last_trimmed: Mutex<Name>,
}

impl LongLogs {
    pub fn note(&self, log: &Name, entries: u64) {
        if entries >= LONG_LOG {
            let mut logs = self.logs.lock();
            if logs.len() < MOST_TRACKED && !logs.contains(log) {
                logs.insert(log.clone());
            }
        }
    }

    fn next_few(&self) -> Vec<Name> {
        let mut last = self.last_trimmed.lock();
        let few: Vec<Name> = self.logs.lock().range(last.clone()..).take(TRIMMED_PER_HEARTBEAT).cloned().collect();
        *last = few.get(TRIMMED_PER_HEARTBEAT - 1).cloned().unwrap_or_default();
        few
    }
}

impl Shared {
    pub(super) async fn trim_long_logs(&self, connection: &Connection) -> Result<()> {
        let policies = self.mirror.policies();
        let mut logs = self.long_logs.next_few();
        logs.retain(|log| policy_of(&policies, log).is_some() || !self.long_logs.logs.lock().remove(log));
        logs.retain(|log| self.can_run(connection, log));
        let op_for = |log: &Name| Some(Op::trim(log, Terms::of(policy_of(&policies, log)?)));
        let ops: Vec<Op> = logs.iter().filter_map(op_for).collect();
        for (log, answer) in logs.iter().zip(self.run(connection, &ops).await?) {
            if link::read::<u64>(answer).unwrap_or(0) < LONG_LOG {
                self.long_logs.logs.lock().remove(log);
            }
        }
        Ok(())
    }
}
