//! Reloads, restarts, shutdown and logs.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::process::Signal;

use crate::OPEN;
use crate::common::{Gate, Origin, eventually, start, weirgate};

fn limit_in_force(gate: &Gate, count: u32) {
    eventually("the new limit applies", || {
        gate.ask("GET /", &[]).header("ratelimit-policy").unwrap().contains(&format!("q={count};"))
    });
}

#[test]
fn a_file_is_reloaded_however_it_is_replaced() {
    let (gate, _origin) = start("policy.api.limit = '1/h'");
    let file = gate.path("weirgate.toml");
    let settings = |count| format!("policy.api.limit = '{count}/h'");
    fs::write(&file, settings(2)).unwrap();
    limit_in_force(&gate, 2);

    // As Kubernetes does it: the file is a link through a folder's link, and that one is swapped.
    for count in [3, 4] {
        let version = gate.path(format!("..{count}"));
        fs::create_dir(&version).unwrap();
        fs::write(version.join("weirgate.toml"), settings(count)).unwrap();
        symlink(&version, gate.path("..new")).unwrap();
        fs::rename(gate.path("..new"), gate.path("..data")).unwrap();
        if !file.is_symlink() {
            symlink("..data/weirgate.toml", gate.path("link")).unwrap();
            fs::rename(gate.path("link"), &file).unwrap();
        }
        limit_in_force(&gate, count);
    }
}

#[test]
fn a_reload_keeps_every_log_and_a_broken_file_changes_nothing() {
    let (gate, _origin) = start("policy.api.limit = '1/10min'");
    assert_eq!(gate.passes(2, "GET /", &[]), 1);
    for broken in ["", "policy.api.limit = '1/", "policy.api.limt = '9/h'"] {
        gate.reload(broken);
        assert_eq!((gate.status("GET /", &[]), gate.metric("weirgate_settings_stale")), (429, 1.0));
    }
    gate.wait_for_log("did you mean `limit`?");
    gate.reload("threads = 7\npolicy.api.limit = '1/d'\npolicy.added.limit = '5/s'");
    assert!(gate.admin::<i64>("PTTL rate:api:127.0.0.1") > 80_000_000, "a longer window extends the expiry");
    assert_eq!((gate.status("GET /", &[]), gate.metric("weirgate_settings_stale")), (429, 0.0));
    gate.wait_for_log("a restart is needed for the change to threads");
}

#[test]
fn reloads_under_load_fail_no_request_and_refill_no_quota() {
    let settings =
        |n| format!("policy.api.limit = '1000000/h'\npolicy.once = {{ match.path = '/once', limit = '1/{n}h' }}");
    let (gate, _origin) = start(&settings(1));
    let done = AtomicBool::new(false);
    assert_eq!(gate.status("GET /once", &[]), 200);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut wire = gate.connect();
            while !done.load(SeqCst) {
                assert_eq!(
                    (wire.ask("GET /", &[], b"").status(), wire.ask("GET /once", &[], b"").status()),
                    (200, 429)
                );
            }
        });
        (2..50).for_each(|n| gate.reload(&settings(n)));
        done.store(true, SeqCst);
    });
}

#[test]
fn sigterm_fails_readiness_serves_on_finishes_requests_and_ignores_idle_connections() {
    let (mut gate, origin) = start(&format!("shutdown = {{ delay = '1h' }}{OPEN}"));
    assert_eq!(gate.probe("/readyz").status(), 200);
    gate.signal(Signal::TERM);
    eventually("it is not ready", || gate.probe("/readyz").status() == 503);
    assert_eq!((gate.status("GET /", &[]), gate.probe("/healthz").status()), (200, 200));
    gate.signal(Signal::INT);
    assert!(gate.wait().success());

    let mut gate = Gate::start(&format!("shutdown.timeout = '1h'{OPEN}"), &origin.address);
    let mut unused = gate.connect();
    let mut idle = gate.connect();
    let mut busy = gate.connect();
    idle.ask("GET /", &[], b"");
    busy.send("GET /", &["X-Hold: 1"], b"");
    origin.wait_for(3);
    gate.signal(Signal::TERM);
    assert!(idle.is_closed() && unused.is_closed());
    origin.release();
    assert_eq!(busy.read().unwrap().text(), "ok");
    assert!(gate.wait().success());
}

#[test]
fn a_request_that_never_ends_holds_up_the_exit_only_until_the_deadline() {
    let (mut gate, origin) = start(&format!("shutdown.timeout = '50ms'{OPEN}"));
    let mut stuck = gate.connect();
    stuck.send("GET /", &["X-Hold: 1"], b"");
    origin.wait_for(1);
    assert!(gate.stop().success());
}

#[test]
fn at_shutdown_waiting_requests_get_503_and_their_entries_back() {
    let settings = "state_file = 'state'\npolicy.api = { limit = '250/h', max_wait = '1d' }";
    let (mut gate, origin) = start(settings);
    let entries = |gate: &Gate| gate.admin::<u32>("ZCARD rate:api:127.0.0.1");
    assert_eq!(gate.passes(250, "GET /", &[]), 250);
    let mut waiters: Vec<_> = (0..500).map(|_| gate.connect()).collect();
    waiters.iter_mut().for_each(|wire| _ = wire.send("GET /", &[], b""));
    eventually("all are waiting", || entries(&gate) == 750);
    gate.signal(Signal::TERM);
    for mut wire in waiters {
        let response = wire.read().unwrap();
        assert_eq!((response.status(), response.header("retry-after")), (503, Some("1")));
    }
    assert!(gate.wait().success());
    assert_eq!(entries(&Gate::start_in(gate.folder.clone(), settings, &origin.address)), 250);
}

#[test]
fn at_shutdown_a_request_that_waits_for_a_slot_gets_503_and_the_one_in_flight_ends() {
    let (mut gate, origin) = start("policy.api = { concurrent = 1, max_wait = '1h' }");
    let mut in_flight = gate.connect();
    in_flight.send("GET /", &["X-Hold: 1"], b"");
    origin.wait_for(1);
    let mut waiter = gate.connect();
    waiter.send("GET /", &[], b"");
    eventually("it is accepted", || gate.metric("weirgate_connections") == 2.0);
    gate.signal(Signal::TERM);
    assert_eq!(waiter.read().unwrap().status(), 503);
    origin.release();
    assert!(in_flight.read().unwrap().status() == 200 && gate.wait().success());
}

const KEPT: &str = "state_file = 'state'\npolicy.api.limit = '2/d'";

#[test]
fn quotas_survive_a_clean_stop_and_a_kill_after_a_save() {
    let (mut gate, origin) = start(KEPT);
    assert_eq!((gate.passes(1, "GET /", &[]), gate.admin::<u32>("ZADD board 1 a")), (1, 1));
    assert!(gate.stop().success());
    let mut gate = Gate::start_in(gate.folder.clone(), KEPT, &origin.address);
    assert_eq!((gate.passes(1, "GET /", &[]), gate.admin::<u32>("ZCARD board")), (1, 1));
    eventually("it has saved", || gate.metric("weirgate_state_saves_total{outcome=\"ok\"}") > 0.0);

    let second =
        weirgate().args(["--upstream", "127.0.0.1:1", "--config"]).arg(gate.path("weirgate.toml")).output().unwrap();
    assert!(
        second.status.code() == Some(2) && String::from_utf8_lossy(&second.stderr).contains("another process holds")
    );
    gate.signal(Signal::KILL);
    gate.wait();
    assert_eq!(Gate::start_in(gate.folder.clone(), KEPT, &origin.address).passes(3, "GET /", &[]), 0);
}

#[test]
fn the_state_is_kept_by_default_and_an_unusable_default_place_is_only_reported() {
    let origin = Origin::echo();
    let folder = Arc::new(tempfile::tempdir().unwrap());
    let run = |home: &str| {
        let mut command = weirgate();
        command.env("XDG_STATE_HOME", folder.path().join(home)).args([
            "--limit",
            "1/d",
            "--upstream",
            &origin.address,
            "--listen",
        ]);
        command.arg(format!("unix:{}/gate", folder.path().display()));
        let mut gate = Gate::spawn(command, folder.clone());
        let status = gate.status("GET /", &[]);
        assert!(gate.stop().success());
        (status, gate.log().contains("quotas will refill"))
    };
    fs::write(folder.path().join("a-file"), "").unwrap();
    assert_eq!([run("home"), run("home"), run("a-file")], [(200, false), (429, false), (200, true)]);
}

#[test]
fn the_default_state_file_follows_a_reload_to_another_upstream() {
    let (origins, folder) = ([Origin::echo(), Origin::echo()], Arc::new(tempfile::tempdir().unwrap()));
    let [first, second] = origins.each_ref().map(|origin| {
        let listen = folder.path().join("gate");
        format!("listen = 'unix:{}'\nupstream = '{}'\npolicy.api.limit = '3/d'", listen.display(), origin.address)
    });
    let run = || {
        let mut command = weirgate();
        command.env("STATE_DIRECTORY", folder.path()).arg("--config").arg(folder.path().join("weirgate.toml"));
        Gate::spawn(command, folder.clone())
    };
    fs::write(folder.path().join("weirgate.toml"), first).unwrap();
    for settings in [None, Some(second)] {
        let mut gate = run();
        assert_eq!(gate.status("GET /", &[]), 200);
        settings.inspect(|settings| gate.reload(settings));
        assert!(gate.stop().success());
    }
    assert_eq!(run().passes(3, "GET /", &[]), 1);
    let names = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(names.filter(|path| path.extension().is_some_and(|found| found == "state")).count(), 1);
}

#[test]
fn logs_are_json_with_no_credential_and_a_clients_text_stays_text() {
    let (mut gate, origin) = start(
        "log = { format = 'json', level = 'debug', access = 'access.log' }\nstate_file = 'state'\npolicy.api = { key = 'bearer', limit = '1/h' }",
    );
    assert_eq!(gate.passes(2, "GET /a\"b%0a?token=hunter2", &["Authorization: Bearer hunter2"]), 1);
    let metrics = gate.probe("/metrics").text().to_owned();
    gate.stop();
    let access = fs::read_to_string(gate.path("access.log")).unwrap();
    let lines: Vec<serde_json::Value> = access.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let fields = |line: &serde_json::Value| {
        ["path", "status", "outcome", "policy", "client"].map(|name| line[name].to_string()).join(" ")
    };
    assert_eq!(fields(&lines[0]), r#""/a\"b%0a" 200 "admitted" "api" "f52fbd32b2b3b86f""#);
    assert_eq!(fields(&lines[1]), r#""/a\"b%0a" 429 "refused" "api" "f52fbd32b2b3b86f""#);
    assert_eq!(lines[0]["id"], origin.last().header("x-request-id").unwrap());
    assert!(gate.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()));
    let state = String::from_utf8_lossy(&fs::read(gate.path("state")).unwrap()).into_owned();
    assert!(!metrics.contains("f52fbd32") && ![access, gate.log(), metrics, state].concat().contains("hunter2"));
}

/// The kernel holds most of the response when the connection ends. A plain close would let the late bytes drop it.
#[test]
#[cfg(target_os = "linux")]
fn a_response_arrives_whole_though_its_connection_ends_and_the_client_then_sends_more() {
    use std::io::Read;

    const HTTP1: &[u8] = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n";
    const CLOSING: &[u8] = b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n";
    // The preface, a wide window for streams and for the connection, and `GET /`.
    const HTTP2: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\x06\x04\0\0\0\0\0\0\x04\x10\0\0\0\
        \0\0\x04\x08\0\0\0\0\0\x10\0\0\0\0\0\x06\x01\x05\0\0\0\x01\x82\x86\x84\x01\x01a";
    const PREFACE_AND_SETTINGS: usize = 39;
    const LENGTH: usize = 300_000;
    let origin = Origin::scripted(|mut wire, _| {
        while let Ok(request) = wire.read() {
            wire.reply("200", &[], &vec![b'~'; if request.target() == "/" { LENGTH } else { 1 }]);
        }
    });
    for (request, idle) in [(CLOSING, "50ms"), (HTTP1, "50ms"), (HTTP1, "1h"), (HTTP2, "50ms"), (HTTP2, "1h")] {
        let gate =
            Gate::start(&format!("threads = 1\ntimeouts.idle = '{idle}'\npolicy.api.concurrent = 9"), &origin.address);
        let mut wire = gate.connect();
        wire.write(request);
        eventually("the response has been passed on", || {
            gate.metric(r#"weirgate_upstream_responses_total{status="200"}"#) == 1.0 && gate.keys().is_empty()
        });
        // The end of a later, idle connection of the same kind shows that this one's time is up too.
        let mut witness = gate.connect();
        if request == HTTP2 {
            witness.write(&HTTP2[..PREFACE_AND_SETTINGS]).bytes(1).unwrap();
        } else {
            witness.ask("GET /short", &[], b"");
        }
        if idle == "1h" {
            gate.signal(Signal::TERM);
        }
        witness.0.read_to_end(&mut Vec::new()).unwrap();
        let mut received = Vec::new();
        let _ = wire.write("\r\n").0.read_to_end(&mut received);
        assert!(received.iter().filter(|byte| **byte == b'~').count() >= LENGTH, "{}", request.escape_ascii());
    }
}
