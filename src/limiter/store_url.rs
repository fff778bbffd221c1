//! The shared store's URL. The client's own kind names one server, and cannot name sentinels or a Cluster.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Login {
    pub user: Option<String>,
    pub password: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    Single,
    /// With the name under which the sentinels know the primary.
    Sentinel(String),
    Cluster,
}

/// `redis[s][+sentinel|+cluster]://[user:password@]host[:port][,host[:port]...][/primary][/database]`
#[derive(Clone, PartialEq, Eq)]
pub struct StoreUrl {
    pub topology: Topology,
    pub tls: bool,
    pub login: Login,
    /// At least one.
    pub hosts: Vec<(String, u16)>,
    pub database: u16,
}

impl StoreUrl {
    /// Whether they differ at most in their login.
    pub fn is_same_store(&self, other: &Self) -> bool {
        *self == Self { login: self.login.clone(), ..other.clone() }
    }
}

/// No message quotes the text, which may hold a password.
impl FromStr for StoreUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SCHEMES: &str =
            "expected a URL that starts with redis://, rediss://, redis+sentinel:// or redis+cluster://";
        let (scheme, rest) = text.split_once("://").ok_or(SCHEMES)?;
        let scheme = scheme.to_ascii_lowercase();
        let (transport, kind) = scheme.split_once('+').unwrap_or((&scheme, ""));
        let tls = match transport {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(SCHEMES.into()),
        };
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        if rest.contains(['?', '#']) {
            return Err("the URL takes no options after `?` or `#`: they are settings under [store]".into());
        }
        let mut parts = rest.split('/');
        let hosts = parts.next().unwrap_or_default();
        let mut path = parts.filter(|part| !part.is_empty());
        let (topology, port) = match kind {
            "" => (Topology::Single, 6379),
            "cluster" => (Topology::Cluster, 6379),
            "sentinel" => {
                let name = path.next().ok_or("name the primary, as in redis+sentinel://a:26379,b:26379/mymaster")?;
                (Topology::Sentinel(decode(name)?), 26379)
            }
            _ => return Err(SCHEMES.into()),
        };
        let hosts: Vec<_> = hosts.split(',').map(|host| read_host(host.trim(), port)).collect::<Result<_, _>>()?;
        if hosts.len() > 1 && topology == Topology::Single {
            return Err("several hosts need redis+sentinel:// or redis+cluster://".into());
        }
        let database = path.next().map_or(Some(0), |number| number.parse().ok()).filter(|_| path.next().is_none());
        let database = database.ok_or("expected nothing but a database's number at the end of the URL")?;
        if database != 0 && topology == Topology::Cluster {
            return Err("a Cluster has only database 0".into());
        }
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let given = |text: &str| (!text.is_empty()).then(|| decode(text)).transpose();
        Ok(Self { topology, tls, login: Login { user: given(user)?, password: given(password)? }, hosts, database })
    }
}

fn decode(text: &str) -> Result<String, String> {
    Ok(percent_decode_str(text).decode_utf8().map_err(|_| "a `%` in the URL must be written %25")?.into())
}

fn read_host(text: &str, default_port: u16) -> Result<(String, u16), String> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|port| *port != 0)),
        None => (text, Some(default_port)),
    };
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().ok().map(|_| address),
        None => {
            Some(host).filter(|host| host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte)))
        }
    };
    let found = host.filter(|host| !host.is_empty()).map(String::from).zip(port);
    found.ok_or_else(|| "expected host or host:port in the URL, with an IPv6 address in brackets".into())
}

/// Without the password.
impl fmt::Display for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (kind, primary) = match &self.topology {
            Topology::Single => ("", String::new()),
            Topology::Sentinel(name) => ("+sentinel", format!("/{name}")),
            Topology::Cluster => ("+cluster", String::new()),
        };
        write!(f, "redis{}{kind}://", if self.tls { "s" } else { "" })?;
        if self.login != Login::default() {
            let password = if self.login.password.is_some() { ":<hidden>" } else { "" };
            write!(f, "{}{password}@", self.login.user.as_deref().unwrap_or_default())?;
        }
        let spell = |(host, port): &(String, u16)| match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        write!(f, "{}{primary}", self.hosts.iter().map(spell).collect::<Vec<_>>().join(","))?;
        if self.database == 0 { Ok(()) } else { write!(f, "/{}", self.database) }
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_read_as_people_write_them() {
        for (written, read) in [
            ("redis://cache", "redis://cache:6379"),
            ("REDISS://cache:1/2/", "rediss://cache:1/2"),
            ("valkey://[::1]", "redis://[::1]:6379"),
            ("redis://app:p@s/s:%20@[::1]:7", "redis://app:<hidden>@[::1]:7"),
            ("redis+sentinel://:x@a, b:1/main/3", "redis+sentinel://:<hidden>@a:26379,b:1/main/3"),
            ("rediss+cluster://a,b", "rediss+cluster://a:6379,b:6379"),
        ] {
            assert_eq!(written.parse::<StoreUrl>().unwrap().to_string(), read);
        }
        let url: StoreUrl = "redis://app:p@s/s:%20@cache".parse().unwrap();
        assert_eq!(url.login.password.as_deref(), Some("p@s/s: "));
    }

    #[test]
    fn a_wrong_url_is_refused_without_quoting_its_password() {
        for wrong in ["http://", "redis+x://", "redis+sentinel://", ""] {
            assert!(!format!("{wrong}:hunter2@a").parse::<StoreUrl>().unwrap_err().contains("hunter2"));
        }
        for wrong in ["", "a,b", "a:x", "a:0", "::1", "a/x", "a/1/2", "a?db=1"] {
            assert!(!format!("redis://:hunter2@{wrong}").parse::<StoreUrl>().unwrap_err().contains("hunter2"));
        }
    }
}
