//! Settling an entry that another replica may have added.

use std::sync::Arc;

use redis::Value;

use super::Shared;
use super::batcher::Batcher;
use super::op::Op;
use crate::limiter::Correction;
use crate::zset::EntryId;

impl Shared {
    /// Says whether the take was still open. A store that is away gets the correction when it is back.
    pub(in crate::limiter) async fn correct_by_id(
        self: &Arc<Self>,
        correction: Correction<'_>,
        excess_id: EntryId,
    ) -> bool {
        let op = Op::correct(correction, excess_id);
        self.recheck(correction.log);
        let answer = self.ask_in_order(op.clone()).await.map(|was_open| was_open == Value::Int(1));
        // The mirror does not know that another replica has settled the take.
        if answer == Some(false) {
            return false;
        }
        let was_open_here = self.mirror.correct(correction, excess_id);
        // A copy of the mirror that is on its way could bring back what this gave back.
        if answer.is_none() || self.backlog.is_copying() {
            self.backlog.defer(op, 0);
        }
        self.recheck(correction.log);
        answer.unwrap_or(was_open_here)
    }

    pub(in crate::limiter) async fn flush(self: &Arc<Self>) {
        self.ask_in_order(Op::edits(EntryId::MAX_MILLIS)).await;
    }

    /// Runs `op` after all that this thread has sent.
    async fn ask_in_order(self: &Arc<Self>, op: Op) -> Option<Value> {
        let answer = self.is_up().then(|| Batcher::with(self, |batcher| batcher.ask(op)))??;
        answer.await.ok()?.ok()
    }
}
