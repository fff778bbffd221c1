//! Serving: starting every part in order, and stopping them on a signal.

mod reload;
mod signals;
mod state;

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::runtime::{Builder, LocalOptions};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::sleep;

use super::Error;
use crate::admin;
use crate::config::{self, Config, Purpose, Sources, Watched};
use crate::engine::Engine;
use crate::keyspace::{Clock, Keyspace};
use crate::limiter::Limiter;
use crate::net::{Address, Bound, Descriptors, TlsSlot, spawn_runtime};
use crate::policy::Identities;
use crate::proxy::{Proxy, Workers};
use crate::telemetry::{Endpoint, Logs, Metrics};
use reload::Reloader;
use signals::{Maintenance, Stop};
use state::Snapshotter;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

pub(super) struct Ports {
    pub proxy: Address,
    pub admin: Option<Address>,
    pub metrics: Option<Address>,
}

pub(super) fn run(sources: Sources, on_ready: impl FnOnce(&Ports)) -> Result<(), Error> {
    Descriptors::of_process().grow_table();
    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default())?;
    // A large accounts file takes a while to load, and logrotate does not wait.
    let maintenance = runtime.block_on(async { Maintenance::listen() })?;
    let hangup = runtime.block_on(async { signal(SignalKind::hangup()) })?;
    let mut watched = Watched::default();
    let config = Arc::new(Config::load(&sources, Purpose::Serve, &mut watched)?);
    let logs = Logs::start(&config.settings.log)
        .map_err(|error| Error::Usage(format!("log.access: cannot open it: {error}")))?;
    let metrics = Metrics::install(&logs).map_err(io::Error::other)?;
    config::warnings(&config.policies).iter().for_each(|warning| tracing::warn!("{warning}"));
    runtime.spawn_local(maintenance.serve(logs.access_file.clone()));
    let result = runtime.block_on(serve(sources, watched, config, metrics, hangup, on_ready));
    runtime.shutdown_background();
    result
}

async fn serve(
    sources: Sources,
    watched: Watched,
    config: Arc<Config>,
    metrics: Metrics,
    hangup: Signal,
    on_ready: impl FnOnce(&Ports),
) -> Result<(), Error> {
    // From here on a signal waits for us, and no longer kills.
    let mut stop = Stop::listen()?;

    let settings = &config.settings;
    let keyspace = Arc::new(Keyspace::new(Clock::system(), settings.max_memory.bytes()));
    let state_file = state::restore(&config.state, &keyspace)?;
    let limiter = start_limiter(&config, keyspace.clone())?;
    let proxy = Proxy::new(Engine::new(config.clone(), limiter.clone()));

    let tls = TlsSlot::new(config.tls.as_ref());
    let admin_tls = TlsSlot::new(config.admin_tls.as_ref());
    let proxy_port = bind("listen", &settings.listen, tls.clone())?;
    let admin_port =
        settings.admin.listen.as_ref().map(|address| bind("admin.listen", address, admin_tls.clone())).transpose()?;
    let metrics_port = settings
        .metrics
        .listen
        .as_ref()
        .map(|address| bind("metrics.listen", address, TlsSlot::default()))
        .transpose()?;
    let address = |port: &Bound| port.address().clone();
    let ports = Ports {
        proxy: address(&proxy_port),
        admin: admin_port.as_ref().map(address),
        metrics: metrics_port.as_ref().map(address),
    };

    let (reloads, reload_requests) = mpsc::channel(16);
    if let Some(port) = admin_port {
        start_admin(port, &proxy, &limiter, reloads)?;
    }
    let workers = Workers::start(&proxy, proxy_port, settings.threads.map_or(1, usize::from))?;
    let endpoint = Arc::new(Endpoint { metrics: metrics.clone(), limiter: limiter.clone(), ready: true.into() });
    if let Some(port) = metrics_port {
        spawn_local(endpoint.clone().serve(port.listen()?));
    }
    let snapshotter = Snapshotter::start(state_file, keyspace.clone())?;
    start_upkeep(limiter.clone(), metrics)?;
    let reloader =
        Reloader { sources, watched, started: settings.clone(), proxy: proxy.clone(), keyspace, tls, admin_tls };
    spawn_local(reloader.run(hangup, reload_requests));
    announce(&ports, &config);
    on_ready(&ports);
    // Or its accounts and its JWKS refresher would outlive every reload.
    drop(config);

    let may_linger = stop.next().await;
    endpoint.ready.store(false, Relaxed);
    proxy.ready.store(false, Relaxed);
    let shutdown = proxy.engine.config().settings.shutdown;
    let delay = shutdown.delay.filter(|_| may_linger).unwrap_or_default();
    tracing::info!(delay = %*delay, "shutting down");
    let drained = async {
        sleep(delay.duration()).await;
        spawn_blocking(move || workers.drain(shutdown.timeout.duration())).await
    };
    tokio::select! {
        _ = drained => {}
        _ = stop.next() => tracing::warn!("a second signal: not waiting for requests in flight"),
    }
    if let Some(shared) = limiter.shared() {
        shared.finish().await;
    }
    snapshotter.finish()
}

fn bind(key: &str, address: &Address, tls: TlsSlot) -> Result<Bound, Error> {
    Bound::new(address, tls).map_err(|error| {
        let flag = key.trim_end_matches(".listen");
        Error::Failed(format!("cannot listen on {address}: {error}; choose another address with --{flag} or `{key}`"))
    })
}

fn start_limiter(config: &Config, keyspace: Arc<Keyspace>) -> Result<Arc<Limiter>, Error> {
    let Some(store) = &config.store else {
        if config.under_kubernetes {
            tracing::info!("limits are per replica: to hold them across all replicas, set [store]");
        }
        return Ok(Limiter::new(keyspace));
    };
    Limiter::sharing(keyspace, store.clone()).map_err(|error| Error::Failed(error.to_string()))
}

fn start_admin(
    port: Bound,
    proxy: &Arc<Proxy>,
    limiter: &Arc<Limiter>,
    reloads: mpsc::Sender<config::ReloadRequest>,
) -> io::Result<()> {
    let config = proxy.engine.config();
    let proxy = proxy.clone();
    let written = &config.settings.admin;
    let settings = admin::Settings {
        password: written.password.as_ref().map(|secret| secret.expose().into()),
        read_only: written.read_only,
        account_of: Some(Arc::new(move |credential| {
            let config = proxy.engine.config();
            config.identities.current().account(credential).map(|account| account.name.into())
        })),
    };
    let reload: admin::Reload = Arc::new(move || {
        let (asker, answer) = oneshot::channel();
        let _ = reloads.blocking_send(asker);
        match answer.blocking_recv().map_err(|_| "weirgate is shutting down")? {
            Ok(pending) if pending.is_empty() => Ok("OK".into()),
            Ok(pending) => Ok(format!("OK, but a restart is needed for the change to {}", pending.join(", "))),
            Err(error) => Err(format!("the earlier settings still serve: {error}")),
        }
    });
    let limiter = limiter.clone();
    spawn_runtime("admin", move || Ok(admin::serve(port.listen()?, settings, limiter, reload))).map(drop)
}

fn start_upkeep(limiter: Arc<Limiter>, metrics: Metrics) -> io::Result<()> {
    let upkeep = move || {
        loop {
            std::thread::sleep(UPKEEP_EVERY);
            limiter.local().upkeep();
            metrics.upkeep();
            mimalloc::collect(true);
        }
    };
    std::thread::Builder::new().name("upkeep".into()).spawn(upkeep).map(drop)
}

fn announce(ports: &Ports, config: &Config) {
    let shown = |port: &Option<Address>| port.as_ref().map_or_else(|| "none".into(), Address::to_string);
    tracing::info!(
        listen = %ports.proxy,
        admin = %shown(&ports.admin),
        metrics = %shown(&ports.metrics),
        upstream = config.dialer.as_ref().map(|dialer| tracing::field::display(dialer.upstream())),
        policies = config.policies.all().len(),
        "weirgate {} is ready",
        env!("CARGO_PKG_VERSION"),
    );
}
