//! Keys that an identity provider publishes at a URL, kept fresh in the background. No request waits for them.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use bytes::Bytes;
use http::{Method, header};
use parking_lot::Mutex;

use super::KeySet;
use super::directory::PublishedKeys;
use super::http_client::{HttpClient, HttpError};
use crate::address::HttpUrl;

const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_DOCUMENT: usize = 1 << 20;
/// However many tokens name an unknown key, the provider is asked no more often than this.
const SHORTEST_GAP: Duration = Duration::from_secs(5);

struct Latest {
    keys: ArcSwap<KeySet>,
    version: AtomicU64,
    /// Held while the keys change.
    published: Mutex<PublishedKeys>,
}

impl Latest {
    fn update(&self, published: &mut PublishedKeys, document: &str) -> Result<(), String> {
        let keys = KeySet::from_published_jwks(document)?;
        if document != published.document {
            if keys.is_empty() {
                tracing::warn!(url = %published.url, "the JWKS holds no public key for signatures, so no token verifies");
            }
            self.keys.store(Arc::new(keys));
            self.version.fetch_add(1, Ordering::Release);
            published.document = document.into();
        }
        Ok(())
    }
}

/// Dropping it ends the thread that refreshes it.
pub struct RemoteKeys {
    latest: Arc<Latest>,
    nudge: SyncSender<()>,
}

impl RemoteKeys {
    /// Waits for the first attempt. If that fails, no token verifies until a later one succeeds.
    pub fn follow(url: &HttpUrl, ca_file: Option<&Path>, every: Duration) -> Result<Self, String> {
        let published = PublishedKeys { url: url.to_string(), document: String::new() }.into();
        let latest = Arc::new(Latest { keys: ArcSwap::default(), version: AtomicU64::new(0), published });
        let client = HttpClient::new(url, ca_file)?;
        let refresher = Refresher { client, every, latest: latest.clone() };
        let (nudge, nudges) = mpsc::sync_channel(1);
        let (tried, first_attempt) = mpsc::sync_channel(1);
        let thread = std::thread::Builder::new().name("jwks".into());
        thread.spawn(move || refresher.run(&nudges, &tried)).map_err(|error| error.to_string())?;
        first_attempt.recv().map_err(|_| "cannot start fetching it")?;
        Ok(Self { latest, nudge })
    }

    /// Rises after each change of the keys.
    pub(super) fn version(&self) -> u64 {
        self.latest.version.load(Ordering::Acquire)
    }

    pub(super) fn keys(&self) -> Arc<KeySet> {
        self.latest.keys.load_full()
    }

    pub(super) fn published(&self) -> PublishedKeys {
        self.latest.published.lock().clone()
    }

    pub(super) fn inherit(&self, keys: &PublishedKeys) {
        let mut own = self.latest.published.lock();
        if own.document.is_empty() && own.url == keys.url && self.latest.update(&mut own, &keys.document).is_ok() {
            tracing::info!(url = %own.url, "using the JWKS that the old process fetched");
        }
    }

    pub(super) fn refresh_soon(&self) {
        let _ = self.nudge.try_send(());
    }
}

struct Refresher {
    client: HttpClient,
    every: Duration,
    latest: Arc<Latest>,
}

impl Refresher {
    fn run(self, nudges: &Receiver<()>, tried: &SyncSender<()>) {
        loop {
            // Dropped after each fetch, which closes the connection.
            let Ok(runtime) = tokio::runtime::Builder::new_current_thread().enable_all().build() else { return };
            let outcome = runtime.block_on(async { tokio::time::timeout(FETCH_TIMEOUT, self.refresh()).await? });
            runtime.shutdown_background();
            let label = if outcome.is_ok() { "ok" } else { "failed" };
            metrics::counter!("weirgate_jwks_fetches_total", "outcome" => label).increment(1);
            if let Err(error) = &outcome {
                let has_none = self.latest.published.lock().document.is_empty();
                let effect = if has_none { "no token verifies yet" } else { "the last keys stand" };
                tracing::warn!(url = %self.client.url, %error, "cannot fetch the JWKS; {effect}");
            }
            let _ = tried.try_send(());
            let fetched = Instant::now();
            let soonest = self.every.min(SHORTEST_GAP);
            let mut gap = if outcome.is_ok() { self.every } else { soonest };
            while let Some(wait) = gap.checked_sub(fetched.elapsed()) {
                match nudges.recv_timeout(wait) {
                    Ok(()) => gap = soonest,
                    Err(RecvTimeoutError::Timeout) => break,
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        }
    }

    async fn refresh(&self) -> Result<(), HttpError> {
        let request =
            self.client.request(Method::GET).header(header::ACCEPT, "application/jwk-set+json, application/json");
        let response = self.client.connect().await?.exchange(request.body(Bytes::new())?, LARGEST_DOCUMENT).await?;
        if !response.status().is_success() {
            return Err(format!("the server answered {}", response.status()).into());
        }
        Ok(self.latest.update(&mut self.latest.published.lock(), std::str::from_utf8(response.body())?)?)
    }
}
