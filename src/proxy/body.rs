//! Bodies on their way through, a piece at a time.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::{Instant, timeout};

use super::bounds::BufferLease;
use super::client::{Client, InFlight};
use super::upstream::{Download, Failure};
use crate::limiter::Ticket;
use crate::net::Alarm;

/// A refused request's body is read and dropped if it is this small and comes this soon, to save the connection.
const DISCARDED_BYTES: u64 = 64 * 1024;
const DISCARD_PATIENCE: Duration = Duration::from_millis(100);

pub(super) type Piece = Option<Result<Frame<Bytes>, Failure>>;

/// A timeout on a wait that starts afresh with each piece of progress. It reads the clock only when it has to wait.
#[derive(Default)]
pub(super) struct Stall {
    alarm: Alarm,
    deadline: Option<Instant>,
}

impl Stall {
    #[inline]
    pub fn progress(&mut self) {
        self.deadline = None;
    }

    #[inline]
    pub fn start_at(&mut self, now: Instant, patience: Duration) {
        self.deadline = Some(now + patience);
    }

    /// Ready once there has been no progress for `patience`.
    #[inline]
    pub fn poll(&mut self, cx: &mut Context<'_>, patience: Duration) -> Poll<()> {
        self.alarm.poll(cx, *self.deadline.get_or_insert_with(|| Instant::now() + patience))
    }
}

pub(super) struct RequestBody {
    /// Pieces that were read for a key, and go first.
    held: VecDeque<Frame<Bytes>>,
    lease: Option<BufferLease>,
    rest: Option<Incoming>,
    /// What is still to come, if the client said.
    length: Option<u64>,
    /// How long the client may pause.
    pub patience: Duration,
    stall: Stall,
    _in_flight: InFlight,
}

impl RequestBody {
    /// `None` for a request without a body.
    #[inline]
    pub fn new(incoming: Incoming, patience: Duration, client: &Rc<Client>) -> Option<Box<Self>> {
        (!incoming.is_end_stream()).then(|| {
            let length = incoming.size_hint().exact();
            Box::new(Self {
                held: VecDeque::new(),
                lease: None,
                rest: Some(incoming),
                length,
                patience,
                stall: Stall::default(),
                _in_flight: InFlight::for_body(client.clone()),
            })
        })
    }

    /// Reads the whole body, or gives `None` if it is over `most`. Either way it can still be passed on, unchanged.
    pub async fn hold(&mut self, most: usize, lease: BufferLease) -> Result<Option<Bytes>, Failure> {
        if self.length.is_some_and(|length| length > most as u64) {
            return Ok(None);
        }
        self.lease = Some(lease);
        let (mut data, mut trailers) = (BytesMut::new(), None);
        while data.len() <= most
            && let Some(frame) = poll_fn(|cx| self.poll_rest(cx)).await.transpose()?
        {
            match frame.into_data() {
                Ok(piece) if self.lease.as_mut().is_some_and(|lease| lease.grow(piece.len())) => {
                    data.extend_from_slice(&piece)
                }
                Ok(_) => return Err(Failure::NoBufferRoom),
                Err(frame) => trailers = Some(frame),
            }
        }
        let data = data.freeze();
        self.held.extend([Frame::data(data.clone())].into_iter().chain(trailers));
        Ok((data.len() <= most).then_some(data))
    }

    /// Whether the client has nothing more to send, so that its connection can take another request.
    pub async fn discard(&mut self, awaits_continue: bool) -> bool {
        if self.rest.is_some() && !awaits_continue && self.length.is_some_and(|length| length <= DISCARDED_BYTES) {
            let _ =
                timeout(DISCARD_PATIENCE, async { while let Some(Ok(_)) = poll_fn(|cx| self.poll_rest(cx)).await {} })
                    .await;
        }
        self.is_received()
    }

    pub fn is_received(&self) -> bool {
        self.rest.is_none()
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Piece> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let Poll::Ready(piece) = Pin::new(&mut *rest).poll_frame(cx) else {
            return self.stall.poll(cx, self.patience).map(|()| Some(Err(Failure::ClientStalled)));
        };
        self.stall.progress();
        if piece.as_ref().is_none_or(|piece| piece.is_ok() && rest.is_end_stream()) {
            self.rest = None;
        }
        Poll::Ready(piece.map(|piece| piece.map_err(|_| Failure::ClientBody)))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Piece> {
        let piece = match self.held.pop_front() {
            Some(frame) => Some(Ok(frame)),
            None => ready!(self.poll_rest(cx)),
        };
        if let (Some(Ok(frame)), Some(length)) = (&piece, &mut self.length) {
            *length = length.saturating_sub(frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        Poll::Ready(piece)
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}

pub(super) enum Content {
    Whole(Bytes),
    Streamed(Box<dyn Download>),
}

impl Default for Content {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

pub(super) struct ResponseBody {
    content: Content,
    ticket: Ticket,
    in_flight: InFlight,
    failure: Option<Box<Failure>>,
}

impl ResponseBody {
    /// The ticket is dropped before the last piece is sent, so a client that has its answer also has its slot back.
    #[inline]
    pub fn new(content: Content, ticket: Ticket, in_flight: InFlight) -> Self {
        let ticket = if matches!(content, Content::Streamed(_)) { ticket } else { Ticket::default() };
        Self { content, ticket, in_flight, failure: None }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Failure;

    #[inline]
    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Piece> {
        let this = self.get_mut();
        let download = match &mut this.content {
            Content::Whole(bytes) if bytes.is_empty() => return Poll::Ready(None),
            Content::Whole(bytes) => return Poll::Ready(Some(Ok(Frame::data(std::mem::take(bytes))))),
            Content::Streamed(download) => download,
        };
        if let Some(failure) = this.failure.take() {
            return Poll::Ready(Some(Err(*failure)));
        }
        this.in_flight.set_blocked(false);
        let piece = ready!(download.poll_piece(cx));
        match piece {
            Some(Err(failure)) => {
                // hyper drops what it has not yet written when a body fails, so it gets a turn to write first.
                this.in_flight.client.worker.meters.failed(&failure);
                this.failure = Some(Box::new(failure));
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            Some(Ok(ref frame)) if let Some(trailers) = frame.trailers_ref() => this.ticket.on_trailers(trailers),
            Some(Ok(ref frame)) if !download.is_over() => {
                let client = &this.in_flight.client;
                frame.data_ref().filter(|_| client.http2.get()).inspect(|data| client.pieces.remember(data));
                this.in_flight.set_blocked(true);
                return Poll::Ready(piece);
            }
            _ => {}
        }
        this.ticket = Ticket::default();
        this.in_flight.client.ends_by_closing.set(false);
        Poll::Ready(piece)
    }

    #[inline]
    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Whole(bytes) => bytes.is_empty(),
            Content::Streamed(download) => download.is_over(),
        }
    }

    #[inline]
    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Streamed(download) => download.remaining().map_or_else(SizeHint::default, SizeHint::with_exact),
        }
    }
}
