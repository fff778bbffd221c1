//! Bodies on their way through the tower middleware.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http_body::{Body, Frame, SizeHint};

use crate::config::Config;
use crate::engine::Meter;
use crate::http::failure::Failure;
use crate::http::forwarding::clean_trailers;
use crate::limiter::Ticket;

/// The body of a request or response that passes a [`super::RateLimit`].
pub struct LimitedBody<B> {
    /// Frames that go first: what was read for a key, or a refusal's text.
    pub(super) buffered: VecDeque<Frame<Bytes>>,
    rest: Option<B>,
    side: Side,
}

enum Side {
    /// Its trailers are cleaned, since tonic merges them into headers that policies have already judged.
    Request(Arc<Config>),
    /// Its trailers settle the cost, and its end frees the request's slots.
    Response(Ticket),
    /// A response whose bytes settle the cost.
    Metered(Box<Meter>),
}

impl<B> LimitedBody<B> {
    pub(super) fn request(body: B, config: Arc<Config>) -> Self {
        Self { buffered: VecDeque::new(), rest: Some(body), side: Side::Request(config) }
    }

    pub(super) fn response(body: B, ticket: Ticket) -> Self {
        Self { buffered: VecDeque::new(), rest: Some(body), side: Side::Response(ticket) }
    }

    pub(super) fn metered(body: B, meter: Box<Meter>) -> Self {
        Self { buffered: VecDeque::new(), rest: Some(body), side: Side::Metered(meter) }
    }

    pub(super) fn refusal(text: Bytes) -> Self {
        let buffered = (!text.is_empty()).then(|| Frame::data(text)).into_iter().collect();
        Self { buffered, rest: None, side: Side::Response(Ticket::default()) }
    }
}

impl<B: Body<Data = Bytes> + Unpin> LimitedBody<B> {
    /// Reads the whole body, or gives `None` if it is over `most`. Either way it can still be passed on.
    pub(super) async fn buffer(&mut self, most: usize) -> Result<Option<Bytes>, Failure> {
        if self.size_hint().lower() > most as u64 {
            return Ok(None);
        }
        let mut data = BytesMut::new();
        let mut trailers = None;
        while data.len() <= most
            && let Some(frame) = poll_fn(|cx| self.poll_rest(cx).map_err(|_| Failure::ClientBody)).await
        {
            match frame?.into_data() {
                Ok(piece) => data.extend_from_slice(&piece),
                Err(frame) => trailers = Some(frame),
            }
        }
        let data = data.freeze();
        self.buffered.extend([Frame::data(data.clone())].into_iter().chain(trailers));
        Ok((data.len() <= most).then_some(data))
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        if let Side::Metered(meter) = &mut self.side {
            return meter.poll_frame(Pin::new(rest), cx);
        }
        let mut frame = ready!(Pin::new(&mut *rest).poll_frame(cx));
        let has_more = matches!(&frame, Some(Ok(frame)) if frame.is_data()) && !rest.is_end_stream();
        let trailers = frame.as_mut().and_then(|frame| frame.as_mut().ok()?.trailers_mut());
        match (&mut self.side, trailers) {
            (Side::Request(config), Some(trailers)) => clean_trailers(trailers, config),
            (Side::Response(ticket), Some(trailers)) => ticket.on_trailers(trailers),
            _ => {}
        }
        if !has_more {
            // Before the last frame is sent, so that a client that has its answer also has its slot back.
            self.side = Side::Response(Ticket::default());
            self.rest = None;
        }
        Poll::Ready(frame)
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for LimitedBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.buffered.pop_front() {
            Some(frame) => Poll::Ready(Some(Ok(frame))),
            None => self.poll_rest(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.side {
            Side::Metered(meter) => meter.is_end_stream(),
            _ => self.buffered.is_empty() && self.rest.as_ref().is_none_or(B::is_end_stream),
        }
    }

    fn size_hint(&self) -> SizeHint {
        let buffered = self.buffered.iter().filter_map(Frame::data_ref).map(|data| data.len() as u64).sum();
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), B::size_hint);
        if let Side::Metered(meter) = &self.side {
            meter.size_hint(rest)
        } else {
            SizeHint::with_exact(buffered) + rest
        }
    }
}
