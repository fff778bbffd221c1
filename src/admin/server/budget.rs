//! A bound on the bytes that all connections buffer, with a share for each address. Input and replies each have one.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::rc::Rc;

use metrics::{Counter, Gauge, counter, gauge};

use crate::admin::limits::{MAX_BUFFERED_IN_ALL, MAX_BUFFERED_PER_ADDRESS};
use crate::telemetry::Throttle;

pub struct Budget {
    total: Cell<usize>,
    by_address: RefCell<BTreeMap<IpAddr, Rc<Cell<usize>>>>,
    gauge: Gauge,
    refusals: Counter,
    warning: &'static str,
    throttle: Throttle,
}

impl Budget {
    pub fn for_input() -> Rc<Self> {
        let warning = "admin connections have sent too much that has not run yet; closing those that send more";
        Self::new(gauge!("weirgate_admin_input_bytes"), counter!("weirgate_admin_input_refused_total"), warning)
    }

    pub fn for_replies() -> Rc<Self> {
        let warning = "admin connections have left too much unread; refusing large replies";
        Self::new(gauge!("weirgate_admin_unread_bytes"), counter!("weirgate_admin_replies_refused_total"), warning)
    }

    fn new(gauge: Gauge, refusals: Counter, warning: &'static str) -> Rc<Self> {
        let throttle = Throttle::default();
        Rc::new(Self { total: Cell::new(0), by_address: RefCell::default(), gauge, refusals, warning, throttle })
    }

    pub fn share_for(self: &Rc<Self>, address: IpAddr) -> Share {
        let of_address = self.by_address.borrow_mut().entry(address).or_default().clone();
        Share { all: self.clone(), address, of_address, bytes: 0 }
    }
}

/// One connection's part of the total.
pub struct Share {
    all: Rc<Budget>,
    address: IpAddr,
    of_address: Rc<Cell<usize>>,
    bytes: usize,
}

impl Share {
    /// The most that this connection may hold, given what the others do.
    pub fn ceiling(&self) -> usize {
        let in_all = MAX_BUFFERED_IN_ALL.saturating_sub(self.all.total.get() - self.bytes);
        in_all.min(MAX_BUFFERED_PER_ADDRESS.saturating_sub(self.of_address.get() - self.bytes))
    }

    pub fn set(&mut self, bytes: usize) {
        self.all.total.update(|total| total - self.bytes + bytes);
        self.of_address.update(|total| total - self.bytes + bytes);
        self.all.gauge.set(self.all.total.get() as f64);
        self.bytes = bytes;
    }

    pub fn report_refusals(&self, count: u64) {
        self.all.refusals.increment(count);
        if self.all.throttle.is_due() {
            tracing::warn!(address = %self.address, bytes = self.all.total.get(), "{}", self.all.warning);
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
