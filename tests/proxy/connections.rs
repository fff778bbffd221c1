//! A client's connection between requests, and what it can and cannot do to its own timeouts.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::OPEN;
use crate::common::{Gate, Origin, PATIENCE, Wire, eventually, start};
use crate::http2::h2c_origin;
use crate::transports::{folder_with_certificate, https_origin};

const UPGRADE: [&str; 2] = ["Connection: upgrade", "Upgrade: websocket"];

/// Takes any body and answers `ok`. After an upgrade it echoes lines.
fn sink() -> Origin {
    Origin::scripted(|mut wire, _| {
        while let Ok(request) = wire.read() {
            if request.header("upgrade").is_none() {
                wire.reply("200", &[], b"ok");
                continue;
            }
            wire.write("HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\n");
            while let Ok(line) = wire.line() {
                wire.write(line + "\r\n");
            }
        }
    })
}

/// Each connection that `open` makes must soon cost less than `most_kib`. `benches/endure` gives the exact figures.
#[cfg(target_os = "linux")]
fn assert_idle_cost(most_kib: usize, open: impl Fn(&Gate) -> Wire) {
    const COUNT: usize = 200;
    let origin = sink();
    let gate = Gate::start(&format!("threads = 1{OPEN}"), &origin.address);
    let kib = || -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", gate.pid())).unwrap();
        status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    };
    let _warm_up: Vec<_> = (0..20).map(|_| open(&gate)).collect();
    let before = kib();
    let _idle: Vec<_> = (0..COUNT).map(|_| open(&gate)).collect();
    eventually("the idle connections hold no buffers", || kib() < before + COUNT * most_kib);
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_connection_holds_no_buffer_even_after_an_upload() {
    let body = vec![b'x'; 1 << 20];
    assert_idle_cost(8, |gate| {
        let mut wire = gate.connect();
        // The second request makes it a busy connection, which keeps its buffers for a moment.
        assert_eq!([wire.ask("GET /", &[], b"").status(), wire.ask("POST /", &[], &body).status()], [200; 2]);
        wire
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_quiet_websocket_holds_no_buffer() {
    let line = "x".repeat(20_000);
    assert_idle_cost(8, |gate| {
        let mut wire = gate.connect();
        assert_eq!(wire.ask("GET /", &UPGRADE, b"").status(), 101);
        assert!(wire.write(format!("{line}\r\n")).line().unwrap() == line);
        wire
    });
}

#[test]
fn a_request_that_begins_in_the_packet_of_the_one_before_is_read_whole() {
    let (gate, origin) = start(OPEN);
    let second = "\r\nPOST /second HTTP/1.1\r\nHost: a\r\nContent-Length: 4\r\n\r\nbody";
    for cut in 0..second.len() {
        let mut wire = gate.connect();
        let (early, late) = second.split_at(cut);
        assert_eq!(wire.write(format!("GET / HTTP/1.1\r\nHost: a\r\n\r\n{early}")).read().unwrap().status(), 200);
        assert_eq!(wire.write(late).read().unwrap().text(), "body", "cut at {cut}");
    }
    assert_eq!(origin.seen().len(), 2 * second.len());
}

#[test]
fn the_rest_of_an_unread_body_is_never_taken_for_a_request() {
    let hidden = "GET /hidden HTTP/1.1\r\nHost: a\r\n\r\n";
    for (settings, status) in [("policy.api.deny = true", 403), (OPEN, 413)] {
        let origin = Origin::scripted(|mut wire, _| {
            wire.head().unwrap();
            wire.reply("413", &[], b"");
        });
        let gate = Gate::start(settings, &origin.address);
        let mut wire = gate.connect();
        wire.send("POST /", &[&format!("Content-Length: {}", hidden.len())], b"");
        assert_eq!(wire.read().unwrap().status(), status);
        assert!(wire.write(hidden).is_closed());
    }
}

#[test]
fn empty_lines_do_not_keep_an_idle_connection_open() {
    let (gate, _origin) = start(&format!("timeouts = {{ idle = '300ms', header = '1h' }}{OPEN}"));
    let mut wire = gate.connect();
    wire.ask("GET /", &[], b"");
    eventually("it is closed", || wire.0.get_mut().write_all(b"\r\n").is_err());
}

#[test]
fn calling_an_http1_request_grpc_does_not_lengthen_its_timeouts() {
    let (gate, _origin) = start(&format!("timeouts = {{ body = '100ms', response = '100ms' }}{OPEN}"));
    for kind in ["Content-Type: application/grpc", "Content-Type: application/grpc-web"] {
        let stalled = gate.connect().send("POST /", &[kind, "Content-Length: 9"], b"").write("half").read().unwrap();
        let unanswered = gate.connect().ask("POST /", &[kind, "X-Hold: 1"], b"whole");
        assert_eq!([stalled.header("grpc-status"), unanswered.header("grpc-status")], [Some("4"); 2]);
    }
}

#[test]
fn requests_that_cannot_be_parsed_are_counted() {
    let (gate, origin) = start(OPEN);
    let targets = ["/?a=\"b\"", "/?a=<b", "/?a=b>", "/<a", "/a>", "/a b"];
    for target in targets {
        assert_eq!(gate.status(&format!("GET {target}"), &[]), 400, "{target}");
    }
    assert_eq!(gate.status("GET /", &["No Name: 1"]), 400);
    assert_eq!(gate.status("GET /", &["A: 1"; 101]), 431);
    let mut frames = Frames::connect(&gate, 100);
    frames.request(1, "/?a=<b", &[]).until(1, RST_STREAM);
    assert_eq!(frames.request(3, "/", &[]).until(3, DATA).payload, b"ok");
    let count = |kind| gate.metric(&format!("weirgate_malformed_requests_total{{kind=\"{kind}\"}}")) as usize;
    eventually("they are counted", || [count("syntax"), count("too_large")] == [targets.len() + 2, 1]);
    assert_eq!(origin.seen().len(), 1);
}

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;

/// HTTP/2 by hand, since a client library opens its windows by itself.
struct Frames(TcpStream);

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frames {
    /// Each stream starts with this `window`; the connection's is large.
    fn connect(gate: &Gate, window: u32) -> Self {
        let mut socket = TcpStream::connect(&gate.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
        let mut frames = Self(socket);
        frames.send(SETTINGS, 0, 0, &[&[0, 4], &window.to_be_bytes()[..]].concat()).open_window(0, 1 << 30);
        frames
    }

    fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) -> &mut Self {
        let length = (payload.len() as u32).to_be_bytes();
        self.0.write_all(&[&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()).unwrap();
        self
    }

    fn open_window(&mut self, stream: u32, by: u32) -> &mut Self {
        self.send(WINDOW_UPDATE, 0, stream, &by.to_be_bytes())
    }

    /// With a `content-type`, it is a POST whose body is yet to come.
    fn request(&mut self, stream: u32, path: &str, headers: &[(&str, &str)]) -> &mut Self {
        let has_body = headers.iter().any(|(name, _)| *name == "content-type");
        let method = if has_body { "POST" } else { "GET" };
        let mut block = Vec::new();
        for (name, value) in
            [(":method", method), (":scheme", "http"), (":authority", "a"), (":path", path)].iter().chain(headers)
        {
            block.extend([&[0, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()].concat());
        }
        self.send(HEADERS, if has_body { END_HEADERS } else { END_HEADERS | END_STREAM }, stream, &block)
    }

    fn read(&mut self) -> Frame {
        let mut head = [0; 9];
        self.0.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        self.0.read_exact(&mut payload).unwrap();
        Frame { kind: head[3], flags: head[4], stream: u32::from_be_bytes(head[5..].try_into().unwrap()), payload }
    }

    fn until(&mut self, stream: u32, kind: u8) -> Frame {
        std::iter::repeat_with(|| self.read()).find(|frame| (frame.stream, frame.kind) == (stream, kind)).unwrap()
    }

    /// As [`Self::until`], but it sends `nudge` and a PING again and again meanwhile.
    fn busily_until(&mut self, stream: u32, kind: u8, nudge: impl Fn(&mut Self)) -> Frame {
        let deadline = Instant::now() + PATIENCE;
        self.send(PING, 0, 0, &[0; 8]);
        loop {
            assert!(Instant::now() < deadline, "no frame of kind {kind} on stream {stream}");
            match self.read() {
                frame if (frame.stream, frame.kind) == (stream, kind) => return frame,
                Frame { kind: PING, .. } => {
                    std::thread::sleep(Duration::from_millis(20));
                    nudge(self);
                    self.send(PING, 0, 0, &[0; 8]);
                }
                _ => {}
            }
        }
    }
}

/// Answers `/N` with N bytes, and anything else with the start of a stream that then stays quiet.
fn source() -> Origin {
    Origin::scripted(|mut wire, _| {
        while let Ok(request) = wire.read() {
            match request.target()[1..].parse() {
                Ok(length) => wire.reply("200", &[], &vec![b'x'; length]),
                Err(_) => _ = wire.write("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"),
            }
        }
    })
}

#[test]
fn a_stream_whose_window_stays_shut_times_out_alone_with_pings_or_without() {
    let origin = source();
    let gate = Gate::start("timeouts.body = '150ms'\npolicy.api.concurrent = 9", &origin.address);
    // From a first byte that never fits, to a last piece that nearly does.
    for (window, length) in [(0, 2), (0, 4 << 20), (65_535, 4 << 20), (65_535, 100_000), (1, 20_000)] {
        for pings in [false, true] {
            let mut frames = Frames::connect(&gate, window);
            frames.request(1, "/events", &[]).open_window(1, 100).until(1, DATA);
            frames.request(3, &format!("/{length}"), &[]);
            match pings {
                true => frames.busily_until(3, RST_STREAM, |_| {}),
                false => frames.until(3, RST_STREAM),
            };
            assert_eq!(frames.request(5, "/2", &[]).open_window(5, 2).until(5, DATA).payload, b"xx");
            eventually("only the quiet sibling is in flight", || {
                gate.admin::<u32>("ZCARD rate:api:127.0.0.1:busy") == 1
            });
        }
    }
}

#[test]
fn a_stream_whose_window_opens_a_little_at_a_time_gets_every_byte() {
    let origin = source();
    let gate = Gate::start(OPEN, &origin.address);
    for length in [1, 16_384, 16_385, 65_536, 65_537, 1_000_000] {
        let mut frames = Frames::connect(&gate, 5000);
        frames.request(1, &format!("/{length}"), &[]);
        let mut received = 0;
        loop {
            let frame = frames.until(1, DATA);
            received += frame.payload.len();
            if frame.flags & END_STREAM != 0 {
                break;
            }
            frames.open_window(1, frame.payload.len() as u32);
        }
        assert_eq!(received, length);
    }
}

#[test]
fn pings_do_not_keep_an_idle_connection_open() {
    let (gate, _origin) = start(&format!("timeouts.idle = '300ms'{OPEN}"));
    assert_eq!(Frames::connect(&gate, 100).busily_until(0, GOAWAY, |_| {}).payload[4..8], [0; 4]);
}

#[test]
fn neither_empty_frames_nor_a_grpc_type_lengthen_an_upload_to_an_http1_upstream() {
    let (gate, _origin) = start(&format!("timeouts.body = '200ms'{OPEN}"));
    let mut frames = Frames::connect(&gate, 1000);
    frames.request(1, "/", &[("content-type", "text/plain")]);
    frames.busily_until(1, HEADERS, |frames| _ = frames.send(DATA, 0, 1, b""));
    assert!(String::from_utf8(frames.until(1, DATA).payload).unwrap().contains("408"));
    frames.request(3, "/", &[("content-type", "application/grpc")]);
    assert_eq!(frames.until(3, HEADERS).flags & END_STREAM, END_STREAM);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grpc_call_to_an_http2_upstream_may_pause_for_longer_than_an_upload() {
    let gate = Gate::start(&format!("timeouts.body = '100ms'{OPEN}"), &h2c_origin().await);
    let mut frames = Frames::connect(&gate, 1000);
    frames.request(1, "/", &[("content-type", "application/grpc")]).until(1, HEADERS);
    frames.request(3, "/", &[("content-type", "text/plain")]).until(3, RST_STREAM);
    assert_eq!(frames.send(DATA, 0, 1, b"message").until(1, DATA).payload, b"message");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_grpc_type_lengthens_no_timeout_when_an_https_upstream_picks_http1() {
    let folder = folder_with_certificate();
    let upstream = https_origin(folder.path(), &["http/1.1"]).await;
    let timeouts = "timeouts = { body = '200ms', response = '200ms', stream = '1h' }";
    let gate = Gate::start_in(folder, &format!("upstream_ca_file = 'cert.pem'\n{timeouts}{OPEN}"), &upstream);
    let grpc = ("content-type", "application/grpc");
    let mut frames = Frames::connect(&gate, 1000);
    // First the client is silent, and then the upstream.
    assert_eq!(frames.request(1, "/", &[grpc]).until(1, HEADERS).flags & END_STREAM, END_STREAM);
    frames.request(3, "/", &[grpc, ("x-hold", "1")]).send(DATA, END_STREAM, 3, b"message");
    assert_eq!(frames.until(3, HEADERS).flags & END_STREAM, END_STREAM);
    assert_eq!(gate.metric("weirgate_upstream_errors_total{kind=\"timeout\"}"), 1.0);
}
