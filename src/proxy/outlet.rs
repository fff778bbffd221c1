//! Short writes wait until every task that is ready has had its turn, and then leave in one burst.
//!
//! A send runs so much of the kernel that it empties the processor's caches of our code, and it may have to wake the
//! peer. In a burst both are paid once. No timer is involved: on a quiet worker a write leaves at once.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;

/// Up to here, copying the parts of a write together costs less than `writev`.
const SHORT_WRITE: usize = 4096;
/// Bounds how long a write waits on a busy worker.
const LONGEST_BURST: usize = 32;

thread_local! {
    /// Each line with the task that wrote to it.
    static QUEUE: RefCell<Vec<(Rc<RefCell<Line>>, Waker)>> = const { RefCell::new(Vec::new()) };
    static CARRIER: Cell<Option<Waker>> = const { Cell::new(None) };
}

/// Sends the current thread's bursts. Being woken by the first write puts it behind the tasks that are ready.
pub(super) async fn carry() {
    poll_fn(|cx| {
        send_burst();
        CARRIER.set(Some(cx.waker().clone()));
        Poll::Pending
    })
    .await
}

fn send_burst() {
    QUEUE.with_borrow_mut(|queue| {
        for (line, writer) in queue.drain(..) {
            let line = &mut *line.borrow_mut();
            if line.state == State::Queued
                && !matches!(line.poll_send(&mut Context::from_waker(&writer)), Poll::Ready(Ok(())))
            {
                writer.wake();
            }
        }
    });
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Clear,
    Queued,
    /// The socket was full or broken. The writer tries again, and so meets the wait or the error itself.
    Stuck,
}

struct Line {
    stream: Stream,
    unsent: Vec<u8>,
    state: State,
}

impl Line {
    #[inline]
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.state = State::Stuck;
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => drop(self.unsent.drain(..sent)),
            }
        }
        self.unsent = Vec::new();
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.state = State::Clear;
        Poll::Ready(Ok(()))
    }
}

/// A stream whose writes can join the next burst. Its [`AsyncWrite`] methods write at once, behind whatever waits.
pub(super) struct Outlet(Rc<RefCell<Line>>);

impl Outlet {
    pub fn new(stream: Stream) -> Self {
        Self(Rc::new(RefCell::new(Line { stream, unsent: Vec::new(), state: State::Clear })))
    }

    /// Writes with the next burst if the parts are short, and else at once. It needs [`carry`] on this thread.
    #[inline]
    pub fn poll_post(&mut self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let length = parts.iter().map(|part| part.len()).sum();
        if length > SHORT_WRITE {
            return Pin::new(self).poll_write_vectored(cx, parts);
        }
        let mut line = self.0.borrow_mut();
        if line.state == State::Stuck || line.unsent.len() + length > SHORT_WRITE {
            ready!(line.poll_send(cx))?;
        }
        line.unsent.reserve(length);
        parts.iter().for_each(|part| line.unsent.extend_from_slice(part));
        if std::mem::replace(&mut line.state, State::Queued) != State::Queued {
            drop(line);
            self.enqueue(cx);
        }
        Poll::Ready(Ok(length))
    }

    #[inline]
    fn enqueue(&self, cx: &Context<'_>) {
        let waiting = QUEUE.with_borrow_mut(|queue| {
            queue.push((self.0.clone(), cx.waker().clone()));
            queue.len()
        });
        if waiting >= LONGEST_BURST {
            send_burst();
        } else if let Some(carrier) = CARRIER.take() {
            carrier.wake();
        }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.0.borrow().state != State::Clear
    }

    pub fn is_silent(&self) -> bool {
        self.0.borrow().stream.is_silent()
    }

    /// Closes with a reset, after whatever still fits the socket.
    pub fn abort(self) {
        let line = &mut *self.0.borrow_mut();
        let _ = line.poll_send(&mut Context::from_waker(Waker::noop()));
        line.stream.reset_on_close();
    }

    #[inline]
    fn poll_behind_unsent<T>(
        &self,
        cx: &mut Context<'_>,
        write: impl FnOnce(Pin<&mut Stream>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let line = &mut *self.0.borrow_mut();
        if line.state != State::Clear {
            ready!(line.poll_send(cx))?;
        }
        write(Pin::new(&mut line.stream), cx)
    }
}

impl AsyncRead for Outlet {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let line = &mut *self.0.borrow_mut();
        // The peer may be waiting for the rest before it answers. If the socket is broken, the read says so.
        if line.state == State::Stuck {
            let _ = line.poll_send(cx);
        }
        Pin::new(&mut line.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Outlet {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_behind_unsent(cx, |stream, cx| stream.poll_write(cx, bytes))
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_behind_unsent(cx, |stream, cx| stream.poll_write_vectored(cx, parts))
    }

    /// What is queued counts as flushed, since it leaves without the caller's help.
    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let line = &mut *self.0.borrow_mut();
        if line.state == State::Queued { Poll::Ready(Ok(())) } else { line.poll_send(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let line = &mut *self.0.borrow_mut();
        if line.state == State::Queued {
            let taken = line.stream.write_last(&line.unsent);
            line.unsent.drain(..taken);
        }
        ready!(line.poll_send(cx))?;
        Pin::new(&mut line.stream).poll_shutdown(cx)
    }
}
