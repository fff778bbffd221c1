//! Bounds on what all clients together may hold, and on each address's share of it.

use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ahash::AHashMap;
use metrics::{Gauge, counter, gauge};
use parking_lot::Mutex;

use crate::config::Config;
use crate::net::{AddressShares, Descriptors, Incoming, Peer};
use crate::policy::client_network;
use crate::telemetry::Throttle;

const CONNECTIONS_PER_ADDRESS: usize = 4096;
/// Bodies that are read for their key: all together, and from one address.
const HELD_BYTES: usize = 256 << 20;
const HELD_BYTES_PER_ADDRESS: usize = HELD_BYTES / 8;
/// The last share is kept for bodies up to this size, such as logins.
const SMALL_BODY: usize = 64 << 10;
/// A body of unknown length turns out too large only with the read that takes it past `key_body_size`.
const LAST_READ: usize = 1 << 20;

/// How much of one resource is in use, in all and by each address.
struct Usage {
    total: AtomicUsize,
    by_address: AddressShares,
    gauge: Gauge,
    total_warning: Throttle,
    address_warning: Throttle,
}

impl Usage {
    fn new(gauge: Gauge) -> Self {
        Self {
            total: AtomicUsize::new(0),
            by_address: AddressShares::default(),
            gauge,
            total_warning: Throttle::default(),
            address_warning: Throttle::default(),
        }
    }

    /// Returns the new total.
    fn add(&self, amount: usize) -> usize {
        self.gauge.increment(amount as f64);
        self.total.fetch_add(amount, Relaxed) + amount
    }

    fn remove(&self, amount: usize, address: Option<IpAddr>) {
        if let Some(address) = address {
            self.by_address.give_back(address, amount);
        }
        self.total.fetch_sub(amount, Relaxed);
        self.gauge.decrement(amount as f64);
    }
}

pub(super) struct Connections {
    usage: Usage,
    descriptor_warning: Throttle,
}

impl Default for Connections {
    fn default() -> Self {
        Self { usage: Usage::new(gauge!("weirgate_connections")), descriptor_warning: Throttle::default() }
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
        if self.usage.total.load(Relaxed) >= most_connections(config) {
            counter!("weirgate_connections_refused_total", "bound" => "connections").increment(1);
            if self.usage.total_warning.is_due() {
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
        self.usage.add(1);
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
        let usage = &self.connections.usage;
        let most = match config.settings.bounds.connections_per_address {
            _ if self.address.is_some() || config.forwarding.trusts(ip) => return true,
            Some(most) => most.get() as usize,
            None if Descriptors::are_short() => Descriptors::SHARE_WHEN_SHORT,
            // Loopback is often a proxy that speaks for everyone. It gets 7/8 of what others leave, rounded up.
            None if ip.is_loopback() => {
                let free = most_connections(config).saturating_sub(usage.total.load(Relaxed));
                free.saturating_add(1).saturating_mul(7)
            }
            None => CONNECTIONS_PER_ADDRESS.min(most_connections(config).div_ceil(2)),
        };
        if usage.by_address.try_take(ip, 1, most) {
            self.address = Some(ip);
            return true;
        }
        counter!("weirgate_connections_refused_total", "bound" => "connections_per_address").increment(1);
        if usage.address_warning.is_due() {
            tracing::warn!(address = %ip, "bounds.connections_per_address is reached; closing new connections");
        }
        false
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.connections.usage.remove(1, self.address);
        self.load.fetch_sub(1, Relaxed);
    }
}

/// The request bodies that are in memory because a policy reads them.
pub(super) struct BufferedBodies {
    usage: Usage,
    by_uploader: Mutex<AHashMap<Uploader, usize>>,
}

/// One client at one address. It may hold half of the address's share, which leaves room for its neighbours.
type Uploader = (IpAddr, Box<[u8]>);

impl Default for BufferedBodies {
    fn default() -> Self {
        Self { usage: Usage::new(gauge!("weirgate_held_body_bytes")), by_uploader: Mutex::default() }
    }
}

impl BufferedBodies {
    /// For a body from `address` of up to `largest` bytes.
    pub fn lease(self: &Arc<Self>, address: IpAddr, client: Option<Box<[u8]>>, largest: usize) -> BufferLease {
        // One IPv6 customer often has a /48.
        let address = client_network(address, 48).addr();
        let several = largest.saturating_mul(4).min(HELD_BYTES / 2);
        let one = largest.saturating_add(LAST_READ);
        let share = HELD_BYTES_PER_ADDRESS.max(several).max(one);
        let uploader = client.map(|client| ((address, client), (share / 2).max(one)));
        let least_share = HELD_BYTES_PER_ADDRESS.max(one);
        BufferLease { bodies: self.clone(), address, share, least_share, uploader, bytes: 0 }
    }
}

/// The bytes that one body holds.
pub(super) struct BufferLease {
    bodies: Arc<BufferedBodies>,
    address: IpAddr,
    share: usize,
    /// Beyond this, an address may hold no more than it leaves for the large bodies of others.
    least_share: usize,
    /// With its share.
    uploader: Option<(Uploader, usize)>,
    bytes: usize,
}

impl BufferLease {
    /// False if there is no room, which is logged and counted.
    pub fn grow(&mut self, bytes: usize) -> bool {
        let usage = &self.bodies.usage;
        if !self.take_from_shares(bytes) {
            self.report("address", &usage.address_warning);
            return false;
        }
        self.bytes += bytes;
        let kept_for_small = if self.bytes > SMALL_BODY { HELD_BYTES_PER_ADDRESS } else { 0 };
        let fits = usage.add(bytes) <= HELD_BYTES - kept_for_small;
        if !fits {
            self.report("total", &usage.total_warning);
        }
        fits
    }

    fn take_from_shares(&self, bytes: usize) -> bool {
        let usage = &self.bodies.usage;
        let left = (HELD_BYTES - HELD_BYTES_PER_ADDRESS).saturating_sub(usage.total.load(Relaxed) + bytes);
        let share = self.share.min(left.max(self.least_share));
        let take_for_address = || usage.by_address.try_take(self.address, bytes, share);
        let Some((uploader, share)) = &self.uploader else { return take_for_address() };
        let mut held = self.bodies.by_uploader.lock();
        let wanted = held.get(uploader).unwrap_or(&0) + bytes;
        let fits = wanted <= *share && take_for_address();
        if fits && bytes > 0 {
            held.insert(uploader.clone(), wanted);
        }
        fits
    }

    fn report(&self, bound: &'static str, warning: &Throttle) {
        counter!("weirgate_held_bodies_refused_total", "bound" => bound).increment(1);
        if warning.is_due() {
            tracing::warn!(address = %self.address, bound, "no room to hold a request's body");
        }
    }
}

impl Drop for BufferLease {
    fn drop(&mut self) {
        self.bodies.usage.remove(self.bytes, Some(self.address));
        if let Some((uploader, _)) = self.uploader.take()
            && let Entry::Occupied(mut held) = self.bodies.by_uploader.lock().entry(uploader)
        {
            *held.get_mut() -= self.bytes;
            if *held.get() == 0 {
                held.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn held_bodies_stop_at_an_addresss_share_and_at_the_total() {
        let bodies = Arc::new(BufferedBodies::default());
        let hold = |host: u8, bytes: usize| {
            let mut lease = bodies.lease([192, 0, 2, host].into(), None, bytes);
            lease.grow(bytes).then_some(lease)
        };
        let mut held: Vec<_> = (0..7).map(|host| hold(host, HELD_BYTES_PER_ADDRESS).unwrap()).collect();
        assert!(hold(8, SMALL_BODY + 1).is_none());
        held.extend((0..HELD_BYTES_PER_ADDRESS / SMALL_BODY).map(|_| hold(8, SMALL_BODY).unwrap()));
        assert!(hold(9, 1).is_none());
        held.truncate(1);
        assert!(hold(0, 1).is_none());
        assert!(hold(9, 3 * HELD_BYTES_PER_ADDRESS).is_some());
    }

    #[test]
    fn two_addresses_leave_room_for_the_largest_body() {
        let bodies = Arc::new(BufferedBodies::default());
        let hold = |host: u8, bytes: usize| {
            let mut lease = bodies.lease([192, 0, 2, host].into(), None, 32 << 20);
            lease.grow(bytes).then_some(lease)
        };
        let held = [1, 2].map(|host| (0..200).filter_map(|_| hold(host, 1 << 20)).collect::<Vec<_>>());
        assert_eq!(held.each_ref().map(Vec::len), [112, 56]);
        assert!(hold(3, 32 << 20).is_some());
    }

    #[test]
    fn an_ipv6_site_has_one_share_of_the_held_bodies() {
        let bodies = Arc::new(BufferedBodies::default());
        let mut leases = [0, 1].map(|subnet| bodies.lease([0x2001, 0xdb8, 0, subnet, 0, 0, 0, 1].into(), None, 1));
        assert_eq!(leases.each_mut().map(|lease| lease.grow(HELD_BYTES_PER_ADDRESS)), [true, false]);
    }
}
