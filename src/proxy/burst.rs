//! A busy worker reads all its requests, then handles them all, then sends all the short writes.
//!
//! A system call runs so much of the kernel that it empties the processor's caches of our code, and a send may have to
//! wake the peer. In a burst, each is paid once. No timer is involved: on a quiet worker nothing waits.

use std::cell::{Cell, Ref, RefCell};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::spare;
use crate::net::Stream;

/// Up to here, copying the parts of a write together costs less than `writev`.
const SHORT_WRITE: usize = 4096;
/// As much as hyper reads at first.
const FIRST_READ: usize = 8192;
/// Bounds how long a write waits on a busy worker.
const LONGEST_BURST: usize = 32;

thread_local! {
    /// Each line with the task that wrote to it.
    static QUEUE: RefCell<Vec<(Rc<RefCell<Line>>, Waker)>> = const { RefCell::new(Vec::new()) };
    static CARRIER: Cell<Option<Waker>> = const { Cell::new(None) };
    /// Whether the last burst had several writes.
    static IS_BUSY: Cell<bool> = const { Cell::new(false) };
    static NOW: Cell<Option<Instant>> = const { Cell::new(None) };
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

/// The time, for timeouts and metrics. A busy worker reads the clock once for each burst.
pub(super) fn now() -> Instant {
    NOW.get().unwrap_or_else(|| {
        let now = Instant::now();
        if IS_BUSY.get() {
            NOW.set(Some(now));
            call_carrier();
        }
        now
    })
}

fn call_carrier() {
    if let Some(carrier) = CARRIER.take() {
        carrier.wake();
    }
}

fn send_burst() {
    NOW.set(None);
    QUEUE.with_borrow_mut(|queue| {
        if !queue.is_empty() {
            IS_BUSY.set(queue.len() > 1);
        }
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
    /// Read already: ahead, or by a protocol that has since handed the connection on.
    unread: Vec<u8>,
    unsent: Vec<u8>,
    state: State,
}

impl Line {
    /// Reads up to `MOST` bytes into `unread`, if that is empty.
    fn poll_fill<const MOST: usize>(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.unread.is_empty() {
            let mut room = [MaybeUninit::uninit(); MOST];
            let mut room = ReadBuf::uninit(&mut room);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut room))?;
            spare::append(&mut self.unread, room.filled());
        }
        Poll::Ready(Ok(self.unread.len()))
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.state = State::Stuck;
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => spare::consume(&mut self.unsent, sent),
            }
        }
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.state = State::Clear;
        Poll::Ready(Ok(()))
    }
}

/// A stream whose writes can join the next burst. Its [`AsyncWrite`] methods write at once, behind whatever waits.
#[derive(Clone)]
pub(super) struct BurstStream(Rc<RefCell<Line>>);

impl BurstStream {
    pub fn new(stream: Stream) -> Self {
        Self(Rc::new(RefCell::new(Line { stream, unread: Vec::new(), unsent: Vec::new(), state: State::Clear })))
    }

    /// On a busy worker, reads what has come and ends the task's turn. True if it has, and the task runs again soon.
    pub fn read_and_yield(&self, cx: &mut Context<'_>) -> bool {
        IS_BUSY.get() && matches!(self.poll_read_ahead::<FIRST_READ>(cx), Poll::Ready(Ok(1..)))
    }

    /// Keeps up to `MOST` bytes for the next read, and wakes the task for it. `Pending` if some are kept already.
    pub fn poll_read_ahead<const MOST: usize>(&self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if !self.unread().is_empty() {
            return Poll::Pending;
        }
        let length = ready!(self.0.borrow_mut().poll_fill::<MOST>(cx))?;
        if length > 0 {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(length))
    }

    /// Ready once there are bytes for the next read, with their number, or with 0 at the end of the stream.
    pub fn poll_input(&self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.0.borrow_mut().poll_fill::<FIRST_READ>(cx)
    }

    /// Makes these bytes the next to be read.
    pub fn put_back(&self, bytes: &[u8]) {
        self.0.borrow_mut().unread.splice(..0, bytes.iter().copied());
    }

    pub fn unread(&self) -> Ref<'_, [u8]> {
        Ref::map(self.0.borrow(), |line| line.unread.as_slice())
    }

    /// Writes with the next burst if the parts are short, and else at once. It needs [`carry`] on this thread.
    pub fn poll_post(&mut self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        let length = parts.iter().map(|part| part.len()).sum();
        if length > SHORT_WRITE {
            return Pin::new(self).poll_write_vectored(cx, parts);
        }
        let mut line = self.0.borrow_mut();
        if line.state == State::Stuck || line.unsent.len() + length > SHORT_WRITE {
            ready!(line.poll_send(cx))?;
        }
        parts.iter().for_each(|part| spare::append(&mut line.unsent, part));
        if std::mem::replace(&mut line.state, State::Queued) != State::Queued {
            drop(line);
            self.enqueue(cx);
        }
        Poll::Ready(Ok(length))
    }

    fn enqueue(&self, cx: &Context<'_>) {
        let waiting = QUEUE.with_borrow_mut(|queue| {
            queue.push((self.0.clone(), cx.waker().clone()));
            queue.len()
        });
        if waiting >= LONGEST_BURST {
            send_burst();
        } else {
            call_carrier();
        }
    }

    pub fn has_unsent(&self) -> bool {
        self.0.borrow().state != State::Clear
    }

    pub fn poll_all_sent(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_behind_unsent(cx, |stream, cx| stream.poll_all_sent(cx))
    }

    pub fn negotiated_http2(&self) -> bool {
        self.0.borrow().stream.negotiated_http2()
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

impl AsyncRead for BurstStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let line = &mut *self.0.borrow_mut();
        // The peer may be waiting for the rest before it answers. If the socket is broken, the read says so.
        if line.state == State::Stuck {
            let _ = line.poll_send(cx);
        }
        let length = line.unread.len().min(buffer.remaining());
        if length == 0 {
            return Pin::new(&mut line.stream).poll_read(cx, buffer);
        }
        buffer.put_slice(&line.unread[..length]);
        spare::consume(&mut line.unread, length);
        // A read ahead that filled its room is the start of more, and not a piece of its own. An error will come again.
        if matches!(length, 1 | FIRST_READ) && buffer.remaining() > 0 {
            let _ = Pin::new(&mut line.stream).poll_read(cx, buffer);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for BurstStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_behind_unsent(cx, |stream, cx| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_behind_unsent(cx, |stream, cx| stream.poll_write_vectored(cx, parts))
    }

    /// What is queued counts as flushed, since it leaves without the caller's help.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let line = &mut *self.0.borrow_mut();
        if line.state == State::Queued { Poll::Ready(Ok(())) } else { line.poll_send(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let line = &mut *self.0.borrow_mut();
        if line.state == State::Queued {
            let taken = line.stream.write_last(&line.unsent);
            spare::consume(&mut line.unsent, taken);
        }
        ready!(line.poll_send(cx))?;
        Pin::new(&mut line.stream).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use socket2::SockRef;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;
    use tokio::task::{LocalSet, spawn_local, yield_now};

    use super::*;

    fn pair() -> (BurstStream, UnixStream) {
        let (ours, theirs) = UnixStream::pair().unwrap();
        SockRef::from(&ours).set_send_buffer_size(SHORT_WRITE).unwrap();
        (BurstStream::new(Stream::Unix(ours)), theirs)
    }

    async fn post(stream: &mut BurstStream, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (front, back) = bytes.split_at(bytes.len() / 3);
            bytes = &bytes[poll_fn(|cx| stream.poll_post(cx, &[IoSlice::new(front), IoSlice::new(back)])).await?..];
        }
        Ok(())
    }

    async fn with_carrier(test: impl Future<Output = ()>) {
        let tasks = LocalSet::new();
        tasks.spawn_local(carry());
        tokio::time::timeout(std::time::Duration::from_secs(60), tasks.run_until(test)).await.unwrap();
    }

    /// The writer ends by waiting for an answer, so only the carrier and its own reading can send the rest.
    async fn exchange(seed: u64) {
        let ((mut stream, mut peer), mut random) = (pair(), fastrand::Rng::with_seed(seed));
        let text: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(50_000).collect();
        let (expected, slowness) = (text.clone(), seed % 8);
        spawn_local(async move {
            let mut seen = vec![0; expected.len()];
            for piece in seen.chunks_mut(1000) {
                for _ in 0..slowness {
                    yield_now().await;
                }
                peer.read_exact(piece).await.unwrap();
            }
            peer.write_u8((seen == expected).into()).await.unwrap();
        });
        let mut rest = &text[..];
        while !rest.is_empty() {
            let length = [1, 300, SHORT_WRITE, SHORT_WRITE + 1][random.usize(..4)].min(rest.len());
            let piece = rest.split_off(..length).unwrap();
            if random.u8(..8) == 0 { stream.write_all(piece).await } else { post(&mut stream, piece).await }.unwrap();
            if random.bool() {
                yield_now().await;
            }
        }
        assert_eq!(stream.read_u8().await.unwrap(), 1, "seed {seed}");
    }

    #[tokio::test]
    async fn writes_arrive_whole_and_in_order_however_full_the_sockets_are() {
        with_carrier(async {
            let exchanges: Vec<_> = (0..2 * LONGEST_BURST as u64).map(|seed| spawn_local(exchange(seed))).collect();
            for exchange in exchanges {
                exchange.await.unwrap();
            }
        })
        .await;
    }

    #[tokio::test]
    async fn the_writer_learns_of_a_failure_in_a_burst() {
        with_carrier(async {
            let (mut stream, _) = pair();
            post(&mut stream, b"lost").await.unwrap();
            while stream.flush().await.is_ok() {
                assert!(stream.has_unsent());
                yield_now().await;
            }
        })
        .await;
    }
}
