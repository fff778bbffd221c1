//! A response's body, which keeps its request in flight until the last frame.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, SizeHint};

use super::NextFrame;
use crate::http::failure::Failure;
use crate::limiter::Ticket;
use crate::proxy::connection_state::InFlight;
use crate::proxy::meters;

pub(in crate::proxy) type Download = Pin<Box<dyn Body<Data = Bytes, Error = Failure>>>;

pub(in crate::proxy) enum Content {
    Whole(Bytes),
    Streamed(Download),
}

impl Content {
    /// `None` if it is not known.
    pub fn length(&self) -> Option<u64> {
        match self {
            Self::Whole(bytes) => Some(bytes.len() as u64),
            Self::Streamed(download) => download.size_hint().exact(),
        }
    }
}

impl Default for Content {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

pub(in crate::proxy) struct ResponseBody {
    content: Content,
    ticket: Ticket,
    in_flight: InFlight,
    /// Met while reading the upstream, and given to hyper on its next poll.
    failure: Option<Box<Failure>>,
}

impl ResponseBody {
    /// The ticket is dropped before the last frame is sent, so a client that has its answer also has its slot back.
    pub fn new(content: Content, ticket: Ticket, in_flight: InFlight) -> Self {
        let ticket = if matches!(content, Content::Streamed(_)) { ticket } else { Ticket::default() };
        Self { content, ticket, in_flight, failure: None }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let this = self.get_mut();
        let download = match &mut this.content {
            Content::Whole(bytes) if bytes.is_empty() => return Poll::Ready(None),
            Content::Whole(bytes) => return Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Content::Streamed(download) => download,
        };
        if let Some(failure) = this.failure.take() {
            return Poll::Ready(Some(Err(*failure)));
        }
        let next = ready!(download.as_mut().poll_frame(cx));
        match next {
            Some(Err(failure)) => {
                // hyper drops what it has not yet written when a body fails, so it gets a turn to write first.
                meters::report_failure(&failure);
                this.failure = Some(Box::new(failure));
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Some(Ok(ref frame)) if let Some(trailers) = frame.trailers_ref() => this.ticket.on_trailers(trailers),
            Some(Ok(_)) if !download.is_end_stream() => return Poll::Ready(next),
            _ => {}
        }
        this.ticket = Ticket::default();
        this.in_flight.connection.set_close_would_end_response(false);
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Whole(bytes) => bytes.is_empty(),
            Content::Streamed(download) => download.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Streamed(download) => download.size_hint(),
        }
    }
}
