//! A connection of any kind.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SendFlags, send};
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsStream;

pub enum Stream {
    Tcp(TcpStream),
    Unix(UnixStream),
    Tls(Box<TlsStream<Stream>>),
}

macro_rules! on_inner {
    ($stream:expr, $inner:ident => $call:expr) => {
        match $stream.get_mut() {
            Stream::Tcp($inner) => $call,
            Stream::Unix($inner) => $call,
            Stream::Tls($inner) => $call,
        }
    };
}

/// Asks the kernel, and not the runtime's last report. The only error is `WouldBlock`.
pub(super) fn ready_for(socket: &impl AsFd, what: PollFlags) -> io::Result<()> {
    match poll(&mut [PollFd::new(socket, what)], Some(&Timespec::default())) {
        Ok(0) => Err(io::ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}

impl Stream {
    pub fn is_tls(&self) -> bool {
        matches!(self, Self::Tls(_))
    }

    pub fn negotiated_http2(&self) -> bool {
        matches!(self, Self::Tls(tls) if tls.get_ref().1.alpn_protocol() == Some(b"h2"))
    }

    /// Asks the kernel, and not the runtime's last report, whether the peer has neither written nor closed.
    pub fn is_silent(&self) -> bool {
        let peeked = SockRef::from(self).peek(&mut [MaybeUninit::uninit()]);
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// Makes the close a reset, which the peer cannot take for a clean end.
    pub fn reset_on_close(&self) {
        let _ = SockRef::from(self).set_linger(Some(Duration::ZERO));
    }

    /// Ready once the kernel has sent all that was written. Only Linux says; elsewhere it is ready at once.
    pub fn poll_all_sent(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self {
            #[cfg(target_os = "linux")]
            Self::Tcp(stream) => {
                // From now on, the socket counts as writable only with nothing unsent.
                SockRef::from(stream).set_tcp_notsent_lowat(1)?;
                loop {
                    std::task::ready!(stream.poll_write_ready(cx))?;
                    if stream.try_io(tokio::io::Interest::WRITABLE, || ready_for(stream, PollFlags::OUT)).is_ok() {
                        return Poll::Ready(Ok(()));
                    }
                }
            }
            Self::Tls(stream) => stream.get_ref().0.poll_all_sent(cx),
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Offers the last bytes before a shutdown, to go in one packet with it. Returns how many were taken, if any.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn write_last(&self, bytes: &[u8]) -> usize {
        match self {
            #[cfg(target_os = "linux")]
            Self::Tcp(stream) => send(stream, bytes, SendFlags::MORE).unwrap_or(0),
            _ => 0,
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Tcp(stream) => stream.as_fd(),
            Self::Unix(stream) => stream.as_fd(),
            Self::Tls(stream) => stream.get_ref().0.as_fd(),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        on_inner!(self, inner => Pin::new(inner).poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // There is nearly always room, so the runtime's record of it is read only once the kernel says otherwise.
        // Rust programs ignore SIGPIPE, so a peer that has gone is only an error.
        if !self.is_tls() {
            match send(&*self, bytes, SendFlags::empty()) {
                Err(Errno::AGAIN) => {}
                result => return Poll::Ready(Ok(result?)),
            }
        }
        on_inner!(self, inner => Pin::new(inner).poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        on_inner!(self, inner => Pin::new(inner).poll_write_vectored(cx, parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_inner!(self, inner => Pin::new(inner).poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_inner!(self, inner => Pin::new(inner).poll_shutdown(cx))
    }
}
