//! How many connections the upstream gets, and who gets to use them.

use std::process::Command;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use crate::common::{Gate, Origin, Wire, eventually, start};
use crate::{OPEN, http2};

const SETTINGS: &str = "threads = 1\ntrusted_proxies = '127.0.0.1'\nbounds.upstream_connections = 16";
const GREEDY: &str = "X-Forwarded-For: 192.0.2.1";
const NEIGHBOUR: &str = "X-Forwarded-For: 192.0.2.2";
const WAITS: &str = "weirgate_upstream_waits_total";

fn send_many(gate: &Gate, count: usize, headers: &[&str]) -> Vec<Wire> {
    let mut wires: Vec<_> = (0..count).map(|_| gate.connect()).collect();
    wires.iter_mut().for_each(|wire| _ = wire.send("GET /", headers, b""));
    wires
}

#[test]
fn one_address_gets_a_share_of_the_connections_and_its_other_requests_wait() {
    let (gate, origin) = start(&format!("{SETTINGS}\ntimeouts.connect = '1min'{OPEN}"));
    let mut stuck = send_many(&gate, 40, &[GREEDY, "X-Hold: 1"]);
    eventually("all are placed", || gate.metric(WAITS) == 26.0 && origin.seen().len() == 14);
    gate.wait_for_log("bounds.upstream_connections is reached");
    assert_eq!(gate.status("GET /", &[NEIGHBOUR]), 200);
    eventually("the gauge is up to date", || gate.metric("weirgate_upstream_connections") == 15.0);
    origin.release();
    assert!(stuck.iter_mut().all(|wire| wire.read().unwrap().status() == 200));
    assert_eq!(origin.connections(), 15);
}

#[test]
fn a_request_that_waits_too_long_gets_503_and_a_tunnel_counts_until_it_ends() {
    let origin = Origin::scripted(|mut wire, _| {
        if wire.read().unwrap().header("upgrade").is_some() {
            wire.write("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n");
            wire.is_closed();
        } else {
            wire.reply("200", &["Connection: close"], b"ok");
        }
    });
    let settings = format!("threads = 1\nbounds.upstream_connections = 1\ntimeouts.connect = '1s'{OPEN}");
    let gate = Gate::start(&settings, &origin.address);
    let mut tunnel = gate.connect();
    assert_eq!(tunnel.ask("GET /", &["Connection: upgrade", "Upgrade: websocket"], b"").status(), 101);
    let refused = gate.ask("GET /", &[]);
    assert_eq!(refused.status(), 503);
    assert_eq!(refused.json()["detail"], "no connection to the upstream is free");
    assert_eq!(gate.metric("weirgate_upstream_errors_total{kind=\"busy\"}"), 1.0);
    drop(tunnel);
    eventually("the connection is free", || gate.status("GET /", &[]) == 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn one_address_gets_a_share_of_the_streams_to_an_http2_upstream() {
    let settings = format!("{}\ntimeouts.connect = '1min'{OPEN}", SETTINGS.replace("16", "2"));
    let gate = Gate::start(&settings, &http2::h2c_origin().await);
    let _unfinished = send_many(&gate, 200, &[GREEDY, "Transfer-Encoding: chunked"]);
    eventually("those past the share wait", || gate.metric(WAITS) == 25.0);
    assert_eq!(gate.status("GET /", &[NEIGHBOUR]), 200);
    eventually("the gauge is up to date", || gate.metric("weirgate_upstream_connections") == 2.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn by_default_a_stuck_upstream_leaves_descriptors_for_everything_else() {
    let origin = Origin::echo();
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new("sh");
    command.env_clear().args(["-c", "ulimit -n 256; exec \"$@\"", "sh", env!("CARGO_BIN_EXE_weirgate")]);
    command.args(["--listen", "0", "--threads", "1", "--limit", "9999/h", "--upstream", &origin.address]);
    command.arg("--state-file").arg(folder.path().join("state")).env("WEIRGATE_TRUSTED_PROXIES", "127.0.0.1");
    let gate = Gate::spawn(command, folder.into());
    for _ in 0..5 {
        let mut sender = http2::client_over(tokio::net::TcpStream::connect(&gate.address).await.unwrap()).await;
        for _ in 0..100 {
            let request = http::Request::get("http://a/").header("x-hold", 1).body(Default::default());
            tokio::spawn(sender.send_request(request.unwrap()));
        }
    }
    eventually("all are placed", || gate.metric(WAITS) as usize + origin.seen().len() == 500);
    assert!(origin.connections() <= 112, "{}", origin.connections());
    assert_eq!((gate.probe("/healthz").status(), gate.status("GET /", &[NEIGHBOUR])), (200, 200));
    assert_eq!(gate.admin::<String>("PING"), "PONG");
    eventually("a save has worked", || gate.metric("weirgate_state_saves_total{outcome=\"ok\"}") > 0.0);
}

#[test]
fn bursts_of_posts_share_their_connections() {
    let all_here = Arc::new(Barrier::new(50));
    let origin = Origin::scripted(move |mut wire, _| {
        while wire.read().is_ok() {
            all_here.wait();
            wire.reply("200", &[], b"ok");
        }
    });
    let gate = Gate::start(&format!("threads = 1{OPEN}"), &origin.address);
    let mut wires: Vec<_> = (0..50).map(|_| gate.connect()).collect();
    let mut allowed = 50;
    let mut last_began = Instant::now();
    for _ in 0..12 {
        let began = Instant::now();
        wires.iter_mut().for_each(|wire| _ = wire.send("POST /", &[], b"event"));
        assert!(wires.iter_mut().all(|wire| wire.read().unwrap().status() == 200));
        // On a machine that has stalled, new connections are right.
        if std::mem::replace(&mut last_began, began).elapsed() >= Duration::from_millis(750) {
            allowed += 50;
        }
        std::thread::sleep(Duration::from_millis(300));
    }
    assert!(origin.connections() <= allowed, "{}", origin.connections());
}

#[test]
fn a_post_never_takes_a_connection_that_the_server_may_be_closing() {
    // The worst case: the close crosses the request on the wire.
    let origin = Origin::scripted(|mut wire, number| {
        if wire.read().is_ok() {
            wire.reply("200", &[], number.to_string().as_bytes());
            _ = wire.read();
        }
    });
    let gate = Gate::start(&format!("threads = 1{OPEN}"), &origin.address);
    assert_eq!(gate.connect().ask("POST /", &[], b"pay").text(), "0");
    std::thread::sleep(Duration::from_millis(900));
    assert_eq!(gate.connect().ask("POST /", &[], b"pay").text(), "1");
}

#[cfg(target_os = "linux")]
#[test]
fn the_table_of_descriptors_is_grown_before_any_client_comes() {
    let (gate, _origin) = start(OPEN);
    let status = std::fs::read_to_string(format!("/proc/{}/status", gate.pid())).unwrap();
    let size: usize = status.lines().find_map(|line| line.strip_prefix("FDSize:")).unwrap().trim().parse().unwrap();
    assert!(size >= 1024, "{size}");
}
