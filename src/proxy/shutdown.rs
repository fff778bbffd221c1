//! What becomes of a decision that is still waiting at shutdown.

use std::rc::Rc;
use std::time::Duration;

use tokio::time::sleep;

use super::drain::Drain;
use crate::config::Config;
use crate::http::refusal::Refusal;

/// Lets a request that waits only for the shared store have its answer.
const STORE_GRACE: Duration = Duration::from_secs(1);

/// A request that is still waiting its turn at shutdown gives its quota back, and can try another replica.
pub(super) async fn unless_shutting_down<'p, T>(
    drain: &Rc<Drain>,
    config: &Config,
    decision: impl Future<Output = Result<T, Refusal<'p>>>,
) -> Result<T, Refusal<'p>> {
    let shutting_down = async {
        drain.begun().await;
        if config.store.is_some() {
            Box::pin(sleep(STORE_GRACE.min(config.settings.shutdown.timeout.duration() / 2))).await;
        }
    };
    tokio::select! {
        biased;
        decided = decision => decided,
        () = shutting_down => Err(Refusal::Unavailable("the rate limiter is shutting down")),
    }
}
