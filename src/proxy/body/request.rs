//! A request's body: passed on as it comes, held for a key, or dropped.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::timeout;

use super::Piece;
use crate::http::failure::Failure;
use crate::http::forwarding::clean_trailers;
use crate::net::Stall;
use crate::proxy::bounds::BufferLease;
use crate::proxy::client::{Client, InFlight};

/// A refused request's body is read and dropped if it is this small and comes this soon, to save the connection.
const DISCARDED_BYTES: u64 = 64 * 1024;
const DISCARD_PATIENCE: Duration = Duration::from_millis(100);

pub(in crate::proxy) struct RequestBody {
    /// Pieces that were read for a key, and go first.
    held: VecDeque<Frame<Bytes>>,
    lease: Option<BufferLease>,
    rest: Option<Incoming>,
    /// What is still to come, if the client said.
    length: Option<u64>,
    /// How long the client may pause.
    pub patience: Duration,
    stall: Stall,
    in_flight: InFlight,
}

impl RequestBody {
    /// `None` for a request without a body.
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
                in_flight: InFlight::for_body(client.clone()),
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
        let Poll::Ready(mut piece) = Pin::new(&mut *rest).poll_frame(cx) else {
            return self.stall.poll(cx, self.patience).map(|()| Some(Err(Failure::ClientStalled)));
        };
        // An HTTP/2 client could send empty frames for ever.
        if !matches!(&piece, Some(Ok(frame)) if frame.data_ref().is_some_and(Bytes::is_empty)) {
            self.stall.progress();
        }
        if piece.as_ref().is_none_or(|piece| piece.is_ok() && rest.is_end_stream()) {
            self.rest = None;
        }
        if let Some(Ok(frame)) = &mut piece
            && let Some(trailers) = frame.trailers_mut()
        {
            clean_trailers(trailers, self.in_flight.client.worker.view().config());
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
