//! One bound on the replies that all connections have left unread, with a share for each address.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use metrics::{Gauge, counter, gauge};

use super::limits::{MAX_UNREAD_IN_ALL, MAX_UNREAD_PER_ADDRESS};
use crate::telemetry::Throttle;

pub struct UnreadReplies {
    total: Cell<usize>,
    by_address: RefCell<BTreeMap<IpAddr, Rc<Cell<usize>>>>,
    gauge: Gauge,
    warning: Throttle,
}

impl UnreadReplies {
    pub fn new() -> Rc<Self> {
        Rc::new(Self {
            total: Cell::new(0),
            by_address: RefCell::default(),
            gauge: gauge!("weirgate_admin_unread_bytes"),
            warning: Throttle::default(),
        })
    }

    pub fn share_for(self: &Rc<Self>, address: IpAddr) -> Share {
        let of_address = self.by_address.borrow_mut().entry(address).or_default().clone();
        Share { all: self.clone(), address, of_address, bytes: 0 }
    }
}

/// One connection's part of the total.
pub struct Share {
    all: Rc<UnreadReplies>,
    address: IpAddr,
    of_address: Rc<Cell<usize>>,
    bytes: usize,
}

impl Share {
    /// The most that this connection may hold, given what the others do.
    pub fn ceiling(&self) -> usize {
        let in_all = MAX_UNREAD_IN_ALL.saturating_sub(self.all.total.get() - self.bytes);
        in_all.min(MAX_UNREAD_PER_ADDRESS.saturating_sub(self.of_address.get() - self.bytes))
    }

    pub fn set(&mut self, bytes: usize) {
        self.all.total.update(|total| total - self.bytes + bytes);
        self.of_address.update(|total| total - self.bytes + bytes);
        self.all.gauge.set(self.all.total.get() as f64);
        self.bytes = bytes;
    }

    pub fn report_refusals(&self, count: u64) {
        counter!("weirgate_admin_replies_refused_total").increment(count);
        if self.all.warning.is_due() {
            tracing::warn!(
                address = %self.address,
                unread_bytes = self.all.total.get(),
                "admin connections have left too much unread; refusing large replies",
            );
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.set(0);
        let is_last_of_address = Rc::strong_count(&self.of_address) == 2;
        if is_last_of_address {
            self.all.by_address.borrow_mut().remove(&self.address);
        }
    }
}
