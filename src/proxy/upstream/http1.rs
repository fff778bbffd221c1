//! One exchange on an HTTP/1 connection. The request is written and the response read at the same time, because an
//! upstream may answer before it has read everything.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::header::{CONNECTION, HeaderMap, HeaderValue};
use http::{Method, Response, StatusCode};
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::answer::{Answer, Tunnel, patience_for_body};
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
use crate::proxy::body::{Content, Download, Piece, RequestBody};
use crate::proxy::burst;

impl From<Malformed> for Failure {
    fn from(Malformed(cause): Malformed) -> Self {
        Self::Invalid(cause)
    }
}

/// Where a connection goes after the exchange.
pub struct Owner {
    pub pool: Rc<Pool>,
    pub permit: Permit,
    /// With this, it goes to the client and never to the pool.
    pub login: Option<Box<Login>>,
}

pub struct Exchange {
    connection: Box<Connection>,
    upload: Upload,
    owner: Owner,
    patience: Duration,
    to_head_request: bool,
    may_upgrade: bool,
    /// Whether the upstream has sent anything.
    heard: bool,
}

impl Exchange {
    pub fn new(
        mut connection: Box<Connection>,
        owner: Owner,
        request: &Outbound<'_>,
        body: Option<Box<RequestBody>>,
        dialer: &Dialer,
        now: Instant,
    ) -> Self {
        let patience = request.config.settings.timeouts.response.duration();
        connection.stall.start_at(now, patience);
        Self {
            upload: Upload::new(request, body, dialer, &mut connection.outgoing),
            connection,
            owner,
            patience,
            to_head_request: request.head.method == Method::HEAD,
            may_upgrade: request.info.upgrade.is_some(),
            heard: false,
        }
    }

    pub async fn answer(mut self, mut headers: HeaderMap, dialer: &Dialer, config: &Config) -> Result<Answer, Failure> {
        loop {
            let result = poll_fn(|cx| self.poll_head(cx, &mut headers)).await;
            if !self.met_an_idle_close(&result) {
                return self.finish(result?, headers, config);
            }
            let mut fresh = Box::pin(reconnect(dialer, config)).await?;
            fresh.outgoing = std::mem::take(&mut self.connection.outgoing);
            self.connection = fresh;
            self.upload.rewind();
        }
    }

    /// Whether a reused connection turned out closed, and sending the request again can do no harm.
    fn met_an_idle_close(&self, result: &Result<Head, Failure>) -> bool {
        let is_closed = match result {
            // Some servers announce an idle close with a 408.
            Ok(head) => head.status == StatusCode::REQUEST_TIMEOUT && !head.keep_alive,
            Err(failure) => matches!(failure, Failure::Closed) && !self.heard,
        };
        is_closed && self.connection.idle_since.is_some() && self.upload.may_repeat()
    }

    fn poll_head(&mut self, cx: &mut Context<'_>, headers: &mut HeaderMap) -> Poll<Result<Head, Failure>> {
        loop {
            self.upload.advance(cx, &mut self.connection)?;
            if !self.connection.received.is_empty() {
                self.heard = true;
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

    /// False at a clean end of the stream. The upstream's time runs only while it is not the client that we wait for.
    fn poll_more(&mut self, cx: &mut Context<'_>, expected: u64) -> Poll<Result<bool, Failure>> {
        match self.connection.poll_fill(cx, expected) {
            // Many servers close TLS without saying so first.
            Poll::Ready(Err(error)) if error.kind() == std::io::ErrorKind::UnexpectedEof => Poll::Ready(Ok(false)),
            Poll::Ready(result) => Poll::Ready(result.map_err(|_| Failure::Closed)),
            Poll::Pending if self.upload.progress == Progress::WaitingForClient => Poll::Pending,
            Poll::Pending => self.connection.stall.poll(cx, self.patience).map(|()| Err(Failure::ResponseTimeout)),
        }
    }

    fn finish(mut self, head: Head, headers: HeaderMap, config: &Config) -> Result<Answer, Failure> {
        let (Head { status, reason, decoder, keep_alive }, at) = (head, burst::now());
        let mut response = Response::new(Content::default());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        if let Some(reason) = reason {
            response.extensions_mut().insert(reason);
        }
        if status == StatusCode::SWITCHING_PROTOCOLS {
            if !self.may_upgrade {
                return Err(Failure::Invalid("it switches protocols unasked"));
            }
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("upgrade"));
            let Connection { stream, received, .. } = *self.connection;
            stream.put_back(&received);
            return Ok(Answer { response, at, tunnel: Some(Tunnel::new(stream, self.owner.permit)) });
        }
        let keep_alive = keep_alive && self.owner.login.as_ref().is_none_or(|login| login.continues_after(&response));
        let length = if let Decoder::Length(length) = decoder { Some(length) } else { None };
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
            self.patience = patience_for_body(timeouts, length);
            self.upload.on_answer(status.is_success(), self.patience);
            self.connection.stall.progress();
            Content::Streamed(Box::new(Streaming {
                exchange: Some(self),
                decoder,
                keep_alive,
                agreed: status.is_success(),
                last_piece: 0,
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

    /// The upstream has said yes before it had the whole body, so it still expects the rest.
    #[cold]
    fn finish_upload(mut self) {
        spawn_local(poll_fn(move |cx| {
            // Without this the closure would take only the fields that it uses, and the permit would go back early.
            let _owner = &self.owner;
            match self.upload.advance(cx, &mut self.connection).map(|()| self.upload.progress) {
                Ok(Progress::WaitingForClient) => Poll::Pending,
                Ok(Progress::WaitingForUpstream) => self.connection.stall.poll(cx, self.patience),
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
    /// The status was a success.
    agreed: bool,
    /// A body of unknown length earns larger reads by filling smaller ones.
    last_piece: u64,
}

impl Download for Streaming {
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Piece> {
        while let Some(exchange) = &mut self.exchange {
            exchange.upload.advance(cx, &mut exchange.connection)?;
            let frame = self.decoder.next(&mut exchange.connection.received)?;
            if self.decoder.is_done() {
                match self.exchange.take() {
                    Some(exchange) if exchange.upload.progress == Progress::Done => {
                        exchange.release(self.keep_alive, burst::now())
                    }
                    Some(exchange) if self.agreed => exchange.finish_upload(),
                    _ => {}
                }
                return Poll::Ready(frame.map(Ok));
            }
            if let Some(frame) = frame {
                return Poll::Ready(Some(Ok(frame)));
            }
            let expected = if let Decoder::Length(left) = self.decoder { left } else { 2 * self.last_piece };
            match ready!(exchange.poll_more(cx, expected))? {
                true => exchange.connection.stall.progress(),
                false if self.decoder == Decoder::UntilClose => self.decoder = Decoder::Length(0),
                false => return Poll::Ready(Some(Err(Failure::Closed))),
            }
            self.last_piece = exchange.connection.received.len() as u64;
        }
        Poll::Ready(None)
    }

    fn remaining(&self) -> Option<u64> {
        if let Decoder::Length(left) = self.decoder { Some(left) } else { None }
    }

    fn is_over(&self) -> bool {
        self.exchange.is_none()
    }
}
