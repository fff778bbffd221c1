//! Connections to a single server, to the primary that sentinels name, or to a Cluster.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{MultipleNodeRoutingInfo, Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::io::tcp::TcpSettings;
use redis::sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType};
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo,
    RedisError, TlsCertificates, TlsMode, Value,
};

use super::names::Names;
use super::op::{self, Op, Preamble};
use super::{StoreSettings, Topology};

/// For connecting, and for whatever no request waits on.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
/// The weight of one call, which keeps everyone else's waiting for about a millisecond.
const HEAVIEST_CALL: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    #[error("the shared store is unavailable")]
    Unavailable,
    #[error("the shared store did not answer in time")]
    Timeout,
    #[error("the shared store holds something other than a sorted set under this name")]
    WrongType,
    #[error("the shared store failed: {0}")]
    Failed(String),
}

impl From<RedisError> for StoreError {
    fn from(error: RedisError) -> Self {
        Self::Failed(error.to_string())
    }
}

pub(super) type Result<T> = std::result::Result<T, StoreError>;

pub(super) async fn within<T>(time: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(time, work).await.unwrap_or(Err(StoreError::Timeout))
}

pub(super) fn read<T: redis::FromRedisValue>(answer: Value) -> Result<T> {
    match answer {
        Value::Nil => Err(StoreError::WrongType),
        answer => Ok(redis::from_redis_value(answer).map_err(RedisError::from)?),
    }
}

/// Says whom to connect to.
pub(super) enum Finder {
    Fixed(Target),
    Sentinels(Box<SentinelClient>),
}

#[derive(Clone)]
pub(super) enum Target {
    Server(Arc<Client>),
    Cluster(Arc<ClusterClient>),
}

#[derive(Clone)]
pub(super) enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Finder {
    pub fn new(settings: &StoreSettings) -> Result<Self> {
        // The client builds its TLS settings on the process's default provider.
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let (url, tcp) = (&settings.url, TcpSettings::default().set_nodelay(true));
        let addresses = url.hosts.iter().cloned().map(|(host, port)| match url.tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        });
        let client_tls =
            settings.identity.clone().map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        let certificates = url.tls.then(|| TlsCertificates { client_tls, root_cert: settings.authorities.clone() });
        let (user, password) = (url.login.user.as_ref(), url.login.password.as_ref());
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
                    .connection_timeout(PATIENCE / 4)
                    .response_timeout(PATIENCE.max(settings.timeout.duration()))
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
                within(PATIENCE, async { Ok(Target::Server(sentinels.async_get_client().await?.into())) }).await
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
        within(PATIENCE, async {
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

impl Connection {
    /// An error that the server answers is a value.
    async fn route(&self, command: Cmd, routing: impl FnOnce() -> RoutingInfo) -> Result<Value> {
        Ok(match self.clone() {
            Self::Server(mut server) => server.send_packed_command(&command).await?,
            Self::Cluster(mut cluster) => cluster.route_command(command, routing()).await?,
        })
    }

    /// Sends a command to the primary that holds `key`.
    pub async fn send(&self, command: Cmd, key: impl FnOnce() -> Vec<u8>) -> Result<Value> {
        let route = || SingleNodeRoutingInfo::SpecificNode(Route::with_key(key(), SlotAddr::Master));
        self.route(command, || RoutingInfo::SingleNode(route())).await
    }

    /// `primary` is a name from [`Self::ask_primaries`].
    pub async fn ask(&self, primary: &str, command: Cmd) -> Result<Value> {
        let (host, port) = primary.rsplit_once(':').unwrap_or_default();
        let node = SingleNodeRoutingInfo::ByAddress { host: host.into(), port: port.parse().unwrap_or(0) };
        self.route(command, || RoutingInfo::SingleNode(node)).await
    }

    /// Each primary's name and answer, in order of name.
    pub async fn ask_primaries(&self, command: Cmd) -> Result<Vec<(String, Value)>> {
        let answer =
            self.route(command, || RoutingInfo::MultiNode((MultipleNodeRoutingInfo::AllMasters, None))).await?;
        let (Self::Cluster(_), Value::Map(answers)) = (self, &answer) else { return Ok(vec![(String::new(), answer)]) };
        let named = answers.iter().cloned().map(|(name, answer)| Ok((read(name)?, answer)));
        let mut answers: Vec<(String, Value)> = named.collect::<Result<_>>()?;
        answers.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(answers)
    }

    /// Runs the operations in as few calls as their slots allow, all sent at once. Those on one log keep their order.
    pub async fn run(&self, names: &Names, preamble: Preamble, ops: &[&Op]) -> Result<Vec<Value>> {
        let slots: Vec<_> = ops.iter().map(|op| names.slot(op.first_log())).collect();
        if slots.iter().all(Option::is_none) && ops.iter().map(|op| op.weight()).sum::<usize>() <= HEAVIEST_CALL {
            return self.call(names, preamble, ops).await;
        }
        let (mut calls, mut filling) = (Vec::<(Vec<usize>, Vec<&Op>)>::new(), ahash::AHashMap::new());
        for (place, (op, slot)) in ops.iter().zip(slots).enumerate() {
            let (call, weight) = filling.entry(slot).or_insert((0, HEAVIEST_CALL));
            if *weight + op.weight() > HEAVIEST_CALL {
                (*call, *weight) = (calls.len(), 0);
                calls.push(Default::default());
            }
            *weight += op.weight();
            calls[*call].0.push(place);
            calls[*call].1.push(op);
        }
        let answered = try_join_all(calls.iter().map(|(_, ops)| self.call(names, preamble, ops))).await?;
        let mut answers = vec![Value::Nil; ops.len()];
        for (place, answer) in calls.iter().flat_map(|(places, _)| places).zip(answered.into_iter().flatten()) {
            answers[*place] = answer;
        }
        Ok(answers)
    }

    async fn call(&self, names: &Names, preamble: Preamble, ops: &[&Op]) -> Result<Vec<Value>> {
        let Some(first) = ops.first() else { return Ok(Vec::new()) };
        let key = || names.in_store(first.first_log());
        let mut answer = self.send(op::command(names, preamble, ops, false), key).await?;
        if matches!(&answer, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            answer = self.send(op::command(names, preamble, ops, true), key).await?;
        }
        match answer {
            Value::Array(answers) if answers.len() == ops.len() => Ok(answers),
            Value::ServerError(error) => Err(RedisError::from(error).into()),
            _ => Err(StoreError::Failed("the answer is not the script's".into())),
        }
    }
}
