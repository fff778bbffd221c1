//! Exchanging a request for a response with the upstream.
//!
//! HTTP/1 is spoken here, on httparse, inside the request's own task: hyper's client would add a task and two channels
//! to every request, and would not say whether a failed request had been written. HTTP/2 is hyper's.

mod decode;
mod http1;
mod http2;
mod pool;
mod response;
mod upload;

use std::io;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderMap, Response};
use tokio::time::{Instant, timeout};

pub(super) use pool::Pool;

use super::body::{Content, Piece, RequestBody};
use super::burst::BurstStream;
use super::forwarded::Outbound;
use crate::config::{Config, Timeouts};
use crate::net::{Alpn, Dialer, Protocol, Stream};

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("cannot connect to the upstream")]
    Connect(#[source] io::Error),
    #[error("connecting to the upstream took too long")]
    ConnectTimeout,
    #[error("the upstream took too long to answer")]
    ResponseTimeout,
    #[error("the upstream closed the connection before it had answered in full")]
    Closed,
    #[error("the upstream's response is not valid HTTP: {0}")]
    Invalid(&'static str),
    #[error("the upstream's HTTP/2 stream failed")]
    Http2(#[source] hyper::Error),
    #[error("the request's body stopped arriving")]
    ClientStalled,
    #[error("the request's body is cut short or malformed")]
    ClientBody,
    #[error("the request's host or target cannot be sent over HTTP/2")]
    ClientTarget,
    #[error("too many request bodies are being read at once")]
    NoBufferRoom,
}

/// A response's body that is still arriving.
pub(super) trait Download {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Piece>;
    /// Bytes still to come, if the upstream said.
    fn remaining(&self) -> Option<u64>;
    /// Whether not even trailers are to come.
    fn is_over(&self) -> bool;
}

pub(super) struct Answer {
    pub response: Response<Content>,
    /// When its head was read.
    pub at: Instant,
    /// The upstream's side of a connection that has switched protocols.
    pub tunnel: Option<BurstStream>,
}

/// A request that is ready to go, and no longer needs the head that it was made from.
pub(super) enum Prepared {
    Http1(http1::Exchange),
    Http2(Box<http2::Exchange>),
}

/// Picks a connection and encodes the request for it. The body is taken only if that works.
#[inline]
pub(super) async fn prepare(
    request: &Outbound<'_>,
    body: &mut Option<Box<RequestBody>>,
    dialer: &Dialer,
    pool: &Rc<Pool>,
    now: Instant,
) -> Result<Prepared, Failure> {
    let replayable = request.is_replayable(body.is_some());
    let protocol = dialer.upstream().protocol;
    // Only HTTP/1 can switch protocols.
    let may_use_http2 = protocol != Protocol::Http1 && request.asks.upgrade.is_none();
    let prefers_http2 = may_use_http2 && pool.may_speak_http2();
    let idle = if prefers_http2 { None } else { pool.take_http1(now, replayable) };
    let connection = match idle {
        Some(connection) => connection,
        None => match Box::pin(pool.open(dialer, request.config, may_use_http2)).await? {
            pool::Opened::Http1(connection) => connection,
            pool::Opened::Http2(lease) => {
                return Ok(Prepared::Http2(Box::new(http2::Exchange::new(
                    lease,
                    request,
                    body.take(),
                    dialer,
                    replayable,
                )?)));
            }
        },
    };
    Ok(Prepared::Http1(http1::Exchange::new(connection, request, body.take(), dialer, pool.clone(), now)))
}

impl Prepared {
    /// The response's headers go into `headers`, which is the request's own map, emptied.
    #[inline]
    pub async fn answer(
        self,
        headers: HeaderMap,
        dialer: &Dialer,
        pool: &Pool,
        config: &Config,
    ) -> Result<Answer, Failure> {
        match self {
            Self::Http1(exchange) => exchange.answer(headers, dialer, config).await,
            Self::Http2(exchange) => Box::pin(exchange.answer(dialer, pool, config)).await,
        }
    }
}

async fn connect(dialer: &Dialer, config: &Config, alpn: Alpn) -> Result<Stream, Failure> {
    let connected = timeout(config.settings.timeouts.connect.duration(), dialer.connect(alpn)).await;
    connected.map_err(|_| Failure::ConnectTimeout)?.map_err(Failure::Connect)
}

/// A gRPC stream may send its headers only with its first message.
#[inline]
fn patience_for_head(timeouts: &Timeouts, grpc: bool) -> Duration {
    if grpc { timeouts.stream } else { timeouts.response }.duration()
}

/// A body of unknown length may be a stream of events, which is quiet for as long as nothing happens.
fn patience_for_body(timeouts: &Timeouts, length: Option<u64>) -> Duration {
    if length.is_some() { timeouts.response } else { timeouts.stream }.duration()
}
