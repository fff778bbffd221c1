//! An accepted connection, and its opening.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

use tokio::net::{TcpStream, UnixStream};

use super::proxy_protocol::read_header;
use super::{Stream, TlsSlot};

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

/// It belongs to no runtime yet, so any thread can take it. The handshake belongs in its own task, under a timeout.
pub struct Incoming {
    pub(super) socket: OwnedFd,
    pub peer: Peer,
    pub(super) tls: TlsSlot,
}

impl Incoming {
    pub async fn handshake(self) -> io::Result<Stream> {
        self.tls.secure(register(self.socket, self.peer)?).await
    }

    /// Reads a PROXY protocol header first, and returns the peer from then on: the client that it names, if any.
    /// Fails before any TLS unless `admits` that client.
    pub async fn handshake_behind_balancer(self, admits: impl FnOnce(IpAddr) -> bool) -> io::Result<(Stream, Peer)> {
        let mut stream = register(self.socket, self.peer)?;
        let named = read_header(&mut stream).await?;
        if !named.is_none_or(admits) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        let peer = named.map_or(self.peer, |ip| Peer::Tcp(SocketAddr::new(ip, 0)));
        Ok((self.tls.secure(stream).await?, peer))
    }
}

impl AsFd for Incoming {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

fn register(socket: OwnedFd, peer: Peer) -> io::Result<Stream> {
    match peer {
        Peer::Tcp(_) => TcpStream::from_std(socket.into()).map(Stream::Tcp),
        Peer::Unix => UnixStream::from_std(socket.into()).map(Stream::Unix),
    }
}
