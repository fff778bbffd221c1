//! Calls on a connection to a single server or to a Cluster.

use std::time::Duration;

use futures_util::future::try_join_all;
use redis::aio::MultiplexedConnection;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{MultipleNodeRoutingInfo, Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{Cmd, RedisError, Value};

use super::call::{self, Preamble};
use super::names::Names;
use super::op::Op;
pub(super) use crate::limiter::StoreError;

/// For connecting, and for whatever no request waits on.
pub(super) const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(2);
/// It keeps everyone else's waiting for about a millisecond.
const MOST_WORK_PER_CALL: usize = 1024;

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

#[derive(Clone)]
pub(super) enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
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
    pub async fn run(&self, names: &Names, preamble: &Preamble, ops: &[&Op]) -> Result<Vec<Value>> {
        let slots: Vec<_> = ops.iter().map(|op| names.slot(op.first_log())).collect();
        if slots.iter().all(Option::is_none) && ops.iter().map(|op| op.work()).sum::<usize>() <= MOST_WORK_PER_CALL {
            return self.call(names, preamble, ops).await;
        }
        let mut calls = Vec::<(Vec<usize>, Vec<&Op>)>::new();
        let mut filling = ahash::AHashMap::new();
        for (place, (op, slot)) in ops.iter().zip(slots).enumerate() {
            let (call, work) = filling.entry(slot).or_insert((0, MOST_WORK_PER_CALL));
            if *work + op.work() > MOST_WORK_PER_CALL {
                (*call, *work) = (calls.len(), 0);
                calls.push(Default::default());
            }
            *work += op.work();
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

    async fn call(&self, names: &Names, preamble: &Preamble, ops: &[&Op]) -> Result<Vec<Value>> {
        let Some(first) = ops.first() else { return Ok(Vec::new()) };
        let key = || names.in_store(first.first_log());
        let mut answer = self.send(call::command(names, preamble, ops, false), key).await?;
        if matches!(&answer, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            answer = self.send(call::command(names, preamble, ops, true), key).await?;
        }
        match answer {
            Value::Array(answers) if answers.len() == ops.len() => Ok(answers),
            Value::ServerError(error) => Err(RedisError::from(error).into()),
            _ => Err(StoreError::Failed("the answer is not the script's".into())),
        }
    }
}
