//! One exchange on a shared HTTP/2 connection.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, Uri, Version};
use hyper::body::{Body, Incoming, SizeHint};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::pool::{Opened, Pool};
use super::{Answer, Download, Failure, patience_for_body, patience_for_head};
use crate::config::Config;
use crate::net::{Alarm, Dialer, Protocol, Stall, Stream};
use crate::proxy::body::{Content, Piece, RequestBody};
use crate::proxy::forwarded::Outbound;

/// Servers allow at least this many streams as a rule. Past it another connection is opened, so that long streams
/// never make a short request queue.
const STREAMS_PER_CONNECTION: usize = 100;
const LARGEST_HEAD: u32 = super::response::LARGEST_HEAD as u32;

/// Runs hyper's HTTP/2 tasks on the current worker.
#[derive(Clone, Copy)]
pub struct LocalTasks;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalTasks {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

struct Usage {
    last_used: Cell<Instant>,
    /// A request failed on it without an answer, perhaps because the server is closing it.
    suspect: Cell<bool>,
}

pub struct Multiplexed {
    sender: SendRequest<Sending>,
    /// Each stream holds a reference.
    usage: Rc<Usage>,
    retire_at: Option<Instant>,
}

pub struct Lease {
    sender: SendRequest<Sending>,
    usage: Rc<Usage>,
}

impl Multiplexed {
    pub async fn start(stream: Stream, retire_at: Option<Instant>) -> Result<Self, Failure> {
        let handshake = Builder::new(LocalTasks).max_header_list_size(LARGEST_HEAD).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(Failure::Http2)?;
        spawn_local(connection);
        Ok(Self {
            sender,
            usage: Rc::new(Usage { last_used: Instant::now().into(), suspect: false.into() }),
            retire_at,
        })
    }

    pub fn has_room(&self) -> bool {
        self.is_usable() && Rc::strong_count(&self.usage) <= STREAMS_PER_CONNECTION
    }

    pub fn lease(&self) -> Lease {
        self.usage.last_used.set(Instant::now());
        Lease { sender: self.sender.clone(), usage: self.usage.clone() }
    }

    /// Streams that are under way keep the connection open by themselves.
    pub fn is_worth_keeping(&self, now: Instant, longest_idle: Duration) -> bool {
        self.is_usable() && now - self.usage.last_used.get() < longest_idle && self.retire_at.is_none_or(|at| now < at)
    }

    fn is_usable(&self) -> bool {
        !self.sender.is_closed() && !self.usage.suspect.get()
    }
}

/// How the upload is going, which hyper runs in a task of its own.
#[derive(Default)]
struct Uploading {
    moved_at: Cell<Option<Instant>>,
    failure: Cell<Option<Failure>>,
}

#[derive(Default)]
pub struct Sending {
    body: Option<Box<RequestBody>>,
    state: Rc<Uploading>,
}

impl Body for Sending {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<hyper::body::Frame<Bytes>, Self::Error>>> {
        let Self { body, state } = self.get_mut();
        state.moved_at.set(Some(Instant::now()));
        body.as_deref_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx)).map_err(|failure| {
            state.failure.set(Some(failure));
            "the client's body failed"
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(|body| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), |body| body.size_hint())
    }
}

pub struct Exchange {
    lease: Lease,
    request: Request<Sending>,
    patience: Duration,
    replayable: bool,
}

impl Exchange {
    pub fn new(
        lease: Lease,
        outbound: &Outbound<'_>,
        body: Option<Box<RequestBody>>,
        dialer: &Dialer,
        replayable: bool,
    ) -> Result<Self, Failure> {
        let mut request = Request::new(Sending { body, state: Rc::default() });
        let upstream = dialer.upstream();
        let host =
            outbound.host().filter(|host| !host.is_empty()).map_or_else(|| upstream.authority().into(), <[u8]>::to_vec);
        let uri = Uri::builder().scheme(if upstream.protocol == Protocol::Https { "https" } else { "http" });
        *request.uri_mut() = uri
            .authority(host)
            .path_and_query(outbound.target().concat())
            .build()
            .map_err(|_| Failure::ClientTarget)?;
        *request.method_mut() = outbound.head.method.clone();
        let headers = request.headers_mut();
        headers.reserve(outbound.head.headers.len() + 5);
        outbound.for_each_header(|name, value| {
            if let Ok(value) = HeaderValue::from_bytes(value) {
                headers.append(name, value);
            }
        });
        if outbound.asks.takes_trailers {
            headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        Ok(Self {
            lease,
            request,
            patience: patience_for_head(&outbound.config.settings.timeouts, outbound.asks.grpc),
            replayable,
        })
    }

    pub async fn answer(self, dialer: &Dialer, pool: &Pool, config: &Config) -> Result<Answer, Failure> {
        let Self { mut lease, request, patience, replayable } = self;
        let to_head_request = request.method() == Method::HEAD;
        let spare = replayable.then(|| {
            let mut spare = Request::new(Sending::default());
            (*spare.method_mut(), *spare.uri_mut()) = (request.method().clone(), request.uri().clone());
            spare.headers_mut().clone_from(request.headers());
            spare
        });
        let response = match lease.send(request, patience).await {
            Err((Failure::Http2(error), unsent)) => {
                lease.usage.suspect.set(true);
                let Some(request) = unsent.map(|request| *request).or(spare) else { return Err(Failure::Http2(error)) };
                let Opened::Http2(fresh) = pool.open(dialer, config, true).await? else {
                    return Err(Failure::Http2(error));
                };
                lease = fresh;
                lease.send(request, patience).await
            }
            result => result,
        };
        let (mut head, body) = response.map_err(|(failure, _)| failure)?.into_parts();
        head.version = Version::HTTP_11;
        if !to_head_request {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        let content = match body.is_end_stream() || to_head_request {
            true => Content::default(),
            false => {
                let patience = patience_for_body(&config.settings.timeouts, body.size_hint().exact());
                Content::Streamed(Box::new(Streaming { body, patience, stall: Stall::default(), _lease: lease }))
            }
        };
        Ok(Answer { response: Response::from_parts(head, content), at: Instant::now(), tunnel: None })
    }
}

impl Lease {
    /// A failure comes with the request, if that was never sent.
    async fn send(
        &mut self,
        request: Request<Sending>,
        patience: Duration,
    ) -> Result<Response<Incoming>, (Failure, Option<Box<Request<Sending>>>)> {
        let (uploading, started, mut alarm) = (request.body().state.clone(), Instant::now(), Alarm::default());
        let mut response = pin!(self.sender.try_send_request(request));
        let result = poll_fn(|cx| match response.as_mut().poll(cx) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending => alarm.poll(cx, uploading.moved_at.get().unwrap_or(started) + patience).map(|()| None),
        });
        result.await.ok_or((Failure::ResponseTimeout, None))?.map_err(|mut error| {
            let unsent = error.take_message().map(Box::new);
            (uploading.failure.take().unwrap_or_else(|| Failure::Http2(error.into_error())), unsent)
        })
    }
}

struct Streaming {
    body: Incoming,
    patience: Duration,
    stall: Stall,
    _lease: Lease,
}

impl Download for Streaming {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Piece> {
        let piece = Pin::new(&mut self.body).poll_frame(cx).map_err(Failure::Http2);
        if piece.is_pending() {
            return self.stall.poll(cx, self.patience).map(|()| Some(Err(Failure::ResponseTimeout)));
        }
        self.stall.progress();
        piece
    }

    fn remaining(&self) -> Option<u64> {
        self.body.size_hint().exact()
    }

    fn is_over(&self) -> bool {
        self.body.is_end_stream()
    }
}
