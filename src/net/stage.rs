//! Where a process is in its life, which its listeners and connections follow.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::watch;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Serving,
    /// A new process serves. This one goes back to serving if that one fails.
    Standby,
    /// A new process serves for good, and this one finishes its requests.
    Replaced,
    ShuttingDown {
        /// For requests in flight.
        timeout: Duration,
    },
}

impl Stage {
    /// Runs a loop that accepts connections, but not on standby. Drops it at the first stage that `is_last`.
    pub async fn accept_until(mut stages: watch::Receiver<Self>, is_last: fn(Self) -> bool, accept: impl Future) {
        let mut stage = Self::Serving;
        let mut accept = pin!(accept);
        loop {
            let previous = std::mem::replace(&mut stage, *stages.borrow_and_update());
            // `Replaced` may have come and gone unseen.
            if is_last(stage) || matches!((previous, stage), (Self::Standby, Self::ShuttingDown { .. })) {
                return;
            }
            tokio::select! {
                biased;
                changed = stages.changed() => if changed.is_err() { return },
                _ = &mut accept, if stage != Self::Standby => return,
            }
        }
    }
}
