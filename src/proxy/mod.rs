//! HTTP in and out.
//!
//! Each worker is a thread with its own runtime and its own upstream connections, and a request stays in its
//! connection's task from the first byte to the last. A request goes `server` → `service` → `upstream`.

mod access_log;
mod body;
mod bounds;
mod burst;
mod client;
mod connection_state;
mod drain;
mod http2;
mod meters;
mod proxy_warning;
mod server;
mod service;
mod upstream;
mod worker;

use std::sync::Arc;

pub use server::Workers;

use crate::engine::Engine;

/// What all workers share.
pub struct Proxy {
    pub engine: Engine,
    connections: Arc<bounds::Connections>,
    buffered: Arc<bounds::BufferedBodies>,
    warnings: proxy_warning::ProxyWarnings,
}

impl Proxy {
    pub fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self { engine, connections: Arc::default(), buffered: Arc::default(), warnings: Default::default() })
    }
}
