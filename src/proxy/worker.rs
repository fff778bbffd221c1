//! What the connections and requests of one worker thread share.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Cache};
use tokio::time::sleep;

use super::Proxy;
use super::drain::Drain;
use super::meters::Meters;
use super::proxy_warning::ForwardingSample;
use super::upstream::{self, Pool};
use crate::config::Config;
use crate::engine::Snapshot;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// A worker's own handle on the settings, so that a request touches no count that other threads do.
pub(super) struct WorkerSnapshot {
    pub engine: Arc<Snapshot>,
    pub pool: Rc<Pool>,
}

impl WorkerSnapshot {
    pub fn config(&self) -> &Arc<Config> {
        &self.engine.config
    }
}

pub(super) struct Worker {
    pub proxy: Arc<Proxy>,
    pub meters: Meters,
    pub forwarding_sample: RefCell<ForwardingSample>,
    pub drain: Rc<Drain>,
    latest: RefCell<Cache<Arc<ArcSwap<Snapshot>>, Arc<Snapshot>>>,
    snapshot: RefCell<Rc<WorkerSnapshot>>,
}

impl Worker {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        let snapshot =
            RefCell::new(Rc::new(WorkerSnapshot { engine: proxy.engine.live.load_full(), pool: Rc::default() }));
        let latest = RefCell::new(Cache::new(proxy.engine.live.clone()));
        Self {
            proxy,
            meters: Meters::default(),
            forwarding_sample: RefCell::default(),
            drain: Rc::default(),
            latest,
            snapshot,
        }
    }

    pub fn snapshot(&self) -> Rc<WorkerSnapshot> {
        let mut latest = self.latest.borrow_mut();
        let mut snapshot = self.snapshot.borrow_mut();
        let live = latest.load();
        if !Arc::ptr_eq(live, &snapshot.engine) {
            let new = &live.config.settings;
            let old = &snapshot.config().settings;
            let same_upstream = new.upstream == old.upstream && new.upstream_ca_file == old.upstream_ca_file;
            *snapshot = Rc::new(WorkerSnapshot {
                engine: live.clone(),
                pool: if same_upstream { snapshot.pool.clone() } else { Rc::default() },
            });
        }
        snapshot.clone()
    }

    pub async fn upkeep(self: Rc<Self>) {
        loop {
            sleep(UPKEEP_EVERY).await;
            upstream::prune(&self.snapshot().pool);
            // The allocator gives memory back only on the thread that allocated it.
            mimalloc::collect(false);
        }
    }
}
