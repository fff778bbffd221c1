//! Talking to systemd: the sockets of a socket unit (`sd_listen_fds`), and the service's state (`sd_notify`).

use std::io;
use std::os::fd::OwnedFd;

use listenfd::ListenFd;
use socket2::{Domain, SockAddr, Socket, Type};

/// It edits the environment, so call it before any thread starts.
pub(super) fn take_listeners() -> io::Result<Vec<OwnedFd>> {
    let mut passed = ListenFd::from_env();
    let take = |index| match passed.take_tcp_listener(index) {
        Ok(listener) => listener.map(|listener| Ok(listener.into())),
        Err(_) => passed.take_unix_listener(index).map(|listener| listener.map(OwnedFd::from)).transpose(),
    };
    (0..).map_while(take).collect()
}

/// Sends lines such as `READY=1`, if a service manager listens.
pub(super) fn notify(state: &str) {
    let Ok(address) = std::env::var("NOTIFY_SOCKET") else { return };
    let path = address.strip_prefix('@').map_or_else(|| address.clone(), |abstract_name| format!("\0{abstract_name}"));
    let send = || {
        let socket = Socket::new(Domain::UNIX, Type::DGRAM, None)?;
        socket.set_write_timeout(Some(std::time::Duration::from_secs(1)))?;
        socket.send_to(state.as_bytes(), &SockAddr::unix(path)?)
    };
    if let Err(error) = send() {
        tracing::warn!(%error, address, "cannot notify systemd");
    }
}
