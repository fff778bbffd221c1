//! Copying both ways after an upgrade, such as to WebSocket.
//!
//! Bytes pass through the stack, and only what the receiver has no room for is kept. So a quiet tunnel has no buffer.

use std::io;
use std::mem::{MaybeUninit, take};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::socket::Socket;
use super::timer::Timer;
use crate::proxy::client::Upgrade;

const READ_SIZE: usize = 16 * 1024;

pub(super) async fn serve(mut socket: Socket, mut upgrade: Box<Upgrade>, timer: &mut Timer) {
    socket.client.state.become_tunnel();
    let mut to_upstream = Direction::Reading;
    let early = take(&mut upgrade.upstream.unread);
    let mut to_client = if early.is_empty() { Direction::Reading } else { Direction::Writing(early) };
    let copying = timer.run(|cx| {
        let sent = to_upstream.poll_copy(cx, &mut socket, &mut upgrade.upstream.stream)?;
        ready!(to_client.poll_copy(cx, &mut upgrade.upstream.stream, &mut socket))?;
        sent.map(io::Result::Ok)
    });
    copying.await;
}

enum Direction {
    Reading,
    /// The receiver has yet to take these bytes.
    Writing(Bytes),
    ShuttingDown,
    Closed,
}

impl Direction {
    /// Ready once the sender has closed, and the receiver has been told.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl AsyncRead + Unpin),
        to: &mut (impl AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        loop {
            match self {
                Self::Reading => {
                    let mut room = [MaybeUninit::uninit(); READ_SIZE];
                    let mut read = ReadBuf::uninit(&mut room);
                    if Pin::new(&mut *from).poll_read(cx, &mut read)?.is_pending() {
                        ready!(Pin::new(&mut *to).poll_flush(cx))?;
                        return Poll::Pending;
                    }
                    *self = match read.filled() {
                        [] => Self::ShuttingDown,
                        bytes => match Pin::new(&mut *to).poll_write(cx, bytes)? {
                            Poll::Ready(written) if written == bytes.len() => Self::Reading,
                            Poll::Ready(written) => Self::Writing(Bytes::copy_from_slice(&bytes[written..])),
                            Poll::Pending => Self::Writing(Bytes::copy_from_slice(bytes)),
                        },
                    };
                }
                Self::Writing(unsent) => match ready!(Pin::new(&mut *to).poll_write(cx, unsent))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    written if written == unsent.len() => *self = Self::Reading,
                    written => unsent.advance(written),
                },
                Self::ShuttingDown => {
                    ready!(Pin::new(&mut *to).poll_shutdown(cx))?;
                    *self = Self::Closed;
                }
                Self::Closed => return Poll::Ready(Ok(())),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    #[tokio::test]
    async fn everything_arrives_in_order_however_little_the_receiver_takes() {
        let mut random = fastrand::Rng::with_seed(1);
        let text: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(5 * READ_SIZE + 7).collect();
        for room in [7, READ_SIZE - 1, READ_SIZE, 9 * READ_SIZE] {
            let (mut near, mut far) = duplex(room);
            let mut source = text.as_slice();
            let mut direction = Direction::Reading;
            let mut seen = Vec::new();
            let copying = poll_fn(|cx| direction.poll_copy(cx, &mut source, &mut near));
            tokio::try_join!(copying, far.read_to_end(&mut seen)).unwrap();
            assert!(seen == text, "with room for {room}");
        }
    }
}
