//! Whom to connect to: a single server, the primary that sentinels name, or a Cluster.

use std::sync::Arc;

use redis::cluster::ClusterClient;
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo,
    TlsCertificates, TlsMode,
};

use super::link::{BACKGROUND_TIMEOUT, Connection, Result, StoreError, within};
use super::{StoreSettings, Topology};

pub(super) enum Discovery {
    Fixed(Target),
    Sentinels(Box<SentinelClient>),
}

#[derive(Clone)]
pub(super) enum Target {
    Server(Arc<Client>),
    Cluster(Arc<ClusterClient>),
}

impl Discovery {
    pub fn new(settings: &StoreSettings) -> Result<Self> {
        if settings.url.tls {
            // The client takes no provider but the process's default. One that the program has set stays.
            let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        }
        let url = &settings.url;
        let tcp = TcpSettings::default().set_nodelay(true);
        let addresses = url.hosts.iter().cloned().map(|(host, port)| match url.tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        });
        let client_tls =
            settings.identity.clone().map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        let certificates = url.tls.then(|| TlsCertificates { client_tls, root_cert: settings.authorities.clone() });
        let user = url.login.user.as_ref();
        let password = url.login.password.as_ref();
        Ok(match &url.topology {
            Topology::Single => {
                let login = RedisConnectionInfo::default().set_db(url.database.into());
                let login = login.given(user, |it, user| it.set_username(user));
                let login = login.given(password, |it, password| it.set_password(password));
                let address = addresses.into_iter().next().ok_or(StoreError::Unavailable)?;
                let info = address.into_connection_info()?.set_tcp_settings(tcp).set_redis_settings(login);
                Self::Fixed(Target::Server(match certificates {
                    Some(certificates) => Client::build_with_tls(info, certificates)?.into(),
                    None => Client::open(info)?.into(),
                }))
            }
            Topology::Sentinel(name) => {
                let own = &settings.sentinel_login;
                let builder = SentinelClientBuilder::new(addresses, name, SentinelServerType::Master)?
                    .set_client_to_redis_tcp_settings(tcp)
                    .set_client_to_redis_db(url.database.into())
                    .given(user, |it, user| it.set_client_to_redis_username(user))
                    .given(password, |it, password| it.set_client_to_redis_password(password))
                    .given(own.user.as_ref(), |it, user| it.set_client_to_sentinel_username(user))
                    .given(own.password.as_ref(), |it, password| it.set_client_to_sentinel_password(password))
                    .given(certificates, |it, certificates| {
                        it.set_client_to_redis_tls_mode(TlsMode::Secure)
                            .set_client_to_redis_certificates(certificates.clone())
                            .set_client_to_sentinel_tls_mode(TlsMode::Secure)
                            .set_client_to_sentinel_certificates(certificates)
                    });
                Self::Sentinels(Box::new(builder.build()?))
            }
            Topology::Cluster => {
                // A slot that is being moved turns calls away for some milliseconds; the default pause is seconds.
                let builder = ClusterClient::builder(addresses)
                    .tcp_settings(tcp)
                    .connection_timeout(BACKGROUND_TIMEOUT / 4)
                    .response_timeout(BACKGROUND_TIMEOUT.max(settings.timeout.duration()))
                    .retries(32)
                    .min_retry_wait(1)
                    .max_retry_wait(8)
                    .retry_wait_formula(1, 2)
                    .given(user, |it, user| it.username(user))
                    .given(password, |it, password| it.password(password))
                    .given(certificates, |it, certificates| it.certs(certificates));
                Self::Fixed(Target::Cluster(Arc::new(builder.build()?)))
            }
        })
    }

    pub async fn find(&mut self) -> Result<Target> {
        match self {
            Self::Fixed(target) => Ok(target.clone()),
            Self::Sentinels(sentinels) => {
                within(BACKGROUND_TIMEOUT, async { Ok(Target::Server(sentinels.async_get_client().await?.into())) })
                    .await
            }
        }
    }
}

trait Given: Sized {
    fn given<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<Builder> Given for Builder {}

impl Target {
    /// The connection is driven by a task on the current runtime.
    pub async fn connect(&self) -> Result<Connection> {
        let untimed = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        within(BACKGROUND_TIMEOUT, async {
            Ok(match self {
                Self::Server(client) => {
                    Connection::Server(client.get_multiplexed_async_connection_with_config(&untimed).await?)
                }
                Self::Cluster(client) => Connection::Cluster(client.get_async_connection().await?),
            })
        })
        .await
    }

    pub fn address(&self) -> Option<&ConnectionAddr> {
        match self {
            Self::Server(client) => Some(client.get_connection_info().addr()),
            Self::Cluster(_) => None,
        }
    }
}
