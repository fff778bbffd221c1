//! Serving HTTP/1.
//!
//! hyper keeps its buffers for as long as its connection lives, and they grow to fit the largest upload. So between
//! requests hyper's connection is dropped, and a new one is built on the same socket when bytes arrive.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use http::header::{CONNECTION, HeaderValue};
use http::{Response, StatusCode};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWrite;

use super::socket::Socket;
use super::timer::Timer;
use crate::net::Stage;
use crate::proxy::client::Upgrade;
use crate::proxy::connection_state::Phase;
use crate::proxy::meters;
use crate::proxy::service::handle;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
const READ_BUFFER: usize = 256 * 1024;
/// A connection whose requests come closer together than this is busy, and keeps its buffers between them.
const BUSY_GAP: Duration = Duration::from_secs(1);

/// What to do with the connection once HTTP/1 is over.
pub(super) enum NextStep {
    Http2,
    Tunnel(Box<Upgrade>),
    Close {
        may_be_sending: bool,
    },
    /// Close without waiting for the client to read.
    Abandon,
    /// Close in a way that the client cannot take for the end of a response.
    Reset,
}

/// Why hyper stopped serving.
enum Stop {
    Idle,
    Finished,
    Failed,
    TimedOut,
}

pub(super) async fn serve(socket: &mut Socket, timer: &mut Timer) -> NextStep {
    loop {
        let stop = match timer.run(|cx| poll_request(socket, cx)).await {
            Some(true) => Box::pin(serve_requests(socket, timer)).await,
            Some(false) => Stop::Finished,
            None => Stop::TimedOut,
        };
        let state = &socket.client.state;
        return match stop {
            Stop::Idle => {
                state.forget_request();
                continue;
            }
            Stop::Finished => match socket.client.upgrade.take() {
                Some(upgrade) => NextStep::Tunnel(upgrade),
                None => NextStep::Close { may_be_sending: state.may_be_sending() || !socket.unread().is_empty() },
            },
            Stop::Failed if is_http2_preface(socket) => NextStep::Http2,
            Stop::Failed | Stop::TimedOut if state.close_would_end_response() => NextStep::Reset,
            Stop::Failed => NextStep::Close { may_be_sending: true },
            Stop::TimedOut if state.status().phase == Phase::Blocked => NextStep::Abandon,
            Stop::TimedOut => NextStep::Close { may_be_sending: false },
        };
    }
}

fn is_http2_preface(socket: &Socket) -> bool {
    socket.client.state.is_new() && socket.unread().starts_with(HTTP2_PREFACE)
}

/// Waits without a buffer. True once bytes have come; false if the client has gone or the worker drains.
fn poll_request(socket: &mut Socket, cx: &mut Context<'_>) -> Poll<bool> {
    // The last response may not have left yet.
    if let Poll::Ready(Err(_)) = Pin::new(&mut *socket).poll_flush(cx) {
        return Poll::Ready(false);
    }
    match socket.poll_readable(cx) {
        Poll::Pending if socket.client.worker.drain.has_begun() => Poll::Ready(false),
        readable => readable.map(|result| result.unwrap_or(false)),
    }
}

/// Sends the client to the new process. Unlike a close between two requests, this cannot cross the next one.
fn close_if_replaced<B>(mut response: Response<B>, stage: Stage) -> Response<B> {
    if matches!(stage, Stage::Standby | Stage::Replaced) && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// Lets hyper serve until the connection is idle or over. What hyper has read and not used stays with the socket.
async fn serve_requests(socket: &mut Socket, timer: &mut Timer) -> Stop {
    let client = socket.client.clone();
    let is_busy = !client.state.is_new() && timer.waited() < BUSY_GAP;
    let header_size = client.worker.snapshot().config().settings.bounds.header_size.bytes();
    let mut draining = client.worker.drain.has_begun();
    let service = service_fn(|request| {
        handle(&client, request).map_ok(|response| close_if_replaced(response, client.worker.drain.stage()))
    });
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        // `Socket` notices a client that leaves.
        .half_close(true)
        .keep_alive(!draining)
        .max_header_size(header_size)
        .max_buf_size(header_size.max(READ_BUFFER))
        .serve_connection(TokioIo::new(&mut *socket), service);
    let mut error = None;
    let stop = poll_fn(|cx| {
        if !draining && client.worker.drain.has_begun() {
            draining = true;
            Pin::new(&mut connection).graceful_shutdown();
        }
        let before = client.state.status();
        if let Poll::Ready(result) = connection.poll_without_shutdown(cx) {
            error = result.err();
            return Poll::Ready(if error.is_some() { Stop::Failed } else { Stop::Finished });
        }
        let after = client.state.status();
        if after.phase == Phase::Idle && (!is_busy || timer.poll_waited(cx, BUSY_GAP).is_ready()) {
            // hyper learns only on its next turn that a body was dropped unread, and then ends the connection.
            // Without that turn, the rest of the body would be read as a request.
            if after == before {
                return Poll::Ready(Stop::Idle);
            }
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        timer.poll_timeout(cx).map(|()| Stop::TimedOut)
    })
    .await;
    let unused = connection.into_parts().read_buf;
    // Empty lines between requests mean nothing, and must not wake an idle connection again.
    socket.put_back(if matches!(stop, Stop::Idle) { unused.trim_ascii_start() } else { &unused });
    if let Some(error) = error.filter(|error| error.is_parse() && !is_http2_preface(socket)) {
        let kind = if error.is_parse_too_large() { "too_large" } else { "syntax" };
        meters::report_malformed_request(kind, &error, client.peer);
    }
    stop
}
