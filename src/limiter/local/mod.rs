//! The limiter on this process's own keyspace.

mod adjust;
mod companions;
mod correct;
mod decide;
mod forward;
mod merge;
mod mirror;
mod notes;
mod operate;
mod pressure;
mod tiers;
mod window;
mod write;

use std::sync::Arc;

use arc_swap::{ArcSwap, ArcSwapOption};

pub use companions::BanAndOverride;
pub(super) use mirror::StoredLog;
pub(super) use notes::{Note, Topic};
#[cfg(feature = "store")]
pub(super) use operate::owner;
pub use operate::{ClientStatus, LogSize};
pub(super) use tiers::{PlanSource, account_part};

use super::successor::{Call, SuccessorSlot};
use super::{AccountSource, Blocks, Settlement, fresh_id};
use crate::keyspace::{Companion, Keyspace, LogName, Shards};
use crate::policy::{Calendar, Policies, Policy};
use crate::zset::Entry;
use pressure::Pressure;
use write::LogWriter;

pub struct Local {
    keyspace: Arc<Keyspace>,
    /// For work that starts from a key and not from a request.
    policies: ArcSwap<Policies>,
    accounts: ArcSwapOption<Box<dyn AccountSource>>,
    pressure: Pressure,
    blocks: Blocks,
    successor: SuccessorSlot,
}

impl Local {
    pub fn new(keyspace: Arc<Keyspace>) -> Self {
        Self {
            blocks: Blocks::new(keyspace.clone()),
            keyspace,
            policies: ArcSwap::default(),
            accounts: ArcSwapOption::empty(),
            pressure: Pressure::default(),
            successor: SuccessorSlot::default(),
        }
    }

    pub fn keyspace(&self) -> &Arc<Keyspace> {
        &self.keyspace
    }

    pub fn blocks(&self) -> &Blocks {
        &self.blocks
    }

    pub(super) fn policies(&self) -> Arc<Policies> {
        self.policies.load_full()
    }

    pub(super) fn calendar<'p>(&self, policies: &'p Policies) -> Calendar<'p> {
        Calendar { time_zone: policies.time_zone(), offset: self.keyspace.clock().wall_offset().calendar }
    }

    fn calendar_of<'p>(&self, policy: &'p Policy) -> Calendar<'p> {
        policy.calendar(self.keyspace.clock().wall_offset().calendar)
    }

    /// Takes new policies. Where one's window has grown, its logs now last that long.
    pub fn set_policies(&self, policies: Arc<Policies>) {
        let old = self.policies.swap(policies.clone());
        let grown: Vec<_> =
            policies.all().iter().filter(|policy| policy.outlasts(old.named(policy.name.as_bytes()))).collect();
        if grown.is_empty() {
            return;
        }
        let calendar = self.calendar(&policies);
        self.keyspace.retain(Shards::LOGS, |record, _| {
            if let Some(LogName { policy, companion: None, .. }) = LogName::parse(record.name())
                && let Ok(found) = grown.binary_search_by(|grown| grown.name.as_bytes().cmp(policy))
            {
                record.set_expiry(record.expires_at().max(window::expiry(
                    &record.set,
                    grown[found].retention(),
                    calendar,
                )));
            }
            true
        });
    }

    /// Returns the entry that it adds, for a request that cost more than it reserved.
    pub fn settle(&self, settlement: &Settlement<'_>) -> Option<Entry> {
        let Settlement { hold, spent, releases_slot } = *settlement;
        let is_full = self.is_full();
        let key = self.keyspace.log_key(&hold.log);
        let mut locked = self.keyspace.lock(key.shard().into());
        if releases_slot {
            locked.update(key.companion(Companion::Busy), |ids| ids.set.forget(hold.id.into()));
        }
        // Scored now, because the request's own time may already have left the window.
        let excess = (spent > hold.reserved).then(|| Entry::new(fresh_id(locked.now()), spent - hold.reserved));
        // A calendar log has kept this entry from merging until now.
        if spent != hold.reserved || (hold.retention.has_calendar() && hold.reserved > 0) {
            let calendar = self.calendar_of(&hold.policy);
            let writer =
                LogWriter { key, policy: &hold.policy, retention: hold.retention, calendar, ip: None, is_full };
            writer.write(
                &mut locked,
                |log| {
                    match excess {
                        Some(excess) => log.set.record(excess),
                        None => log.set.lighten(Entry::new(hold.id, hold.reserved), spent),
                    }
                    true
                },
                |_| (),
            );
        }
        // A successor adds an entry of its own, and tells the shared store.
        let is_forwarded = self.repeat_in_successor(locked, || Call::settle(settlement));
        excess.filter(|_| !is_forwarded)
    }

    /// Frees expired logs, and makes room ahead of need so that requests seldom have to.
    pub fn upkeep(&self) {
        self.keyspace.clock().watch_wall_clock();
        self.keyspace.sweep(Shards::LOGS);
        self.blocks.upkeep();
        self.make_room();
    }
}
