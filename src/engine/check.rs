//! One request, or one piece of other work, from its charges to its answer.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response};

use super::{Request, Snapshot};
use crate::http::failure::Failure;
use crate::http::refusal::{Refusal, Responder};
use crate::http::{cors, quota, sdk_error};
use crate::limiter::{Decision, Outcome, Ticket, Verdict};
use crate::policy::{Bill, Body, Charge, Problem, Rejection};
use crate::zset::{EntryId, MAX_WEIGHT, Weight};

pub struct Check<'s> {
    pub(super) snapshot: &'s Snapshot,
    pub bill: Bill<'s>,
    /// `None` until the limiter has been asked.
    pub verdict: Option<Verdict>,
    /// What is left to settle, and the `concurrent` slots.
    pub ticket: Ticket,
}

impl<'s> Check<'s> {
    pub fn new(snapshot: &'s Snapshot) -> Self {
        Self { snapshot, bill: Bill::default(), verdict: None, ticket: Ticket::default() }
    }

    /// Works out the request's charges.
    ///
    /// `read_body` gives the whole body, or `None` if it is over `key_body_size`. It is awaited only if a policy needs
    /// more than `body`, and only if the other policies would admit the request: a refused client holds no memory.
    pub async fn charge(
        &mut self,
        request: Request<'_>,
        body: Body<'_>,
        read_body: Option<impl Future<Output = Result<Option<Bytes>, Failure>>>,
    ) -> Result<(), Refusal<'s>> {
        let Snapshot { limiter, rules, .. } = self.snapshot;
        self.refuse_if_blocked(request, body)?;
        if self.snapshot.is_usage_page(request) {
            return Err(Refusal::UsagePage(Box::pin(self.snapshot.usage_page(request)).await?.into()));
        }
        let mut billed = match self.snapshot.config.identities.lookups() {
            Some(_) => self.snapshot.bill_asking(request, body, &mut self.bill).await,
            None => self.snapshot.bill(request, body, &mut self.bill),
        };
        if billed.is_err_and(|rejection| rejection.problem == Problem::BodyUnread)
            && let Some(read_body) = read_body
        {
            if let Some(verdict) = Box::pin(limiter.precheck(rules, &self.bill)).await {
                self.record(verdict)?;
            }
            let read = read_body.await;
            // A body that was wanted only for its `_method` passes unread, as one over the size does.
            let has_no_room = matches!(read, Err(Failure::NoBufferRoom));
            let body = if has_no_room { None } else { read.map_err(Refusal::Failed)? };
            let body = body.as_deref().map_or(Body::TooLarge, Body::Whole);
            self.refuse_if_blocked(request, body)?;
            billed = self.snapshot.bill_asking(request, body, &mut self.bill).await;
            if has_no_room && billed.is_err_and(|rejection| rejection.problem == Problem::BodyTooLarge) {
                return Err(Refusal::Failed(Failure::NoBufferRoom));
            }
        }
        if self.bill.quote.is_some() {
            // A reservation above an operator's override could never be admitted.
            for charge in self.bill.charges.iter_mut().filter(|charge| charge.policy.price_rules().is_some()) {
                charge.cost = charge.cost.min(limiter.local().smallest_override(charge).unwrap_or(MAX_WEIGHT));
            }
        }
        billed.map_err(|rejection| self.reject(rejection))
    }

    /// Adds a charge without a request. `index` is the policy's place among all, and `client` the name in its log's key.
    pub fn charge_client(&mut self, index: usize, client: &[u8], cost: Weight) -> Result<(), Refusal<'s>> {
        let policy = self.snapshot.policy_for_other_work(index);
        if !policy.deny {
            let log = policy.log_name(client);
            let tier = policy.tier_of_name(client, None);
            self.bill.charges.push(Charge { policy, index, log, tier, cost: cost.min(MAX_WEIGHT), ip: None });
        } else if policy.shadow {
            self.bill.shadow_rejections.push(index);
        } else {
            return Err(self.reject(Rejection {
                problem: Problem::Denied,
                policy: Some((index, policy)),
                source: None,
            }));
        }
        Ok(())
    }

    /// Spends all the charges or none, after as long a wait as their policies allow, and gives the request's id.
    /// Dropping the future gives back what it had reserved.
    pub async fn decide(&mut self) -> Result<EntryId, Refusal<'s>> {
        let Snapshot { config, limiter, rules, .. } = self.snapshot;
        let (verdict, ticket) = match config.settings.is_outbound() {
            true => Box::pin(limiter.admit_after_pauses(rules, &self.bill)).await,
            false => limiter.admit(rules, &self.bill).await,
        };
        self.ticket = ticket;
        self.record(verdict)
    }

    /// The response that says why. It reuses the memory of `headers`, and has yet to get [`Self::add_headers`].
    pub fn refuse(&self, refusal: &Refusal<'_>, grpc_type: Option<HeaderValue>, headers: HeaderMap) -> Response<Bytes> {
        let verdict = self.verdict.as_ref();
        let mut response = Responder { headers, grpc_type }.refuse(refusal, &self.bill.charges, verdict);
        if self.snapshot.config.policies.meters_tokens() {
            sdk_error::adapt(&mut response, refusal, &self.bill.charges, verdict);
        }
        response
    }

    /// Adds the quota headers to a response, and lets the page at `origin` read them.
    pub fn add_headers(&self, headers: &mut HeaderMap, origin: Option<&HeaderValue>, is_refusal: bool) {
        let config = &self.snapshot.config;
        if let Some(verdict) = &self.verdict {
            quota::add(headers, &config.settings.quota_headers.0, &self.bill.charges, verdict);
        }
        cors::add(headers, config, origin, is_refusal);
    }

    /// It comes before all else, so that a blocked network causes no further work.
    fn refuse_if_blocked(&self, request: Request<'_>, body: Body<'_>) -> Result<(), Refusal<'s>> {
        let Snapshot { limiter, rules, .. } = self.snapshot;
        if limiter.local().blocks().covers(request.ip) && !rules.policies.exempts(request.with(body, &())) {
            rules.count_blocked();
            return Err(Refusal::ByPolicy(Rejection::BLOCKED));
        }
        Ok(())
    }

    fn record(&mut self, verdict: Verdict) -> Result<EntryId, Refusal<'s>> {
        if verdict.decision == Decision::Blocked {
            self.snapshot.rules.count_blocked();
        }
        let verdict = self.verdict.insert(verdict);
        Refusal::of(verdict.decision).map_or(Ok(verdict.id), Err)
    }

    fn reject(&self, rejection: Rejection<'s>) -> Refusal<'s> {
        if let Some((index, _)) = rejection.policy {
            let is_outage = rejection.problem == Problem::LookupFailed;
            self.snapshot.rules.count(index, if is_outage { Outcome::Unavailable } else { Outcome::Rejected });
        }
        Refusal::ByPolicy(rejection)
    }
}
