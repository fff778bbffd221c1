//! Exchanging a request for a response with the upstream.
//!
//! HTTP/1 is spoken here, on httparse, inside the request's own task: hyper's client would add a task and two channels
//! to every request, and would not say whether a failed request had been written. HTTP/2 is hyper's.
//!
//! | file | job |
//! |---|---|
//! | `http1`, `upload`, `response`, `decode` | an HTTP/1 exchange: writing the request, reading the head and the body |
//! | `http2`, `resend` | an HTTP/2 exchange, and sending it again |
//! | `logins` | connections that one client has logged in on |
//! | `pool`, `permits` | reusing connections; bounding them |
//! | `connection`, `multiplexed` | one HTTP/1 connection; one HTTP/2 connection |

#[cfg(test)]
mod agreement;
mod answer;
mod connection;
mod decode;
mod http1;
mod http2;
mod logins;
mod multiplexed;
mod permits;
mod pool;
mod resend;
mod response;
mod upload;
#[cfg(test)]
mod whole;

use std::net::IpAddr;
use std::rc::Rc;

use http::{HeaderMap, Version};
use tokio::time::Instant;

pub(super) use answer::{Answer, Tunnel};
pub(super) use logins::Logins;
pub(super) use pool::Pool;

use super::body::RequestBody;
use crate::config::Config;
use crate::http::failure::Failure;
use crate::http::forwarding::Outbound;
use crate::net::{Dialer, Protocol};
use pool::{Checkout, Requirements};

/// What the pool needs to know of whoever sent a request.
#[derive(Clone, Copy)]
pub(super) struct Requester<'a> {
    /// The client's address, after trusted proxies are looked through.
    pub address: IpAddr,
    /// The request came through a proxy, trusted or not.
    pub is_proxied: bool,
    /// Those of the connection that the request came on.
    pub logins: &'a Logins,
}

/// A request that is ready to go, and no longer needs the head that it was made from.
pub(super) enum Prepared {
    Http1(http1::Exchange),
    Http2(Box<http2::Exchange>),
}

/// Picks a connection and encodes the request for it. The body is taken only if that works.
pub(super) async fn prepare(
    request: &Outbound<'_>,
    requester: Requester<'_>,
    body: &mut Option<Box<RequestBody>>,
    dialer: &Dialer,
    pool: &Rc<Pool>,
    mut now: Instant,
) -> Result<Prepared, Failure> {
    let Requester { address, is_proxied, logins } = requester;
    let (login, kept) = logins.find(request.head, address, is_proxied, pool).unzip();
    let needs = Requirements {
        address,
        replayable: body.is_none() && request.head.method.is_idempotent(),
        may_use_http2: may_use_http2(request, dialer, login.is_some()),
        is_private: login.is_some(),
    };
    let checkout = match kept.flatten().or_else(|| pool.try_checkout(needs, request.config, now)) {
        Some(checkout) => checkout,
        None => {
            let checkout = Box::pin(pool.checkout(needs, dialer, request.config)).await?;
            now = Instant::now();
            checkout
        }
    };
    Ok(match checkout {
        Checkout::Http1(connection, permit) => {
            let owner = http1::Owner { pool: pool.clone(), permit, login };
            Prepared::Http1(http1::Exchange::new(
                connection,
                owner,
                request,
                body.take(),
                needs.replayable,
                dialer,
                now,
            ))
        }
        Checkout::Http2(lease) => {
            let head = http2::head_of(request, dialer)?;
            let timeouts = &request.config.settings.timeouts;
            let mut body = body.take();
            let mut timeout = timeouts.response.duration();
            // Either side of a gRPC stream may be quiet for long, and its headers may wait for its first message.
            if is_grpc_call(request) {
                timeout = timeouts.stream.duration();
                body.iter_mut().for_each(|body| body.timeout = timeout);
            }
            Prepared::Http2(Box::new(http2::Exchange { lease, login, needs, head, body, timeout }))
        }
    })
}

/// Any client can write gRPC's content type, so it counts only if both sides speak HTTP/2.
fn is_grpc_call(request: &Outbound<'_>) -> bool {
    request.info.is_grpc && request.head.version == Version::HTTP_2
}

fn may_use_http2(request: &Outbound<'_>, dialer: &Dialer, is_login: bool) -> bool {
    let is_allowed = match dialer.upstream().protocol {
        Protocol::Http1 => false,
        Protocol::H2c => true,
        // Servers take NTLM and Negotiate only over HTTP/1, unless they serve gRPC.
        Protocol::Https => request.config.settings.upstream_http2 && (!is_login || is_grpc_call(request)),
    };
    // Only HTTP/1 can switch protocols.
    is_allowed && request.info.upgrade.is_none()
}

/// Closes this worker's connections that are of no more use. Call it once a second.
pub(super) fn prune(pool: &Pool) {
    let now = Instant::now();
    logins::prune(now);
    pool.prune(now);
}

impl Prepared {
    /// The response's headers go into `headers`, which is the request's own map, emptied.
    pub async fn answer(
        self,
        mut headers: HeaderMap,
        dialer: &Dialer,
        pool: &Pool,
        config: &Config,
    ) -> Result<Answer, Failure> {
        match self {
            Self::Http1(mut exchange) => {
                let head = exchange.read_head(&mut headers, dialer, config).await?;
                exchange.finish(head, headers, config)
            }
            Self::Http2(exchange) => Box::pin(exchange.answer(dialer, pool, config)).await,
        }
    }
}
