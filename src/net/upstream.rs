//! Naming a server and connecting to it.

use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use http::Uri;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use socket2::SockRef;
use tokio::net::{TcpStream, UnixStream};
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

use super::address::unix_path;
use super::listener::KEEPALIVE;
use super::{Alpn, Stream, tls};

/// How long a name's addresses are used before it is looked up again.
const ADDRESSES_LAST: Duration = Duration::from_secs(5);
/// How long one of several addresses may keep the others waiting.
const NEXT_ADDRESS_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    /// HTTP/2 without TLS.
    H2c,
    /// TLS, and whichever version of HTTP the handshake settles on.
    Https,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Place {
    Host { name: String, port: u16 },
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    pub protocol: Protocol,
    place: Place,
}

impl Upstream {
    /// What `Host` says if the client's request does not.
    pub fn authority(&self) -> String {
        match &self.place {
            Place::Host { name, port } if name.contains(':') => format!("[{name}]:{port}"),
            Place::Host { name, port } => format!("{name}:{port}"),
            Place::Unix(_) => "localhost".into(),
        }
    }

    /// Whether it is a name, whose addresses can change.
    pub fn is_named(&self) -> bool {
        matches!(&self.place, Place::Host { name, .. } if name.parse::<IpAddr>().is_err())
    }
}

impl FromStr for Upstream {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        for (prefix, protocol) in [("", Protocol::Http1), ("h2c+", Protocol::H2c)] {
            if let Some(path) = text.strip_prefix(prefix).and_then(unix_path) {
                return Ok(Self { protocol, place: Place::Unix(path) });
            }
        }
        if text.contains('@') {
            return Err("an upstream takes no user or password; clients' own credentials are passed on".into());
        }
        let expected = || format!("expected host:port, http://, https://, h2c:// or unix:/path, found {text:?}");
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let (protocol, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (Protocol::Http1, 80),
            "h2c" => (Protocol::H2c, 80),
            "https" => (Protocol::Https, 443),
            _ => return Err(expected()),
        };
        let rest = if rest.trim_start_matches(':').parse::<u16>().is_ok() {
            format!("127.0.0.1:{}", rest.trim_start_matches(':'))
        } else {
            rest.into()
        };
        let uri: Uri = format!("http://{rest}").parse().map_err(|_| expected())?;
        if uri.path_and_query().is_some_and(|path| path != "/") {
            return Err(format!(
                "{text:?} has a path, but the upstream gets each request's path as it was sent: remove it"
            ));
        }
        let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(expected)?;
        let port = if uri.authority().is_some_and(|all| all == host) { Some(default_port) } else { uri.port_u16() };
        let name = host.trim_matches(['[', ']']).to_ascii_lowercase();
        Ok(Self { protocol, place: Place::Host { name, port: port.filter(|&port| port != 0).ok_or_else(expected)? } })
    }
}

impl fmt::Display for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.place, self.protocol) {
            (Place::Unix(path), Protocol::H2c) => write!(f, "h2c+unix:{}", path.display()),
            (Place::Unix(path), _) => write!(f, "unix:{}", path.display()),
            (_, Protocol::Http1) => write!(f, "http://{}", self.authority()),
            (_, Protocol::H2c) => write!(f, "h2c://{}", self.authority()),
            (_, Protocol::Https) => write!(f, "https://{}", self.authority()),
        }
    }
}

/// Opens connections to one upstream.
pub struct Dialer {
    upstream: Upstream,
    tls: Option<Arc<ClientConfig>>,
    /// Locked during a look-up, so that a burst of connections makes one.
    addresses: tokio::sync::Mutex<Option<(Instant, Vec<SocketAddr>)>>,
}

impl Dialer {
    pub fn new(upstream: Upstream, ca_file: Option<&Path>) -> Result<Self, String> {
        let tls = (upstream.protocol == Protocol::Https).then(|| tls::client_config(ca_file)).transpose()?;
        Ok(Self { upstream, tls: tls.map(Arc::new), addresses: None.into() })
    }

    pub fn upstream(&self) -> &Upstream {
        &self.upstream
    }

    /// The caller sets the timeout.
    pub async fn connect(&self, alpn: Alpn) -> io::Result<Stream> {
        let (name, port) = match &self.upstream.place {
            Place::Unix(path) => return connect_unix(path).await,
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
            let patience = if index + 1 < addresses.len() { NEXT_ADDRESS_AFTER } else { Duration::MAX };
            result = timeout(patience, TcpStream::connect(address)).await.unwrap_or_else(|late| Err(late.into()));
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

/// A Unix socket with a full backlog fails at once, where TCP would wait.
async fn connect_unix(path: &Path) -> io::Result<Stream> {
    loop {
        match UnixStream::connect(path).await {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                tokio::time::sleep(Duration::from_millis(2)).await
            }
            result => return result.map(Stream::Unix),
        }
    }
}
