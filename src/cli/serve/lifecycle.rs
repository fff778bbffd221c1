//! What a serving process does next: it shuts down, or it is replaced by a new one.

use std::cell::Cell;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::signal::unix::Signal;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};

use super::signals::Stop;
use super::state::Snapshotter;
use super::systemd;
use crate::cli::Error;
use crate::keyspace::{Keyspace, LogName, Shards};
use crate::net::Stage;
use crate::proxy::{Proxy, Workers};
use crate::telemetry::Endpoint;
use crate::upgrade::{Handover, Link, PortOrigin, Predecessors, Probation, Service};

/// How long a new process must have served before the old one stops standing by.
const PROBATION: Duration = Duration::from_secs(1);
const CHECK_EVERY: Duration = Duration::from_millis(10);

pub(super) struct Running {
    pub service: Service,
    /// Handles for a next process. While they last, the ports are open even if nobody accepts.
    pub ports: Arc<[(PortOrigin, OwnedFd)]>,
    pub proxy: Arc<Proxy>,
    pub workers: Workers,
    pub endpoint: Arc<Endpoint>,
    pub snapshotter: Snapshotter,
    pub predecessors: Arc<Predecessors>,
    pub reloader: JoinHandle<()>,
    /// The proxy's Unix socket.
    pub socket_file: Option<PathBuf>,
}

/// A signal to stop that came during an upgrade.
type Stopped = Option<bool>;

impl Running {
    pub async fn run(self, mut stop: Stop, mut upgrade: Signal, probation: Option<Probation>) -> Result<(), Error> {
        let confirm = self.confirm_later(probation);
        loop {
            let stopped = tokio::select! {
                biased;
                may_linger = stop.next() => Some(may_linger),
                _ = upgrade.recv() => None,
            };
            // Or the old process could take this one's exit for a failure.
            confirm();
            let (successor, stopped) = match stopped {
                Some(_) => (None, stopped),
                None => self.upgrade(&mut stop).await,
            };
            match (successor, stopped) {
                (Some(successor), _) => return self.finish_requests(successor, stop, stopped).await,
                (None, Some(may_linger)) => return self.shut_down(stop, may_linger).await,
                (None, None) => {}
            }
        }
    }

    /// Returns a function that confirms at once.
    fn confirm_later(&self, probation: Option<Probation>) -> impl Fn() + use<> {
        let is_on_probation = probation.is_some();
        let probation = Rc::new(Cell::new(probation));
        let confirm = move || probation.take().into_iter().for_each(Probation::confirm);
        if is_on_probation {
            let state = self.snapshotter.state.clone();
            let confirm = confirm.clone();
            spawn_local(async move {
                sleep(PROBATION).await;
                _ = spawn_blocking(move || state.save()).await;
                confirm();
            });
        }
        confirm
    }

    /// Gives the link to the new process, unless the upgrade failed.
    async fn upgrade(&self, stop: &mut Stop) -> (Option<Arc<Link>>, Stopped) {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        systemd::notify(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
        let mut stopped = None;
        let successor = self.hand_over(stop, &mut stopped).await.inspect_err(|error| {
            metrics::counter!("weirgate_upgrade_failures_total").increment(1);
            tracing::error!("cannot upgrade, so this process serves on: {error}");
            systemd::notify(&format!("READY=1\nSTATUS=The last upgrade failed: {error}"));
        });
        (successor.ok(), stopped)
    }

    async fn hand_over(&self, stop: &mut Stop, stopped: &mut Stopped) -> io::Result<Arc<Link>> {
        let handover = Handover::start(self.proxy.engine.config().identities.clone())?;
        let process_id = handover.process_id();
        tracing::info!(process_id, "upgrading: started a new process");
        let cancel = handover.canceller();
        let service = self.service.clone();
        let ports = self.ports.clone();
        let state = self.snapshotter.state.clone();
        let mut running = spawn_blocking(move || state.give_away(|lock| handover.run(&service, &ports, lock)));
        let successor = loop {
            tokio::select! {
                ended = &mut running => break ended??,
                may_linger = stop.next() => *stopped = Some(may_linger),
            }
            if *self.service.stage.borrow() == Stage::Serving {
                cancel();
            }
        };
        systemd::notify(&format!("MAINPID={process_id}\nREADY=1\nSTATUS="));
        tracing::info!(process_id, "upgraded: this process exits when its requests have ended");
        Ok(successor)
    }

    /// Nothing waits for a process that has been replaced, so its requests may take as long as they need.
    async fn finish_requests(self, successor: Arc<Link>, mut stop: Stop, stopped: Stopped) -> Result<(), Error> {
        let Self { service: Service { limiter, stage, admin }, ports, proxy, workers, predecessors, reloader, .. } =
            self;
        drop(ports);
        stage.send_replace(Stage::Replaced);
        reloader.abort();
        predecessors.pass_to(successor.clone());
        let keyspace = limiter.local().keyspace().clone();
        spawn_blocking(move || free_logs(&keyspace));

        let is_done = || {
            workers.have_ended()
                && predecessors.is_empty()
                && admin.as_ref().is_none_or(|(admin, _)| !admin.has_connections())
        };
        if stopped.is_none() {
            tokio::select! {
                () = until(|| is_done() || successor.is_broken()) => {}
                _ = stop.next() => {}
            }
        }
        if !is_done() {
            let limit = proxy.engine.config().settings.shutdown.timeout.duration();
            tracing::info!("the old process is shutting down");
            stage.send_replace(Stage::ShuttingDown { timeout: limit });
            // A second signal does not hurry this: at a stop, both systemd and the new process send one.
            until(|| workers.have_ended() && predecessors.is_empty()).await;
        }
        if let Some(shared) = limiter.shared() {
            shared.finish().await;
        }
        Ok(())
    }

    async fn shut_down(self, mut stop: Stop, may_linger: bool) -> Result<(), Error> {
        let Self { service, ports, proxy, workers, endpoint, snapshotter, predecessors, socket_file, .. } = self;
        let Service { limiter, stage, admin } = service;
        drop(ports);
        systemd::notify("STOPPING=1");
        endpoint.ready.store(false, Relaxed);
        proxy.ready.store(false, Relaxed);
        let shutdown = proxy.engine.config().settings.shutdown;
        let delay = shutdown.delay.filter(|_| may_linger).unwrap_or_default();
        tracing::info!(delay = %*delay, "shutting down");
        let drained = async {
            sleep(delay.duration()).await;
            socket_file.iter().for_each(|file| _ = std::fs::remove_file(file));
            stage.send_replace(Stage::ShuttingDown { timeout: shutdown.timeout.duration() });
            predecessors.terminate();
            // Their requests settle here.
            _ = timeout(shutdown.timeout.duration(), until(|| predecessors.is_empty())).await;
            until(|| workers.have_ended()).await;
            // Takes that were waiting give their quota back, on the admin port's thread.
            if let Some((_, runtime)) = admin {
                let limiter = limiter.clone();
                let given_back = runtime.spawn(async move {
                    until(|| !limiter.has_waiters()).await;
                    limiter.flush().await;
                });
                _ = timeout(shutdown.timeout.duration(), given_back).await;
            }
        };
        tokio::select! {
            () = drained => {}
            _ = stop.next() => tracing::warn!("a second signal: not waiting for requests in flight"),
        }
        if let Some(shared) = limiter.shared() {
            shared.finish().await;
        }
        snapshotter.finish()
    }
}

/// Logs and operators' sets only take memory in a process that has been replaced. Its requests still use the rest.
fn free_logs(keyspace: &Keyspace) {
    keyspace.retain(Shards::OPERATOR, |_, _| false);
    keyspace
        .retain(Shards::LOGS, |record, _| LogName::parse(record.name()).is_none_or(|name| name.companion.is_some()));
}

async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(CHECK_EVERY).await;
    }
}
