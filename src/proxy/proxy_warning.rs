//! Noticing that clients are being counted as their balancer, and saying why.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::header::{FORWARDED, HeaderMap, HeaderName};

use crate::policy::{CLOUDFRONT_VIEWER_ADDRESS, Forwarding, Sender, X_FORWARDED_FOR, addresses_from_right};
use crate::telemetry::Throttle;

static X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
static CF_CONNECTING_IP: HeaderName = HeaderName::from_static("cf-connecting-ip");

/// How often the claimed client must change, while the counted one does not.
const CHANGES: u32 = 3;
/// The first requests are all looked at, and then one in this many.
const SAMPLE: u64 = 256;
/// How much of an unreadable address is logged.
const SHOWN_BYTES: usize = 100;

#[derive(Default)]
pub(super) struct ProxyWarnings {
    /// Advice on a missing setting is given once.
    advised: AtomicBool,
    unreadable: Throttle,
}

/// What one worker has lately seen of forwarding headers.
#[derive(Default)]
pub(super) struct ForwardingSample {
    requests: u64,
    /// Who was counted, and who the headers claimed.
    last: Option<(IpAddr, IpAddr)>,
    changes: u32,
}

impl ProxyWarnings {
    pub fn inspect(
        &self,
        forwarding_sample: &mut ForwardingSample,
        forwarding: &Forwarding,
        headers: &HeaderMap,
        sender: Sender<'_>,
    ) {
        let Sender { ip: counted, trusted, unreadable } = sender;
        if let Some(entry) = unreadable {
            return report_unreadable(&self.unreadable, &forwarding.header, entry, counted);
        }
        forwarding_sample.requests += 1;
        if (forwarding_sample.requests < SAMPLE || forwarding_sample.requests.is_multiple_of(SAMPLE))
            && !self.advised.load(Relaxed)
            && let Some(advice) = forwarding_sample.advice(forwarding, headers, trusted, counted)
            && !self.advised.swap(true, Relaxed)
        {
            tracing::warn!(
                "requests that name other clients are all counted as {counted}; if that is your balancer, {advice}"
            );
        }
    }
}

fn report_unreadable(throttle: &Throttle, header: &HeaderName, entry: &[u8], counted: IpAddr) {
    metrics::counter!("weirgate_unreadable_addresses_total").increment(1);
    if throttle.is_due() {
        let entry = entry[..entry.len().min(SHOWN_BYTES)].escape_ascii();
        tracing::warn!("cannot read the address \"{entry}\" in {header}, so its request is counted as {counted}");
    }
}

impl ForwardingSample {
    fn advice(
        &mut self,
        forwarding: &Forwarding,
        headers: &HeaderMap,
        trusted: bool,
        counted: IpAddr,
    ) -> Option<String> {
        let names = [
            &forwarding.header,
            &X_FORWARDED_FOR,
            &FORWARDED,
            &X_REAL_IP,
            &CF_CONNECTING_IP,
            &CLOUDFRONT_VIEWER_ADDRESS,
        ];
        let (name, claimed) = names
            .into_iter()
            .find_map(|name| Some((name, addresses_from_right(headers, name).map_while(Result::ok).last()?)))?;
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
