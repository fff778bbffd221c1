//! Turns the descriptors of one call into claims on logs.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use http::{HeaderMap, Method, Uri};
use smallvec::{SmallVec, smallvec};

use super::glob::Reading;
use super::matcher::first_fit;
use super::own_limit::WINDOW_MARK;
use super::request::Facts;
use super::{
    Body, Charge, Descriptor, Evaluation, Limit, Limits, OWN_TIER, Policies, Policy, Problem, Rejection, Request,
    Retention, Source,
};
use crate::zset::MAX_WEIGHT;

/// A shared store decides all of a call's logs in one step, which must stay short.
const MOST_CLAIMS: usize = 256;
/// Descriptors without a `remote_address` count as this one client.
const NO_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::UNSPECIFIED);

/// What a call spends in one log, or gives back to it.
pub struct Claim<'p> {
    charge: Charge<'p>,
    /// Takes the place of the charge's policy, where the limits are not those of one of its tiers.
    own_policy: Option<Arc<Policy>>,
    pub is_refund: bool,
    /// It spends nothing, and is refused if the least that could be spent would be.
    pub is_look: bool,
    /// The places of the descriptors that make it.
    pub descriptors: SmallVec<[usize; 2]>,
}

#[derive(Default)]
pub struct CallClaims<'p> {
    /// In the policies' order.
    pub all: Vec<Claim<'p>>,
    /// Each with the place of its descriptor.
    pub rejections: Vec<(usize, Rejection<'p>)>,
    /// The `remote_address` of each descriptor that has one and is not exempt, with its place.
    pub addresses: SmallVec<[(usize, IpAddr); 2]>,
}

impl<'p> Claim<'p> {
    pub fn charge(&self) -> Charge<'_> {
        match &self.own_policy {
            Some(policy) => Charge { policy, tier: OWN_TIER, ..self.charge.clone() },
            None => self.charge.clone(),
        }
    }

    fn limits(&self) -> &Limits {
        self.own_policy.as_ref().map_or(self.charge.limits(), |policy| &policy.limits)
    }

    fn limited_to(self, limits: Limits) -> Self {
        Self { own_policy: Some(Arc::new(self.charge.policy.with_limits(limits))), ..self }
    }
}

impl<'p> CallClaims<'p> {
    /// A log can be charged only once in a decision, so claims on it are joined: the costs add up, and all limits hold.
    fn add(&mut self, claim: Claim<'p>) {
        let is_same =
            |known: &&mut Claim<'p>| known.charge.log == claim.charge.log && known.is_refund == claim.is_refund;
        let Some(known) = self.all.iter_mut().find(is_same) else { return self.all.push(claim) };
        if known.limits() != claim.limits() {
            let both = known.limits().as_slice().iter().chain(claim.limits().as_slice());
            known.own_policy = Some(Arc::new(claim.charge.policy.with_limits(Limits::strictest(both.copied()))));
        }
        known.charge.cost = (known.charge.cost + claim.charge.cost).min(MAX_WEIGHT);
        known.is_look = known.charge.cost == 0 && (known.is_look || claim.is_look);
        known.descriptors.extend(claim.descriptors);
    }

    /// Other calls would trim what only a longer window than the policy's counts, so that has a log of its own. The
    /// client's usual log then adds only its ban and its override.
    fn add_with_limit(&mut self, mut claim: Claim<'p>, limit: Limit) {
        if !claim.charge.policy.retention().covers(Retention::default().with(limit.window())) {
            let descriptors = claim.descriptors.clone();
            let usual = Claim { charge: claim.charge.clone(), own_policy: None, descriptors, ..claim };
            self.add(usual.limited_to(Limits::default()));
            claim.charge.log.push(WINDOW_MARK);
            claim.charge.log.extend_from_slice(limit.window().to_string().as_bytes());
        }
        self.add(claim.limited_to(Limits::strictest([limit].into_iter())));
    }
}

impl Policies {
    /// `None` if there are too many.
    pub fn claims(&self, descriptors: &[Descriptor<'_>]) -> Option<CallClaims<'_>> {
        let mut claims = CallClaims::default();
        let uri = &Uri::default();
        let headers = &HeaderMap::new();
        for (place, descriptor) in descriptors.iter().enumerate() {
            let address = descriptor.address();
            let ip = address.unwrap_or(NO_ADDRESS);
            let request = Request { method: &Method::GET, uri, headers, ip, body: Body::Whole(b""), identities: &() };
            let mut facts = Facts::new(request, 0)?;
            facts.descriptor = Some(descriptor);
            if first_fit(&self.exempt, &facts, Reading::All).is_some() {
                continue;
            }
            claims.addresses.extend(address.map(|address| (place, address)));
            for index in self.descriptor_index.candidates(descriptor) {
                let policy = &self.all[index];
                let lacks =
                    |source: &Source| matches!(source, Source::Descriptor(key) if descriptor.value(key).is_none());
                if policy.key.sources.iter().any(lacks) {
                    continue;
                }
                let charge = match self.apply(index, &facts) {
                    Evaluation::Charged(charge) => charge,
                    Evaluation::Rejected(rejection) => {
                        claims.rejections.push((place, rejection));
                        continue;
                    }
                    _ => continue,
                };
                let cost = charge.cost.saturating_mul(descriptor.hits).min(MAX_WEIGHT);
                let claim = Claim {
                    is_look: cost == 0 && charge.cost > 0,
                    charge: Charge { cost, ip: address, ..charge },
                    own_policy: None,
                    is_refund: descriptor.is_refund,
                    descriptors: smallvec![place],
                };
                match descriptor.limit.map(|(count, window)| Limit::new(count, window)) {
                    None => claims.add(claim),
                    Some(Some(limit)) => claims.add_with_limit(claim, limit),
                    Some(None) => {
                        let denial =
                            Rejection { problem: Problem::Denied, policy: Some((index, policy)), source: None };
                        claims.rejections.push((place, denial));
                    }
                }
                if claims.all.len() > MOST_CLAIMS {
                    return None;
                }
            }
        }
        claims.all.sort_by_key(|claim| claim.charge.index);
        Some(claims)
    }
}
