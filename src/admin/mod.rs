//! The admin port: the keyspace, served in the Redis protocol.
//!
//! Every connection runs on one thread, so commands are atomic towards each other as they are in Redis, and locks
//! are needed only against the limiter. A command goes from `connection` through `dispatch` and the `table` to its
//! function in `commands`, which reaches keys through `db`.

mod args;
mod blocking;
pub mod client;
mod commands;
mod connection;
mod db;
mod dispatch;
mod error;
mod glob;
mod limits;
mod resp;
mod rl;
mod script;
mod session;
pub mod shown;
mod table;
mod transaction;
mod unread;
mod wire;
mod words;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::keyspace::Keyspace;
use crate::limiter::Limiter;
use crate::net::{Incoming, Listener};
use connection::Connection;
use error::Result;
pub use rl::Reload;
use session::{Client, Session};
pub use table::command_list;
use table::{Command, Flags};

/// The version of Redis whose replies the port gives. Clients choose their commands by it.
const REDIS_VERSION: &str = "8.8.0";

/// The account that a credential belongs to, by the accounts file in force.
pub type AccountOf = Arc<dyn Fn(&[u8]) -> Option<String> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Settings {
    pub account_of: Option<AccountOf>,
    pub password: Option<String>,
    pub read_only: bool,
}

/// What all connections share.
struct Server {
    settings: Settings,
    keyspace: Arc<Keyspace>,
    limiter: Arc<Limiter>,
    reload: Reload,
    clients: RefCell<BTreeMap<usize, Rc<Client>>>,
    blocked: blocking::Blocked,
    scripts: script::Scripts,
    unread: Rc<unread::UnreadReplies>,
    /// The most entries, and the longest member, of a set that `OBJECT ENCODING` calls a listpack.
    listpack_limits: Cell<[usize; 2]>,
    started: Instant,
    last_client_id: Cell<usize>,
    connections_received: Cell<u64>,
    commands_processed: Cell<u64>,
}

impl Server {
    fn needs_password(&self) -> bool {
        self.settings.password.is_some()
    }

    /// Compares digests, so that the time taken tells nothing of the password, not even its length.
    fn accepts(&self, attempt: &[u8]) -> bool {
        let matches = |password: &String| Sha256::digest(password)[..].ct_eq(&Sha256::digest(attempt)[..]).into();
        self.settings.password.as_ref().is_none_or(matches)
    }

    fn check_writable(&self, command: &Command) -> Result {
        if self.settings.read_only && command.flags.has(Flags::WRITE) {
            return Err("READONLY You can't write against a read only admin port (admin.read_only).".into());
        }
        Ok(())
    }

    fn serve_blocked(&self) {
        self.blocked.serve(self.limiter.local());
    }
}

/// Serves for ever. Run it in a `LocalSet`, on a thread that does nothing else: a command may keep it for seconds.
pub async fn serve(listener: Listener, settings: Settings, limiter: Arc<Limiter>, reload: Reload) {
    let server = Rc::new(Server {
        settings,
        keyspace: limiter.local().keyspace().clone(),
        limiter,
        reload,
        clients: RefCell::default(),
        blocked: blocking::Blocked::default(),
        scripts: script::Scripts::default(),
        unread: unread::UnreadReplies::new(),
        listpack_limits: Cell::new([128, 64]),
        started: Instant::now(),
        last_client_id: Cell::new(0),
        connections_received: Cell::new(0),
        commands_processed: Cell::new(0),
    });
    spawn_local(serve_limiters_writes(server.clone()));
    loop {
        spawn_local(welcome(server.clone(), listener.accept().await));
    }
}

async fn welcome(server: Rc<Server>, incoming: Incoming) {
    let is_full = server.clients.borrow().len() >= limits::max_connections();
    let share = server.unread.share_for(incoming.peer.ip());
    let session = Session::new(server, incoming.peer.to_string());
    let Ok(Ok(stream)) = timeout(limits::TIME_TO_AUTHENTICATE, incoming.handshake()).await else { return };
    let connection = Connection::new(session, stream, share);
    if is_full { connection.refuse("ERR max number of clients reached".into()).await } else { connection.serve().await }
}

/// A command serves the blocked clients that it wakes. This serves those that the limiter wakes.
async fn serve_limiters_writes(server: Rc<Server>) {
    loop {
        server.blocked.changed().await;
        server.serve_blocked();
    }
}
