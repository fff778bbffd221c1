//! Reloading the settings: on SIGHUP, on `RL.RELOAD`, and when a file changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use metrics::{counter, gauge};
use tokio::signal::unix::Signal;
use tokio::sync::mpsc::Receiver;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::config::{self, Config, Purpose, ReloadRequest, Reloaded, Settings, Sources, Watched};
use crate::keyspace::{Keyspace, LogName, Shards};
use crate::net::TlsSlot;
use crate::proxy::Proxy;

const MOST_POLICIES_LISTED: usize = 10;

pub(super) struct Reloader {
    pub sources: Sources,
    pub watched: Watched,
    pub started: Settings,
    pub proxy: Arc<Proxy>,
    pub keyspace: Arc<Keyspace>,
    pub tls: TlsSlot,
    pub admin_tls: TlsSlot,
}

impl Reloader {
    pub async fn run(mut self, mut hangup: Signal, mut requests: Receiver<ReloadRequest>) {
        // A policy may also have been renamed while no process was running.
        let (keyspace, policies) = (self.keyspace.clone(), self.proxy.engine.config().policies.clone());
        spawn_blocking(move || warn_of_abandoned_logs(&keyspace, |name| policies.named(name).is_none()));
        loop {
            let asker = tokio::select! {
                _ = hangup.recv() => None,
                Some(asker) = requests.recv() => Some(asker),
                () = sleep(Watched::LOOK_EVERY) => if self.watched.has_settled_change() { None } else { continue },
            };
            // A large accounts file takes a while, and health checks are answered on this thread.
            let Ok((result, reloader)) = spawn_blocking(move || (self.reload(), self)).await else { return };
            self = reloader;
            if let Some(asker) = asker {
                let _ = asker.send(result);
            }
        }
    }

    fn reload(&mut self) -> Reloaded {
        self.watched = Watched::default();
        let loaded = Config::load(&self.sources, Purpose::Serve, &mut self.watched);
        counter!("weirgate_reloads_total", "outcome" => if loaded.is_ok() { "ok" } else { "failed" }).increment(1);
        gauge!("weirgate_settings_stale").set(u8::from(loaded.is_err()));
        let mut config = loaded
            .inspect_err(|error| tracing::error!("cannot reload, so the earlier settings still serve: {error}"))?;

        let pending = config.needs_restart(&self.started);
        let known = config::warnings(&self.proxy.engine.config());
        config::warnings(&config).iter().filter(|new| !known.contains(new)).for_each(|new| tracing::warn!("{new}"));
        let old = self.proxy.engine.config().policies.clone();
        let is_gone = |name: &[u8]| config.policies.named(name).is_none() && old.named(name).is_some();
        if old.all().iter().any(|policy| is_gone(policy.name.as_bytes())) {
            warn_of_abandoned_logs(&self.keyspace, is_gone);
        }
        self.keyspace.set_max_memory(config.settings.max_memory.bytes());
        self.tls.renew(config.tls.as_ref());
        self.admin_tls.renew(config.admin_tls.as_ref());
        let policies = config.policies.all().len();
        config.identities.take_over_from(&self.proxy.engine.config().identities);
        self.proxy.engine.reload(Arc::new(config));
        tracing::info!(policies, "reloaded the settings");
        if !pending.is_empty() {
            tracing::warn!("a restart is needed for the change to {}", pending.join(", "));
        }
        mimalloc::collect(true);
        Ok(pending)
    }
}

/// With a shared store, only the logs that this replica has written to are seen.
fn warn_of_abandoned_logs(keyspace: &Keyspace, is_gone: impl Fn(&[u8]) -> bool) {
    let mut logs = BTreeMap::<Vec<u8>, usize>::new();
    keyspace.for_each(Shards::LOGS, |record, _| {
        if let Some(LogName { policy, companion: None, .. }) = LogName::parse(record.name())
            && is_gone(policy)
        {
            *logs.entry(policy.into()).or_default() += 1;
        }
    });
    for (name, logs) in logs.into_iter().take(MOST_POLICIES_LISTED) {
        tracing::warn!(
            logs,
            "policy.{} is gone, and its logs no longer count. If it was renamed, every client starts afresh: \
             restore the name to keep what they have used",
            name.escape_ascii()
        );
    }
}
