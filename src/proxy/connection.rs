//! The life of a client's connection: handshake, HTTP/1 or HTTP/2, perhaps a tunnel, and the close.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWrite, copy_bidirectional};
use tokio::time::timeout;

use super::batch::Batched;
use super::bounds::ConnectionPermit;
use super::burst::BurstStream;
use super::client::{Client, Phase};
use super::handle::handle;
use super::socket::Socket;
use super::upstream::LocalTasks;
use super::watch::Watch;
use super::worker::Worker;
use crate::config::{Bounds, Config};
use crate::net::{Incoming, Peer, Stream};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";
const READ_BUFFER: usize = 256 * 1024;
/// After a response that ends the connection, how long the client may go on sending: in all, and without a pause.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_PAUSE: Duration = Duration::from_secs(2);

pub(super) async fn serve(worker: Rc<Worker>, incoming: Incoming, _permit: ConnectionPermit) {
    let view = worker.view();
    let (timeouts, bounds) = (view.config().settings.timeouts, view.config().settings.bounds);
    let Ok(Ok((stream, peer))) = timeout(timeouts.header.duration(), open(incoming, view.config())).await else {
        return;
    };
    drop(view);

    let client = Client::new(worker, peer.ip(), peer == Peer::Unix, stream.is_tls());
    let mut watch = Watch::new(client.clone(), timeouts).await;
    let negotiated_http2 = stream.negotiated_http2();
    let mut socket = Socket::new(stream, client.clone());
    if !negotiated_http2 {
        let ended_well;
        (socket, ended_well) = serve_http1(socket, &mut watch, &bounds).await;
        match (ended_well, client.upgrade.take()) {
            (Some(true), Some(upgrade)) => return Box::pin(tunnel(socket, upgrade.0, &mut watch)).await,
            (Some(false), _) if client.progress.get() == 0 && socket.stream.unread().starts_with(HTTP2_PREFACE) => {}
            (None | Some(false), _) if client.ends_by_closing.get() => return socket.stream.abort(),
            (None, _) if client.socket_full.get() => return,
            (None, _) => return close(socket, &mut watch, false).await,
            (Some(ended_well), _) => {
                let may_be_sending = client.may_be_sending.get() || !ended_well || !socket.stream.unread().is_empty();
                return close(socket, &mut watch, may_be_sending).await;
            }
        }
    }
    Box::pin(serve_http2(socket, &mut watch, &bounds)).await;
}

async fn open(incoming: Incoming, config: &Config) -> io::Result<(Stream, Peer)> {
    let peer = incoming.peer;
    if config.settings.proxy_protocol && (peer == Peer::Unix || config.forwarding.trusts(peer.ip())) {
        return Box::pin(incoming.handshake_behind_balancer()).await;
    }
    Ok((incoming.handshake().await?, peer))
}

/// Returns the socket, and whether the connection ended without an error; `None` after a timeout.
async fn serve_http1(socket: Socket, watch: &mut Watch, bounds: &Bounds) -> (Socket, Option<bool>) {
    let (client, stream) = (socket.client.clone(), socket.stream.clone());
    let service = service_fn(|request| handle(&client, request));
    let mut connection = http1::Builder::new()
        .header_read_timeout(None)
        // The socket notices a client that leaves; hyper would allocate a buffer for each request to do so.
        .half_close(true)
        .max_header_size(bounds.header_size.0.0)
        .max_buf_size(bounds.header_size.0.0.max(READ_BUFFER))
        .serve_connection(TokioIo::new(socket), service);
    let ended = watch.over(|cx, drain| {
        if drain {
            Pin::new(&mut connection).graceful_shutdown();
        }
        // A client that sends bodies is better read straight into hyper's buffer, which grows to fit them.
        if client.phase() == Phase::Idle && !client.may_be_sending.get() && stream.read_and_yield(cx) {
            return Poll::Pending;
        }
        connection.poll_without_shutdown(cx)
    });
    let ended_well = ended.await.map(|result| result.is_ok());
    let parts = connection.into_parts();
    stream.put_back(&parts.read_buf);
    (parts.io.into_inner(), ended_well)
}

async fn serve_http2(socket: Socket, watch: &mut Watch, bounds: &Bounds) {
    let client = socket.client.clone();
    client.http2.set(true);
    let service = service_fn(|request| handle(&client, request));
    let batched = Batched::new(socket);
    let connection = http2::Builder::new(LocalTasks)
        .max_concurrent_streams(bounds.http2_streams.get())
        .max_pending_accept_reset_streams(bounds.http2_resets.get() as usize)
        .max_header_list_size(bounds.header_size.0.0 as u32)
        .serve_connection(TokioIo::new(batched.clone()), service);
    let mut connection = pin!(connection);
    let mut poll = |cx: &mut Context<'_>, stop: bool| {
        if stop {
            connection.as_mut().graceful_shutdown();
        }
        let ended = connection.as_mut().poll(cx).is_ready();
        let failed = matches!(batched.poll_send(cx), Poll::Ready(Err(_)));
        if ended || failed { Poll::Ready(()) } else { Poll::Pending }
    };
    // The end waits for the client to answer a ping, and an idle client may not be listening.
    watch.idle_while_draining = LINGER_PAUSE / 4;
    if watch.over(&mut poll).await.is_none() {
        // Tells the client that no request was lost.
        let _ = timeout(LINGER_PAUSE / 4, poll_fn(|cx| poll(cx, true))).await;
        if !client.socket_full.get() {
            watch.over(|cx, _| Pin::new(&mut batched.clone()).poll_shutdown(cx)).await;
        }
    }
}

async fn tunnel(mut socket: Socket, mut upstream: BurstStream, watch: &mut Watch) {
    socket.client.tunnelling.set(true);
    let mut copying = pin!(copy_bidirectional(&mut socket, &mut upstream));
    watch.over(|cx, _| copying.as_mut().poll(cx)).await;
}

async fn close(mut socket: Socket, watch: &mut Watch, may_be_sending: bool) {
    if !(may_be_sending || socket.client.over_tls || socket.stream.has_unsent() || socket.may_hold_unsent()) {
        return;
    }
    // It starts now, since the client may read nothing until it has written everything.
    let mut discarding = may_be_sending.then(|| Box::pin(discard_input(socket.stream.clone())));
    let shut = watch.over(|cx, _| {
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
