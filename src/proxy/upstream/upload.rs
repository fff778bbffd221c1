//! Writing an HTTP/1 request: its head, then its body as the client sends it.

use std::io::{IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderName, Method};
use hyper::body::Body;
use tokio::io::AsyncWrite;
use tokio::time::{Sleep, sleep};

use super::connection::Connection;
use crate::http::failure::Failure;
use crate::http::forwarding::Outbound;
use crate::http::hop_by_hop::is_hop_by_hop;
use crate::net::Dialer;
use crate::proxy::body::RequestBody;

/// Pieces up to this size are copied, so that they leave in one write with the head.
const COPIED_PIECE: usize = 4096;
/// How long the upstream has to say `100 Continue`, or to refuse, before the body is sent anyway.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Done,
    WaitingForClient,
    WaitingForUpstream,
    /// The upstream has stopped reading. It may still have answered.
    Aborted,
}

pub struct Upload {
    /// How much of the connection's `outgoing` has been written.
    written: usize,
    /// A large piece of the body, which follows `outgoing`.
    piece: Bytes,
    body: Option<Box<RequestBody>>,
    chunked: bool,
    /// Until this rings the body is not read, since hyper would then send the client `100 Continue` itself.
    awaiting_continue: Option<Pin<Box<Sleep>>>,
    /// Whether any byte may have reached the upstream.
    started: bool,
    /// Whether sending it twice can do no harm.
    replayable: bool,
    pub progress: Progress,
}

fn write_header(out: &mut Vec<u8>, name: &HeaderName, value: &[u8]) {
    out.reserve(name.as_str().len() + value.len() + 4);
    out.extend_from_slice(name.as_str().as_bytes());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value);
    out.extend_from_slice(b"\r\n");
}

impl Upload {
    pub fn new(
        request: &Outbound<'_>,
        body: Option<Box<RequestBody>>,
        replayable: bool,
        dialer: &Dialer,
        out: &mut Vec<u8>,
    ) -> Self {
        let method = &request.head.method;
        let info = request.info;
        let [slash, target] = request.target();
        out.clear();
        for part in [method.as_str(), " ", slash, target, " HTTP/1.1\r\nhost: "] {
            out.extend_from_slice(part.as_bytes());
        }
        match request.host() {
            Some(host) => out.extend_from_slice(host),
            None => out.extend_from_slice(dialer.upstream().authority().as_bytes()),
        }
        out.extend_from_slice(b"\r\n");
        request.for_each_header(|name, value| write_header(out, name, value));

        let length = body.as_ref().map_or(Some(0), |body| body.size_hint().exact());
        match length {
            Some(0) if !info.has_content_length && !matches!(*method, Method::POST | Method::PUT | Method::PATCH) => {}
            Some(length) => {
                write_header(out, &http::header::CONTENT_LENGTH, itoa::Buffer::new().format(length).as_bytes())
            }
            None => out.extend_from_slice(b"transfer-encoding: chunked\r\n"),
        }
        if let Some(protocols) = &info.upgrade {
            out.extend_from_slice(b"connection: Upgrade\r\n");
            write_header(out, &http::header::UPGRADE, protocols.as_bytes());
        }
        if info.takes_trailers {
            out.extend_from_slice(b"te: trailers\r\n");
        }
        let awaits_continue = info.awaits_continue && body.as_ref().is_some_and(|body| !body.is_received());
        if awaits_continue {
            out.extend_from_slice(b"expect: 100-continue\r\n");
        }
        out.extend_from_slice(b"\r\n");
        Self {
            written: 0,
            piece: Bytes::new(),
            replayable,
            body,
            chunked: length.is_none(),
            awaiting_continue: awaits_continue.then(|| Box::pin(sleep(CONTINUE_TIMEOUT))),
            started: false,
            progress: Progress::WaitingForUpstream,
        }
    }

    pub fn may_repeat(&self) -> bool {
        self.replayable || !self.started
    }

    /// Starts again, on a new connection that has been given the old one's `outgoing`.
    pub fn rewind(&mut self) {
        self.written = 0;
        self.started = false;
        self.progress = Progress::WaitingForUpstream;
    }

    pub fn may_continue(&mut self) {
        self.awaiting_continue = None;
    }

    /// Whether the client still has some of the body to send.
    pub fn is_client_sending(&self) -> bool {
        self.body.as_ref().is_some_and(|body| !body.is_received())
    }

    /// The upstream has answered, and the client may now pause for `timeout`. After a failure, a body that the
    /// upstream has not asked for with `100 Continue` is never sent.
    pub fn on_answer(&mut self, is_success: bool, timeout: Duration) {
        if self.awaiting_continue.take().is_some() && !is_success {
            self.progress = Progress::Aborted;
        } else if let Some(body) = &mut self.body {
            body.timeout = timeout;
        }
    }

    /// Writes what it can, and leaves in `progress` why it stopped.
    pub fn advance(&mut self, cx: &mut Context<'_>, connection: &mut Connection) -> Result<(), Failure> {
        while !matches!(self.progress, Progress::Done | Progress::Aborted) {
            if self.body.is_some() {
                self.gather(cx, &mut connection.outgoing)?;
            }
            let stream = &mut connection.stream;
            let pending = &connection.outgoing[self.written..];
            if pending.is_empty() && self.piece.is_empty() {
                self.progress = match Pin::new(stream).poll_flush(cx) {
                    Poll::Ready(Ok(())) if self.body.is_none() => Progress::Done,
                    Poll::Ready(Ok(())) => Progress::WaitingForClient,
                    Poll::Ready(Err(_)) => Progress::Aborted,
                    Poll::Pending => Progress::WaitingForUpstream,
                };
                break;
            }
            let result = if self.replayable {
                Pin::new(stream).poll_write(cx, pending)
            } else {
                // It may be sent again only if none of it was written, so the write must not be put off.
                stream.poll_write_now(cx, &[IoSlice::new(pending), IoSlice::new(&self.piece)])
            };
            match result {
                Poll::Ready(Ok(count @ 1..)) => {
                    let from_outgoing = count.min(pending.len());
                    self.written += from_outgoing;
                    if count > from_outgoing {
                        self.piece.advance(count - from_outgoing);
                        if self.chunked && self.piece.is_empty() {
                            connection.outgoing.extend_from_slice(b"\r\n");
                        }
                    }
                    if std::mem::replace(&mut self.started, true) {
                        connection.stall.progress();
                    }
                }
                Poll::Ready(_) => self.progress = Progress::Aborted,
                Poll::Pending => {
                    self.progress = Progress::WaitingForUpstream;
                    break;
                }
            }
        }
        Ok(())
    }

    /// Takes from the client as much as is ready and fits one write.
    fn gather(&mut self, cx: &mut Context<'_>, out: &mut Vec<u8>) -> Result<(), Failure> {
        if self.awaiting_continue.as_mut().is_some_and(|timer| timer.as_mut().poll(cx).is_pending()) {
            return Ok(());
        }
        self.awaiting_continue = None;
        out.drain(..std::mem::take(&mut self.written));
        while let Some(body) =
            self.body.as_deref_mut().filter(|_| self.piece.is_empty() && out.len() < 4 * COPIED_PIECE)
        {
            let Poll::Ready(frame) = Pin::new(body).poll_frame(cx) else { break };
            match frame.transpose()?.map(|frame| frame.into_data()) {
                Some(Ok(data)) => self.queue(data, out),
                end => self.finish(end.and_then(|frame| frame.err()?.into_trailers().ok()).unwrap_or_default(), out),
            }
        }
        Ok(())
    }

    fn queue(&mut self, data: Bytes, out: &mut Vec<u8>) {
        let chunked = self.chunked && !data.is_empty();
        if chunked {
            let _ = write!(out, "{:x}\r\n", data.len());
        }
        if data.len() > COPIED_PIECE {
            self.piece = data;
        } else {
            out.extend_from_slice(&data);
            out.extend_from_slice(if chunked { b"\r\n" } else { b"" });
        }
    }

    fn finish(&mut self, trailers: HeaderMap, out: &mut Vec<u8>) {
        self.body = None;
        if self.chunked {
            out.extend_from_slice(b"0\r\n");
            for (name, value) in trailers.iter().filter(|(name, _)| !is_hop_by_hop(name)) {
                write_header(out, name, value.as_bytes());
            }
            out.extend_from_slice(b"\r\n");
        }
    }
}
