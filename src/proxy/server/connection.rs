//! The life of a client's connection: handshake, HTTP/1 or HTTP/2, perhaps a tunnel, and the close.
//!
//! The task's own memory is all that an idle connection costs, so every large step is boxed.

use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::time::timeout;

use super::http1::{self, NextStep};
use super::socket::Socket;
use super::timer::Timer;
use super::{http2, tunnel};
use crate::config::Config;
use crate::net::{Incoming, Peer, Stream};
use crate::proxy::bounds::ConnectionPermit;
use crate::proxy::burst::BurstStream;
use crate::proxy::client::Client;
use crate::proxy::worker::Worker;

/// After a response that ends the connection, how long the client may go on sending: in all, and without a pause.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_PAUSE: Duration = Duration::from_secs(2);

/// Not an `async fn`, which would keep room for its arguments for as long as the connection lives.
pub(super) fn serve(worker: Rc<Worker>, incoming: Incoming, permit: ConnectionPermit) -> impl Future<Output = ()> {
    let opening = Box::pin(open(worker, incoming, permit));
    async move {
        let Some((mut socket, mut timer, _permit)) = opening.await else { return };
        let next = if socket.stream.get_ref().negotiated_http2() {
            NextStep::Http2
        } else {
            http1::serve(&mut socket, &mut timer).await
        };
        match next {
            NextStep::Http2 => Box::pin(http2::serve(socket, &mut timer)).await,
            NextStep::Tunnel(upgrade) => Box::pin(tunnel::serve(socket, upgrade, &mut timer)).await,
            NextStep::Close { may_be_sending } if may_be_sending || socket.needs_shutdown() => {
                Box::pin(close(socket, &mut timer, may_be_sending)).await
            }
            NextStep::Close { .. } | NextStep::Abandon => {}
            NextStep::Reset => socket.reset(),
        }
    }
}

async fn open(
    worker: Rc<Worker>,
    incoming: Incoming,
    mut permit: ConnectionPermit,
) -> Option<(Socket, Timer, ConnectionPermit)> {
    let snapshot = worker.snapshot();
    let timeouts = snapshot.config().settings.timeouts;
    let handshake = handshake(incoming, snapshot.config(), &mut permit);
    let (stream, peer) = timeout(timeouts.header.duration(), handshake).await.ok()?.ok()?;
    let client = Client::new(worker, peer, stream.is_tls());
    Some((Socket::new(stream, client.clone()), Timer::new(client, timeouts).await, permit))
}

async fn handshake(incoming: Incoming, config: &Config, permit: &mut ConnectionPermit) -> io::Result<(Stream, Peer)> {
    let peer = incoming.peer;
    if config.settings.proxy_protocol && (peer == Peer::Unix || config.forwarding.trusts(peer.ip())) {
        return Box::pin(incoming.handshake_behind_balancer(|client| permit.count_for(client, config))).await;
    }
    Ok((incoming.handshake().await?, peer))
}

async fn close(mut socket: Socket, timer: &mut Timer, may_be_sending: bool) {
    // It starts now, since the client may read nothing until it has written everything.
    let mut discarding = may_be_sending.then(|| Box::pin(discard_input(socket.stream.clone())));
    let shut = timer.run(|cx| {
        discarding.take_if(|discarding| discarding.as_mut().poll(cx).is_ready());
        Pin::new(&mut socket).poll_shutdown(cx)
    });
    if let (Some(Ok(())), Some(discarding)) = (shut.await, discarding) {
        let _ = timeout(LINGER, discarding).await;
    }
}

/// Closing a socket with unread data resets the connection, and a client that is still writing would lose our answer.
async fn discard_input(mut stream: BurstStream) -> io::Result<()> {
    let mut discarded = Vec::with_capacity(64 * 1024);
    while timeout(LINGER_PAUSE, stream.read_buf(&mut discarded)).await?? > 0 {
        discarded.clear();
    }
    Ok(())
}
