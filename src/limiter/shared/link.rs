//! Calls on a connection to a single server or to a Cluster.

use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, join_all};
use redis::aio::MultiplexedConnection;
use redis::cluster_routing::Slot;
use redis::{Cmd, RedisError, Value};
use tokio::time::{Instant, timeout, timeout_at};

use super::call::{self, Preamble, Scope};
use super::cluster::{Address, Cluster, Primary, State};
pub(super) use super::dial::Result;
use super::names::Names;
use super::nodes::Nodes;
use super::op::Op;
pub(super) use crate::limiter::StoreError;

/// For connecting, and for whatever no request waits on.
pub(super) const BACKGROUND_TIMEOUT: Duration = Duration::from_secs(2);
/// After a stall of this process, the timer fires before an answer that has arrived is read.
const GRACE_AFTER_TIMEOUT: Duration = Duration::from_millis(5);
/// It keeps everyone else's waiting for about a millisecond.
const MOST_WORK_PER_CALL: usize = 1024;

pub(super) async fn within<T>(time: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(time, work).await.unwrap_or(Err(StoreError::Timeout))
}

pub(super) fn read<T: redis::FromRedisValue>(answer: Value) -> Result<T> {
    match answer {
        Value::Nil => Err(StoreError::WrongType),
        answer => Ok(redis::from_redis_value(answer).map_err(RedisError::from)?),
    }
}

/// What the calls of one batch have in common.
pub(super) struct Batch<'a> {
    pub names: &'a Names,
    pub preamble: Preamble,
    pub deadline: Instant,
    /// A primary of a Cluster in a lower state is not asked.
    pub least_state: State,
}

#[derive(Clone)]
pub(super) enum Connection {
    Server(MultiplexedConnection),
    Cluster(Arc<Nodes>),
}

impl Connection {
    pub fn cluster(&self) -> Option<&Cluster> {
        match self {
            Self::Server(_) => None,
            Self::Cluster(nodes) => Some(&nodes.cluster),
        }
    }

    /// The primary of a Cluster that holds the log, or an error if it is in a lower state. `None` on a single server.
    fn primary(&self, names: &Names, log: &[u8], least: State) -> Result<Option<Arc<Primary>>> {
        let find = |cluster: &Cluster| cluster.primary_of(Slot::for_key(names.of_log(log)));
        let usable = |cluster| find(cluster).filter(|it| it.is_at_least(least)).ok_or(StoreError::Unavailable);
        self.cluster().map(usable).transpose()
    }

    /// Whether the log can be worked on. Requests need [`State::Up`].
    pub fn reaches(&self, names: &Names, log: &[u8], least: State) -> bool {
        self.primary(names, log, least).is_ok()
    }

    /// An error that the server answers is a value.
    pub async fn send_to(&self, primary: Option<&Address>, command: &Cmd) -> Result<Value> {
        match self {
            Self::Server(server) => Ok(server.clone().send_packed_command(command).await?),
            // Without its type, which is so deep that callers would have to raise their recursion limit.
            Self::Cluster(nodes) => nodes.send(primary.ok_or(StoreError::Unavailable)?, command).boxed().await,
        }
    }

    /// Sends a command on one of a log's keys.
    pub async fn send(&self, names: &Names, log: &[u8], command: &Cmd) -> Result<Value> {
        let primary = self.primary(names, log, State::Up)?;
        self.send_to(primary.as_ref().map(|primary| &primary.address), command).await
    }

    /// In order of address. A single server is one `None`.
    pub fn primaries(&self, least: State) -> Vec<Option<Arc<Primary>>> {
        let Some(cluster) = self.cluster() else { return vec![None] };
        cluster.primaries().into_iter().filter(|primary| primary.is_at_least(least)).map(Some).collect()
    }

    /// Sends a command that has no key. If it fails, so has the primary.
    pub async fn ask(&self, primary: Option<&Primary>, command: &Cmd) -> Result<Value> {
        let answer = within(BACKGROUND_TIMEOUT, self.send_to(primary.map(|it| &it.address), command)).await;
        answer.inspect_err(|error| primary.iter().for_each(|primary| primary.open_breaker(error)))
    }

    /// Runs the operations in as few calls as the store allows, all sent at once. Those on one log keep their order.
    /// [`StoreError::Unavailable`] is the answer of one that was not sent.
    pub async fn run(&self, batch: &Batch<'_>, ops: &[&Op]) -> Vec<Result<Value>> {
        let slot_of = |op: &Op| batch.names.slot(op.first_log());
        let could_share = ops.len() > 1 && batch.names.is_spread() && ops.iter().all(|op| op.logs.len() == 1);
        let Some(cluster) = self.cluster().filter(|cluster| could_share && cluster.takes_calls_across_slots()) else {
            return self.run_grouped(batch, ops, Scope::Slot, slot_of).await;
        };
        let mut answers = self.run_grouped(batch, ops, Scope::Primary, |op| cluster.place_of(slot_of(op)?)).await;
        let is_elsewhere = |answer: &Result<Value>| answer.as_ref().is_ok_and(call::is_elsewhere);
        // A failure may mean that the store has no such calls.
        if answers.iter().any(|answer| is_elsewhere(answer) || matches!(answer, Err(StoreError::Failed(_)))) {
            cluster.pause_calls_across_slots();
            let unsent: Vec<_> =
                ops.iter().zip(&answers).filter(|(_, it)| is_elsewhere(it)).map(|(op, _)| *op).collect();
            let again = Box::pin(self.run_grouped(batch, &unsent, Scope::Slot, slot_of)).await;
            answers.iter_mut().filter(|answer| is_elsewhere(answer)).zip(again).for_each(|(old, new)| *old = new);
        }
        answers
    }

    /// Operations of one group may share a call.
    async fn run_grouped<Group: Eq + Hash>(
        &self,
        batch: &Batch<'_>,
        ops: &[&Op],
        scope: Scope,
        group_of: impl Fn(&Op) -> Group,
    ) -> Vec<Result<Value>> {
        let groups: Vec<_> = ops.iter().map(|op| group_of(op)).collect();
        let is_one_group = groups.windows(2).all(|pair| pair[0] == pair[1]);
        if is_one_group && ops.iter().map(|op| op.work()).sum::<usize>() <= MOST_WORK_PER_CALL {
            return self.call(batch, ops, scope).await;
        }
        let mut calls = Vec::<(Vec<usize>, Vec<&Op>)>::new();
        let mut filling = ahash::AHashMap::new();
        for (place, (op, group)) in ops.iter().zip(groups).enumerate() {
            let (call, work) = filling.entry(group).or_insert((0, MOST_WORK_PER_CALL));
            if *work + op.work() > MOST_WORK_PER_CALL {
                (*call, *work) = (calls.len(), 0);
                calls.push(Default::default());
            }
            *work += op.work();
            calls[*call].0.push(place);
            calls[*call].1.push(op);
        }
        let answered = join_all(calls.iter().map(|(_, ops)| self.call(batch, ops, scope))).await;
        let mut answers = vec![Err(StoreError::Unavailable); ops.len()];
        for (place, answer) in calls.iter().flat_map(|(places, _)| places).zip(answered.into_iter().flatten()) {
            answers[*place] = answer;
        }
        answers
    }

    async fn call(&self, batch: &Batch<'_>, ops: &[&Op], scope: Scope) -> Vec<Result<Value>> {
        let Some(first) = ops.first() else { return Vec::new() };
        let primary = match self.primary(batch.names, first.first_log(), batch.least_state) {
            Ok(primary) => primary,
            Err(error) => return vec![Err(error); ops.len()],
        };
        let mut call = std::pin::pin!(self.call_script(primary.as_ref().map(|it| &it.address), batch, ops, scope));
        let answers = match timeout_at(batch.deadline, &mut call).await {
            Ok(answers) => answers,
            Err(_) => within(GRACE_AFTER_TIMEOUT, call).await,
        };
        match answers {
            Ok(answers) => answers.into_iter().map(Ok).collect(),
            Err(error) => {
                primary.iter().for_each(|primary| primary.open_breaker(&error));
                vec![Err(error); ops.len()]
            }
        }
    }

    async fn call_script(
        &self,
        primary: Option<&Address>,
        batch: &Batch<'_>,
        ops: &[&Op],
        scope: Scope,
    ) -> Result<Vec<Value>> {
        let command = |with_source| call::command(batch.names, &batch.preamble, ops, scope, with_source);
        let mut answer = self.send_to(primary, &command(false)).await?;
        if matches!(&answer, Value::ServerError(error) if error.code() == "NOSCRIPT") {
            answer = self.send_to(primary, &command(true)).await?;
        }
        match answer {
            Value::Array(answers) if answers.len() == ops.len() => Ok(answers),
            Value::ServerError(error) => Err(RedisError::from(error).into()),
            _ => Err(StoreError::Failed("the answer is not the script's".into())),
        }
    }
}
