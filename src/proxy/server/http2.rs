//! Serving HTTP/2, with a timeout for each stream.
//!
//! A client can hold up one response by flow control while its socket has room. hyper then stops asking the body for
//! more, and has no timeout for that wait. So each stream's task has one, and ends itself, which resets the stream.

use std::cell::Cell;
use std::future::poll_fn;
use std::mem::take;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::TryFutureExt;
use futures_util::future::{Either, err};
use hyper::body::{Body, Frame, SizeHint};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWrite;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout};

use super::batch::Batched;
use super::socket::Socket;
use super::timer::{IDLE_WHILE_DRAINING, Timer};
use crate::http::failure::Failure;
use crate::net::{Stage, Stall};
use crate::proxy::body::{NextFrame, ResponseBody};
use crate::proxy::connection_state::Phase;
use crate::proxy::service::handle;

/// hyper takes a whole slice as soon as the window has room for one byte of it. So this is how much a client must
/// accept within the timeout. Half this size made large downloads 7% dearer.
const LARGEST_SLICE: usize = 128 * 1024;
/// A stream's task, and so its timeout, ends with its last slice. A frame longer than this ends with a slice of one
/// byte, which hyper takes only once all before it fit the window.
const LARGEST_UNTIMED: usize = 16 * 1024;
/// GOAWAY binds a client only once it has answered a ping. One that never does gets new streams for this long.
const STREAMS_AFTER_GOAWAY: Duration = Duration::from_secs(5);

pub(super) async fn serve(socket: Socket, timer: &mut Timer) {
    let client = socket.client.clone();
    client.state.become_http2();
    let bounds = client.worker.snapshot().config().settings.bounds;
    let streams = Rc::new(Streams { timeout: timer.body_timeout(), latest_wait: Cell::default() });
    let closing_since = Cell::new(None::<Instant>);
    let service = service_fn(|request| {
        if closing_since.get().is_some_and(|since| since.elapsed() > STREAMS_AFTER_GOAWAY) {
            return Either::Left(err(h2::Error::from(h2::Reason::REFUSED_STREAM)));
        }
        let streams = streams.clone();
        let response = handle(&client, request).map_err(|never| match never {});
        Either::Right(response.map_ok(|response| response.map(|body| StreamBody { body, rest: Bytes::new(), streams })))
    });
    let mut batched = Batched::new(socket);
    let connection = http2::Builder::new(StreamTasks(streams.clone()))
        .max_concurrent_streams(bounds.http2_streams.get())
        .max_pending_accept_reset_streams(bounds.http2_resets.get() as usize)
        .max_header_list_size(bounds.header_size.bytes() as u32)
        .serve_connection(TokioIo::new(batched.clone()), service);
    let mut connection = pin!(connection);
    let mut poll = |cx: &mut Context<'_>, close: bool| {
        if close && closing_since.get().is_none() {
            closing_since.set(Some(Instant::now()));
            connection.as_mut().graceful_shutdown();
        }
        let ended = connection.as_mut().poll(cx).is_ready();
        let failed = matches!(batched.poll_send(cx), Poll::Ready(Err(_)));
        if ended || failed { Poll::Ready(()) } else { Poll::Pending }
    };
    if timer.run(|cx| poll(cx, client.worker.drain.stage() != Stage::Serving)).await.is_none() {
        // Tells the client that no request was lost.
        let _ = timeout(IDLE_WHILE_DRAINING, poll_fn(|cx| poll(cx, true))).await;
        if client.state.status().phase != Phase::Blocked {
            timer.run(|cx| Pin::new(&mut batched).poll_shutdown(cx)).await;
        }
    }
}

/// What the streams of one connection share.
struct Streams {
    timeout: Duration,
    /// Set by a body when hyper polls it, and taken by that stream's task before any other runs.
    latest_wait: Cell<Option<WaitsFor>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum WaitsFor {
    Upstream,
    Client,
}

#[derive(Clone)]
struct StreamTasks(Rc<Streams>);

impl<F: Future<Output = ()> + 'static> hyper::rt::Executor<F> for StreamTasks {
    fn execute(&self, stream: F) {
        let streams = self.0.clone();
        spawn_local(async move {
            let mut stream = pin!(stream);
            let mut waits_for = WaitsFor::Upstream;
            let mut stall = Stall::default();
            poll_fn(|cx| {
                let polled = stream.as_mut().poll(cx);
                if let Some(wait) = streams.latest_wait.take() {
                    waits_for = wait;
                    stall.progress();
                }
                match polled {
                    Poll::Pending if waits_for == WaitsFor::Client => stall.poll(cx, streams.timeout),
                    polled => polled,
                }
            })
            .await
        });
    }
}

/// A response's body in slices, which tells its stream's task whom it waits for.
struct StreamBody {
    body: ResponseBody,
    /// What is left of the frame that is being sliced.
    rest: Bytes,
    streams: Rc<Streams>,
}

impl StreamBody {
    fn poll_slice(&mut self, cx: &mut Context<'_>) -> Poll<NextFrame> {
        if self.rest.is_empty() {
            match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
                Some(Ok(frame)) if frame.is_data() => self.rest = frame.into_data().unwrap_or_default(),
                other => return Poll::Ready(other),
            }
            if self.rest.len() <= LARGEST_UNTIMED {
                return Poll::Ready(Some(Ok(Frame::data(take(&mut self.rest)))));
            }
        }
        let may_be_last = self.body.size_hint().lower() == 0;
        let kept_back = usize::from(may_be_last && self.rest.len() > 1);
        let length = (self.rest.len() - kept_back).min(LARGEST_SLICE);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }
}

impl Body for StreamBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let slice = self.poll_slice(cx);
        self.streams.latest_wait.set(Some(if slice.is_ready() { WaitsFor::Client } else { WaitsFor::Upstream }));
        slice
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_empty() && self.body.is_end_stream()
    }

    /// hyper asks before the first slice.
    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
