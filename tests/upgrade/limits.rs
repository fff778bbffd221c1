//! The limits stay exact through an upgrade.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{fs, thread};

use http_body_util::Empty;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Signal, kill_process};

use crate::common::{Gate, Redis, Wire, eventually};
use crate::service::{Service, has_ended};

const LOG: &str = "rate:api:127.0.0.1";
const METERED: &str = "policy.api = { limit = '100/h', concurrent = 1, actual_cost = { header = 'X-Cost' } }\n";

/// A request that the upstream holds, and that will cost 30.
fn held(service: &Service) -> Wire {
    let seen = service.origin.seen().len();
    let mut wire = service.connect();
    wire.send("GET /", &["X-Hold: 1", "X-Reply: X-Cost: 30"], b"");
    service.origin.wait_for(seen + 1);
    wire
}

/// A connection that the present process has accepted. It is not idle, so it stays open however slow the test is.
pub fn half_sent_to(service: &Service, path: &str) -> Wire {
    let mut wire = service.connect();
    wire.write(format!("GET {path} HTTP/1.1\r\nHost: api.test\r\n"));
    // Connections are accepted in order. This one is malformed, so it spends nothing.
    assert_eq!(service.connect().write("?\r\n\r\n").read().unwrap().status(), 400);
    wire
}

fn half_sent(service: &Service) -> Wire {
    half_sent_to(service, "/")
}

fn exact_under_load(more_settings: &str) {
    const LIMIT: usize = 10;
    let service =
        Service::start(&format!("policy.api = {{ limit = '{LIMIT}/h', key = 'header:Key' }}\n{more_settings}"));
    let sent = AtomicUsize::new(0);
    let is_over = AtomicBool::new(false);
    // Eight clients at a time fill their logs, and then go as far over.
    let key = |number: usize| format!("{}-{}", number / (8 * 2 * LIMIT), number % 8);
    let address = service.address.as_str();
    let ask = |keeps_alive: bool| {
        let mut wire = Wire::connect(address);
        for _ in (0..50_000).take_while(|_| !is_over.load(SeqCst)) {
            let response = wire.ask("POST /", &[&format!("Key: {}", key(sent.fetch_add(1, SeqCst)))], b"body");
            assert!(matches!(response.status(), 200 | 429), "{response:?}");
            if !keeps_alive || response.header("connection") == Some("close") {
                wire = Wire::connect(address);
            }
        }
    };
    thread::scope(|scope| {
        for keeps_alive in [true, true, true, false] {
            scope.spawn(move || ask(keeps_alive));
        }
        (0..8).for_each(|_| _ = service.upgrade());
        is_over.store(true, SeqCst);
    });
    let mut expected = BTreeMap::new();
    (0..sent.into_inner()).for_each(|number| *expected.entry(key(number)).or_insert(0) += 1);
    expected.values_mut().for_each(|count| *count = LIMIT.min(*count));
    let mut passed = BTreeMap::new();
    service.origin.seen().iter().for_each(|seen| *passed.entry(seen.header("key").unwrap().into()).or_insert(0) += 1);
    assert_eq!(passed, expected);
}

#[test]
fn under_load_no_request_fails_and_exactly_the_limit_passes() {
    exact_under_load("");
}

#[test]
#[ignore = "needs redis-server"]
fn a_shared_store_stays_exact_too() {
    let redis = Redis::start();
    exact_under_load(&redis.section());
}

#[test]
fn a_request_on_an_old_connection_is_decided_on_the_new_logs_and_settings() {
    let mut service = Service::start("policy.api.limit = '2/h'");
    let [mut first, mut second, mut third] = [(); 3].map(|()| half_sent(&service));
    assert_eq!(service.status("GET /", &[]), 200);
    service.upgrade();
    fs::write(service.path("weirgate.toml"), "policy.api.limit = '4/h'").unwrap();
    service.admin::<()>("RL.RELOAD");
    assert_eq!(service.status("GET /", &[]), 200);

    let response = first.write("\r\n").read().unwrap();
    assert_eq!((response.status(), response.header("connection")), (200, Some("close")));
    assert!(response.header("ratelimit").unwrap().contains(";r=1;"), "{response:?}");
    assert_eq!(service.passes(5, "GET /", &[]), 1);
    assert_eq!(second.write("\r\n").read().unwrap().status(), 429);
    service.admin::<()>("RL.BLOCK 127.0.0.1 1h");
    assert_eq!(third.write("\r\n").read().unwrap().status(), 403);
    assert!(service.gate.wait().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_http2_stream_finishes_and_its_connection_is_sent_away() {
    let mut service = Service::start(METERED);
    let stream = TokioIo::new(tokio::net::TcpStream::connect(&service.address).await.unwrap());
    let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    let connection = tokio::spawn(connection);
    let request = http::Request::get("http://api.test/").header("X-Hold", "1").header("X-Reply", "X-Cost: 100");
    let response = tokio::spawn(sender.send_request(request.body(Empty::<&[u8]>::new()).unwrap()));
    service.origin.wait_for(1);
    service.upgrade();
    service.origin.release();
    assert_eq!(response.await.unwrap().unwrap().status(), 200);
    connection.await.unwrap().unwrap();
    assert!(service.gate.wait().success());
    assert_eq!(service.status("GET /", &[]), 429);
}

#[test]
fn an_http2_client_that_ignores_goaway_does_not_keep_the_old_process() {
    const REFUSED_STREAM: [u8; 4] = [0, 0, 0, 7];
    let mut service = Service::start("policy.api.limit = '1M/h'");
    let mut wire = service.connect();
    wire.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
    let mut streams = (1u32..).step_by(2);
    // Sends HEAD / on a new stream, and gives the type and payload of that stream's first frame. It answers no ping.
    let mut ask = || {
        let id = streams.next().unwrap().to_be_bytes();
        wire.write([&[0, 0, 11, 1, 5][..], &id, b"\x02\x04HEAD\x86\x84\x01\x01a"].concat());
        loop {
            let head = wire.bytes(9).unwrap();
            let payload = wire.bytes(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize).unwrap();
            if head[5..] == id {
                return (head[3], payload);
            }
        }
    };
    assert_eq!(ask().0, 1);
    service.upgrade();
    eventually("a new stream is refused", || ask() == (3, REFUSED_STREAM.into()));
    assert!(service.gate.wait().success());
}

#[test]
fn the_old_process_follows_blocks_for_waiters_and_where_no_policy_applies() {
    let service = Service::start(
        "trusted_proxies = '127.0.0.1'\npolicy.api = { match.path = '/', limit = '1/h', max_wait = '1d' }",
    );
    assert_eq!(service.status("GET /", &[]), 200);
    let mut waiting = service.connect();
    waiting.send("GET /", &[], b"");
    eventually("it waits", || service.admin::<u32>(&format!("ZCARD {LOG}")) == 2);
    service.admin::<()>("RL.BLOCK 192.0.2.1 1h");
    let [mut blocked, mut unblocked] = [(); 2].map(|()| half_sent_to(&service, "/other"));
    service.upgrade();
    service.admin::<()>("RL.BLOCK 127.0.0.1 1h");
    service.admin::<()>("RL.UNBLOCK 192.0.2.1");
    assert_eq!(waiting.read().unwrap().status(), 403);
    assert_eq!(blocked.write("\r\n").read().unwrap().status(), 403);
    assert_eq!(unblocked.write("X-Forwarded-For: 192.0.2.1\r\n\r\n").read().unwrap().status(), 200);
}

fn settles_through_three_upgrades(more_settings: &str) {
    let mut service = Service::start(&format!("{METERED}{more_settings}"));
    let mut wire = held(&service);
    let processes = [(); 3].map(|()| service.upgrade());
    eventually("the processes in between have gone", || processes[..2].iter().all(|id| has_ended(*id)));
    assert_eq!(service.status("GET /", &[]), 429);
    service.origin.release();
    assert_eq!(wire.read().unwrap().status(), 200);
    assert!(service.gate.wait().success());
    eventually("the slot is free", || service.admin::<u32>(&format!("ZCARD {LOG}:busy")) == 0);
    let response = service.ask("GET /", &[]);
    assert!(response.header("ratelimit").unwrap().contains(";r=69;"), "{response:?}");
}

#[test]
fn a_request_in_the_first_process_settles_and_frees_its_slot_in_the_fourth() {
    settles_through_three_upgrades("");
}

#[test]
#[ignore = "needs redis-server"]
fn a_request_in_an_old_process_settles_once_in_a_shared_store() {
    let redis = Redis::start();
    settles_through_three_upgrades(&redis.section());
}

#[test]
#[ignore = "needs redis-server"]
fn in_an_outage_one_process_counts_and_the_store_later_gets_every_entry() {
    let mut redis = Redis::start();
    redis.kill();
    let mut service = Service::start(&format!("policy.api.limit = '3/h'\n{}", redis.section()));
    let mut late = half_sent(&service);
    assert_eq!(service.passes(2, "GET /", &[]), 2);
    service.upgrade();
    assert_eq!(service.passes(2, "GET /", &[]), 1);
    assert_eq!(late.write("\r\n").read().unwrap().status(), 429);
    assert!(service.gate.wait().success());
    service.next_message("limits are shared through the store", || redis.revive());
    assert_eq!(service.admin::<u32>(&format!("ZCARD {LOG}")), 3);
}

#[test]
fn the_slots_of_an_old_process_that_is_killed_are_freed() {
    let service = Service::start(METERED);
    let _wire = held(&service);
    service.upgrade();
    assert_eq!(service.status("GET /", &[]), 429);
    service.signal(Signal::KILL);
    eventually("the slot is free", || service.status("GET /", &[]) == 200);
}

#[test]
fn a_waiting_request_waits_on_and_a_later_ban_reaches_it() {
    let service = Service::start("policy.api = { limit = '1/h', max_wait = '1d' }");
    assert_eq!(service.status("GET /", &[]), 200);
    let mut waiting = service.connect();
    waiting.send("GET /", &[], b"");
    eventually("it waits", || service.admin::<u32>(&format!("ZCARD {LOG}")) == 2);
    service.upgrade();
    service.admin::<()>("RL.BAN api 127.0.0.1 1h");
    assert_eq!(waiting.read().unwrap().status(), 429);
    assert_eq!(service.admin::<u32>(&format!("ZCARD {LOG}")), 1);
}

#[test]
fn every_key_and_the_state_file_pass_over_and_a_shutdown_ends_both_processes() {
    let settings = "state_file = 'state'\nshutdown.timeout = '100ms'\npolicy.api.limit = '5/h'";
    let mut service = Service::start(settings);
    for command in
        ["RL.BAN api 10.0.0.1 1h", "RL.OVERRIDE api 10.0.0.2 9/h 1h", "ZADD scores 1.5 a 2 b", "EXPIRE scores 9999"]
    {
        service.admin::<()>(command);
    }
    let _wire = held(&service);
    let dump = |gate: &Gate| {
        let keys = gate.keys().into_iter().chain(["scores".into()]);
        let content =
            |key| (gate.admin(&format!("ZRANGE {key} 0 -1 WITHSCORES")), gate.admin(&format!("PEXPIRETIME {key}")));
        keys.map(content).collect::<Vec<(Vec<String>, i64)>>()
    };
    let before = dump(&service);
    assert_eq!(before.len(), 4);
    let new = service.upgrade();
    assert_eq!(dump(&service), before);

    service.wait_for_log("upgraded");
    let mut rival = crate::common::weirgate();
    rival
        .args(["--upstream", "1", "--limit", "1/s", "--listen", "127.0.0.1:0", "--state-file"])
        .arg(service.path("state"));
    assert!(String::from_utf8_lossy(&rival.output().unwrap().stderr).contains("another process holds"));

    assert_eq!(service.status("GET /", &[]), 200);
    let last = dump(&service);
    kill_process(new, Signal::TERM).unwrap();
    assert!(service.gate.wait().success());
    eventually("the new process has gone", || has_ended(new));
    let members = |dump: Vec<(Vec<String>, i64)>| dump.into_iter().map(|(members, _)| members).collect::<Vec<_>>();
    assert_eq!(
        members(dump(&Gate::start_in(service.folder.clone(), settings, &service.origin.address))),
        members(last)
    );
}
