//! Timeouts and bounds. Each test shortens one timeout and waits for its effect; none measures how long that takes.

use std::io::ErrorKind;
use std::process::Command;

use bytes::Bytes;
use http::Request;
use http_body_util::Full;

use crate::OPEN;
use crate::common::{Gate, Origin, Wire, eventually, start};
use crate::http2::client_over;

#[test]
fn slow_heads_and_idle_connections_are_closed_each_by_its_own_timeout() {
    let (gate, _origin) = start(&format!("timeouts.header = '500ms'{OPEN}"));
    let mut idle = gate.connect();
    idle.ask("GET /", &[], b"");
    assert!(gate.connect().is_closed());
    assert!(gate.connect().write("GET / HTTP/1.1\r\nHost:").is_closed());
    assert_eq!(idle.ask("GET /", &[], b"").status(), 200);
    assert!(idle.write("GET / HT").is_closed());

    gate.reload(&format!("timeouts = {{ idle = '50ms', header = '1h' }}{OPEN}"));
    let mut idle = gate.connect();
    assert!(idle.ask("GET /", &[], b"").status() == 200 && idle.is_closed());
}

#[test]
fn a_stalled_upload_is_a_408_and_a_silent_upstream_a_504() {
    let (gate, _origin) = start(&format!("timeouts = {{ body = '100ms', response = '100ms' }}{OPEN}"));
    assert_eq!(gate.connect().send("POST /", &["Content-Length: 9"], b"").write("half").read().unwrap().status(), 408);
    let response = gate.ask("GET /", &["X-Hold: 1"]);
    assert_eq!((response.status(), &response.json()["detail"]), (504, &"the upstream took too long to answer".into()));
}

#[test]
fn a_client_that_stops_reading_loses_its_connection_and_its_slot() {
    let origin = Origin::scripted(|mut wire, _| {
        wire.read().unwrap();
        wire.reply("200", &[], &vec![0; 64 << 20]);
    });
    let gate = Gate::start("timeouts.body = '100ms'\npolicy.api.concurrent = 1", &origin.address);
    let mut wire = gate.connect();
    wire.send("GET /", &[], b"").head().unwrap();
    eventually("the slot is free", || gate.keys().is_empty());
}

#[test]
fn a_quiet_stream_outlasts_the_other_timeouts() {
    let origin = Origin::scripted(|mut wire, _| match wire.read().unwrap().target() {
        "/never" => _ = wire.is_closed(),
        "/events" => _ = wire.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").is_closed(),
        _ => _ = wire.write("HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\n").is_closed(),
    });
    let gate = Gate::start(
        "timeouts = { response = '1s', body = '50ms', idle = '50ms' }\npolicy.api.concurrent = 9",
        &origin.address,
    );
    let mut events = gate.connect();
    let mut socket = gate.connect();
    assert_eq!(events.send("GET /events", &[], b"").head().unwrap().status(), 200);
    assert_eq!(socket.ask("GET /socket", &["Connection: upgrade", "Upgrade: websocket"], b"").status(), 101);
    assert_eq!(gate.status("GET /never", &[]), 504);
    assert_eq!(gate.admin::<u32>("ZCARD rate:api:127.0.0.1:busy"), 2);
}

#[test]
fn a_head_over_its_bound_is_a_431() {
    let (gate, _origin) = start(OPEN);
    assert_eq!(gate.status("GET /", &[&format!("Cookie: {}", "a".repeat(60_000))]), 200);
    assert_eq!(gate.status("GET /", &[&format!("Cookie: {}", "a".repeat(70_000))]), 431);
}

#[test]
fn connections_past_a_bound_are_closed_until_there_is_room() {
    for bound in ["connections", "connections_per_address"] {
        let (gate, _origin) = start(&format!("bounds.{bound} = 2{OPEN}"));
        let mut held = vec![gate.connect(), gate.connect()];
        assert!(gate.connect().is_closed());
        assert_eq!(held[1].ask("GET /", &[], b"").status(), 200);
        assert_eq!(gate.metric(&format!("weirgate_connections_refused_total{{bound=\"{bound}\"}}")), 1.0);
        held.pop();
        eventually("there is room", || gate.metric("weirgate_connections") == 1.0);
        assert_eq!(gate.status("GET /", &[]), 200);
    }
}

/// Only Linux answers on all of 127/8.
#[cfg(target_os = "linux")]
#[test]
fn one_loopback_address_leaves_an_eighth_of_the_connections_to_the_others() {
    use std::net::SocketAddr;

    use socket2::{Domain, Socket, Type};

    let (gate, _origin) = start(&format!("bounds.connections = 32{OPEN}"));
    let connect = |_| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 2], 0)).into()).unwrap();
        socket.connect(&gate.address.parse::<SocketAddr>().unwrap().into()).unwrap();
        socket
    };
    let _held: Vec<_> = (0..32).map(connect).collect();
    assert_eq!(gate.status("GET /", &[]), 200);
    assert_eq!(gate.metric("weirgate_connections_refused_total{bound=\"connections_per_address\"}"), 4.0);
}

#[test]
fn behind_the_proxy_protocol_each_client_has_its_own_share_of_connections() {
    let (gate, _origin) = start(&format!(
        "proxy_protocol = true\ntrusted_proxies = '127.0.0.1'\nbounds.connections_per_address = 1{OPEN}"
    ));
    let connect = |client: &str| {
        let mut wire = gate.connect();
        wire.write(format!("PROXY TCP4 {client} 127.0.0.1 1000 80\r\n"));
        wire
    };
    let mut held = connect("192.0.2.1");
    assert_eq!(held.ask("GET /", &[], b"").status(), 200);
    assert!(connect("192.0.2.1").is_closed());
    assert_eq!(connect("192.0.2.2").ask("GET /", &[], b"").status(), 200);
    gate.wait_for_log("bounds.connections_per_address is reached");
}

#[test]
fn unfinished_bodies_from_one_address_leave_room_for_other_logins() {
    const SIZE: usize = 4 << 20;
    let (gate, _origin) = start("trusted_proxies = '127.0.0.1'\npolicy.login = { key = 'form:user', limit = '99/h' }");
    let form = "Content-Type: application/x-www-form-urlencoded";
    let login = |from: &str| gate.connect().ask("POST /", &[form, from], b"user=alice").status();
    let nearly_all = vec![b'a'; SIZE - 1];
    let unfinished = |_| {
        let mut wire = gate.connect();
        wire.send("POST /", &[form, "X-Forwarded-For: 192.0.2.1", &format!("Content-Length: {SIZE}")], b"");
        wire.write(&nearly_all);
        wire
    };
    let held: Vec<Wire> = (0..65).map(unfinished).collect();
    eventually("the excess is refused", || {
        gate.metric("weirgate_held_bodies_refused_total{bound=\"address\"}") >= 57.0
    });
    assert_eq!(login("X-Forwarded-For: 192.0.2.2"), 200);
    assert!((1.0..=8.0).contains(&(gate.metric("weirgate_held_body_bytes") / SIZE as f64).ceil()));
    gate.wait_for_log("no room to hold a request's body");
    drop(held);
    eventually("nothing is held", || gate.metric("weirgate_held_body_bytes") == 0.0);
    assert_eq!(login("X-Forwarded-For: 192.0.2.1"), 200);
}

fn gate_with_open_files(limit: u32, settings: &str, origin: &Origin) -> Gate {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("weirgate.toml"), format!("threads = 1\nstate_file = 'state'\n{settings}{OPEN}"))
        .unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", &format!(r#"ulimit -n {limit} && exec "$@""#), "sh", env!("CARGO_BIN_EXE_weirgate")]);
    command.args(["--listen", "127.0.0.1:0", "--upstream", &origin.address, "--config"]);
    command.arg(folder.path().join("weirgate.toml"));
    Gate::spawn(command, folder.into())
}

fn assert_health_checks_the_admin_port_and_saves_work(gate: &Gate) {
    let saves = |outcome| gate.metric(&format!("weirgate_state_saves_total{{outcome=\"{outcome}\"}}"));
    assert_eq!(gate.probe("/healthz").status(), 200);
    let before = saves("ok");
    assert_eq!(gate.admin::<u32>("ZADD board 1 a"), 1);
    eventually("it has saved", || saves("ok") > before);
    assert_eq!(saves("failed"), 0.0);
}

#[test]
fn clients_cannot_take_the_reserved_descriptors_whatever_their_bound() {
    let origin = Origin::echo();
    let gate = gate_with_open_files(128, "bounds = { connections = 999, connections_per_address = 999 }", &origin);
    let flood: Vec<_> = (0..140).map(|_| gate.connect()).collect();
    gate.wait_for_log("the limit on open files is nearly reached");
    assert_health_checks_the_admin_port_and_saves_work(&gate);
    drop(flood);
    eventually("they are gone", || gate.metric("weirgate_connections") == 0.0);
    assert_eq!(gate.status("GET /", &[]), 200);
}

/// A quarter of the usual limit and of the clients, so that this process stays within its own limit.
#[test]
fn a_stuck_upstream_and_many_clients_leave_the_reserved_descriptors() {
    let origin = Origin::echo();
    let gate = gate_with_open_files(256, "bounds.connections_per_address = 175", &origin);
    let mut clients: Vec<_> = (0..175).map(|_| gate.connect()).collect();
    eventually("all are accepted", || gate.metric("weirgate_connections") == 175.0);
    clients.iter_mut().for_each(|wire| _ = wire.send("GET /", &["X-Hold: 1"], b""));
    origin.wait_for(8);
    assert_health_checks_the_admin_port_and_saves_work(&gate);
}

#[test]
fn one_address_behind_a_balancer_and_a_stuck_upstream_leave_descriptors_for_another() {
    let origin = Origin::echo();
    let gate = gate_with_open_files(256, "trusted_proxies = '127.0.0.1'\ntimeouts.connect = '1h'", &origin);
    let mut stuck = Vec::new();
    for sent in 1..=175 {
        stuck.push(gate.connect());
        stuck[sent - 1].send("GET /", &["X-Hold: 1", "X-Forwarded-For: 192.0.2.1"], b"");
        eventually("it is admitted", || gate.admin::<usize>("ZCARD rate:all:192.0.2.1") == sent);
    }
    assert_eq!(gate.status("GET /", &["X-Forwarded-For: 192.0.2.2"]), 200);
    assert!(gate.metric("weirgate_descriptors_refused_total") > 0.0);
}

#[test]
fn uploads_that_are_held_only_for_a_method_pass_when_there_is_no_room() {
    const SIZE: usize = 4 << 20;
    let (gate, _origin) = start("policy.p = { match = { method = 'DELETE' }, limit = '1/h' }");
    let head = ["Content-Type: application/x-www-form-urlencoded", &format!("Content-Length: {SIZE}")];
    let mut uploads: Vec<Wire> = (0..10).map(|_| gate.connect()).collect();
    uploads.iter_mut().for_each(|wire| _ = wire.send("POST /", &head, b"").write(vec![b'a'; SIZE - 1]));
    eventually("some find no room", || gate.metric("weirgate_held_bodies_refused_total{bound=\"address\"}") > 0.0);
    for mut wire in uploads {
        assert_eq!(wire.write("a").read().unwrap().body.len(), SIZE);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_upstream_and_many_streams_leave_the_reserved_descriptors() {
    let origin = Origin::echo();
    let gate = gate_with_open_files(256, "", &origin);
    for _ in 0..5 {
        let mut sender = client_over(tokio::net::TcpStream::connect(&gate.address).await.unwrap()).await;
        for _ in 0..64 {
            let request = Request::get("http://a/").header("x-hold", 1).body(Full::<Bytes>::default());
            tokio::spawn(sender.send_request(request.unwrap()));
        }
    }
    origin.wait_for(20);
    assert_health_checks_the_admin_port_and_saves_work(&gate);
}

#[test]
fn silent_connections_to_the_metrics_port_make_room_for_a_health_check() {
    let gate = gate_with_open_files(256, "", &Origin::echo());
    let _silent: Vec<_> = (0..300).map(|_| Wire::connect(&gate.metrics)).collect();
    assert_health_checks_the_admin_port_and_saves_work(&gate);
}

#[test]
fn a_client_that_never_reads_its_short_answers_loses_its_connection() {
    let (gate, _origin) = start("timeouts.body = '100ms'\npolicy.api.deny = true");
    let mut wire = gate.connect();
    let requests = "GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(1000);
    let failure = std::iter::repeat_with(|| wire.0.get_mut().write_all(requests.as_bytes())).find_map(Result::err);
    assert!(matches!(failure.unwrap().kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe));
}
