//! Bounds on what all clients together may hold, and on each address's share of it.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use metrics::{Gauge, counter, gauge};

use crate::config::Config;
use crate::net::{AddressShares, Descriptors, Incoming, Peer};
use crate::telemetry::Throttle;

const CONNECTIONS_PER_ADDRESS: usize = 4096;
/// Bodies that are read for their key: all together, and from one address.
const HELD_BYTES: usize = 256 << 20;
const HELD_BYTES_PER_ADDRESS: usize = HELD_BYTES / 8;
/// A body of unknown length turns out too large only with the read that takes it past `key_body_size`.
const LAST_READ: usize = 1 << 20;

pub(super) struct Connections {
    total: AtomicUsize,
    by_address: AddressShares,
    gauge: Gauge,
    total_warning: Throttle,
    address_warning: Throttle,
    descriptor_warning: Throttle,
}

impl Default for Connections {
    fn default() -> Self {
        Self {
            total: AtomicUsize::new(0),
            by_address: AddressShares::default(),
            gauge: gauge!("weirgate_connections"),
            total_warning: Throttle::default(),
            address_warning: Throttle::default(),
            descriptor_warning: Throttle::default(),
        }
    }
}

impl Connections {
    /// `None` if the connection must be closed, which is logged and counted. `load` counts its worker's connections.
    pub fn admit(
        self: &Arc<Self>,
        config: &Config,
        incoming: &Incoming,
        load: &Arc<AtomicUsize>,
    ) -> Option<ConnectionPermit> {
        if self.total.load(Relaxed) >= most_connections(config) {
            counter!("weirgate_connections_refused_total", "bound" => "connections").increment(1);
            if self.total_warning.is_due() {
                tracing::warn!("bounds.connections is reached; closing new connections");
            }
            return None;
        }
        if let Err(error) = Descriptors::of_process().check(incoming) {
            if self.descriptor_warning.is_due() {
                tracing::warn!("{error}; closing new connections");
            }
            return None;
        }
        self.total.fetch_add(1, Relaxed);
        self.gauge.increment(1);
        load.fetch_add(1, Relaxed);
        let mut permit = ConnectionPermit { connections: self.clone(), address: None, load: load.clone() };
        (incoming.peer == Peer::Unix || permit.count_for(incoming.peer.ip(), config)).then_some(permit)
    }
}

fn most_connections(config: &Config) -> usize {
    config.settings.bounds.connections.map_or_else(|| Descriptors::of_process().clients(), NonZeroUsize::get)
}

/// One connection's part of the bounds, and of its worker's load.
pub(super) struct ConnectionPermit {
    connections: Arc<Connections>,
    address: Option<IpAddr>,
    load: Arc<AtomicUsize>,
}

impl ConnectionPermit {
    /// Counts the connection in the share of `ip`, unless it is counted already. False if that share is used up.
    pub fn count_for(&mut self, ip: IpAddr, config: &Config) -> bool {
        let most = match config.settings.bounds.connections_per_address {
            _ if self.address.is_some() || config.forwarding.trusts(ip) => return true,
            Some(most) => most.get() as usize,
            // Loopback is often a proxy that speaks for everyone. It gets 7/8 of what others leave, rounded up.
            None if ip.is_loopback() => {
                let free = most_connections(config).saturating_sub(self.connections.total.load(Relaxed));
                free.saturating_add(1).saturating_mul(7)
            }
            None => CONNECTIONS_PER_ADDRESS.min(most_connections(config).div_ceil(2)),
        };
        if self.connections.by_address.try_take(ip, 1, most) {
            self.address = Some(ip);
            return true;
        }
        counter!("weirgate_connections_refused_total", "bound" => "connections_per_address").increment(1);
        if self.connections.address_warning.is_due() {
            tracing::warn!(address = %ip, "bounds.connections_per_address is reached; closing new connections");
        }
        false
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if let Some(address) = self.address {
            self.connections.by_address.give_back(address, 1);
        }
        self.connections.total.fetch_sub(1, Relaxed);
        self.connections.gauge.decrement(1);
        self.load.fetch_sub(1, Relaxed);
    }
}

pub(super) struct BufferedBodies {
    total: AtomicUsize,
    by_address: AddressShares,
    gauge: Gauge,
    total_warning: Throttle,
    address_warning: Throttle,
}

impl Default for BufferedBodies {
    fn default() -> Self {
        Self {
            total: AtomicUsize::new(0),
            by_address: AddressShares::default(),
            gauge: gauge!("weirgate_held_body_bytes"),
            total_warning: Throttle::default(),
            address_warning: Throttle::default(),
        }
    }
}

impl BufferedBodies {
    /// For a body from `address` of up to `largest` bytes.
    pub fn lease(self: &Arc<Self>, address: IpAddr, largest: usize) -> BufferLease {
        let share = HELD_BYTES_PER_ADDRESS.max(largest.saturating_add(LAST_READ));
        BufferLease { bodies: self.clone(), address, share, bytes: 0 }
    }
}

/// The bytes that one body holds.
pub(super) struct BufferLease {
    bodies: Arc<BufferedBodies>,
    address: IpAddr,
    share: usize,
    bytes: usize,
}

impl BufferLease {
    /// False if there is no room, which is logged and counted. The body must then be dropped.
    pub fn grow(&mut self, bytes: usize) -> bool {
        let bodies = &*self.bodies;
        if !bodies.by_address.try_take(self.address, bytes, self.share) {
            self.report("address", &bodies.address_warning);
            return false;
        }
        self.bytes += bytes;
        bodies.gauge.increment(bytes as f64);
        let fits = bodies.total.fetch_add(bytes, Relaxed) + bytes <= HELD_BYTES;
        if !fits {
            self.report("total", &bodies.total_warning);
        }
        fits
    }

    fn report(&self, bound: &'static str, warning: &Throttle) {
        counter!("weirgate_held_bodies_refused_total", "bound" => bound).increment(1);
        if warning.is_due() {
            tracing::warn!(address = %self.address, bound, "no room to hold a request's body; answering 503");
        }
    }
}

impl Drop for BufferLease {
    fn drop(&mut self) {
        self.bodies.by_address.give_back(self.address, self.bytes);
        self.bodies.total.fetch_sub(self.bytes, Relaxed);
        self.bodies.gauge.decrement(self.bytes as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_bodies_stop_at_an_addresss_share_and_at_the_total() {
        let bodies = Arc::new(BufferedBodies::default());
        let hold = |host: u8, bytes: usize| {
            let mut lease = bodies.lease([192, 0, 2, host].into(), bytes);
            lease.grow(bytes).then_some(lease)
        };
        let mut held: Vec<_> = (0..8).map(|host| hold(host, HELD_BYTES_PER_ADDRESS).unwrap()).collect();
        assert!(hold(9, 1).is_none());
        held.truncate(1);
        assert!(hold(0, 1).is_none());
        assert!(hold(9, 3 * HELD_BYTES_PER_ADDRESS).is_some());
    }
}
