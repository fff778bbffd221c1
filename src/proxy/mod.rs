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
mod envoy;
mod http2;
mod meters;
mod outlast;
mod proxy_warning;
mod server;
mod service;
mod shutdown;
mod upstream;
mod vendor;
mod worker;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

pub use server::Workers;

use crate::engine::Engine;

/// What all workers share.
pub struct Proxy {
    pub engine: Engine,
    /// What gRPC's health check answers.
    pub ready: AtomicBool,
    late_calls: vendor::LateCalls,
    connections: Arc<bounds::Connections>,
    buffered: Arc<bounds::BufferedBodies>,
    warnings: proxy_warning::ProxyWarnings,
}

impl Proxy {
    pub fn new(engine: Engine) -> Arc<Self> {
        Arc::new(Self {
            engine,
            ready: true.into(),
            late_calls: Default::default(),
            connections: Arc::default(),
            buffered: Arc::default(),
            warnings: Default::default(),
        })
    }
}
