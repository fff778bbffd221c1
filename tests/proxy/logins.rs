//! Upstreams that authenticate a connection, as with NTLM and Negotiate.

use std::sync::Arc;

use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;

use crate::common::{Gate, Origin, Wire, eventually};
use crate::{OPEN, http2};

/// What the server knows of one connection.
#[derive(Default)]
struct Session {
    is_challenged: bool,
    user: Option<String>,
}

impl Session {
    /// `SCHEME hello` gets a challenge, which `SCHEME name` answers. Negotiate needs no challenge.
    fn answer(&mut self, credential: Option<&str>) -> (u16, &'static str, String) {
        match credential.and_then(|text| text.split_once(' ')) {
            Some((_, "hello")) => {
                *self = Self { is_challenged: true, user: None };
                return (401, "NTLM Y2hhbGxlbmdl", String::new());
            }
            Some((scheme, name)) if self.is_challenged || scheme == "Negotiate" => self.user = Some(name.into()),
            _ => {}
        }
        self.is_challenged = false;
        (if self.user.is_some() { 200 } else { 401 }, "Negotiate, NTLM", self.user.clone().unwrap_or_default())
    }
}

fn start(settings: &str) -> (Gate, Origin) {
    let origin = Origin::scripted(|mut wire, _| {
        let mut session = Session::default();
        while let Ok(request) = wire.read() {
            let (status, challenge, page) = session.answer(request.header("authorization"));
            wire.reply(&status.to_string(), &[&format!("WWW-Authenticate: {challenge}")], page.as_bytes());
        }
    });
    (Gate::start(&format!("threads = 1\n{settings}{OPEN}"), &origin.address), origin)
}

/// The name of the user whose page it is, or nothing for a 401.
fn page(wire: &mut Wire, headers: &[&str]) -> String {
    let response = wire.ask("GET /", headers, b"");
    assert_eq!(response.status(), if response.body.is_empty() { 401 } else { 200 });
    response.text().into()
}

fn users_keep_their_logins_to_themselves(gate: &Gate) {
    let [mut alice, mut bob, mut stranger] = [(); 3].map(|()| gate.connect());
    assert_eq!(page(&mut alice, &["Authorization: ntlm hello"]), "");
    assert_eq!(page(&mut stranger, &["Authorization: NTLM mallory"]), "");
    assert_eq!(page(&mut alice, &["Authorization: NTLM alice"]), "alice");
    assert_eq!(page(&mut bob, &["Authorization: Negotiate bob"]), "bob");
    for _ in 0..3 {
        assert_eq!(page(&mut gate.connect(), &[]), "");
        assert_eq!([&mut alice, &mut bob, &mut stranger].map(|wire| page(wire, &[])), ["alice", "bob", ""]);
    }
    assert_eq!(alice.ask("POST /", &[], b"form").text(), "alice");
    drop((alice, bob, stranger));
    eventually("only the pool's connection is left", || gate.metric("weirgate_upstream_connections") == 1.0);
    assert_eq!(page(&mut gate.connect(), &[]), "");
}

#[test]
fn a_login_stays_with_its_client_and_a_stranger_gets_401() {
    users_keep_their_logins_to_themselves(&start("").0);
}

#[tokio::test(flavor = "multi_thread")]
async fn so_it_does_on_an_http2_upstream() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream = format!("h2c://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let session = Arc::new(Mutex::new(Session::default()));
            let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
                let credential = request.headers().get("authorization").map(|value| value.to_str().unwrap());
                let (status, challenge, page) = session.lock().answer(credential);
                let response = Response::builder().status(status).header("www-authenticate", challenge);
                std::future::ready(response.body(Full::<bytes::Bytes>::from(page)))
            });
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service));
        }
    });
    users_keep_their_logins_to_themselves(&Gate::start(&format!("threads = 1{OPEN}"), &upstream));
}

#[test]
fn behind_a_proxy_a_login_covers_one_request_since_the_next_may_be_anyones() {
    let trusted = "trusted_proxies = '127.0.0.1'";
    let proxies = [
        (trusted, "X-Forwarded-For: 192.0.2.1"),
        (trusted, "Accept: */*"),
        ("", "X-Forwarded-For: 192.0.2.1"),
        ("", "Via: 1.1 office"),
    ];
    for (settings, header) in proxies {
        let (gate, _origin) = start(settings);
        let mut proxy = gate.connect();
        assert_eq!(page(&mut proxy, &[header, "Authorization: NTLM hello"]), "");
        assert_eq!(page(&mut proxy, &[header]), "");
        assert_eq!(page(&mut proxy, &[header, "Authorization: NTLM alice"]), "alice", "{header}");
        assert_eq!(page(&mut proxy, &[header]), "", "{header}");
        assert_eq!(page(&mut proxy, &[header, "Authorization: NTLM nonsense"]), "", "{header}");
    }
}

#[test]
fn two_users_handshakes_may_interleave_on_one_connection_of_a_proxy() {
    let (gate, _origin) = start("trusted_proxies = '127.0.0.1'");
    let mut proxy = gate.connect();
    let mut send = |host: u8, word: &str| {
        page(&mut proxy, &[&format!("X-Forwarded-For: 192.0.2.{host}"), &format!("Authorization: NTLM {word}")])
    };
    let steps = [(1, "hello"), (2, "hello"), (3, "mallory"), (1, "alice"), (2, "bob")];
    assert_eq!(steps.map(|(host, word)| send(host, word)), ["", "", "", "alice", "bob"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_http2_clients_login_reaches_no_other_stream() {
    let (gate, _origin) = start("");
    let mut sender = http2::client_over(tokio::net::TcpStream::connect(&gate.address).await.unwrap()).await;
    for (credential, expected) in [(Some("NTLM hello"), ""), (Some("NTLM alice"), "alice"), (None, "")] {
        let request = credential.iter().fold(Request::get("http://a/"), |it, text| it.header("authorization", *text));
        let response = sender.send_request(request.body(Full::default()).unwrap()).await.unwrap();
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), expected);
    }
}
