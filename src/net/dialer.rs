//! Opening connections to one upstream.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::net::{TcpSocket, TcpStream, UnixSocket};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::listener::KEEPALIVE;
use super::{Alpn, Descriptors, Protocol, Stream, Upstream, tls};
use crate::address::Place;

/// How long a name's addresses are used before it is looked up again.
const ADDRESSES_LAST: Duration = Duration::from_secs(5);
/// How long one of several addresses may keep the others waiting.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_secs(1);

pub struct Dialer {
    upstream: Upstream,
    tls: Option<Arc<ClientConfig>>,
    may_use_reserve: bool,
    /// Locked during a look-up, so that a burst of connections makes one.
    addresses: tokio::sync::Mutex<Option<(Instant, Vec<SocketAddr>)>>,
}

impl Dialer {
    pub fn new(upstream: Upstream, ca_file: Option<&Path>) -> Result<Self, String> {
        let tls = (upstream.protocol == Protocol::Https).then(|| tls::client_config(ca_file)).transpose()?;
        Ok(Self { upstream, tls: tls.map(Arc::new), may_use_reserve: false, addresses: None.into() })
    }

    /// For weirgate's own few connections, which must work when clients have taken all other descriptors.
    pub fn using_reserve(self) -> Self {
        Self { may_use_reserve: true, ..self }
    }

    pub fn upstream(&self) -> &Upstream {
        &self.upstream
    }

    /// The caller sets the timeout.
    pub async fn connect(&self, alpn: Alpn) -> io::Result<Stream> {
        let (name, port) = match &self.upstream.place {
            Place::Unix(path) => return self.connect_unix(path).await,
            Place::Host { name, port } => (name, *port),
        };
        let stream = self.connect_tcp(name, port).await?;
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        let Some(config) = &self.tls else { return Ok(Stream::Tcp(stream)) };
        let server = ServerName::try_from(name.clone()).map_err(io::Error::other)?;
        let connector = TlsConnector::from(config.clone());
        let secured = connector.with_alpn(alpn.protocols()).connect(server, Stream::Tcp(stream)).await?;
        Ok(Stream::Tls(Box::new(secured.into())))
    }

    async fn connect_tcp(&self, name: &str, port: u16) -> io::Result<TcpStream> {
        let addresses = self.resolve(name, port).await?;
        let mut result = Err(io::Error::other("the name has no address"));
        for (index, &address) in addresses.iter().enumerate() {
            let allowed = if index + 1 < addresses.len() { NEXT_ADDRESS_AFTER } else { Duration::MAX };
            result = timeout(allowed, self.connect_to(address)).await.unwrap_or_else(|late| Err(late.into()));
            if result.is_ok() {
                break;
            }
        }
        if result.is_err()
            && let Some((stale_at, _)) = &mut *self.addresses.lock().await
        {
            *stale_at = Instant::now();
        }
        result
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
        self.checked(socket?)?.connect(address).await
    }

    /// A Unix socket with a full backlog fails at once, where TCP would wait.
    async fn connect_unix(&self, path: &Path) -> io::Result<Stream> {
        loop {
            match self.checked(UnixSocket::new_stream()?)?.connect(path).await {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    tokio::time::sleep(Duration::from_millis(2)).await
                }
                result => return result.map(Stream::Unix),
            }
        }
    }

    fn checked<S: AsFd>(&self, socket: S) -> io::Result<S> {
        if !self.may_use_reserve {
            Descriptors::of_process().check(&socket)?;
        }
        Ok(socket)
    }

    /// While the resolver fails, the last answer stands.
    async fn resolve(&self, name: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        if let Ok(ip) = name.parse() {
            return Ok(vec![SocketAddr::new(ip, port)]);
        }
        let mut known = self.addresses.lock().await;
        let addresses = match &*known {
            Some((stale_at, addresses)) if Instant::now() < *stale_at => return Ok(addresses.clone()),
            Some((_, old)) => match timeout(NEXT_ADDRESS_AFTER, tokio::net::lookup_host((name, port))).await {
                Ok(Ok(found)) => found.collect(),
                _ => old.clone(),
            },
            None => tokio::net::lookup_host((name, port)).await?.collect(),
        };
        Ok(known.insert((Instant::now() + ADDRESSES_LAST, addresses)).1.clone())
    }
}
