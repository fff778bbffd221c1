//! Binding a port and accepting from it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use mio::net::{TcpListener, UnixListener};
use rustix::event::PollFlags;
use socket2::{Domain, SockAddr, Socket, TcpKeepalive, Type};
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::stream::ready_for;
use super::{Address, Incoming, Peer, TlsSlot};

const BACKLOG: i32 = 4096;
/// Finds a peer that vanished from a quiet stream, which no timeout of ours would for a long time.
pub(super) const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// A bound port that belongs to no thread yet, so that every port is known to work before any serves.
pub struct BoundPort {
    socket: Socket,
    address: Address,
    tls: TlsSlot,
}

impl BoundPort {
    pub fn new(address: &Address, tls: TlsSlot) -> io::Result<Self> {
        let (socket, target) = match address {
            Address::Tcp(address) => {
                let socket = Socket::new(Domain::for_address(*address), Type::STREAM, None)?;
                socket.set_reuse_address(true)?;
                (socket, SockAddr::from(*address))
            }
            Address::Unix(path) => {
                remove_if_stale(path)?;
                (Socket::new(Domain::UNIX, Type::STREAM, None)?, SockAddr::unix(path)?)
            }
        };
        socket.bind(&target)?;
        socket.listen(BACKLOG)?;
        Ok(Self::inherit(socket.into())?.with_tls(tls))
    }

    /// Takes a socket that listens already.
    pub fn inherit(socket: OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(socket);
        socket.set_nonblocking(true)?;
        let local = socket.local_addr()?;
        let address = match (local.as_socket(), local.as_pathname()) {
            (Some(address), _) => {
                // Accepted sockets inherit these, which saves system calls on each.
                socket.set_tcp_nodelay(true)?;
                socket.set_tcp_keepalive(&KEEPALIVE)?;
                Address::Tcp(address)
            }
            (None, Some(path)) => Address::Unix(path.into()),
            (None, None) => return Err(io::Error::other("a listener needs a port or a path")),
        };
        Ok(Self { socket, address, tls: TlsSlot::default() })
    }

    pub fn with_tls(self, tls: TlsSlot) -> Self {
        Self { tls, ..self }
    }

    /// Sets who may connect to a Unix socket.
    pub fn set_mode(&self, mode: u32) -> io::Result<()> {
        match &self.address {
            Address::Unix(path) => fs::set_permissions(path, fs::Permissions::from_mode(mode)),
            Address::Tcp(_) => Ok(()),
        }
    }

    /// With the real port, where 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Hands the port to the current runtime.
    pub fn listen(self) -> io::Result<Listener> {
        let readiness = UnixStream::from_std(self.socket.try_clone()?.into())?;
        let socket = OwnedFd::from(self.socket);
        let socket = match self.address {
            Address::Tcp(_) => Accepting::Tcp(socket.into()),
            Address::Unix(_) => Accepting::Unix(socket.into()),
        };
        Ok(Listener { socket, readiness, address: self.address, tls: self.tls })
    }
}

impl AsFd for BoundPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Incoming {
    /// A connection that another process has accepted, and that needs no handshake.
    pub fn inherit(socket: OwnedFd) -> io::Result<Self> {
        let socket = Socket::from(socket);
        socket.set_nonblocking(true)?;
        let peer = socket.peer_addr()?.as_socket().map_or(Peer::Unix, Peer::Tcp);
        Ok(Self { socket: socket.into(), peer, tls: TlsSlot::default() })
    }
}

/// A socket file outlives a process that was killed. One that still answers, or any other file, is not ours to remove.
fn remove_if_stale(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|found| found.file_type().is_socket());
    let refuses =
        || std::os::unix::net::UnixStream::connect(path).is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused);
    if is_socket && refuses() { fs::remove_file(path) } else { Ok(()) }
}

/// mio's listeners, because tokio's would tie each connection to the accepting thread's runtime.
enum Accepting {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Accepting {
    fn accept(&self) -> io::Result<(OwnedFd, Peer)> {
        match self {
            Self::Tcp(socket) => socket.accept().map(|(stream, peer)| (stream.into(), Peer::Tcp(peer))),
            Self::Unix(socket) => socket.accept().map(|(stream, _)| (stream.into(), Peer::Unix)),
        }
    }
}

pub struct Listener {
    socket: Accepting,
    /// A second handle on the socket, only so that the runtime says when a connection waits.
    readiness: UnixStream,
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
            match self.readiness.async_io(Interest::READABLE, || self.take_waiting()).await {
                Ok((socket, peer)) => return Incoming { socket, peer, tls: self.tls.clone() },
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

    fn take_waiting(&self) -> io::Result<(OwnedFd, Peer)> {
        // An accept that finds nobody has made and freed a whole socket, which costs several times as much as asking.
        ready_for(&self.readiness, PollFlags::IN)?;
        self.socket.accept()
    }
}
