//! TLS, Unix sockets and the PROXY protocol.

use std::fs;
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned};
use tempfile::TempDir;

use crate::common::{Gate, Origin, Wire, start, weirgate};
use crate::{OPEN, http2};

const TLS: &str = "tls = { cert_file = 'cert.pem', key_file = 'key.pem' }";

fn new_certificate(folder: &Path) {
    let made = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    fs::write(folder.join("cert.pem"), made.cert.pem()).unwrap();
    fs::write(folder.join("key.pem"), made.signing_key.serialize_pem()).unwrap();
}

pub fn folder_with_certificate() -> Arc<TempDir> {
    let folder = tempfile::tempdir().unwrap();
    new_certificate(folder.path());
    folder.into()
}

fn trusting(folder: &Path, protocol: &str) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(folder.join("cert.pem")).unwrap()).unwrap();
    let builder =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = vec![protocol.into()];
    config.into()
}

fn secure(gate: &Gate, address: &str) -> Wire {
    let connection =
        ClientConnection::new(trusting(gate.folder.path(), "http/1.1"), "localhost".try_into().unwrap()).unwrap();
    Wire::over(StreamOwned::new(connection, TcpStream::connect(address).unwrap()))
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_and_operators_use_tls_and_a_new_certificate_needs_no_restart() {
    let origin = Origin::echo();
    let settings = format!("{TLS}\nadmin.{TLS}{OPEN}");
    let gate = Gate::start_in(folder_with_certificate(), &settings, &origin.address);
    for _ in 0..2 {
        assert_eq!(secure(&gate, &gate.address).ask("POST /", &[], &[1; 200_000]).body.len(), 200_000);
        assert_eq!(origin.last().header("x-forwarded-proto"), Some("https"));
        assert_eq!(secure(&gate, &gate.admin).write("PING\r\n").line().unwrap(), "+PONG");
        new_certificate(gate.folder.path());
        gate.reload(&settings);
    }
    let stream = tokio::net::TcpStream::connect(&gate.address).await.unwrap();
    let connector = tokio_rustls::TlsConnector::from(trusting(gate.folder.path(), "h2"));
    let mut sender =
        http2::client_over(connector.connect("localhost".try_into().unwrap(), stream).await.unwrap()).await;
    let request = http::Request::get("https://localhost/").body(Default::default()).unwrap();
    assert_eq!(sender.send_request(request).await.unwrap().status(), 200);
}

/// Starts an echoing upstream that offers these protocols in its handshake, and returns its URL.
pub async fn https_origin(folder: &Path, offered: &[&str]) -> String {
    let chain = vec![CertificateDer::from_pem_file(folder.join("cert.pem")).unwrap()];
    let key = PrivateKeyDer::from_pem_file(folder.join("key.pem")).unwrap();
    let builder =
        ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions().unwrap();
    let mut config = builder.with_no_client_auth().with_single_cert(chain, key).unwrap();
    config.alpn_protocols = offered.iter().map(|&protocol| protocol.into()).collect();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let upstream = format!("https://localhost:{}", listener.local_addr().unwrap().port());
    let plain = Origin::echo();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (Ok(mut stream), address) = (acceptor.accept(stream).await, plain.address.clone()) else {
                continue;
            };
            match stream.get_ref().1.alpn_protocol() {
                Some(b"h2") => tokio::spawn(http2::serve_echo(stream)),
                _ => tokio::spawn(async move {
                    let _ = tokio::io::copy_bidirectional(
                        &mut stream,
                        &mut tokio::net::TcpStream::connect(address).await.unwrap(),
                    )
                    .await;
                }),
            };
        }
    });
    upstream
}

#[tokio::test(flavor = "multi_thread")]
async fn an_https_upstream_is_verified_and_spoken_to_in_the_version_it_picks_unless_that_is_held_to_http1() {
    let both = ["h2", "http/1.1"];
    for (offered, may_use_http2) in [(&both[..1], true), (&both[1..], true), (&both[..], true), (&both[..], false)] {
        let folder = folder_with_certificate();
        let upstream = https_origin(folder.path(), offered).await;
        let settings = format!("upstream_ca_file = 'cert.pem'\nupstream_http2 = {may_use_http2}{OPEN}");
        let gate = Gate::start_in(folder, &settings, &upstream);
        for _ in 0..3 {
            let response = gate.connect().ask("POST /", &[], b"hello");
            assert_eq!(
                (response.text(), response.header("seen").is_some()),
                ("hello", may_use_http2 && offered[0] == "h2")
            );
        }
        if offered.contains(&"http/1.1") {
            let login = gate.ask("GET /", &["Authorization: NTLM hello"]);
            assert_eq!((login.status(), login.header("seen")), (200, None), "NTLM needs HTTP/1.1");
        }
        assert_eq!(Gate::start_in(folder_with_certificate(), &settings, &upstream).status("GET /", &[]), 502);
    }
}

#[test]
fn unix_sockets_work_on_both_sides_even_after_a_kill_and_their_peer_is_trusted() {
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let socket = |name: &str| format!("unix:{}", folder.path().join(name).display());
    let listener = UnixListener::bind(folder.path().join("app")).unwrap();
    std::thread::spawn(move || {
        for mut wire in listener.incoming().flatten().map(Wire::over) {
            wire.read().unwrap();
            wire.reply("200", &["Connection: close"], b"ok");
        }
    });
    for _ in 0..2 {
        let mut command = weirgate();
        command.args([
            "--listen",
            &socket("gate"),
            "--upstream",
            &socket("app"),
            "--limit",
            "9/h",
            "--state-file",
            "none",
        ]);
        let gate = Gate::spawn(command, folder.clone());
        assert_eq!(gate.ask("GET /", &["X-Forwarded-For: 203.0.113.7"]).text(), "ok");
        assert_eq!(gate.keys(), ["rate:default:203.0.113.7"]);
    }
}

#[test]
fn the_proxy_protocol_names_the_client_only_from_a_trusted_peer() {
    let (gate, origin) = start(&format!("proxy_protocol = true\ntrusted_proxies = '127.0.0.1'{OPEN}"));
    let version_2 = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\0\x02\x02\x7f\0\0\x01\x01\0\0\x50";
    let headers: [(&[u8], _); 3] = [
        (b"PROXY TCP4 192.0.2.1 127.0.0.1 1000 80\r\n", "192.0.2.1"),
        (version_2, "192.0.2.2"),
        (b"PROXY UNKNOWN\r\n", "1.1.1.1, 127.0.0.1"),
    ];
    for (header, chain) in headers {
        assert_eq!(gate.connect().write(header).ask("GET /", &["X-Forwarded-For: 1.1.1.1"], b"").status(), 200);
        assert_eq!(origin.last().header("x-forwarded-for"), Some(chain));
    }
    assert!(gate.connect().send("GET /", &[], b"").is_closed());
    gate.reload(&format!("proxy_protocol = true\ntrusted_proxies = '10.0.0.1'{OPEN}"));
    assert_eq!(gate.connect().write(headers[0].0).read().unwrap().status(), 400);
}
