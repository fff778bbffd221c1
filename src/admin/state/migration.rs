//! Moving connections to the new process at an upgrade, since only its keys count.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc, watch};

use super::role::Role;

/// Takes a connection to the other process.
pub type Destination = Arc<dyn Fn(BorrowedFd<'_>, SavedSession) + Send + Sync>;

/// A connection between two commands.
#[derive(Serialize, Deserialize)]
pub struct SavedSession {
    pub(in crate::admin) is_authenticated: bool,
    pub(in crate::admin) role: Role,
    pub(in crate::admin) is_watching: bool,
    /// Commands that bring a new session to the same state. The client has had their replies.
    pub(in crate::admin) commands: Vec<Vec<Vec<u8>>>,
    /// Input that has not run yet.
    pub(in crate::admin) unread: Vec<u8>,
}

/// Counts as one connection of this process until it is dropped.
pub type Presence = Arc<()>;

type Arrival = (OwnedFd, SavedSession, Presence);

pub struct Migration {
    destination: watch::Sender<Option<Destination>>,
    admissions: mpsc::UnboundedSender<Arrival>,
    arrivals: Mutex<mpsc::UnboundedReceiver<Arrival>>,
    presence: Presence,
}

impl Default for Migration {
    fn default() -> Self {
        let (admissions, arrivals) = mpsc::unbounded_channel();
        Self { destination: watch::Sender::new(None), admissions, arrivals: arrivals.into(), presence: Arc::default() }
    }
}

impl Migration {
    /// Every connection goes there before its next command; `None` ends that.
    pub fn send_to(&self, destination: Option<Destination>) {
        self.destination.send_replace(destination);
    }

    /// Serves a connection that an old process has sent.
    pub fn admit(&self, socket: OwnedFd, session: SavedSession) {
        _ = self.admissions.send((socket, session, self.presence()));
    }

    pub fn has_connections(&self) -> bool {
        Arc::strong_count(&self.presence) > 1
    }

    pub(in crate::admin) fn presence(&self) -> Presence {
        self.presence.clone()
    }

    pub(in crate::admin) fn destination(&self) -> Option<Destination> {
        self.destination.borrow().clone()
    }

    /// Waits until there is a destination.
    pub(in crate::admin) async fn begun(&self) {
        _ = self.destination.subscribe().wait_for(Option::is_some).await;
    }

    pub(in crate::admin) async fn next_arrival(&self) -> Option<Arrival> {
        self.arrivals.lock().await.recv().await
    }
}
