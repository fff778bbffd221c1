//! Saving a connection's state for another process, and restoring it there.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use tokio::io::copy_bidirectional;
use tokio::time::timeout;

use super::dispatch;
use crate::admin::protocol::Reply;
use crate::admin::state::{Destination, SavedSession, Session, State, Watch};
use crate::net::Stream;

/// A TLS session cannot leave its process, so it is relayed for this long and then closed.
const TLS_RELAY: Duration = Duration::from_secs(5);

pub fn save(session: &Session, unread: Vec<u8>) -> SavedSession {
    let command = |words: &[&str]| words.iter().map(|word| word.as_bytes().to_vec()).collect();
    let client = &session.client;
    let mut commands = vec![
        command(&["HELLO", &(client.protocol.get() as u8).to_string()]),
        command(&["CLIENT", "SETNAME", &client.name.borrow()]),
        command(&["CLIENT", "SETINFO", "LIB-NAME", &client.library.borrow()]),
        command(&["CLIENT", "SETINFO", "LIB-VER", &client.library_version.borrow()]),
    ];
    match &session.state {
        State::InTransaction(queue) => commands.extend([command(&["MULTI"])].into_iter().chain(queue.commands.clone())),
        State::InFailedTransaction => commands.extend([command(&["MULTI"]), command(&["no such command"])]),
        _ => {}
    }
    SavedSession {
        is_authenticated: session.is_authenticated(),
        role: session.role,
        is_watching: session.watch.is_some(),
        commands,
        unread,
    }
}

/// Leaves `reply` empty, and in the client's protocol.
pub fn restore(session: &mut Session, saved: &SavedSession, reply: &mut Reply) {
    if saved.is_authenticated {
        session.state = State::Ready;
        session.role = saved.role;
    }
    // Nobody has watched the keys on the way here, so `EXEC` tells the client to try again.
    session.watch = saved.is_watching.then(|| Watch::triggered(session.server.keyspace.clone()));
    for command in &saved.commands {
        dispatch::execute(session, &command.iter().map(Vec::as_slice).collect::<Vec<_>>(), reply);
        reply.consume(reply.bytes().len());
    }
}

pub async fn send(mut stream: Stream, saved: SavedSession, destination: Destination) -> io::Result<()> {
    if !stream.is_tls() {
        destination(stream.as_fd(), saved);
        return Ok(());
    }
    let (ours, theirs) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    destination(theirs.as_fd(), saved);
    drop(theirs);
    let mut ours = tokio::net::UnixStream::from_std(ours)?;
    timeout(TLS_RELAY, copy_bidirectional(&mut stream, &mut ours)).await?.map(drop)
}
