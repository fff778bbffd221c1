//! A request's body: passed on as it comes, held for a key, or dropped.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::time::timeout;

use super::NextFrame;
use crate::config::Config;
use crate::http::failure::Failure;
use crate::http::forwarding::clean_trailers;
use crate::net::Stall;
use crate::proxy::bounds::BufferLease;
use crate::proxy::connection_state::{ConnectionState, InFlight, Part};

/// A refused request's body is read and dropped if it is this small and comes this soon, to save the connection.
const DISCARDED_BYTES: u64 = 64 * 1024;
const DISCARD_TIMEOUT: Duration = Duration::from_millis(100);
/// A held body of up to this size is copied once. A client could announce a larger one and never send it.
const FIRST_CAPACITY: u64 = 256 * 1024;

pub(in crate::proxy) struct RequestBody {
    /// Frames that were read for a key, and go first.
    held: VecDeque<Frame<Bytes>>,
    lease: Option<BufferLease>,
    rest: Option<Incoming>,
    /// What is still to come, if the client said.
    length: Option<u64>,
    /// How long the client may pause.
    pub timeout: Duration,
    stall: Stall,
    config: Arc<Config>,
    _in_flight: InFlight,
}

impl RequestBody {
    /// `None` for a request without a body.
    pub fn new(incoming: Incoming, config: &Arc<Config>, connection: &Rc<ConnectionState>) -> Option<Box<Self>> {
        (!incoming.is_end_stream()).then(|| {
            Box::new(Self {
                held: VecDeque::new(),
                lease: None,
                length: incoming.size_hint().exact(),
                rest: Some(incoming),
                timeout: config.settings.timeouts.body.duration(),
                stall: Stall::default(),
                config: config.clone(),
                _in_flight: connection.in_flight(Part::Body),
            })
        })
    }

    /// Reads the whole body, or gives `None` if it is over `most`. Then, and also when there is no room for
    /// it, it can still be passed on unchanged.
    pub async fn hold(&mut self, most: usize, lease: BufferLease) -> Result<Option<Bytes>, Failure> {
        if self.length.is_some_and(|length| length > most as u64) {
            return Ok(None);
        }
        self.lease = Some(lease);
        let mut data = BytesMut::with_capacity(self.length.unwrap_or(0).min(FIRST_CAPACITY) as usize);
        let mut trailers = None;
        let mut has_room = true;
        while has_room
            && data.len() <= most
            && let Some(frame) = poll_fn(|cx| self.poll_rest(cx)).await.transpose()?
        {
            match frame.into_data() {
                Ok(chunk) => {
                    has_room = self.lease.as_mut().is_some_and(|lease| lease.grow(chunk.len()));
                    data.extend_from_slice(&chunk);
                }
                Err(frame) => trailers = Some(frame),
            }
        }
        let data = data.freeze();
        self.held.extend([Frame::data(data.clone())].into_iter().chain(trailers));
        if has_room { Ok((data.len() <= most).then_some(data)) } else { Err(Failure::NoBufferRoom) }
    }

    /// Lets `edit` change what has been held, which must be all of the body if it does.
    pub fn edit_held(&mut self, edit: impl FnOnce(&mut VecDeque<Frame<Bytes>>)) {
        edit(&mut self.held);
        if let (Some(length), None) = (&mut self.length, &self.rest) {
            *length = self.held.iter().filter_map(Frame::data_ref).map(|data| data.len() as u64).sum();
        }
    }

    /// Reads and drops a small body. True if none of it is left, so that the connection can take another request.
    pub async fn discard(&mut self, awaits_continue: bool) -> bool {
        if self.rest.is_some() && !awaits_continue && self.length.is_some_and(|length| length <= DISCARDED_BYTES) {
            let read_to_end = async { while let Some(Ok(_)) = poll_fn(|cx| self.poll_rest(cx)).await {} };
            let _ = timeout(DISCARD_TIMEOUT, read_to_end).await;
        }
        self.is_received()
    }

    pub fn is_received(&self) -> bool {
        self.rest.is_none()
    }

    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let Some(rest) = &mut self.rest else { return Poll::Ready(None) };
        let Poll::Ready(mut next) = Pin::new(&mut *rest).poll_frame(cx) else {
            return self.stall.poll(cx, self.timeout).map(|()| Some(Err(Failure::ClientStalled)));
        };
        // An HTTP/2 client could send empty frames for ever.
        if !matches!(&next, Some(Ok(frame)) if frame.data_ref().is_some_and(Bytes::is_empty)) {
            self.stall.progress();
        }
        if next.as_ref().is_none_or(|next| next.is_ok() && rest.is_end_stream()) {
            self.rest = None;
        }
        if let Some(Ok(frame)) = &mut next
            && let Some(trailers) = frame.trailers_mut()
        {
            clean_trailers(trailers, &self.config);
        }
        Poll::Ready(next.map(|next| next.map_err(|_| Failure::ClientBody)))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = Failure;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<NextFrame> {
        let next = match self.held.pop_front() {
            Some(frame) => Some(Ok(frame)),
            None => ready!(self.poll_rest(cx)),
        };
        if let (Some(Ok(frame)), Some(length)) = (&next, &mut self.length) {
            *length = length.saturating_sub(frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.held.is_empty() && self.rest.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
