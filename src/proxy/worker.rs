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
use super::proxy_warning::Streak;
use super::upstream::{self, Pool};
use crate::config::Config;
use crate::engine::Snapshot;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// A worker's own handle on the settings, so that a request touches no count that other threads do.
pub(super) struct View {
    pub engine: Arc<Snapshot>,
    pub pool: Rc<Pool>,
}

impl View {
    pub fn config(&self) -> &Arc<Config> {
        &self.engine.config
    }
}

pub(super) struct Worker {
    pub proxy: Arc<Proxy>,
    pub meters: Meters,
    pub streak: RefCell<Streak>,
    pub drain: Rc<Drain>,
    latest: RefCell<Cache<Arc<ArcSwap<Snapshot>>, Arc<Snapshot>>>,
    view: RefCell<Rc<View>>,
}

impl Worker {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        let view = RefCell::new(Rc::new(View { engine: proxy.engine.live.load_full(), pool: Rc::default() }));
        let latest = RefCell::new(Cache::new(proxy.engine.live.clone()));
        Self { proxy, meters: Meters::default(), streak: RefCell::default(), drain: Rc::default(), latest, view }
    }

    pub fn view(&self) -> Rc<View> {
        let mut latest = self.latest.borrow_mut();
        let mut view = self.view.borrow_mut();
        let live = latest.load();
        if !Arc::ptr_eq(live, &view.engine) {
            let new = &live.config.settings;
            let old = &view.config().settings;
            let same_upstream = new.upstream == old.upstream && new.upstream_ca_file == old.upstream_ca_file;
            *view = Rc::new(View {
                engine: live.clone(),
                pool: if same_upstream { view.pool.clone() } else { Rc::default() },
            });
        }
        view.clone()
    }

    pub async fn upkeep(self: Rc<Self>) {
        loop {
            sleep(UPKEEP_EVERY).await;
            upstream::prune(&self.view().pool);
            // The allocator gives memory back only on the thread that allocated it.
            mimalloc::collect(false);
        }
    }
}
