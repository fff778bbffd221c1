//! An operator's work on blocks and bans, in the shared store.

use futures_util::future::try_join_all;
use ipnet::IpNet;

use super::link::{self, Result};
use super::op::Op;
use super::{ScanCursor, Shared};
use crate::keyspace::{Companion, LogName};
use crate::limiter::blocks::Block;

const KEYS_PER_SCAN: usize = 1000;

impl Shared {
    /// Puts `block` in the place of the network's blocks, and says whether there was one.
    pub(in crate::limiter) async fn set_block(&self, network: IpNet, block: Option<&Block>) -> Result<bool> {
        let link = self.link()?;
        let blocks = self.mirror.blocks();
        let mut sync = self.block_sync.lock().await;
        sync.write(&link.connection, blocks, &[]).await?;
        let (changes, was_blocked) = blocks.replacement(network, block);
        sync.write(&link.connection, blocks, &changes).await.map(|()| was_blocked)
    }

    pub(super) async fn follow_blocks(&self) {
        if let Ok(link) = self.link() {
            self.block_sync.lock().await.on_heartbeat(&link.connection, self.mirror.blocks()).await;
        }
    }

    /// The edit is in the store whether or not this succeeds, and each replica finds it in time.
    pub(super) async fn after_edit_of_blocks(&self, connection: &link::Connection) {
        if let Err(error) = self.block_sync.lock().await.announce_edit(connection, self.mirror.blocks()).await {
            tracing::warn!(%error, "the blocks are edited, but replicas may learn of it late");
        }
    }

    pub(in crate::limiter) async fn unban(&self, log: &[u8]) -> Result<bool> {
        Ok(self.edit(Op::delete(log, &[Some(Companion::Ban)])).await? > 0)
    }

    /// Shows `visit` each ban's key, member and end. One may come up twice.
    pub(in crate::limiter) async fn for_each_ban(&self, mut visit: impl FnMut(&[u8], &[u8], f64)) -> Result<()> {
        let last = ["-1", "-1", "WITHSCORES"].map(Vec::from);
        let mut next = Some(ScanCursor::default());
        while let Some(cursor) = next {
            let mut keys;
            (keys, next) = self.scan(cursor, KEYS_PER_SCAN).await?;
            keys.retain(|key| LogName::parse(key).is_some_and(|name| name.companion == Some(Companion::Ban)));
            let answers = try_join_all(keys.iter().map(|key| self.forward(&["zrange"], key, &last, false))).await?;
            for (key, answer) in keys.iter().zip(answers) {
                let members: Vec<(Vec<u8>, f64)> = link::read(answer).unwrap_or_default();
                members.iter().for_each(|(member, until)| visit(key, member, *until));
            }
        }
        Ok(())
    }
}
