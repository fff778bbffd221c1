//! Serving: starting every part in order, whether afresh or in the place of another process.

mod lifecycle;
mod ports;
mod reload;
mod signals;
mod state;
mod systemd;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, Handle, LocalOptions};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::spawn_local;

use super::Error;
use crate::admin;
use crate::config::{self, Config, Purpose, Sources, Watched};
use crate::engine::Engine;
use crate::keyspace::{Clock, Keyspace};
use crate::limiter::Limiter;
use crate::net::{Address, BoundPort, Descriptors, Stage, TlsSlot, spawn_runtime};
use crate::policy::Identities;
use crate::proxy::{Proxy, Workers};
use crate::telemetry::{Endpoint, Logs, Metrics};
use crate::upgrade::{Inherited, PortOrigin, Predecessors, Service, Takeover};
use lifecycle::Running;
use ports::Listeners;
pub(super) use ports::Ports;
use reload::Reloader;
use signals::{Maintenance, Stop};
use state::Snapshotter;

const UPKEEP_EVERY: Duration = Duration::from_secs(1);

/// What is taken first of all, before the settings are read.
struct Early {
    hangup: Signal,
    upgrade: Signal,
    from_systemd: Vec<OwnedFd>,
}

pub(super) fn run(sources: Sources, on_ready: impl FnOnce(&Ports)) -> Result<(), Error> {
    Descriptors::of_process().grow_table();
    let from_systemd = systemd::take_listeners()?;
    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default())?;
    // A large accounts file takes a while to load, and logrotate does not wait.
    let maintenance = runtime.block_on(async { Maintenance::listen() })?;
    let hangup = runtime.block_on(async { signal(SignalKind::hangup()) })?;
    let upgrade = runtime.block_on(async { signal(SignalKind::user_defined2()) })?;
    let early = Early { hangup, upgrade, from_systemd };
    let mut watched = Watched::default();
    let config = Arc::new(Config::load(&sources, Purpose::Serve, &mut watched)?);
    let logs = Logs::start(&config.settings.log)
        .map_err(|error| Error::Usage(format!("log.access: cannot open it: {error}")))?;
    let metrics = Metrics::install(&logs).map_err(io::Error::other)?;
    config::warnings(&config).iter().for_each(|warning| tracing::warn!("{warning}"));
    runtime.spawn_local(maintenance.serve(logs.access_file.clone()));
    let result = runtime.block_on(serve(sources, watched, config, metrics, early, on_ready));
    runtime.shutdown_background();
    result
}

async fn serve(
    sources: Sources,
    watched: Watched,
    config: Arc<Config>,
    metrics: Metrics,
    Early { hangup, upgrade, from_systemd }: Early,
    on_ready: impl FnOnce(&Ports),
) -> Result<(), Error> {
    // From here on a signal waits for us, and no longer kills.
    let stop = Stop::listen()?;

    let settings = &config.settings;
    let (mut takeover, inherited) = Takeover::begin(&config.identities)?.unzip();
    let Inherited { ports: sockets, state_lock, clock } = inherited.unwrap_or_else(|| Inherited {
        ports: from_systemd.into_iter().map(|socket| (PortOrigin::Systemd, socket)).collect(),
        state_lock: None,
        clock: Clock::system(),
    });
    let keyspace = Arc::new(Keyspace::new(clock, settings.max_memory.bytes()));
    let state_file = match &mut takeover {
        Some(takeover) => {
            takeover.receive_keys(&keyspace)?;
            state::take_over(&config.state, state_lock)?
        }
        None => state::restore(&config.state, &keyspace, &config.identities)?,
    };
    let limiter = start_limiter(&config, keyspace.clone())?;
    let proxy = Proxy::new(Engine::new(config.clone(), limiter.clone()));

    let tls = TlsSlot::new(config.tls.as_ref());
    let admin_tls = TlsSlot::new(config.admin_tls.as_ref());
    let listeners = Listeners::open(settings, sockets, tls.clone(), admin_tls.clone())?;
    let ports = listeners.addresses();
    let migration = Arc::<admin::Migration>::default();
    let predecessors = Predecessors::new(limiter.clone(), ports.admin.as_ref().map(|_| migration.clone()));
    let probation = takeover.map(|takeover| takeover.finish(&limiter, &predecessors)).transpose()?;

    let (stage, stages) = watch::channel(Stage::Serving);
    let threads = settings.threads.map_or(1, usize::from);
    let workers = listeners.proxy.map(|port| Workers::start(&proxy, port, threads, &stages));
    let workers = workers.transpose()?.unwrap_or_default();
    let (reloads, reload_requests) = mpsc::channel(16);
    let admin = listeners.admin.map(|port| start_admin(port, &proxy, &limiter, reloads, migration, stages.clone()));
    let service = Service { limiter: limiter.clone(), stage, admin: admin.transpose()? };
    let endpoint = Arc::new(Endpoint { metrics: metrics.clone(), limiter: limiter.clone(), ready: true.into() });
    if let Some(port) = listeners.metrics {
        spawn_local(Stage::accept_until(stages, is_replaced, endpoint.clone().serve(port.listen()?)));
    }
    let snapshotter = Snapshotter::start(state_file, keyspace.clone(), proxy.clone())?;
    start_upkeep(limiter, metrics)?;
    let reloader =
        Reloader { sources, watched, started: settings.clone(), proxy: proxy.clone(), keyspace, tls, admin_tls };
    let reloader = spawn_local(reloader.run(hangup, reload_requests));
    announce(&ports, &config);
    on_ready(&ports);
    // After an upgrade it is the old process that tells systemd, which believes only the main one.
    if probation.is_none() {
        systemd::notify("READY=1");
    }
    // Or its accounts and its JWKS refresher would outlive every reload.
    drop(config);

    let Listeners { handles, own_file: socket_file, .. } = listeners;
    Running {
        service,
        ports: handles.into(),
        proxy,
        workers,
        endpoint,
        snapshotter,
        predecessors,
        reloader,
        socket_file,
    }
    .run(stop, upgrade, probation)
    .await
}

/// The admin and metrics ports stay open through a shutdown, unless they are another process's by then.
fn is_replaced(stage: Stage) -> bool {
    stage == Stage::Replaced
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
    port: BoundPort,
    proxy: &Arc<Proxy>,
    limiter: &Arc<Limiter>,
    reloads: mpsc::Sender<config::ReloadRequest>,
    migration: Arc<admin::Migration>,
    stages: watch::Receiver<Stage>,
) -> io::Result<(Arc<admin::Migration>, Handle)> {
    let config = proxy.engine.config();
    let proxy = proxy.clone();
    let written = &config.settings.admin;
    let settings = admin::Settings {
        password: written.password.as_ref().map(|secret| secret.expose().into()),
        worker_password: written.worker_password.as_ref().map(|secret| secret.expose().into()),
        read_only: written.read_only,
        stages: Some(stages.clone()),
        migration: migration.clone(),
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
    let (report, runtime) = std::sync::mpsc::channel();
    spawn_runtime("admin", move || {
        _ = report.send(Handle::current());
        spawn_local(Stage::accept_until(stages, is_replaced, admin::serve(port.listen()?, settings, limiter, reload)));
        Ok(std::future::pending())
    })?;
    Ok((migration, runtime.recv().map_err(io::Error::other)?))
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
        listen = %shown(&ports.proxy),
        admin = %shown(&ports.admin),
        metrics = %shown(&ports.metrics),
        upstream = config.dialer.as_ref().map(|dialer| tracing::field::display(dialer.upstream())),
        policies = config.policies.all().len(),
        process_id = std::process::id(),
        "weirgate {} is ready",
        env!("CARGO_PKG_VERSION"),
    );
}
