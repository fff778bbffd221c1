//! HTTP/1 through the proxy, with well-behaved peers and others.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier};

use crate::OPEN;
use crate::common::{Gate, Origin, Wire, start};

fn before(script: impl Fn(Wire, usize) + Send + Sync + 'static) -> Gate {
    Gate::start(&format!("threads = 1{OPEN}"), &Origin::scripted(script).address)
}

fn answering(response: &'static str) -> Gate {
    before(move |mut wire, _| {
        wire.head().unwrap();
        wire.write(response);
    })
}

#[test]
fn the_upstream_gets_the_target_as_sent_and_our_own_forwarding_headers() {
    let (gate, origin) = start(OPEN);
    let lies = ["X-Forwarded-For: 1.2.3.4", "X_Forwarded_Proto: https", "Forwarded: for=1.2.3.4", "X-Real-IP: 1.2.3.4"];
    let hops = [
        "Connection: X-Foo, X-Forwarded-For, Host",
        "X-Foo: 1",
        "Keep-Alive: 5",
        "Proxy-Authorization: x",
        "X-Kept: é",
    ];
    let replies = [
        "X-Reply: Set-Cookie: a=1",
        "X-Reply: Set-Cookie: b=2",
        "X-Reply: Connection: X-Bar",
        "X-Reply: X-Bar: 1",
        "X-Reply: X-Empty:",
    ];
    let response = gate.ask("GET //a/../%7e;x?q=%zz&&", &[&lies[..], &hops, &replies].concat());
    assert_eq!(
        (response.all("set-cookie"), response.header("x-bar"), response.header("x-empty")),
        (vec!["a=1", "b=2"], None, Some(""))
    );
    assert_eq!(response.line, "HTTP/1.1 200 Status");

    let seen = origin.last();
    assert_eq!(seen.line, "GET //a/../%7e;x?q=%zz&& HTTP/1.1");
    let mut headers: Vec<String> =
        seen.headers.iter().filter(|(name, _)| !name.starts_with("x-re")).map(|(n, v)| format!("{n}: {v}")).collect();
    headers.sort();
    assert_eq!(
        headers,
        [
            "host: api.test",
            "x-forwarded-for: 127.0.0.1",
            "x-forwarded-host: api.test",
            "x-forwarded-proto: http",
            "x-kept: é"
        ]
    );
    assert_eq!(seen.header("x-real-ip"), None);
}

#[test]
fn a_trusted_proxys_headers_and_a_requests_own_id_are_passed_on() {
    let (gate, origin) = start(&format!("trusted_proxies = ['127.0.0.0/8']{OPEN}"));
    gate.ask(
        "GET /",
        &["X-Forwarded-For: 1.1.1.1", "X-Forwarded-For: 2.2.2.2", "X-Forwarded-Proto: https", "X-Request-Id: mine"],
    );
    let seen = origin.last();
    assert_eq!(seen.all("x-forwarded-for"), ["1.1.1.1, 2.2.2.2, 127.0.0.1"]);
    assert_eq!((seen.all("x-forwarded-proto"), seen.all("x-request-id")), (vec!["https"], vec!["mine"]));
    assert_eq!(gate.keys(), ["rate:all:2.2.2.2"]);
}

#[test]
fn bodies_of_every_size_and_framing_arrive_whole() {
    let (gate, origin) = start(OPEN);
    let mut wire = gate.connect();
    let mut random = fastrand::Rng::with_seed(5);
    for size in [1, 4096, 4097, 70_000, 3_000_000] {
        let body: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(size).collect();
        assert!(wire.ask("POST /", &[], &body).body == body, "{size} bytes with a length");
        wire.send("POST /", &["Transfer-Encoding: chunked", "Trailer: X-Sum"], b"");
        for chunk in body.chunks(random.usize(size / 9 + 1..=size)) {
            wire.write(format!("{:x}\r\n", chunk.len())).write(chunk).write("\r\n");
        }
        assert!(wire.write("0\r\nX-Sum: 1\r\n\r\n").read().unwrap().body == body, "{size} bytes in chunks");
        assert_eq!(origin.last().trailers, [("x-sum".into(), "1".into())]);
    }
    assert_eq!(wire.ask("HEAD /", &[], b"").header("content-length"), Some("2"));
    assert_eq!(wire.ask("POST /", &["Content-Length: 0"], b"").text(), "ok");
    assert_eq!(origin.last().all("content-length"), ["0"]);
}

#[test]
fn pipelined_requests_and_later_clients_share_one_upstream_connection() {
    let (gate, origin) = start(&format!("threads = 1{OPEN}"));
    let mut wire = gate.connect();
    wire.write(
        "GET /1 HTTP/1.1\r\nHost: a\r\nX-Status: 201\r\n\r\nGET /2 HTTP/1.1\r\nHost: a\r\nX-Status: 202\r\n\r\n",
    );
    assert_eq!(
        [wire.read().unwrap().status(), wire.read().unwrap().status(), gate.status("GET /", &[])],
        [201, 202, 200]
    );
    assert_eq!(origin.connections(), 1);
}

#[test]
fn http_1_0_works_on_either_side() {
    let gate = answering("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n");
    let response = gate.connect().write("GET / HTTP/1.0\r\n\r\n").read().unwrap();
    assert_eq!((response.text(), response.header("transfer-encoding")), ("hi", None));
    let gate = answering("HTTP/1.0 200 OK\r\n\r\nuntil the close");
    assert_eq!(gate.ask("GET /", &[]).text(), "until the close");
}

#[test]
fn interim_responses_are_passed_over_and_trailers_passed_on() {
    let gate = answering(
        "HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n\
         HTTP/1.1 200 OK\r\nTrailer: X-Sum\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nX-Sum: 7\r\n\r\n",
    );
    let response = gate.ask("GET /", &["TE: trailers"]);
    assert_eq!(
        (response.text(), response.header("link"), &response.trailers[..]),
        ("hi", None, &[("x-sum".into(), "7".into())][..])
    );
}

#[test]
fn a_request_that_could_be_read_in_two_ways_goes_no_further() {
    let (gate, origin) = start(OPEN);
    for request in [
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\ncontent-LENGTH: 5\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: +1\r\n\r\na",
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding : chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n",
        "GET / HTTP/1.1\r\nHost: a/login?\r\n\r\n",
        "GET / HTTP/1.1\r\n\r\n",
        "GET elsewhere.test:80 HTTP/1.1\r\nHost: a\r\n\r\n",
        "CONNECT elsewhere.test:443 HTTP/1.1\r\nHost: elsewhere.test\r\n\r\n",
    ] {
        let mut wire = gate.connect();
        assert_eq!(wire.write(request).read().unwrap().status(), 400, "{request:?}");
        assert!(wire.is_closed(), "{request:?}");
    }
    assert!(origin.seen().is_empty());
    assert_eq!(gate.status("GET http://user@elsewhere.test?q", &[]), 200);
    assert_eq!((origin.last().target(), origin.last().all("host")), ("/?q", vec!["elsewhere.test"]));
}

#[test]
fn an_upstream_that_is_absent_or_talks_nonsense_is_a_502() {
    let gate = Gate::start(OPEN, "unix:/nonexistent/weirgate-test.sock");
    assert_eq!(gate.ask("GET /", &[]).json()["detail"], "cannot connect to the upstream");
    assert_eq!(gate.metric("weirgate_upstream_errors_total{kind=\"connect\"}"), 1.0);
    for response in [
        "",
        "SSH-2.0\r\n\r\n",
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: unasked\r\n\r\n",
    ] {
        assert_eq!(answering(response).status("GET /", &[]), 502, "{response:?}");
    }
}

#[test]
fn a_response_that_dies_midway_never_looks_complete() {
    for response in [
        "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf",
        "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n",
    ] {
        let gate = answering(response);
        let mut wire = gate.connect();
        let head = wire.send("GET /", &[], b"").head().unwrap();
        assert!(head.status() == 200 && wire.body_of(head).is_err());
        assert!(gate.connect().write("GET / HTTP/1.0\r\n\r\n").read().is_err());
    }
}

#[test]
fn an_idle_close_is_retried_only_where_that_is_harmless() {
    let arrivals = Arc::new(AtomicUsize::new(0));
    let counter = arrivals.clone();
    // Every connection answers one request, and closes on the next.
    let gate = before(move |mut wire, _| {
        wire.read().unwrap();
        wire.reply("200", &[], b"ok");
        if wire.read().is_ok_and(|request| request.line.starts_with("POST")) {
            counter.fetch_add(1, SeqCst);
        }
    });
    let mut wire = gate.connect();
    assert!((0..10).all(|_| wire.ask("GET /", &[], b"").status() == 200));
    assert_eq!(gate.admin::<u32>("ZCARD rate:all:127.0.0.1"), 10);
    let failures = (0..10).filter(|_| gate.connect().ask("POST /", &[], b"pay").status() == 502).count();
    assert!(failures > 0 && failures == arrivals.load(SeqCst), "a POST that was written is never sent again");
}

#[test]
fn a_connection_that_the_upstream_has_closed_is_not_used() {
    let closed = Arc::new(Barrier::new(2));
    let signal = closed.clone();
    let gate = before(move |mut wire, _| {
        wire.read().unwrap();
        wire.reply("200", &[], b"ok");
        drop(wire);
        signal.wait();
    });
    for _ in 0..50 {
        assert_eq!(gate.connect().ask("POST /", &[], b"pay").status(), 200);
        closed.wait();
    }
}

const EXPECT: [&str; 2] = ["Expect: 100-continue", "Content-Length: 5"];

#[test]
fn continue_is_the_upstreams_to_say() {
    let origin = Origin::scripted(|mut wire, _| {
        while let Ok(head) = wire.head() {
            if head.target() == "/private" {
                return wire.reply("401", &[], b"who?");
            }
            let request = wire.write("HTTP/1.1 100 Continue\r\n\r\n").body_of(head).unwrap();
            wire.reply("200", &[], &request.body);
        }
    });
    let gate = Gate::start("policy.api.limit = '2/h'", &origin.address);
    let mut wire = gate.connect();
    assert_eq!(wire.ask("PUT /", &EXPECT, b"").status(), 100);
    assert_eq!(wire.write("hello").read().unwrap().text(), "hello");
    assert_eq!(gate.status("PUT /private", &EXPECT), 401);
    assert_eq!(gate.status("PUT /", &EXPECT), 429);
}

#[test]
fn a_client_that_writes_a_large_body_before_reading_still_gets_an_early_answer() {
    let origin = Origin::scripted(|mut wire, _| {
        wire.head().unwrap();
        wire.reply("413", &[], b"too large");
        while wire.bytes(1024).is_ok() {}
    });
    let gate = Gate::start("policy.api.limit = '1/h'", &origin.address);
    for status in [413, 429] {
        let response = gate.connect().ask("POST /", &[], &vec![0; 5 << 20]);
        assert_eq!(response.status(), status);
        assert!(status == 413 || response.header("connection") == Some("close"));
    }
    assert_eq!(
        gate.connect().ask("POST /", &[], b"small").header("connection"),
        None,
        "a small body keeps its connection"
    );
}

#[test]
fn headers_and_each_event_are_delivered_as_they_are_sent() {
    let step = Arc::new(Barrier::new(2));
    let next = step.clone();
    let gate = before(move |mut wire, _| {
        wire.read().unwrap();
        wire.write("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n");
        for event in ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\n\r\n"] {
            next.wait();
            wire.write(event);
        }
    });
    let mut wire = gate.connect();
    assert_eq!(wire.send("GET /events", &[], b"").head().unwrap().status(), 200);
    for event in ["one", "two", ""] {
        step.wait();
        assert_eq!(wire.chunk().unwrap(), event.as_bytes());
    }
}

#[test]
fn an_upgrade_is_one_request_that_holds_its_slot_and_h2c_is_never_passed_on() {
    let origin = Origin::scripted(|mut wire, _| {
        let Some(protocol) = wire.read().unwrap().header("upgrade").map(String::from) else {
            return wire.reply("200", &["Connection: close"], b"plain");
        };
        wire.write(format!(
            "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: {protocol}\r\n\r\nhello\r\n"
        ));
        while let Ok(line) = wire.line() {
            wire.write(format!("{line}!\r\n"));
        }
    });
    let gate = Gate::start("policy.api = { limit = '9/h', concurrent = 1 }", &origin.address);
    assert_eq!(
        gate.ask("GET /", &["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAA"]).text(),
        "plain"
    );
    let mut wire = gate.connect();
    wire.write("GET / HTTP/1.1\r\nHost: a\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\nearly\r\n");
    let response = wire.head().unwrap();
    assert_eq!(
        (response.status(), response.header("upgrade"), response.header("connection")),
        (101, Some("websocket"), Some("upgrade"))
    );
    assert_eq!(
        [wire.line().unwrap(), wire.line().unwrap(), wire.write("late\r\n").line().unwrap()],
        ["hello", "early!", "late!"]
    );
    assert_eq!((gate.status("GET /", &[]), gate.admin::<u32>("ZCARD rate:api:127.0.0.1")), (429, 2));
    drop(wire);
    crate::common::eventually("the slot is free", || gate.keys().len() == 1);
}

#[test]
fn an_upload_that_the_upstream_accepts_at_once_still_arrives_whole() {
    let (report, received) = std::sync::mpsc::channel();
    let gate = before(move |mut wire, _| {
        let head = wire.head().unwrap();
        wire.reply("202", &[], b"queued");
        report.send(wire.body_of(head).unwrap().body.len()).unwrap();
    });
    let mut wire = gate.connect();
    assert_eq!(wire.ask("POST /", &["Content-Length: 300000"], b"").status(), 202);
    wire.write([0; 300_000]);
    assert_eq!(received.recv_timeout(crate::common::PATIENCE), Ok(300_000));
}

#[test]
fn the_last_response_of_a_connection_arrives_even_if_more_was_sent() {
    let (gate, origin) = start(OPEN);
    for (number, request) in (1..).zip(["GET / HTTP/1.0\r\n", "GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"]) {
        let mut wire = gate.connect();
        wire.write(format!("{request}X-Hold: 1\r\n\r\n"));
        origin.wait_for(number);
        wire.write("\r\n\r\n");
        origin.release();
        assert_eq!(wire.read().unwrap().text(), "ok");
        assert!(wire.is_closed());
    }
}
