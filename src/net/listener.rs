//! Binding a port and accepting from it.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, io};

use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::{Address, Stream, TlsSlot};

const BACKLOG: i32 = 4096;
/// Finds a peer that vanished from a quiet stream, which no timeout of ours would for a long time.
pub(super) const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Tcp(SocketAddr),
    Unix,
}

impl Peer {
    pub fn ip(self) -> IpAddr {
        match self {
            Self::Tcp(address) => address.ip().to_canonical(),
            Self::Unix => Ipv4Addr::LOCALHOST.into(),
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix => f.write_str("unix"),
        }
    }
}

/// A bound port that belongs to no thread yet, so that every port is known to work before any serves.
pub struct Bound {
    socket: Socket,
    address: Address,
    tls: TlsSlot,
}

impl Bound {
    pub fn new(address: &Address, tls: TlsSlot) -> io::Result<Self> {
        let (socket, target) = match address {
            Address::Tcp(address) => {
                let socket = Socket::new(Domain::for_address(*address), Type::STREAM, None)?;
                socket.set_reuse_address(true)?;
                // Accepted sockets inherit these, which saves system calls on each.
                socket.set_tcp_nodelay(true)?;
                socket.set_tcp_keepalive(&KEEPALIVE)?;
                (socket, SockAddr::from(*address))
            }
            Address::Unix(path) => {
                remove_if_stale(path)?;
                (Socket::new(Domain::UNIX, Type::STREAM, None)?, SockAddr::unix(path)?)
            }
        };
        socket.bind(&target)?;
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?.as_socket().map_or_else(|| address.clone(), Address::Tcp);
        Ok(Self { socket, address, tls })
    }

    /// With the real port, where 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Hands the port to the current runtime.
    pub fn listen(self) -> io::Result<Listener> {
        let socket = match self.address {
            Address::Tcp(_) => Accepting::Tcp(TcpListener::from_std(self.socket.into())?),
            Address::Unix(_) => Accepting::Unix(UnixListener::from_std(OwnedFd::from(self.socket).into())?),
        };
        Ok(Listener { socket, address: self.address, tls: self.tls })
    }
}

/// A socket file outlives a process that was killed. One that still answers, or any other file, is not ours to remove.
fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    let refuses =
        || std::os::unix::net::UnixStream::connect(path).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused);
    if is_socket && refuses() { fs::remove_file(path) } else { Ok(()) }
}

enum Accepting {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub struct Listener {
    socket: Accepting,
    address: Address,
    tls: TlsSlot,
}

impl Listener {
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Waits out any error, such as running out of file descriptors.
    pub async fn accept(&self) -> Incoming {
        let mut reported = false;
        loop {
            let accepted = match &self.socket {
                Accepting::Tcp(socket) => {
                    socket.accept().await.map(|(stream, peer)| (Stream::Tcp(stream), Peer::Tcp(peer)))
                }
                Accepting::Unix(socket) => socket.accept().await.map(|(stream, _)| (Stream::Unix(stream), Peer::Unix)),
            };
            match accepted {
                Ok((stream, peer)) => return Incoming { stream, peer, tls: self.tls.clone() },
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if !std::mem::replace(&mut reported, true) {
                        tracing::warn!(address = %self.address, %error, "cannot accept connections; pausing until it can");
                    }
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Address::Unix(path) = &self.address {
            let _ = fs::remove_file(path);
        }
    }
}

/// An accepted connection, before any TLS handshake: that belongs in the connection's own task, under a timeout.
pub struct Incoming {
    pub(super) stream: Stream,
    pub peer: Peer,
    tls: TlsSlot,
}

impl Incoming {
    pub async fn handshake(self) -> io::Result<Stream> {
        match self.tls.acceptor() {
            Some(acceptor) => Ok(Stream::Tls(Box::new(Box::pin(acceptor.accept(self.stream)).await?.into()))),
            None => Ok(self.stream),
        }
    }

    /// Takes the connection from this thread's runtime, to give it to another's.
    pub fn pack(self) -> io::Result<Parcel> {
        let socket = match self.stream {
            Stream::Tcp(stream) => stream.into_std()?.into(),
            Stream::Unix(stream) => stream.into_std()?.into(),
            Stream::Tls(_) => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(Parcel { socket, peer: self.peer, tls: self.tls })
    }
}

pub struct Parcel {
    socket: OwnedFd,
    peer: Peer,
    tls: TlsSlot,
}

impl Parcel {
    pub fn unpack(self) -> io::Result<Incoming> {
        let stream = match self.peer {
            Peer::Tcp(_) => Stream::Tcp(TcpStream::from_std(self.socket.into())?),
            Peer::Unix => Stream::Unix(UnixStream::from_std(self.socket.into())?),
        };
        Ok(Incoming { stream, peer: self.peer, tls: self.tls })
    }
}
