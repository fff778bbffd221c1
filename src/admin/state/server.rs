//! What all connections share.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Instant;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::watch;

use super::blocked::Blocked;
use super::clients::Clients;
use super::flags::Flags;
use super::migration::Migration;
use super::role::Role;
use crate::admin::lua::Scripts;
use crate::admin::protocol::Result;
use crate::engine::take::Takes;
use crate::keyspace::Keyspace;
use crate::limiter::Limiter;
use crate::net::Stage;

/// The version of Redis whose replies the port gives. Clients choose their commands by it.
pub const REDIS_VERSION: &str = "8.8.0";

/// The account that a credential belongs to, by the accounts file in force.
pub type AccountOf = Arc<dyn Fn(&[u8]) -> Option<String> + Send + Sync>;

/// Reads the settings again, and says what came of it. It may block.
pub type Reload = Arc<dyn Fn() -> std::result::Result<String, String> + Send + Sync>;

#[derive(Clone, Default)]
pub struct Settings {
    pub account_of: Option<AccountOf>,
    pub password: Option<String>,
    pub worker_password: Option<String>,
    pub read_only: bool,
    /// Tells takes that wait of a shutdown.
    pub stages: Option<watch::Receiver<Stage>>,
    pub migration: Arc<Migration>,
}

pub struct Server {
    pub settings: Settings,
    pub keyspace: Arc<Keyspace>,
    pub limiter: Arc<Limiter>,
    pub takes: Takes,
    pub reload: Reload,
    pub clients: Clients,
    pub blocked: Blocked,
    /// `None` until the first script starts Lua.
    pub scripts: RefCell<Option<Scripts>>,
    /// The most entries, and the longest member, of a set that `OBJECT ENCODING` calls a listpack.
    pub listpack_limits: Cell<[usize; 2]>,
    pub started: Instant,
    pub connections_received: Cell<u64>,
    pub commands_processed: Cell<u64>,
}

impl Server {
    pub fn new(settings: Settings, limiter: Arc<Limiter>, reload: Reload) -> Self {
        Self {
            settings,
            keyspace: limiter.local().keyspace().clone(),
            takes: Takes::new(limiter.clone()),
            limiter,
            reload,
            clients: Clients::default(),
            blocked: Blocked::default(),
            scripts: RefCell::default(),
            listpack_limits: Cell::new([128, 64]),
            started: Instant::now(),
            connections_received: Cell::new(0),
            commands_processed: Cell::new(0),
        }
    }

    pub fn needs_password(&self) -> bool {
        self.settings.password.is_some()
    }

    /// Compares digests, so that the time taken tells nothing of the password, not even its length.
    pub fn role_of(&self, attempt: &[u8]) -> Option<Role> {
        let matches = |password: &String| Sha256::digest(password)[..].ct_eq(&Sha256::digest(attempt)[..]).into();
        let is_operator = self.settings.password.as_ref().is_none_or(matches);
        let is_worker = self.settings.worker_password.as_ref().is_some_and(matches);
        is_operator.then_some(Role::Operator).or(is_worker.then_some(Role::Worker))
    }

    pub async fn shutdown_begun(&self) {
        if let Some(mut stages) = self.settings.stages.clone()
            && stages.wait_for(|stage| matches!(stage, Stage::ShuttingDown { .. })).await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    pub fn check_writable(&self, flags: Flags) -> Result {
        if self.settings.read_only && flags.has(Flags::WRITE) {
            return Err("READONLY You can't write against a read only admin port (admin.read_only).".into());
        }
        Ok(())
    }

    pub fn with_scripts<R>(&self, work: impl FnOnce(&mut Scripts) -> Result<R>) -> Result<R> {
        match &mut *self.scripts.borrow_mut() {
            Some(scripts) => work(scripts),
            none => work(none.insert(Scripts::new()?)),
        }
    }
}
