//! HTTP/2 on either side, and gRPC's ways on top of it.

use std::convert::Infallible;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};

use crate::OPEN;
use crate::common::{Gate, start};

pub async fn client_over(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> SendRequest<Full<Bytes>> {
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
    tokio::spawn(connection);
    sender
}

async fn client(gate: &Gate) -> SendRequest<Full<Bytes>> {
    client_over(TcpStream::connect(&gate.address).await.unwrap()).await
}

/// Streams the request's body back, then trailers. `/missing` gets gRPC's trailers-only error.
pub async fn serve_echo(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let echo = |request: Request<Incoming>| async move {
        let seen = format!("{} te={:?}", request.uri(), request.headers().get("te"));
        let response = Response::builder().header("seen", seen);
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        Ok::<_, Infallible>(match request.uri().path() {
            "/missing" => response
                .header("grpc-status", 12)
                .body(Full::default().map_err(|never| match never {}).boxed())
                .unwrap(),
            _ => response
                .body(request.into_body().map_frame(|frame| frame).with_trailers(async { Some(Ok(trailers)) }).boxed())
                .unwrap(),
        })
    };
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection(TokioIo::new(stream), hyper::service::service_fn(echo)).await;
}

pub async fn h2c_origin() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("h2c://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve_echo(stream));
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
async fn an_http1_upstream_gets_one_host_and_one_cookie_line() {
    let (gate, origin) = start("policy.api = { key = 'cookie:b', limit = '1/h' }");
    let mut sender = client(&gate).await;
    let body = Bytes::from_iter((0..3 << 20).map(|n: u32| (n % 251) as u8));
    let request = || {
        Request::post("http://shop.test/a?b")
            .header("cookie", "a=1")
            .header("cookie", "b=2")
            .body(body.clone().into())
            .unwrap()
    };
    let response = sender.send_request(request()).await.unwrap();
    assert!(response.into_body().collect().await.unwrap().to_bytes() == body);
    let seen = origin.last();
    assert_eq!((seen.target(), seen.all("host"), seen.all("cookie")), ("/a?b", vec!["shop.test"], vec!["a=1; b=2"]));
    assert_eq!(sender.send_request(request()).await.unwrap().status(), 429);
}

#[tokio::test(flavor = "multi_thread")]
async fn grpc_trailers_and_errors_survive_and_a_refusal_is_resource_exhausted() {
    let gate = Gate::start("policy.api.limit = '2/h'", &h2c_origin().await);
    let mut sender = client(&gate).await;
    let mut call = |path: &str| {
        let request = Request::post(format!("http://rpc.test{path}"))
            .header("content-type", "application/grpc")
            .header("te", "trailers");
        sender.send_request(request.body("message".into()).unwrap())
    };
    let response = call("/echo").await.unwrap();
    assert_eq!(response.headers()["seen"], "http://rpc.test/echo te=Some(\"trailers\")");
    let body = response.into_body().collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
    assert_eq!(body.to_bytes(), "message");
    for (path, status) in [("/missing", "12"), ("/echo", "8")] {
        let response = call(path).await.unwrap();
        assert_eq!((response.status().as_u16(), response.headers()["grpc-status"].to_str().unwrap()), (200, status));
        assert!(hyper::body::Body::is_end_stream(response.body()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http1_clients_reach_an_http2_upstream_past_one_connections_streams() {
    let gate = Gate::start(&format!("threads = 1{OPEN}"), &h2c_origin().await);
    let mut open: Vec<_> = (0..210).map(|_| gate.connect()).collect();
    for wire in &mut open {
        wire.send("POST /", &["Transfer-Encoding: chunked"], b"").write("2\r\nhi\r\n");
        assert_eq!((wire.head().unwrap().status(), wire.chunk().unwrap()), (200, b"hi".into()));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_never_opens_its_window_loses_its_slot() {
    let origin = crate::common::Origin::scripted(|mut wire, _| {
        wire.read().unwrap();
        wire.reply("200", &[], &vec![0; 32 << 20]);
    });
    let gate = Gate::start("timeouts.body = '200ms'\npolicy.api.concurrent = 1", &origin.address);
    let mut sender = client(&gate).await;
    let _unread = sender.send_request(Request::get("http://a/").body(Full::default()).unwrap()).await.unwrap();
    crate::common::eventually("the slot is free", || gate.keys().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_head_request_has_no_body() {
    let (gate, _origin) = start("policy.all.deny = true");
    let response =
        client(&gate).await.send_request(Request::head("http://a/").body(Full::default()).unwrap()).await.unwrap();
    assert_eq!((response.status().as_u16(), response.into_body().collect().await.unwrap().to_bytes().len()), (403, 0));
}
