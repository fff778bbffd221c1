//! Settling work whose ticket may be in another process.

use super::{Correction, Limiter, fresh_id};

impl Limiter {
    /// Takes the work from those in flight, and corrects its cost. Says whether it was found.
    ///
    /// Doing it again changes nothing: a lowered entry has that cost already, and a raised one is given another id.
    pub async fn correct(&self, correction: Correction<'_>) -> bool {
        let excess_id = fresh_id(self.local.keyspace().clock().now());
        let is_found_here = self.local.correct(correction, excess_id);
        let is_found = match &self.shared {
            #[cfg(feature = "store")]
            Some(shared) => Box::pin(shared.correct_by_id(correction, excess_id)).await.unwrap_or(is_found_here),
            _ => is_found_here,
        };
        if is_found && correction.policy.concurrent.is_some() {
            self.slot_queues.slot_freed(correction.log);
        }
        is_found
    }

    /// Whether any request or take is waiting for quota or for a slot.
    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// Returns once a shared store has been sent the corrections that this thread has made.
    pub async fn flush(&self) {
        #[cfg(feature = "store")]
        if let Some(shared) = &self.shared {
            shared.flush().await;
        }
    }
}
