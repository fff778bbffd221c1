//! One exchange on an HTTP/2 connection.

use std::error::Error;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{self, HeaderValue};
use http::{Method, Request, Response, Uri, Version};
use hyper::body::{Body, Incoming, SizeHint};
use tokio::time::{Instant, sleep};

use super::answer::{Answer, body_timeout};
use super::logins::Login;
use super::multiplexed::Multiplexed;
use super::pool::{Checkout, Lease, Pool, Requirements};
use super::resend::Attempt;
use crate::config::Config;
use crate::http::failure::Failure;
use crate::http::forwarding::Outbound;
use crate::net::{Deadline, Dialer, Protocol, Stall};
use crate::proxy::body::{Content, NextFrame, RequestBody};

/// A busy server that ends each connection after a few requests can turn the same one away several times.
const MOST_RESENDS: u32 = 16;
/// The pause before a resend grows by this much each time, so that a server that refuses all is not flooded.
const PAUSE_STEP: Duration = Duration::from_millis(2);

pub fn head_of(outbound: &Outbound<'_>, dialer: &Dialer) -> Result<Request<()>, Failure> {
    let mut request = Request::new(());
    let upstream = dialer.upstream();
    let host =
        outbound.host().filter(|host| !host.is_empty()).map_or_else(|| upstream.authority().into(), <[u8]>::to_vec);
    let uri = Uri::builder().scheme(if upstream.protocol == Protocol::Https { "https" } else { "http" });
    *request.uri_mut() =
        uri.authority(host).path_and_query(outbound.target().concat()).build().map_err(|_| Failure::ClientTarget)?;
    *request.method_mut() = outbound.head.method.clone();
    let headers = request.headers_mut();
    headers.reserve(outbound.head.headers.len() + 5);
    outbound.for_each_header(|name, value| {
        if let Ok(value) = HeaderValue::from_bytes(value) {
            headers.append(name, value);
        }
    });
    if outbound.info.takes_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    Ok(request)
}

pub struct Exchange {
    pub lease: Lease,
    pub login: Option<Box<Login>>,
    pub needs: Requirements,
    pub head: Request<()>,
    pub body: Option<Box<RequestBody>>,
    /// How long the upstream may take to answer, from when it last took some of the body.
    pub timeout: Duration,
}

enum Delivery {
    Answered(Response<Incoming>),
    /// The server has done nothing with the request, so any request may be sent again (RFC 9113, section 8.7).
    Unprocessed(hyper::Error),
    /// The server may have acted on it.
    Unanswered(hyper::Error),
}

impl Exchange {
    pub async fn answer(self, dialer: &Dialer, pool: &Pool, config: &Config) -> Result<Answer, Failure> {
        let Self { mut lease, login, mut needs, head, body, timeout } = self;
        let mut attempt = Attempt::first(body, &pool.copied);
        let mut resends = 0;
        let response = loop {
            let error = match send(&mut lease.connection, head.clone().map(|()| attempt.clone()), timeout).await? {
                Delivery::Answered(response) => break response,
                Delivery::Unprocessed(error) => error,
                Delivery::Unanswered(error) if needs.replayable => {
                    needs.replayable = false;
                    error
                }
                Delivery::Unanswered(error) => return Err(Failure::http2(error)),
            };
            let Some(next) = attempt.next().filter(|_| resends < MOST_RESENDS) else {
                return Err(Failure::http2(error));
            };
            attempt = next;
            drop(lease);
            if resends > 0 {
                sleep(PAUSE_STEP * resends).await;
            }
            resends += 1;
            let Checkout::Http2(fresh) = pool.checkout(needs, dialer, config).await? else {
                return Err(Failure::http2(error));
            };
            lease = fresh;
        };
        attempt.drop_copy();

        let login = login.filter(|login| login.continues_after(&response));
        let to_head_request = head.method() == Method::HEAD;
        let (mut head, body) = response.into_parts();
        head.version = Version::HTTP_11;
        if !to_head_request {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        if let Some(login) = login {
            login.keep(Checkout::http2(lease.connection.share(), None));
        }
        let content = match body.is_end_stream() || to_head_request {
            true => Content::default(),
            false => {
                let timeout = body_timeout(&config.settings.timeouts, body.size_hint().exact());
                Content::Streamed(Box::pin(Streaming { body, timeout, stall: Stall::default(), _lease: lease }))
            }
        };
        Ok(Answer { response: Response::from_parts(head, content), at: Instant::now(), tunnel: None })
    }
}

async fn send(connection: &mut Multiplexed, request: Request<Attempt>, timeout: Duration) -> Result<Delivery, Failure> {
    let attempt = request.body().clone();
    let started = Instant::now();
    let mut deadline = Deadline::default();
    let mut response = pin!(connection.sender.try_send_request(request));
    let result = poll_fn(|cx| match response.as_mut().poll(cx) {
        Poll::Ready(result) => Poll::Ready(Some(result)),
        Poll::Pending => deadline.poll(cx, attempt.polled_at().unwrap_or(started) + timeout).map(|()| None),
    });
    let mut failed = match result.await.ok_or(Failure::ResponseTimeout)? {
        Ok(response) => return Ok(Delivery::Answered(response)),
        Err(failed) => failed,
    };
    if let Some(failure) = attempt.take_failure() {
        return Err(failure);
    }
    let is_unsent = failed.take_message().is_some();
    let error = failed.into_error();
    let cause = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>());
    // A stream's own error says nothing of the connection, which other clients are using.
    if cause.is_none_or(|cause| cause.is_go_away() || cause.is_io()) {
        connection.retire();
    }
    // h2 reports the server's GOAWAY only to the streams that lie past the last one it names.
    let is_turned_away = cause.is_some_and(|cause| {
        cause.is_remote() && (cause.is_go_away() || cause.reason() == Some(h2::Reason::REFUSED_STREAM))
    });
    // hyper cancels a request that was still waiting for a free stream when the connection ended.
    let was_waiting = error.is_canceled() && attempt.is_untouched();
    Ok(if is_unsent || is_turned_away || was_waiting {
        Delivery::Unprocessed(error)
    } else {
        Delivery::Unanswered(error)
    })
}

struct Streaming {
    body: Incoming,
    timeout: Duration,
    stall: Stall,
    _lease: Lease,
}

impl Body for Streaming {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let this = self.get_mut();
        let frame = Pin::new(&mut this.body).poll_frame(cx).map_err(Failure::http2);
        if frame.is_pending() {
            return this.stall.poll(cx, this.timeout).map(|()| Some(Err(Failure::ResponseTimeout)));
        }
        this.stall.progress();
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
