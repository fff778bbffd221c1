//! Connections to the nodes of a Cluster, and following their redirects.

use std::sync::Arc;
use std::time::Duration;

use ahash::AHashMap;
use futures_util::future::{select_ok, try_join_all};
use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{Cmd, Value};
use tokio::sync::OnceCell;

use super::cluster::{Address, Cluster, State};
use super::dial::{Dialer, Result};
use crate::limiter::StoreError;

/// A slot that is being moved turns calls away for some milliseconds.
const RETRY_PAUSE: Duration = Duration::from_millis(4);
const MOST_TRIES: usize = 64;

pub(super) struct Nodes {
    pub cluster: Arc<Cluster>,
    dialer: Arc<Dialer>,
    open: Mutex<AHashMap<Address, Arc<OnceCell<MultiplexedConnection>>>>,
}

impl Nodes {
    /// Connects to the primaries that are up. Any other node is connected to when it is first asked.
    pub async fn connect(cluster: Arc<Cluster>, dialer: Arc<Dialer>) -> Result<Self> {
        let nodes = Self { cluster, dialer, open: Mutex::default() };
        try_join_all(nodes.addresses_at_least(State::Up).iter().map(|address| nodes.connection(address))).await?;
        Ok(nodes)
    }

    pub fn addresses_at_least(&self, state: State) -> Vec<Address> {
        let primaries = self.cluster.primaries().into_iter();
        primaries.filter(|primary| primary.is_at_least(state)).map(|primary| primary.address.clone()).collect()
    }

    /// Reads the slots from whichever of these nodes answers first, and says whether they have changed.
    pub async fn read_slots(&self, addresses: &[Address]) -> Result<bool> {
        if addresses.is_empty() {
            return Err(StoreError::Unavailable);
        }
        let command = redis::cmd("CLUSTER").arg("SLOTS").take();
        let ask = async |address @ (host, _): &Address| {
            self.cluster.set_slots(self.ask(address, &command).await?.extract_error()?, host)
        };
        Ok(select_ok(addresses.iter().map(|address| Box::pin(ask(address)))).await?.0)
    }

    pub fn disconnect(&self, address: &Address) {
        self.open.lock().remove(address);
    }

    /// An error that the node answers is a value.
    pub async fn ask(&self, address: &Address, command: &Cmd) -> Result<Value> {
        let answer = self.connection(address).await?.send_packed_command(command).await;
        Ok(answer.inspect_err(|_| self.disconnect(address))?)
    }

    /// As [`Self::ask`], but goes where the command's slot has moved to.
    pub async fn send(&self, address: &Address, command: &Cmd) -> Result<Value> {
        let mut answer = self.ask(address, command).await?;
        for tries in 0..MOST_TRIES {
            let Value::ServerError(error) = &answer else { break };
            answer = match (error.code(), error.details().and_then(|details| redirected_to(details, address))) {
                ("MOVED", Some(owner)) => {
                    self.cluster.note_redirect();
                    // Just after a move, two nodes may each name the other.
                    if tries > 1 {
                        tokio::time::sleep(RETRY_PAUSE).await;
                    }
                    self.ask(&owner, command).await?
                }
                ("ASK", Some(importer)) => self.ask_importer(&importer, command).await?,
                ("TRYAGAIN", _) => {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    self.ask(address, command).await?
                }
                _ => break,
            };
        }
        Ok(answer)
    }

    async fn ask_importer(&self, address: &Address, command: &Cmd) -> Result<Value> {
        let mut both = redis::pipe();
        both.cmd("ASKING").add_command(command.clone());
        let answers = self.connection(address).await?.send_packed_commands(&both, 0, 2).await;
        Ok(answers.inspect_err(|_| self.disconnect(address))?.pop().unwrap_or_default())
    }

    async fn connection(&self, address: &Address) -> Result<MultiplexedConnection> {
        let known = self.open.lock().get(address).cloned();
        let cell = known.unwrap_or_else(|| self.open.lock().entry(address.clone()).or_default().clone());
        cell.get_or_try_init(|| self.dialer.connect(address)).await.cloned()
    }
}

/// `3999 10.0.0.5:6379`, where no host means that of the node that was asked.
fn redirected_to(details: &str, (asked_host, _): &Address) -> Option<Address> {
    let (host, port) = details.split_once(' ')?.1.rsplit_once(':')?;
    Some((if host.is_empty() { asked_host.clone() } else { host.into() }, port.parse().ok()?))
}
