//! Timeouts and bounds. Each test shortens one timeout and waits for its effect; none measures how long that takes.

use std::io::ErrorKind;
use std::process::Command;

use crate::OPEN;
use crate::common::{Gate, Origin, eventually, start};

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
    let (mut events, mut socket) = (gate.connect(), gate.connect());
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

#[test]
fn out_of_file_descriptors_it_closes_new_connections_and_recovers() {
    let origin = Origin::echo();
    let mut command = Command::new("sh");
    command
        .args(["-c", r#"ulimit -n 64 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_weirgate")])
        .env("WEIRGATE_BOUNDS__CONNECTIONS", "999");
    command.args(["--listen", "127.0.0.1:0", "--threads", "1", "--limit", "999/h", "--upstream", &origin.address]);
    let gate = Gate::spawn(command, tempfile::tempdir().unwrap().into());
    let flood: Vec<_> = (0..80).map(|_| gate.connect()).collect();
    gate.wait_for_log("the limit on open files is nearly reached");
    drop(flood);
    eventually("they are gone", || gate.metric("weirgate_connections") == 0.0);
    assert_eq!(gate.status("GET /", &[]), 200);
}

#[test]
fn a_client_that_never_reads_its_short_answers_loses_its_connection() {
    let (gate, _origin) = start("timeouts.body = '100ms'\npolicy.api.deny = true");
    let (mut wire, requests) = (gate.connect(), "GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(1000));
    let failure = std::iter::repeat_with(|| wire.0.get_mut().write_all(requests.as_bytes())).find_map(Result::err);
    assert!(matches!(failure.unwrap().kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe));
}
