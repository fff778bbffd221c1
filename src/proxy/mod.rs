//! HTTP in and out.
//!
//! Each worker is a thread with its own runtime and its own upstream connections, and a request stays in its
//! connection's task from the first byte to the last. A request goes `server` → `handle` → `upstream`.

mod access;
mod body;
mod bounds;
mod burst;
mod client;
mod connection_state;
mod cors;
mod drain;
pub(crate) mod embed;
mod forward_auth;
mod hints;
mod http2;
mod meters;
mod pen;
mod quota;
mod respond;
mod server;
mod service;
mod upstream;
mod worker;

use std::sync::Arc;

use arc_swap::ArcSwap;

pub use server::Workers;

use crate::config::Config;
use crate::limiter::{Limiter, Rules};

/// One version of the settings. A request uses one from start to end.
struct Live {
    config: Arc<Config>,
    rules: Arc<Rules>,
}

/// What all workers share.
pub struct Proxy {
    live: Arc<ArcSwap<Live>>,
    limiter: Arc<Limiter>,
    connections: Arc<bounds::Connections>,
    buffered: Arc<bounds::BufferedBodies>,
    hinted: hints::Hinted,
}

impl Proxy {
    pub fn new(config: Arc<Config>, limiter: Arc<Limiter>) -> Arc<Self> {
        let live = Live { rules: limiter.adopt(config.policies.clone()), config };
        let (connections, buffered, hinted) = Default::default();
        Arc::new(Self { live: Arc::new(ArcSwap::from_pointee(live)), limiter, connections, buffered, hinted })
    }

    pub fn config(&self) -> Arc<Config> {
        self.live.load().config.clone()
    }

    /// Puts new settings in force for every request from now on.
    pub fn adopt(&self, config: Arc<Config>) {
        self.live.store(Arc::new(Live { rules: self.limiter.adopt(config.policies.clone()), config }));
    }
}
