//! What each signal does. None that an operator or logrotate sends ends the process without a save.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;

use crate::telemetry::AccessFile;

/// The signals that the process lives through. They wait from the moment that this is made.
pub(super) struct Maintenance {
    hangup: Signal,
    user1: Signal,
}

impl Maintenance {
    pub fn listen() -> io::Result<Self> {
        // A state file past a limit on file size must be a failed save, not the end of the process.
        drop(signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
        Ok(Self { hangup: signal(SignalKind::hangup())?, user1: signal(SignalKind::user_defined1())? })
    }

    /// Recipes for logrotate send SIGUSR1 or SIGHUP, so both reopen the access log.
    pub async fn serve(mut self, access_file: Option<AccessFile>) {
        loop {
            tokio::select! {
                _ = self.hangup.recv() => {}
                _ = self.user1.recv() => {}
            }
            if let Some(file) = access_file.clone() {
                // The disk may be slow, and health checks are answered on this thread.
                _ = spawn_blocking(move || file.reopen()).await;
            }
        }
    }
}

/// The signals that start a shutdown.
pub(super) struct Stop {
    terminate: Signal,
    interrupt: Signal,
    quit: Signal,
}

impl Stop {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            quit: signal(SignalKind::quit())?,
        })
    }

    /// True if traffic may still be routed here for a while; false for Ctrl-C.
    pub async fn next(&mut self) -> bool {
        tokio::select! {
            _ = self.terminate.recv() => true,
            // Setups that were written for nginx stop it gracefully with SIGQUIT.
            _ = self.quit.recv() => true,
            _ = self.interrupt.recv() => false,
        }
    }
}
