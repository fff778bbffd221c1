//! Noticing that every client is being counted as one balancer, and saying once which setting is missing.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::header::{FORWARDED, HeaderMap, HeaderName};

use super::worker::Worker;
use crate::policy::{Forwarding, X_FORWARDED_FOR, addresses_from_right};

static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
static CF_CONNECTING_IP: HeaderName = HeaderName::from_static("cf-connecting-ip");

/// How often the claimed client must change, while the counted one does not.
const CHANGES: u32 = 3;
/// The first requests are all looked at, and then one in this many.
const SAMPLE: u64 = 256;

#[derive(Default)]
pub(super) struct Hinted(AtomicBool);

#[derive(Default)]
pub(super) struct Streak {
    requests: u64,
    /// Who was counted, and who the headers claimed.
    last: Option<(IpAddr, IpAddr)>,
    changes: u32,
}

#[inline]
pub(super) fn look(worker: &Worker, forwarding: &Forwarding, headers: &HeaderMap, trusted: bool, counted: IpAddr) {
    let mut streak = worker.streak.borrow_mut();
    streak.requests += 1;
    if (streak.requests < SAMPLE || streak.requests.is_multiple_of(SAMPLE))
        && !worker.proxy.hinted.0.load(Relaxed)
        && let Some(advice) = streak.advice(forwarding, headers, trusted, counted)
        && !worker.proxy.hinted.0.swap(true, Relaxed)
    {
        tracing::warn!(
            "requests that name other clients are all counted as {counted}; if that is your balancer, {advice}"
        );
    }
}

impl Streak {
    #[cold]
    fn advice(
        &mut self,
        forwarding: &Forwarding,
        headers: &HeaderMap,
        trusted: bool,
        counted: IpAddr,
    ) -> Option<String> {
        let names = [&forwarding.header, &X_FORWARDED_FOR, &FORWARDED, &X_REAL_IP, &CF_CONNECTING_IP];
        let (name, claimed) =
            names.into_iter().find_map(|name| Some((name, addresses_from_right(headers, name).last()?)))?;
        self.changes = match self.last.replace((counted, claimed)) {
            Some((was_counted, was_claimed)) if was_counted == counted => {
                self.changes + u32::from(was_claimed != claimed)
            }
            _ => 0,
        };
        // From a public address, one such request is more likely a client's lie.
        let is_inside = match counted {
            IpAddr::V4(ip) => ip.is_private() || ip.is_loopback(),
            IpAddr::V6(ip) => ip.is_unique_local() || ip.is_loopback(),
        };
        (claimed != counted && (is_inside || self.changes >= CHANGES)).then(|| match trusted {
            false => "add it to `trusted_proxies`".into(),
            true if name != forwarding.header => format!("set `client_ip_header = \"{name}\"`"),
            true => "add it to `trusted_proxies`, or raise `trusted_hops`".into(),
        })
    }
}
