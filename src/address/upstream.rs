//! The name of a server, and the protocol that it speaks.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;

use super::listen::unix_path;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http1,
    /// HTTP/2 without TLS.
    H2c,
    /// TLS, and whichever version of HTTP the handshake settles on.
    Https,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Host { name: String, port: u16 },
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upstream {
    pub protocol: Protocol,
    pub(crate) place: Place,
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
