//! Accepts connections.

mod budget;
mod buffered;
mod connection;
mod dispatch;
mod forward;

use std::rc::Rc;
use std::sync::Arc;

use tokio::task::spawn_local;
use tokio::time::timeout;

use super::limits::{TIME_TO_AUTHENTICATE, max_connections};
use super::state::{Reload, Server, Session, Settings};
use crate::limiter::Limiter;
use crate::net::{Incoming, Listener};
use budget::{Budget, Share};
use buffered::Buffered;
use connection::Connection;

/// Serves for ever. Run it in a `LocalSet`, on a thread that does nothing else: a command may keep it for seconds.
pub async fn serve(listener: Listener, settings: Settings, limiter: Arc<Limiter>, reload: Reload) {
    let server = Rc::new(Server::new(settings, limiter, reload));
    let input = Budget::for_input();
    let replies = Budget::for_replies();
    spawn_local(serve_limiters_writes(server.clone()));
    loop {
        let incoming = listener.accept().await;
        let address = incoming.peer.ip();
        spawn_local(serve_one(server.clone(), incoming, input.share_for(address), replies.share_for(address)));
    }
}

async fn serve_one(server: Rc<Server>, incoming: Incoming, input: Share, replies: Share) {
    let is_full = server.clients.by_id.borrow().len() >= max_connections();
    let session = Session::new(server, incoming.peer.to_string());
    let Ok(Ok(stream)) = timeout(TIME_TO_AUTHENTICATE, incoming.handshake()).await else { return };
    let connection = Connection::new(session, Buffered::new(stream, input, replies));
    if is_full { connection.refuse("ERR max number of clients reached".into()).await } else { connection.serve().await }
}

/// Dispatch serves the blocked clients that a command wakes. This serves those that the limiter wakes.
async fn serve_limiters_writes(server: Rc<Server>) {
    loop {
        server.blocked.changed().await;
        server.blocked.serve(server.limiter.local());
    }
}
