//! The limiter inside another program's own HTTP service, answering as the proxy would.

use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{fmt, thread};

use bytes::{Bytes, BytesMut};
use http::request::Parts;
use http::{HeaderMap, Response, header};

use super::body::Content;
use super::pen::Pen;
use super::respond::{Responder, Stop};
use super::{cors, quota};
use crate::config::{Config, Purpose, Sources, Watched};
use crate::http::request_info::is_grpc;
use crate::keyspace::{Clock, Keyspace};
use crate::limiter::{Limiter, Rules, Ticket};
use crate::policy::{Bill, Body, Request};

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// Why a [`RateLimiter`] could not be made. Its text names the setting and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// Decides requests by weirgate's policies. Clones share their logs.
///
/// It opens no port, keeps no state file and does not reload. Logs are in memory, or in the `[store]` if the settings
/// name one.
#[derive(Clone)]
pub struct RateLimiter {
    config: Arc<Config>,
    limiter: Arc<Limiter>,
    rules: Arc<Rules>,
}

/// An admitted request. Its `concurrent` slots are held until this is dropped.
#[must_use = "pass the response to `finish`"]
pub struct Admission {
    ticket: Ticket,
    quota: HeaderMap,
}

impl RateLimiter {
    /// One policy, keyed by address, with limits such as `"100/min"` or `"10/s, 1000/h"`.
    pub fn with_limit(limit: &str) -> Result<Self, Error> {
        Self::load(&Sources { flags: vec![("policy.default.limit".into(), limit.into())], ..Sources::default() })
    }

    /// The policies of a settings file, which needs no `upstream`. The environment is not read.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::load(&Sources { file: Some(path.as_ref().into()), ..Sources::default() })
    }

    fn load(sources: &Sources) -> Result<Self, Error> {
        let config = Config::load(sources, Purpose::Inspect, &mut Watched::default()).map_err(fail)?;
        let keyspace = Arc::new(Keyspace::new(Clock::system(), config.settings.max_memory.bytes()));
        let limiter = match &config.store {
            Some(store) => Limiter::sharing(keyspace, store.clone()).map_err(fail)?,
            None => Limiter::new(keyspace),
        };
        let watched = Arc::downgrade(&limiter);
        thread::Builder::new().name("weirgate-upkeep".into()).spawn(move || keep_up(&watched)).map_err(fail)?;
        Ok(Self { rules: limiter.adopt(config.policies.clone()), config: config.into(), limiter })
    }

    /// Admits a request from `peer`, or gives the response to send instead, such as a 429 with `Retry-After`.
    ///
    /// `peer` is the connection's address; `trusted_proxies` applies. `body` is as it was sent. `form:` and `json:`
    /// keys refuse a request without it, and a `_method` in it is seen only if it is given. It must run on a Tokio
    /// runtime with timers.
    pub async fn check(&self, head: &Parts, peer: IpAddr, body: Option<&[u8]>) -> Result<Admission, Response<Bytes>> {
        let (config, headers, peer) = (&*self.config, &head.headers, peer.to_canonical());
        let ip = config.forwarding.client_of(peer, headers);
        let (method, uri, body) = (&head.method, &head.uri, body.map_or(Body::Unavailable, Body::Whole));
        let mut bill = Bill::default();
        let billed = self
            .rules
            .policies
            .bill(Request { method, uri, headers, ip, body, identities: &config.identities.current() }, &mut bill);
        let (verdict, outcome) = match billed {
            Err(rejection) => (None, Err(Stop::Rejected(rejection))),
            Ok(()) => {
                let (verdict, ticket) = self.limiter.admit(&self.rules, &bill).await;
                let outcome = Stop::unless_admitted(verdict.decision).map(|()| ticket);
                (Some(verdict), outcome)
            }
        };

        let (mut scratch, mut added) = (BytesMut::new(), HeaderMap::new());
        let pen = &mut Pen::new(&mut scratch);
        if let Some(verdict) = &verdict {
            quota::add(
                &mut added,
                &config.settings.quota_headers.0,
                &mut Default::default(),
                &bill.charges,
                verdict,
                pen,
            );
        }
        cors::add(&mut added, config, headers.get(header::ORIGIN), outcome.is_err());
        match outcome {
            Ok(ticket) => Ok(Admission { ticket, quota: added }),
            Err(stop) => {
                let grpc_type = headers.get(header::CONTENT_TYPE).filter(|kind| is_grpc(kind)).cloned();
                let mut response = Responder { headers: HeaderMap::new(), grpc_type, pen }.stop(
                    &stop,
                    &bill.charges,
                    verdict.as_ref(),
                );
                response.headers_mut().extend(added);
                Err(response.map(|content| if let Content::Whole(bytes) = content { bytes } else { Bytes::new() }))
            }
        }
    }
}

impl Admission {
    /// Settles `count_status` and `actual_cost` by the response, and adds the quota headers to it.
    pub fn finish<B>(&mut self, response: &mut Response<B>) {
        self.ticket.on_response(response.status(), response.headers());
        for (name, value) in &std::mem::take(&mut self.quota) {
            response.headers_mut().append(name, value.clone());
        }
    }
}

impl fmt::Debug for RateLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimiter").finish_non_exhaustive()
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").field("quota", &self.quota).finish_non_exhaustive()
    }
}

fn fail(error: impl ToString) -> Error {
    Error(error.to_string())
}

/// Ends once the last user of the limiter is gone.
fn keep_up(limiter: &Weak<Limiter>) {
    while limiter.upgrade().map(|limiter| limiter.local().upkeep()).is_some() {
        thread::sleep(UPKEEP_EVERY);
    }
}
