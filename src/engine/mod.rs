//! The one way to a decision, for every caller. It needs no connection.
//!
//! Take a [`Snapshot`] of the settings, and with it:
//!
//! 1. Identify the client's address: [`Snapshot::identify`].
//! 2. Charge: [`Check::charge`] for a request, or [`Check::charge_client`] for other work.
//! 3. Decide: [`Check::decide`].
//! 4. Settle: tell [`Check::ticket`] what the work came to, and drop it when the work has ended. Where the
//!    response's body decides, [`prepare_request`] comes before the work, and a [`Meter`] takes the ticket after it.
//!
//! Work in another process cannot hold a ticket, and goes through [`take::Takes`].

mod check;
#[cfg(feature = "server")]
mod descriptors;
mod download;
mod meter;
pub mod take;
mod usage;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use http::{HeaderMap, Method, Uri};

pub use check::Check;
#[cfg(feature = "server")]
pub use descriptors::DescriptorStatus;
pub use meter::{Awaited, Meter, prepare_request};

use crate::config::Config;
use crate::keyspace::{Clock, Keyspace};
use crate::limiter::{Limiter, Rules, Ticket, Verdict};
use crate::policy::{
    self, ActualCost, Bill, Body, Charge, Evaluation, Identities, Policy, Presented, Rejection, Sender, Source,
};

/// A limiter, and the settings that are in force.
pub struct Engine {
    pub live: Arc<ArcSwap<Snapshot>>,
}

impl Engine {
    pub fn new(config: Arc<Config>, limiter: Arc<Limiter>) -> Self {
        Self { live: Arc::new(ArcSwap::from_pointee(Snapshot::new(config, limiter))) }
    }

    pub fn config(&self) -> Arc<Config> {
        self.live.load().config.clone()
    }

    /// Puts new settings in force for every request from now on.
    pub fn reload(&self, config: Arc<Config>) {
        let limiter = self.live.load().limiter.clone();
        #[cfg(feature = "store")]
        if let Some((shared, store)) = limiter.shared().zip(config.store.as_ref()) {
            shared.renew_credentials(store);
        }
        self.live.store(Arc::new(Snapshot::new(config, limiter)));
    }
}

/// The engine under one version of the settings. A request uses one from start to end.
pub struct Snapshot {
    pub config: Arc<Config>,
    pub limiter: Arc<Limiter>,
    /// Whether some policy finds a request's cost in the body of its reply.
    pub reads_replies: bool,
    rules: Arc<Rules>,
    for_other_work: OnceLock<Vec<Arc<Policy>>>,
}

/// What policies read of a request, apart from its body.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub method: &'a Method,
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    /// From [`Snapshot::identify`].
    pub ip: IpAddr,
}

impl<'a> Request<'a> {
    pub fn new(head: &'a http::request::Parts, ip: IpAddr) -> Self {
        Self { method: &head.method, uri: &head.uri, headers: &head.headers, ip }
    }

    fn with(self, body: Body<'a>, identities: &'a dyn Identities) -> policy::Request<'a> {
        let Self { method, uri, headers, ip } = self;
        policy::Request { method, uri, headers, ip, body, identities }
    }
}

impl Snapshot {
    /// Puts the policies of `config` in force in `limiter`. A caller that never reloads needs no [`Engine`].
    pub fn new(config: Arc<Config>, limiter: Arc<Limiter>) -> Self {
        config.identities.attach(&limiter);
        let reads_replies =
            config.policies.all().iter().flat_map(|policy| &policy.actual_cost).any(ActualCost::is_in_reply);
        Self {
            rules: limiter.set_policies(config.policies.clone()),
            config,
            limiter,
            reads_replies,
            for_other_work: OnceLock::new(),
        }
    }

    /// With empty logs of its own and a virtual clock, whatever store the settings name.
    pub fn offline(config: Arc<Config>) -> Self {
        let keyspace = Keyspace::new(Clock::virtual_at(0), config.settings.max_memory.bytes());
        Self::new(config, Limiter::new(Arc::new(keyspace)))
    }

    /// The client behind `peer`, which may be a trusted proxy.
    pub fn identify<'h>(&self, peer: IpAddr, over_unix_socket: bool, headers: &'h HeaderMap) -> Sender<'h> {
        self.config.forwarding.sender(peer.to_canonical(), over_unix_socket, headers)
    }

    /// Replaces `bill` with the request's charges. It counts nothing and never waits, so a key that the application has
    /// yet to be asked about is unknown.
    pub fn bill<'s>(&'s self, request: Request<'_>, body: Body<'_>, bill: &mut Bill<'s>) -> Result<(), Rejection<'s>> {
        self.rebill(request.with(body, &self.config.identities.current()), bill)
    }

    /// The client that sends the request, if a policy knows it by more than its address and without the body.
    pub fn uploader(&self, request: Request<'_>) -> Option<Box<[u8]>> {
        let mut bill = Bill::default();
        let _ = self.bill(request, Body::Unavailable, &mut bill);
        let is_personal = |source: &Source| !matches!(source, Source::Ip | Source::Global | Source::Host);
        let named = bill.charges.iter().filter(|charge| charge.policy.key.sources.iter().any(is_personal));
        // Of several names, the one that pays for tokens is the hardest to change.
        Some(named.min_by_key(|charge| charge.policy.price_rules().is_none())?.client_bytes().into())
    }

    /// What each policy makes of the request.
    pub async fn explain(&self, request: Request<'_>, body: Body<'_>) -> Result<Vec<Evaluation<'_>>, Rejection<'_>> {
        self.asking(request, body, |request| self.rules.policies.explain(request)).await
    }

    /// What the request has in `sources`.
    pub fn presented<'p>(&self, request: Request<'_>, body: Body<'_>, sources: &'p [Source]) -> Vec<Presented<'p>> {
        self.rules.policies.presented(request.with(body, &self.config.identities.current()), sources)
    }

    /// Decides on a virtual clock, where the caller accounts for [`Verdict::delay`] and nothing really waits.
    pub fn simulate(&self, charges: &[Charge<'_>]) -> (Verdict, Ticket) {
        let verdict = self.limiter.local().decide(charges);
        let mut ticket = Ticket::new(&self.limiter, charges, &verdict);
        ticket.end_wait();
        (verdict, ticket)
    }

    /// A policy as it applies to work that is not a request. Such work can be settled under any policy, so a calendar
    /// limit must not merge its entry while it is in flight.
    fn policy_for_other_work(&self, index: usize) -> &Arc<Policy> {
        let variant = |policy: &Arc<Policy>| match policy.retention().has_calendar() && !policy.tracks_flight() {
            true => Arc::new(Policy { awaits_settlement: true, ..Policy::clone(policy) }),
            false => policy.clone(),
        };
        &self.for_other_work.get_or_init(|| self.rules.policies.all().iter().map(variant).collect())[index]
    }

    /// As [`Self::bill`], but it waits for the application's answer where one is needed.
    async fn bill_asking<'s>(
        &'s self,
        request: Request<'_>,
        body: Body<'_>,
        bill: &mut Bill<'s>,
    ) -> Result<(), Rejection<'s>> {
        self.asking(request, body, |request| self.rebill(request, bill)).await
    }

    fn rebill<'s>(&'s self, request: policy::Request<'_>, bill: &mut Bill<'s>) -> Result<(), Rejection<'s>> {
        bill.charges.clear();
        bill.shadow_rejections.clear();
        let billed = self.rules.policies.bill(request, bill);
        // Even a charge of 0 is refused once the budget is overspent.
        if bill.quote.take_if(|quote| quote.prompt.runs_no_model).is_some() {
            bill.charges.retain(|charge| charge.policy.price_rules().is_none());
        }
        billed
    }

    async fn asking<T>(&self, request: Request<'_>, body: Body<'_>, mut read: impl FnMut(policy::Request) -> T) -> T {
        self.config.identities.read(request.ip, |identities| read(request.with(body, identities))).await
    }
}
