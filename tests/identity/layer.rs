//! The tower layer, in real axum and tonic servers.

use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;

use axum::Router;
use axum::extract::ConnectInfo;
use axum::routing::{get, post};
use bytes::{Buf, BufMut, Bytes};
use futures_util::stream;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::server::{Server, TcpConnectInfo, TcpIncoming};
use tonic::{Code, Status};
use tower_layer::Layer;
use tower_service::Service;
use weirgate::RateLimiter;

use super::library::limiter;

#[allow(dead_code, reason = "its `main` only binds a port")]
#[path = "../../examples/service.rs"]
mod example;

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn serve(limiter: &RateLimiter, routes: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    let layer = limiter.layer(|head| head.extensions.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.ip()));
    let app = routes.layer(layer).into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

async fn send(address: SocketAddr, method: &str, body: &str) -> Response<Incoming> {
    send_to(address, method, "/", body).await
}

async fn send_to(address: SocketAddr, method: &str, path: &str, body: &str) -> Response<Incoming> {
    let (mut sender, connection) =
        http1::handshake(TokioIo::new(TcpStream::connect(address).await.unwrap())).await.unwrap();
    tokio::spawn(connection);
    let request =
        Request::builder().method(method).uri(path).header("host", "a").body(Full::new(Bytes::from(body.to_owned())));
    sender.send_request(request.unwrap()).await.unwrap()
}

async fn text(response: Response<Incoming>) -> Bytes {
    response.collect().await.unwrap().to_bytes()
}

#[tokio::test]
async fn the_axum_example_admits_five_requests_a_minute() {
    let (listener, address) = listen().await;
    tokio::spawn(example::serve(listener));
    for _ in 0..5 {
        assert_eq!(text(send(address, "GET", "").await).await, "hello\n");
    }
    let refusal = send(address, "GET", "").await;
    assert_eq!(refusal.status(), 429);
    assert!(refusal.headers().contains_key("retry-after"));
    assert!(text(refusal).await.ends_with(b"\"client\":\"127.0.0.1\"}\n"));
}

#[tokio::test]
async fn a_body_is_read_for_its_key_and_still_reaches_the_handler() {
    let limiter = limiter("[policy.login]\nkey = 'form:user'\nlimit = '1/h'");
    let address = serve(&limiter, Router::new().route("/", post(async |body: String| body))).await;
    let long = format!("pad={}&user=a", "x".repeat(500_000));
    assert_eq!(text(send(address, "POST", &long).await).await, long);
    assert_eq!(send(address, "POST", "user=a").await.status(), 429);
    assert_eq!(send(address, "POST", "user=b").await.status(), 200);
}

#[tokio::test]
async fn a_slot_is_held_until_the_body_ends_and_trailers_settle_the_cost() {
    static MAY_END: Semaphore = Semaphore::const_new(0);
    let limiter = limiter("[policy.api]\nlimit = '100/h'\nconcurrent = 1\nactual_cost = { header = 'x-cost' }");
    let stream = async || {
        axum::body::Body::new(StreamBody::new(stream::once(async {
            MAY_END.acquire().await.unwrap().forget();
            Ok::<_, Infallible>(Frame::trailers(HeaderMap::from_iter([("x-cost".parse().unwrap(), 40.into())])))
        })))
    };
    let address = serve(&limiter, Router::new().route("/", get(stream))).await;
    let first = send(address, "GET", "").await;
    assert_eq!(send(address, "GET", "").await.status(), 429);
    MAY_END.add_permits(1);
    text(first).await;
    assert_eq!(limiter.take("api", "127.0.0.1", 1).await.unwrap().remaining, Some(59));
}

#[tokio::test]
async fn a_handlers_stream_is_metered_in_tokens_and_in_bytes() {
    const DONE: &str = "data: [DONE]\n\n";
    let settings = "policy.t = { limit = '9000/h', actual_cost = 'tokens' }\n\
                    policy.b = { limit = '100/h', actual_cost = 'bytes' }";
    let limiter = limiter(settings);
    let complete = async |request: String| {
        assert_eq!(request, r#"{"stream_options":{"include_usage":true},"stream":true}"#);
        let usage = r#"data: {"choices":[],"usage":{"prompt_tokens":2000,"completion_tokens":500}}"#;
        ([("content-type", "text/event-stream")], format!("{usage}\n\n{DONE}"))
    };
    let address = serve(&limiter, Router::new().route("/completions", post(complete))).await;
    assert_eq!(text(send_to(address, "POST", "/completions", r#"{"stream":true}"#).await).await, DONE);
    assert_eq!(limiter.take("t", "127.0.0.1", 1).await.unwrap().remaining, Some(6499));
    assert_eq!(limiter.take("b", "127.0.0.1", 1).await.unwrap().remaining, Some(99 - DONE.len() as u64));
}

#[tokio::test]
async fn the_applications_own_x_ratelimit_headers_are_not_doubled() {
    let limiter = limiter("quota_headers = ['ietf', 'x-ratelimit']\npolicy.api.limit = '9/h'");
    let routes = get(async || [("x-ratelimit-limit", "7")]).post(async || ());
    let address = serve(&limiter, Router::new().route("/", routes)).await;
    let own = send(address, "GET", "").await;
    assert_eq!(own.headers().get_all("x-ratelimit-limit").iter().collect::<Vec<_>>(), ["7"]);
    assert!(own.headers().contains_key("ratelimit") && !own.headers().contains_key("x-ratelimit-reset"));
    assert_eq!(send(address, "POST", "").await.headers()["x-ratelimit-limit"], "9");
}

#[tokio::test]
async fn a_request_without_an_address_is_not_let_through() {
    let mut service = limiter("policy.api.limit = '9/h'").layer(|_| None).layer(Router::new());
    assert_eq!(service.call(Request::new(axum::body::Body::empty())).await.unwrap().status(), 503);
}

/// Messages are plain bytes, so that nothing has to be generated.
struct Raw;

impl Codec for Raw {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, item: Bytes, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put(item);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(input.copy_to_bytes(input.remaining())))
    }
}

#[tokio::test]
async fn a_tonic_client_reads_a_refusal_as_resource_exhausted() {
    let echo = tower::service_fn(|request: Request<weirgate::LimitedBody<tonic::body::Body>>| async {
        let method =
            tower::service_fn(|call: tonic::Request<Bytes>| ready(Ok(tonic::Response::new(call.into_inner()))));
        Ok::<_, Infallible>(tonic::server::Grpc::new(Raw).unary(method, request).await)
    });
    let layer = limiter("policy.api.limit = '1/h'")
        .layer(|head| Some(head.extensions.get::<TcpConnectInfo>()?.remote_addr()?.ip()));
    let (listener, address) = listen().await;
    tokio::spawn(Server::builder().layer(layer).serve_with_incoming(echo, TcpIncoming::from(listener)));

    let socket = TokioIo::new(TcpStream::connect(address).await.unwrap());
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await.unwrap();
    tokio::spawn(connection);
    let channel = tower::service_fn(move |request: Request<tonic::body::Body>| sender.send_request(request));
    let mut client = tonic::client::Grpc::with_origin(channel, "http://a".parse().unwrap());
    let mut call = async || client.unary(tonic::Request::new("hi".into()), "/a.B/C".parse().unwrap(), Raw).await;

    let reply = call().await.unwrap();
    assert!(reply.metadata().contains_key("ratelimit"));
    assert_eq!(reply.into_inner(), "hi");
    let refusal = call().await.unwrap_err();
    assert_eq!(refusal.code(), Code::ResourceExhausted);
    assert!(refusal.metadata().contains_key("grpc-retry-pushback-ms"));
}

#[tokio::test]
async fn parallel_downloads_stop_at_the_limit() {
    let all_admitted = std::sync::Arc::new(tokio::sync::Barrier::new(20));
    let download = get(async move || {
        all_admitted.wait().await;
        vec![0_u8; 300_000]
    });
    let limiter = limiter("policy.p = { limit = '1MB/h', actual_cost = 'bytes' }");
    let address = serve(&limiter, Router::new().route("/", download)).await;
    let answers = futures_util::future::join_all((0..20).map(|_| send(address, "GET", ""))).await;
    let count = |status: u16| answers.iter().filter(|answer| answer.status() == status).count();
    assert_eq!([count(200), count(429)], [4, 16]);
}
