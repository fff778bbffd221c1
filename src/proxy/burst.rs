//! Short writes wait until the worker's other ready tasks have run, and then leave together.
//!
//! A send empties the processor's caches of our code and may have to wake the peer. In a burst, each is paid once. No
//! timer is involved, so on a quiet worker nothing waits.
//!
//! Without it a request costs 11% more CPU on the benchmark's row `admit`, and 5% more on `refuse`. Sending the last
//! write in one packet with the close is worth 16% on `new-connections-refused`.

use std::cell::{Cell, Ref, RefCell};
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
    /// The streams in the next burst, each with the task that wrote to it.
    static QUEUE: RefCell<Vec<(BurstStream, Waker)>> = const { RefCell::new(Vec::new()) };
    /// The task that runs [`send_bursts`], unless it has been woken already.
    static SENDER: Cell<Option<Waker>> = const { Cell::new(None) };
}

/// Must run on every thread that writes to a [`BurstStream`]. A burst's first write wakes it, which puts it behind the
/// tasks that are ready.
pub(super) async fn send_bursts() {
    poll_fn(|cx| {
        send_queued();
        SENDER.set(Some(cx.waker().clone()));
        Poll::Pending
    })
    .await
}

fn send_queued() {
    QUEUE.with_borrow_mut(|queue| {
        for (stream, writer) in queue.drain(..) {
            let mut inner = stream.0.borrow_mut();
            if inner.state == State::Queued
                && !matches!(inner.poll_send(&mut Context::from_waker(&writer)), Poll::Ready(Ok(())))
            {
                writer.wake();
            }
        }
    });
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Flushed,
    Queued,
    /// The socket was full or broken. The writer's task tries again, and so meets the wait or the error itself.
    Blocked,
}

struct Inner {
    stream: Stream,
    unsent: Vec<u8>,
    state: State,
}

impl Inner {
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.state = State::Blocked;
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(cx, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => _ = self.unsent.drain(..sent),
            }
        }
        // An idle connection holds no buffer.
        self.unsent = Vec::new();
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.state = State::Flushed;
        Poll::Ready(Ok(()))
    }
}

/// A stream whose short writes join the next burst.
#[derive(Clone)]
pub(super) struct BurstStream(Rc<RefCell<Inner>>);

impl BurstStream {
    pub fn new(stream: Stream) -> Self {
        Self(Rc::new(RefCell::new(Inner { stream, unsent: Vec::new(), state: State::Flushed })))
    }

    pub fn get_ref(&self) -> Ref<'_, Stream> {
        Ref::map(self.0.borrow(), |inner| &inner.stream)
    }

    pub fn has_unsent(&self) -> bool {
        self.0.borrow().state != State::Flushed
    }

    /// A flush that does not wait for the burst.
    pub fn poll_flush_now(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.has_unsent() { self.0.borrow_mut().poll_send(cx) } else { Poll::Ready(Ok(())) }
    }

    /// A write that does not wait for the burst.
    pub fn poll_write_now(&self, cx: &mut Context<'_>, parts: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        ready!(self.poll_flush_now(cx))?;
        Pin::new(&mut self.0.borrow_mut().stream).poll_write_vectored(cx, parts)
    }

    fn enqueue(&self, cx: &Context<'_>) {
        let queued = QUEUE.with_borrow_mut(|queue| {
            queue.push((self.clone(), cx.waker().clone()));
            queue.len()
        });
        if queued >= LONGEST_BURST {
            send_queued();
        } else if let Some(sender) = SENDER.take() {
            sender.wake();
        }
    }
}

impl AsyncRead for BurstStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut inner = self.0.borrow_mut();
        // The peer may be waiting for the rest before it answers. If the socket is broken, the read says so.
        if inner.state == State::Blocked {
            let _ = inner.poll_send(cx);
        }
        Pin::new(&mut inner.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for BurstStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let length = parts.iter().map(|part| part.len()).sum();
        if length > SHORT_WRITE {
            return self.poll_write_now(cx, parts);
        }
        let mut inner = self.0.borrow_mut();
        if inner.state == State::Blocked || inner.unsent.len() + length > SHORT_WRITE {
            ready!(inner.poll_send(cx))?;
        }
        if inner.unsent.is_empty() {
            inner.unsent = Vec::with_capacity(length);
        }
        parts.iter().for_each(|part| inner.unsent.extend_from_slice(part));
        if std::mem::replace(&mut inner.state, State::Queued) != State::Queued {
            drop(inner);
            self.enqueue(cx);
        }
        Poll::Ready(Ok(length))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// What is queued counts as flushed, since it leaves without the caller's help.
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inner = self.0.borrow_mut();
        if inner.state == State::Queued { Poll::Ready(Ok(())) } else { inner.poll_send(cx) }
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut inner = self.0.borrow_mut();
        if inner.state == State::Queued {
            let taken = inner.stream.write_last(&inner.unsent);
            inner.unsent.drain(..taken);
        }
        ready!(inner.poll_send(cx))?;
        Pin::new(&mut inner.stream).poll_shutdown(cx)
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

    async fn write_in_parts(stream: &mut BurstStream, mut bytes: &[u8], at_once: bool) -> io::Result<()> {
        while !bytes.is_empty() {
            let (front, back) = bytes.split_at(bytes.len() / 3);
            let parts = [IoSlice::new(front), IoSlice::new(back)];
            let written = match at_once {
                true => poll_fn(|cx| stream.poll_write_now(cx, &parts)).await?,
                false => stream.write_vectored(&parts).await?,
            };
            bytes = &bytes[written..];
        }
        Ok(())
    }

    async fn with_bursts(test: impl Future<Output = ()>) {
        let tasks = LocalSet::new();
        tasks.spawn_local(send_bursts());
        tokio::time::timeout(std::time::Duration::from_secs(60), tasks.run_until(test)).await.unwrap();
    }

    /// The writer ends by waiting for an answer, so only the bursts and its own reading can send the rest.
    async fn exchange(seed: u64) {
        let (mut stream, mut peer) = pair();
        let mut random = fastrand::Rng::with_seed(seed);
        let text: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(50_000).collect();
        let expected = text.clone();
        spawn_local(async move {
            let mut seen = vec![0; expected.len()];
            for piece in seen.chunks_mut(1000) {
                for _ in 0..seed % 8 {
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
            write_in_parts(&mut stream, piece, random.u8(..8) == 0).await.unwrap();
            if random.bool() {
                yield_now().await;
            }
        }
        assert_eq!(stream.read_u8().await.unwrap(), 1, "seed {seed}");
    }

    #[tokio::test]
    async fn writes_arrive_whole_and_in_order_however_full_the_sockets_are() {
        with_bursts(async {
            let exchanges: Vec<_> = (0..2 * LONGEST_BURST as u64).map(|seed| spawn_local(exchange(seed))).collect();
            for exchange in exchanges {
                exchange.await.unwrap();
            }
        })
        .await;
    }

    #[tokio::test]
    async fn the_writer_learns_of_a_failure_in_a_burst() {
        with_bursts(async {
            let (mut stream, _) = pair();
            stream.write_all(b"lost").await.unwrap();
            while stream.flush().await.is_ok() {
                assert!(stream.has_unsent());
                yield_now().await;
            }
        })
        .await;
    }
}
