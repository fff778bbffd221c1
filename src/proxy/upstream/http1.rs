//! One exchange on an HTTP/1 connection. The request is written and the response read at the same time, because an
//! upstream may answer before it has read everything.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONNECTION, HeaderMap, HeaderValue};
use http::{Method, Response, StatusCode};
use hyper::body::{Body, SizeHint};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::answer::{Answer, Tunnel, body_timeout};
use super::connection::Connection;
use super::decode::{Decoder, Malformed};
use super::logins::Login;
use super::permits::Permit;
use super::pool::{Checkout, Pool, reconnect};
use super::response::{self, Head};
use super::upload::{Progress, Upload};
use crate::config::Config;
use crate::http::failure::Failure;
use crate::http::forwarding::Outbound;
use crate::net::Dialer;
use crate::proxy::body::{Content, NextFrame, RequestBody};

impl From<Malformed> for Failure {
    fn from(Malformed(cause): Malformed) -> Self {
        Self::Invalid(cause)
    }
}

/// Where a connection goes after the exchange.
pub struct Owner {
    pub pool: Rc<Pool>,
    pub permit: Permit,
    /// If the request logged in on the connection, it stays with that client and never goes to the pool.
    pub login: Option<Box<Login>>,
}

pub struct Exchange {
    connection: Box<Connection>,
    upload: Upload,
    owner: Owner,
    /// How long the upstream may be silent.
    timeout: Duration,
    to_head_request: bool,
    may_upgrade: bool,
    /// Whether the upstream has sent anything.
    has_received: bool,
}

impl Exchange {
    pub fn new(
        mut connection: Box<Connection>,
        owner: Owner,
        request: &Outbound<'_>,
        body: Option<Box<RequestBody>>,
        replayable: bool,
        dialer: &Dialer,
        now: Instant,
    ) -> Self {
        let timeout = request.config.settings.timeouts.response.duration();
        connection.stall.start_at(now, timeout);
        Self {
            upload: Upload::new(request, body, replayable, dialer, &mut connection.outgoing),
            connection,
            owner,
            timeout,
            to_head_request: request.head.method == Method::HEAD,
            may_upgrade: request.info.upgrade.is_some(),
            has_received: false,
        }
    }

    pub async fn read_head(
        &mut self,
        headers: &mut HeaderMap,
        dialer: &Dialer,
        config: &Config,
    ) -> Result<Head, Failure> {
        loop {
            let result = poll_fn(|cx| self.poll_head(cx, headers)).await;
            if !self.should_resend(&result) {
                return result;
            }
            let mut fresh = Box::pin(reconnect(dialer, config)).await?;
            fresh.outgoing = std::mem::take(&mut self.connection.outgoing);
            self.connection = fresh;
            self.upload.rewind();
        }
    }

    /// Whether a reused connection turned out closed, and sending the request again can do no harm.
    fn should_resend(&self, result: &Result<Head, Failure>) -> bool {
        let is_closed = match result {
            // Some servers announce an idle close with a 408.
            Ok(head) => head.status == StatusCode::REQUEST_TIMEOUT && !head.keep_alive,
            Err(failure) => matches!(failure, Failure::Closed) && !self.has_received,
        };
        is_closed && self.connection.idle_since.is_some() && self.upload.may_repeat()
    }

    fn poll_head(&mut self, cx: &mut Context<'_>, headers: &mut HeaderMap) -> Poll<Result<Head, Failure>> {
        loop {
            self.upload.advance(cx, &mut self.connection)?;
            if !self.connection.received.is_empty() {
                self.has_received = true;
                match response::parse(&mut self.connection.received, headers, self.to_head_request)? {
                    Some(head) if head.status.is_informational() && head.status != StatusCode::SWITCHING_PROTOCOLS => {
                        if head.status == StatusCode::CONTINUE {
                            self.upload.may_continue();
                        }
                        continue;
                    }
                    Some(head) => return Poll::Ready(Ok(head)),
                    None => {}
                }
            }
            if !ready!(self.poll_more(cx, 0))? {
                return Poll::Ready(Err(Failure::Closed));
            }
        }
    }

    /// Reads more; false at the end of the stream. The timeout does not run while the upload waits for the client.
    fn poll_more(&mut self, cx: &mut Context<'_>, expected: u64) -> Poll<Result<bool, Failure>> {
        match self.connection.poll_fill(cx, expected) {
            // Many servers close TLS without saying so first.
            Poll::Ready(Err(error)) if error.kind() == std::io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(false)),
            Poll::Ready(result) => Poll::Ready(result.map_err(|_| Failure::Closed)),
            Poll::Pending if self.upload.progress == Progress::WaitingForClient => Poll::Pending,
            Poll::Pending => self.connection.stall.poll(cx, self.timeout).map(|()| Err(Failure::ResponseTimeout)),
        }
    }

    pub fn finish(mut self, head: Head, headers: HeaderMap, config: &Config) -> Result<Answer, Failure> {
        let Head { status, reason, decoder, keep_alive } = head;
        let at = Instant::now();
        let mut response = Response::new(Content::default());
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        if let Some(reason) = reason {
            response.extensions_mut().insert(reason);
        }
        if status == StatusCode::SWITCHING_PROTOCOLS {
            if !self.may_upgrade {
                return Err(Failure::Invalid("it switches protocols unasked"));
            }
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
            let Connection { stream, received, .. } = *self.connection;
            return Ok(Answer { response, at, tunnel: Some(Tunnel::new(stream, &received, self.owner.permit)) });
        }
        let keep_alive = keep_alive && self.owner.login.as_ref().is_none_or(|login| login.continues_after(&response));
        let length = decoder.remaining();
        let is_all_here = length.is_some_and(|length| length <= self.connection.received.len() as u64);
        if self.upload.is_client_sending() && !status.is_success() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let timeouts = &config.settings.timeouts;
        *response.body_mut() = if is_all_here {
            let body = self.connection.received.split_to(length.unwrap_or(0) as usize).freeze();
            if self.upload.progress == Progress::Done {
                self.release(keep_alive, at);
            } else if status.is_success() {
                self.upload.on_answer(true, timeouts.body.duration());
                self.finish_upload();
            }
            Content::Whole(body)
        } else {
            self.timeout = body_timeout(timeouts, length);
            self.upload.on_answer(status.is_success(), self.timeout);
            self.connection.stall.progress();
            Content::Streamed(Box::pin(Streaming {
                exchange: Some(self),
                decoder,
                keep_alive,
                is_success: status.is_success(),
                last_read: 0,
            }))
        };
        Ok(Answer { response, at, tunnel: None })
    }

    fn release(self, keep_alive: bool, now: Instant) {
        let Self { mut connection, owner, .. } = self;
        if !keep_alive || !connection.received.is_empty() || connection.stream.has_unsent() {
            return;
        }
        connection.go_idle(now);
        match owner.login {
            Some(login) => login.keep(Checkout::Http1(connection, owner.permit)),
            None => owner.pool.put_back(connection),
        }
    }

    /// The upstream has answered with a success before it had the whole body, so it still expects the rest.
    fn finish_upload(mut self) {
        spawn_local(poll_fn(move |cx| {
            // Without this the closure would take only the fields that it uses, and the permit would go back early.
            let _owner = &self.owner;
            match self.upload.advance(cx, &mut self.connection).map(|()| self.upload.progress) {
                Ok(Progress::WaitingForClient) => Poll::Pending,
                Ok(Progress::WaitingForUpstream) => self.connection.stall.poll(cx, self.timeout),
                _ => Poll::Ready(()),
            }
        }));
    }
}

struct Streaming {
    /// `None` once the body has ended.
    exchange: Option<Exchange>,
    decoder: Decoder,
    keep_alive: bool,
    is_success: bool,
    /// If the body's length is unknown, the next read is twice this size.
    last_read: u64,
}

impl Body for Streaming {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let this = self.get_mut();
        while let Some(exchange) = &mut this.exchange {
            exchange.upload.advance(cx, &mut exchange.connection)?;
            let frame = this.decoder.next(&mut exchange.connection.received)?;
            if this.decoder.is_done() {
                match this.exchange.take() {
                    Some(exchange) if exchange.upload.progress == Progress::Done => {
                        exchange.release(this.keep_alive, Instant::now())
                    }
                    Some(exchange) if this.is_success => exchange.finish_upload(),
                    _ => {}
                }
                return Poll::Ready(frame.map(Ok));
            }
            if let Some(frame) = frame {
                return Poll::Ready(Some(Ok(frame)));
            }
            let expected = this.decoder.remaining().unwrap_or(2 * this.last_read);
            let more = exchange.poll_more(cx, expected);
            if more.is_pending() && this.decoder.remaining().is_none() {
                exchange.connection.release_buffer();
            }
            match ready!(more)? {
                true => exchange.connection.stall.progress(),
                false if this.decoder == Decoder::UntilClose => this.decoder = Decoder::Length(0),
                false => return Poll::Ready(Some(Err(Failure::Closed))),
            }
            this.last_read = exchange.connection.received.len() as u64;
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.exchange.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.decoder.remaining().map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
