//! Bounds on what all clients together may hold.

use std::collections::hash_map::Entry;
use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ahash::AHashMap;
use metrics::Gauge;
use parking_lot::Mutex;

use super::Proxy;
use crate::config::Config;
use crate::net::Peer;

const CONNECTIONS_PER_ADDRESS: u32 = 4096;
/// Bodies that are read for their key, all together.
const BUFFERED_BYTES: usize = 256 << 20;

pub(super) struct Connections {
    /// The limit on open files, less a quarter for the upstream and the other ports.
    default_most: usize,
    total: AtomicUsize,
    by_address: Mutex<AHashMap<IpAddr, u32>>,
    gauge: Gauge,
}

impl Default for Connections {
    fn default() -> Self {
        let files = rlimit::increase_nofile_limit(1 << 20).unwrap_or(1024) as usize;
        let (total, by_address) = Default::default();
        Self { default_most: files - files / 4, total, by_address, gauge: metrics::gauge!("weirgate_connections") }
    }
}

/// One connection's share of the bounds, and of its worker's load.
pub(super) struct Seat {
    proxy: Arc<Proxy>,
    address: Option<IpAddr>,
    load: Arc<AtomicUsize>,
}

impl Seat {
    /// The error names the setting that stands in the way.
    pub fn take(
        proxy: &Arc<Proxy>,
        config: &Config,
        peer: Peer,
        load: &Arc<AtomicUsize>,
    ) -> Result<Self, &'static str> {
        let (connections, bounds, ip) = (&proxy.connections, &config.settings.bounds, peer.ip());
        if connections.total.load(Relaxed) >= bounds.connections.map_or(connections.default_most, NonZeroUsize::get) {
            return Err("connections");
        }
        let most =
            bounds.connections_per_address.map(u32::from).or((!ip.is_loopback()).then_some(CONNECTIONS_PER_ADDRESS));
        let mut address = None;
        if let Some(most) = most.filter(|_| peer != Peer::Unix && !config.forwarding.trusts(ip)) {
            let mut by_address = connections.by_address.lock();
            let count = by_address.entry(*address.insert(network_of(ip))).or_default();
            if *count >= most {
                return Err("connections_per_address");
            }
            *count += 1;
        }
        connections.total.fetch_add(1, Relaxed);
        connections.gauge.increment(1);
        load.fetch_add(1, Relaxed);
        Ok(Self { proxy: proxy.clone(), address, load: load.clone() })
    }
}

/// One IPv6 host has a whole /64.
fn network_of(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(_) => ip,
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let connections = &self.proxy.connections;
        connections.total.fetch_sub(1, Relaxed);
        connections.gauge.decrement(1);
        self.load.fetch_sub(1, Relaxed);
        if let Some(address) = self.address
            && let Entry::Occupied(mut count) = connections.by_address.lock().entry(address)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

#[derive(Default)]
pub(super) struct BufferedBodies(Arc<AtomicUsize>);

pub(super) struct BufferLease {
    total: Arc<AtomicUsize>,
    bytes: usize,
}

impl BufferedBodies {
    pub fn lease(&self) -> BufferLease {
        BufferLease { total: self.0.clone(), bytes: 0 }
    }
}

impl BufferLease {
    /// False once all leases together are over the bound.
    pub fn grow(&mut self, bytes: usize) -> bool {
        self.bytes += bytes;
        self.total.fetch_add(bytes, Relaxed) < BUFFERED_BYTES
    }
}

impl Drop for BufferLease {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}
