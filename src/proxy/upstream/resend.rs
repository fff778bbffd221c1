//! A request's body on its way to an HTTP/2 upstream, with a copy of what has gone, in case the server turns the
//! stream away unprocessed.
//!
//! A server takes no more than its first flow-control window of a stream that it turns away, so a copy of the start is
//! enough for a body of any size.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::Instant;

use crate::http::failure::Failure;
use crate::proxy::body::{NextFrame, RequestBody};

/// Go's and hyper's servers start with a window of 1 MiB, and hyper's client reads one piece ahead.
const LARGEST_COPY: usize = 2 << 20;
/// Past this on one worker, only small copies are kept, so that large uploads take nothing from small ones.
const ALL_COPIES: usize = 32 << 20;
const SMALL_COPY: usize = 64 << 10;

/// The bytes in all of one worker's copies.
#[derive(Clone, Default)]
pub struct CopiedBytes(Rc<Cell<usize>>);

/// All of a body that has been read from the client so far.
struct SentCopy {
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
    total: CopiedBytes,
}

impl SentCopy {
    /// False if there is no room.
    fn add(&mut self, frame: &Frame<Bytes>) -> bool {
        let Some(piece) = frame.data_ref() else {
            self.trailers = frame.trailers_ref().cloned();
            return true;
        };
        let most = if self.total.0.get() < ALL_COPIES { LARGEST_COPY } else { SMALL_COPY };
        let fits = self.data.len() + piece.len() <= most;
        if fits {
            self.data.extend_from_slice(piece);
            self.total.0.update(|total| total + piece.len());
        }
        fits
    }

    /// In reverse order, to be taken with `pop`.
    fn frames(&self) -> Vec<Frame<Bytes>> {
        let data = (!self.data.is_empty()).then(|| Frame::data(Bytes::copy_from_slice(&self.data)));
        self.trailers.clone().map(Frame::trailers).into_iter().chain(data).collect()
    }
}

impl Drop for SentCopy {
    fn drop(&mut self) {
        self.total.0.update(|total| total - self.data.len());
    }
}

/// What the request's task shares with hyper's, which sends the body.
#[derive(Default)]
struct State {
    /// `None` once a later attempt has taken it.
    body: Option<Box<RequestBody>>,
    /// `None` once the body cannot be sent again.
    copy: Option<SentCopy>,
    /// From an earlier attempt, to go before the rest of `body`. In reverse order.
    repeated: Vec<Frame<Bytes>>,
    /// Of the whole body, if the client said.
    length: Option<u64>,
    polled_at: Option<Instant>,
    failure: Option<Failure>,
}

impl State {
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<NextFrame> {
        self.polled_at = Some(Instant::now());
        if let Some(frame) = self.repeated.pop() {
            return Poll::Ready(Some(Ok(frame)));
        }
        // An end here would pass part of a body off as all of it.
        let Some(body) = self.body.as_deref_mut() else { return Poll::Ready(Some(Err(Failure::Closed))) };
        let piece = ready!(Pin::new(body).poll_frame(cx));
        if let Some(Ok(frame)) = &piece {
            self.copy.take_if(|copy| !copy.add(frame));
        }
        Poll::Ready(piece)
    }
}

/// The body of one attempt to send a request. It is empty for a request without one.
#[derive(Clone)]
pub struct Attempt(Option<Rc<RefCell<State>>>);

impl Attempt {
    pub fn first(body: Option<Box<RequestBody>>, total: &CopiedBytes) -> Self {
        Self(body.map(|body| {
            let copy = SentCopy { data: Vec::new(), trailers: None, total: total.clone() };
            let length = body.size_hint().exact();
            Rc::new(RefCell::new(State { body: Some(body), copy: Some(copy), length, ..State::default() }))
        }))
    }

    /// Starts the body again, and cuts this attempt off from it. `None` if too much has gone.
    pub fn next(&self) -> Option<Self> {
        let Some(state) = &self.0 else { return Some(Self(None)) };
        let State { body, copy, length, .. } = state.take();
        let repeated = copy.as_ref()?.frames();
        Some(Self(Some(Rc::new(RefCell::new(State { body, copy, repeated, length, ..State::default() })))))
    }

    pub fn drop_copy(&self) {
        if let Some(state) = &self.0 {
            state.borrow_mut().copy = None;
        }
    }

    /// Whether there is a body, and hyper has not started on it.
    pub fn is_untouched(&self) -> bool {
        self.0.is_some() && self.polled_at().is_none()
    }

    /// When hyper last had room for a piece.
    pub fn polled_at(&self) -> Option<Instant> {
        self.0.as_ref()?.borrow().polled_at
    }

    /// What went wrong on the client's side, if anything did.
    pub fn take_failure(&self) -> Option<Failure> {
        self.0.as_ref()?.borrow_mut().failure.take()
    }
}

impl Body for Attempt {
    type Data = Bytes;
    type Error = &'static str;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let Some(state) = &self.0 else { return Poll::Ready(None) };
        let state = &mut *state.borrow_mut();
        state.poll_frame(cx).map_err(|failure| {
            state.failure = Some(failure);
            "the client's body failed"
        })
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|state| {
            let state = state.borrow();
            state.repeated.is_empty() && state.body.as_ref().is_some_and(|body| body.is_end_stream())
        })
    }

    /// hyper asks only before it sends the head.
    fn size_hint(&self) -> SizeHint {
        let length = self.0.as_ref().map_or(Some(0), |state| state.borrow().length);
        length.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
