//! What the connections and requests of one worker thread share.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::{ArcSwap, Cache};
use bytes::BytesMut;
use tokio::time::sleep;

use super::drain::Drain;
use super::hints::Streak;
use super::meters::Meters;
use super::quota::Listing;
use super::upstream::{self, Pool};
use super::{Live, Proxy};
use crate::config::Config;
use crate::limiter::Rules;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// A worker's own handle on the settings, so that a request touches no count that other threads do.
pub(super) struct View {
    live: Arc<Live>,
    pub pool: Rc<Pool>,
    pub last_listing: RefCell<Listing>,
}

impl View {
    pub fn config(&self) -> &Arc<Config> {
        &self.live.config
    }

    pub fn rules(&self) -> &Rules {
        &self.live.rules
    }
}

pub(super) struct Worker {
    pub proxy: Arc<Proxy>,
    pub meters: Meters,
    pub streak: RefCell<Streak>,
    pub drain: Rc<Drain>,
    /// For a [`super::pen::Pen`].
    pub scratch: RefCell<BytesMut>,
    latest: RefCell<Cache<Arc<ArcSwap<Live>>, Arc<Live>>>,
    view: RefCell<Rc<View>>,
}

impl Worker {
    pub fn new(proxy: Arc<Proxy>) -> Self {
        let view = RefCell::new(Rc::new(View {
            live: proxy.live.load_full(),
            pool: Rc::default(),
            last_listing: RefCell::default(),
        }));
        let latest = RefCell::new(Cache::new(proxy.live.clone()));
        Self {
            proxy,
            meters: Meters::default(),
            streak: RefCell::default(),
            drain: Rc::default(),
            scratch: RefCell::default(),
            latest,
            view,
        }
    }

    pub fn view(&self) -> Rc<View> {
        let mut latest = self.latest.borrow_mut();
        let mut view = self.view.borrow_mut();
        let live = latest.load();
        if !Arc::ptr_eq(live, &view.live) {
            let new = &live.config.settings;
            let old = &view.config().settings;
            let same_upstream = new.upstream == old.upstream && new.upstream_ca_file == old.upstream_ca_file;
            *view = Rc::new(View {
                live: live.clone(),
                last_listing: RefCell::default(),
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
