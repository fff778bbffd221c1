//! Opening a connection to one server, with the store's login and certificates.

use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo,
    TlsCertificates,
};

use super::cluster::Address;
use crate::limiter::{StoreError, StoreSettings};

pub(super) type Result<T> = std::result::Result<T, StoreError>;

pub(super) struct Dialer {
    login: RedisConnectionInfo,
    /// `None` without TLS.
    pub certificates: Option<TlsCertificates>,
}

impl Dialer {
    pub fn new(settings: &StoreSettings) -> Self {
        let url = &settings.url;
        if url.tls {
            // The client takes no provider but the process's default. One that the program has set stays.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let client_tls =
            settings.identity.clone().map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        Self {
            login: RedisConnectionInfo::default()
                .set_db(url.database.into())
                .given(url.login.user.as_ref(), |it, user| it.set_username(user))
                .given(url.login.password.as_ref(), |it, password| it.set_password(password)),
            certificates: url.tls.then(|| TlsCertificates { client_tls, root_cert: settings.authorities.clone() }),
        }
    }

    pub fn address(&self, address: &Address) -> ConnectionAddr {
        let (host, port) = address.clone();
        match self.certificates {
            Some(_) => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            None => ConnectionAddr::Tcp(host, port),
        }
    }

    pub fn client(&self, address: &Address) -> Result<Client> {
        let info = self.address(address).into_connection_info()?;
        let info = info.set_tcp_settings(tcp_settings()).set_redis_settings(self.login.clone());
        Ok(match self.certificates.clone() {
            Some(certificates) => Client::build_with_tls(info, certificates)?,
            None => Client::open(info)?,
        })
    }

    pub async fn connect(&self, address: &Address) -> Result<MultiplexedConnection> {
        connect(&self.client(address)?).await
    }
}

pub(super) fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// The connection is driven by a task on the current runtime. Its callers keep their own time.
pub(super) async fn connect(client: &Client) -> Result<MultiplexedConnection> {
    let untimed = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    Ok(client.get_multiplexed_async_connection_with_config(&untimed).await?)
}

pub(super) trait Given: Sized {
    fn given<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<Builder> Given for Builder {}
