//! Whom to connect to: a single server, the primary that sentinels name, or a Cluster.

use std::sync::Arc;

use redis::cluster_routing::Slot;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{Client, ConnectionAddr, TlsMode};

use super::cluster::{Address, Cluster};
use super::dial::{self, Dialer, Given};
use super::link::{BACKGROUND_TIMEOUT, Connection, Result, StoreError, within};
use super::nodes::Nodes;
use crate::limiter::{StoreSettings, Topology};

pub(super) enum Discovery {
    Server(Arc<Client>),
    Sentinels(Box<SentinelClient>),
    Cluster { seeds: Vec<Address>, dialer: Arc<Dialer>, only_slot: Option<Slot> },
}

#[derive(Clone)]
pub(super) enum Target {
    Server(Arc<Client>),
    Cluster(Arc<Cluster>, Arc<Dialer>),
}

impl Discovery {
    pub fn new(settings: &StoreSettings) -> Result<Self> {
        let url = &settings.url;
        let dialer = Dialer::new(settings);
        let first = dialer.client(url.hosts.first().ok_or(StoreError::Unavailable)?)?;
        Ok(match &url.topology {
            Topology::Single => Self::Server(first.into()),
            Topology::Sentinel(name) => {
                let own = &settings.sentinel_login;
                let addresses = url.hosts.iter().map(|address| dialer.address(address));
                let builder = SentinelClientBuilder::new(addresses, name, SentinelServerType::Master)?
                    .set_client_to_redis_tcp_settings(dial::tcp_settings())
                    .set_client_to_redis_db(url.database.into())
                    .given(url.login.user.as_ref(), |it, user| it.set_client_to_redis_username(user))
                    .given(url.login.password.as_ref(), |it, password| it.set_client_to_redis_password(password))
                    .given(own.user.as_ref(), |it, user| it.set_client_to_sentinel_username(user))
                    .given(own.password.as_ref(), |it, password| it.set_client_to_sentinel_password(password))
                    .given(dialer.certificates, |it, certificates| {
                        it.set_client_to_redis_tls_mode(TlsMode::Secure)
                            .set_client_to_redis_certificates(certificates.clone())
                            .set_client_to_sentinel_tls_mode(TlsMode::Secure)
                            .set_client_to_sentinel_certificates(certificates)
                    });
                Self::Sentinels(Box::new(builder.build()?))
            }
            Topology::Cluster => Self::Cluster {
                seeds: url.hosts.clone(),
                dialer: dialer.into(),
                only_slot: settings.has_hash_tag().then(|| Slot::for_key(&settings.prefix)),
            },
        })
    }

    /// No primary of a Cluster is in use yet.
    pub async fn find(&mut self) -> Result<Target> {
        within(BACKGROUND_TIMEOUT, async {
            Ok(match self {
                Self::Server(client) => Target::Server(client.clone()),
                Self::Sentinels(sentinels) => Target::Server(sentinels.async_get_client().await?.into()),
                Self::Cluster { seeds, dialer, only_slot } => {
                    let nodes = Nodes::connect(Cluster::new(*only_slot).into(), dialer.clone()).await?;
                    nodes.read_slots(seeds).await?;
                    Target::Cluster(nodes.cluster, dialer.clone())
                }
            })
        })
        .await
    }
}

impl Target {
    /// The connection is driven by tasks on the current runtime.
    pub async fn connect(&self) -> Result<Connection> {
        within(BACKGROUND_TIMEOUT, async {
            Ok(match self {
                Self::Server(client) => Connection::Server(dial::connect(client).await?),
                Self::Cluster(cluster, dialer) => {
                    Connection::Cluster(Nodes::connect(cluster.clone(), dialer.clone()).await?.into())
                }
            })
        })
        .await
    }

    pub fn address(&self) -> Option<&ConnectionAddr> {
        match self {
            Self::Server(client) => Some(client.get_connection_info().addr()),
            Self::Cluster(..) => None,
        }
    }
}
