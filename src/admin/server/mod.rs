//! Accepts connections.

mod batch;
mod budget;
mod buffered;
mod connection;
mod dispatch;
mod forward;
mod migrate;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::limits::{TIME_TO_AUTHENTICATE, max_connections};
use super::state::{Presence, Reload, SavedSession, Server, Session, Settings};
use crate::limiter::Limiter;
use crate::net::{Incoming, Listener};
use budget::{Budget, Share};
use buffered::Buffered;
use connection::Connection;

const LEASE_CHECK_EVERY: Duration = Duration::from_millis(200);

/// Serves for ever. Run it in a `LocalSet`, on a thread that does nothing else: a command may keep it for seconds.
pub async fn serve(listener: Listener, settings: Settings, limiter: Arc<Limiter>, reload: Reload) {
    let server = Rc::new(Server::new(settings, limiter, reload));
    let input = Budget::for_input();
    let replies = Budget::for_replies();
    spawn_local(serve_limiters_writes(server.clone()));
    spawn_local(end_leases(server.clone()));
    spawn_local(serve_arrivals(server.clone(), input.clone(), replies.clone()));
    loop {
        let incoming = listener.accept().await;
        let shares = [&input, &replies].map(|budget| budget.share_for(incoming.peer.ip()));
        spawn_local(serve_one(server.clone(), incoming, shares, None, server.settings.migration.presence()));
    }
}

/// Serves the connections that an old process sends after an upgrade.
async fn serve_arrivals(server: Rc<Server>, input: Rc<Budget>, replies: Rc<Budget>) {
    while let Some((socket, saved, presence)) = server.settings.migration.next_arrival().await {
        let Ok(incoming) = Incoming::inherit(socket) else { continue };
        let shares = [&input, &replies].map(|budget| budget.share_for(incoming.peer.ip()));
        spawn_local(serve_one(server.clone(), incoming, shares, Some(saved), presence));
    }
}

async fn serve_one(
    server: Rc<Server>,
    incoming: Incoming,
    [input, replies]: [Share; 2],
    saved: Option<SavedSession>,
    _presence: Presence,
) {
    let is_full = server.clients.by_id.borrow().len() >= max_connections();
    let session = Session::new(server, incoming.peer.to_string());
    let Ok(Ok(stream)) = timeout(TIME_TO_AUTHENTICATE, incoming.handshake()).await else { return };
    let mut connection = Connection::new(session, Buffered::new(stream, input, replies));
    saved.into_iter().for_each(|saved| connection.restore(saved));
    if is_full { connection.refuse("ERR max number of clients reached".into()).await } else { connection.serve().await }
}

/// Dispatch serves the blocked clients that a command wakes. This serves those that the limiter wakes.
async fn serve_limiters_writes(server: Rc<Server>) {
    loop {
        server.blocked.changed().await;
        server.blocked.serve(server.limiter.local());
    }
}

/// After an upgrade, an old process stays for as long as its takes hold slots, as it does for its requests.
async fn end_leases(server: Rc<Server>) {
    loop {
        server.takes.end_expired_leases();
        let _presence = server.takes.holds_slots().then(|| server.settings.migration.presence());
        sleep(LEASE_CHECK_EVERY).await;
    }
}
