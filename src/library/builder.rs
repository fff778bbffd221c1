//! Making a [`RateLimiter`] from settings.

use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, thread};

use super::RateLimiter;
use crate::config::{Config, Purpose, Sources, Watched};
use crate::engine::Snapshot;
use crate::keyspace::{Clock, Keyspace};
use crate::limiter::Limiter;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// Why a [`RateLimiter`] could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The text names the setting and what is wrong with it.
    #[error("{0}")]
    Settings(String),
    /// No client can be made for the `[store]`. A store that is only down is not an error.
    #[error("{0}")]
    Store(String),
    #[error("cannot start a thread")]
    Thread(#[source] io::Error),
}

impl RateLimiter {
    /// Starts with no settings. The environment is never read.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// One policy named `default`, keyed by address, with limits such as `"100/min"` or `"10/s, 1000/h"`.
    pub fn with_limit(limit: &str) -> Result<Self, Error> {
        Self::builder().limit("default", limit).build()
    }

    /// The policies of a settings file, which needs no `upstream`.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder().file(path).build()
    }
}

/// The settings of a [`RateLimiter`]. Single settings override those of the file.
#[derive(Clone, Default)]
#[must_use]
pub struct Builder(Sources);

impl Builder {
    /// Reads a settings file, which needs no `upstream`.
    pub fn file(mut self, path: impl AsRef<Path>) -> Self {
        self.0.file = Some(path.as_ref().into());
        self
    }

    /// Gives a policy limits such as `"100/min"` or `"10/s, 1000/h"`.
    pub fn limit(self, policy: &str, limit: &str) -> Self {
        self.set(&format!("policy.{policy}.limit"), limit)
    }

    /// Gives one setting by its dotted name, such as `policy.api.key` or `store.url`.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.0.flags.push((name.into(), value.into()));
        self
    }

    /// It blocks while it reads files, and for the first answer of a `[store]` or a `jwks_url`.
    pub fn build(self) -> Result<RateLimiter, Error> {
        let mut watched = Watched::default();
        let config = Config::load(&self.0, Purpose::Inspect, &mut watched).map_err(|mut error| {
            // The other origin is "the command line", which a library does not have.
            error.origin.take_if(|origin| self.0.file.as_deref() != Some(Path::new(origin)));
            Error::Settings(error.to_string())
        })?;
        let keyspace = Arc::new(Keyspace::new(Clock::system(), config.settings.max_memory.bytes()));
        let limiter = match &config.store {
            #[cfg(feature = "store")]
            Some(store) => {
                Limiter::sharing(keyspace, store.clone()).map_err(|error| Error::Store(error.to_string()))?
            }
            #[cfg(not(feature = "store"))]
            Some(_) => return Err(Error::Store("[store] needs the crate's `store` feature".into())),
            None => Limiter::new(keyspace),
        };
        let weak = Arc::downgrade(&limiter);
        thread::Builder::new()
            .name("weirgate-upkeep".into())
            .spawn(move || upkeep(&weak, &self.0, watched))
            .map_err(Error::Thread)?;
        Ok(RateLimiter { engine: Arc::new(Snapshot::new(config.into(), limiter)) })
    }
}

/// Ends once the last user of the limiter is gone.
fn upkeep(limiter: &Weak<Limiter>, sources: &Sources, mut watched: Watched) {
    while let Some(limiter) = limiter.upgrade() {
        limiter.local().upkeep();
        if limiter.shared().is_some() && watched.has_settled_change() {
            watched = Watched::default();
            match Config::load(sources, Purpose::Inspect, &mut watched) {
                #[cfg(feature = "store")]
                Ok(Config { store: Some(store), .. }) => {
                    limiter.shared().iter().for_each(|shared| shared.renew_credentials(&store))
                }
                Ok(_) => {}
                Err(error) => tracing::error!("cannot read the store's credentials again: {error}"),
            }
        }
        drop(limiter);
        thread::sleep(UPKEEP_EVERY);
    }
}
