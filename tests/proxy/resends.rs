//! HTTP/2 upstreams that turn requests away, written frame by frame: libraries only ever say goodbye gently.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::OPEN;
use crate::common::{Gate, Origin, Wire};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;
const FIRST_WINDOW: usize = 65_535;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Answer,
    /// A GOAWAY that names the stream before.
    GoAway,
    /// A GOAWAY that names this stream, and then no answer.
    Crash,
    Reset(u32),
}

fn frame(wire: &mut Wire, kind: u8, flags: u8, stream: u32, payload: &[u8]) -> io::Result<()> {
    let length = (payload.len() as u32).to_be_bytes();
    wire.0.get_mut().write_all(&[&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat())
}

fn digest(body: &[u8]) -> String {
    sha1_smol::Sha1::from(body).digest().to_string()
}

/// Answers with the digest of the body. A stream that is not to be answered hears so only once the client has sent
/// all that it can.
fn serve(mut wire: Wire, fate_of: impl Fn(usize) -> Fate, processed: &AtomicUsize) -> io::Result<()> {
    wire.bytes(24)?;
    frame(&mut wire, SETTINGS, 0, 0, &[])?;
    frame(&mut wire, WINDOW_UPDATE, 0, 0, &(1u32 << 30).to_be_bytes())?;
    let mut streams = BTreeMap::<u32, (Fate, Vec<u8>)>::new();
    let mut is_leaving = false;
    loop {
        let head = wire.bytes(9)?;
        let payload = wire.bytes(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize)?;
        let kind = head[3];
        let flags = head[4];
        let id = u32::from_be_bytes(head[5..].try_into().unwrap());
        match kind {
            SETTINGS if flags == 0 => frame(&mut wire, SETTINGS, 1, 0, &[])?,
            HEADERS if !is_leaving && !streams.contains_key(&id) => {
                let fate = fate_of(id as usize / 2);
                is_leaving = fate == Fate::GoAway;
                streams.insert(id, (fate, Vec::new()));
                if fate == Fate::Answer && flags & END_STREAM == 0 {
                    frame(&mut wire, WINDOW_UPDATE, 0, id, &(1u32 << 30).to_be_bytes())?;
                }
            }
            _ => {}
        }
        let Some((fate, body)) = streams.get_mut(&id).filter(|_| matches!(kind, DATA | HEADERS)) else { continue };
        if kind == DATA {
            body.extend(payload);
        }
        if flags & END_STREAM == 0 && (*fate == Fate::Answer || body.len() < FIRST_WINDOW) {
            continue;
        }
        processed.fetch_add(matches!(fate, Fate::Answer | Fate::Crash | Fate::Reset(INTERNAL_ERROR)).into(), SeqCst);
        let go_away = |last: u32| [last.to_be_bytes(), [0; 4]].concat();
        match *fate {
            Fate::Answer => {
                frame(&mut wire, HEADERS, END_HEADERS, id, &[0x88])?;
                frame(&mut wire, DATA, END_STREAM, id, digest(body).as_bytes())?;
            }
            Fate::GoAway => frame(&mut wire, GOAWAY, 0, 0, &go_away(id.saturating_sub(2)))?,
            Fate::Crash => return frame(&mut wire, GOAWAY, 0, 0, &go_away(id)),
            Fate::Reset(code) => frame(&mut wire, RST_STREAM, 0, id, &code.to_be_bytes())?,
        }
        streams.remove(&id);
    }
}

/// `fate_of` gets each request's number on its connection, from 0. The count is of requests that were processed.
fn start(settings: &str, fate_of: fn(usize) -> Fate) -> (Gate, Origin, Arc<AtomicUsize>) {
    let processed = Arc::new(AtomicUsize::new(0));
    let count = processed.clone();
    let origin = Origin::scripted(move |wire, _| _ = serve(wire, fate_of, &count));
    let gate = Gate::start(&format!("threads = 1\n{settings}{OPEN}"), &format!("h2c://{}", origin.address));
    (gate, origin, processed)
}

#[test]
fn posts_past_a_goaway_are_sent_again_and_processed_once() {
    for settings in ["", "bounds.upstream_connections = 1"] {
        let (gate, _origin, processed) = start(settings, |n| if n < 100 { Fate::Answer } else { Fate::GoAway });
        std::thread::scope(|scope| {
            for client in 0..20 {
                let mut wire = gate.connect();
                scope.spawn(move || {
                    for body in (0..100).map(|number| format!("order {client}/{number}")) {
                        assert_eq!(wire.ask("POST /", &[], body.as_bytes()).text(), digest(body.as_bytes()));
                    }
                });
            }
        });
        assert_eq!((processed.load(SeqCst), gate.admin::<u32>("ZCARD rate:all:127.0.0.1")), (2000, 2000));
    }
}

#[test]
fn a_body_of_any_size_and_framing_is_sent_again_whole() {
    let goes_away: fn(usize) -> Fate = |n| if n == 0 { Fate::Answer } else { Fate::GoAway };
    let refuses: fn(usize) -> Fate = |n| if n % 3 == 2 { Fate::Answer } else { Fate::Reset(REFUSED_STREAM) };
    for fate_of in [goes_away, refuses] {
        let (gate, _origin, processed) = start("", fate_of);
        let mut wire = gate.connect();
        let mut random = fastrand::Rng::with_seed(7);
        assert_eq!(wire.ask("POST /", &["Content-Length: 0"], b"").status(), 200);
        for size in [1, 70_000, 5_000_000] {
            let body: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(size).collect();
            assert_eq!(wire.ask("POST /", &[], &body).text(), digest(&body), "{size} bytes with a length");
            wire.send("POST /", &["Transfer-Encoding: chunked"], b"").write(format!("{size:x}\r\n")).write(&body);
            assert_eq!(wire.write("\r\n0\r\nX-Sum: 1\r\n\r\n").read().unwrap().text(), digest(&body), "{size} bytes");
        }
        assert_eq!(processed.load(SeqCst), 7);
    }
}

#[test]
fn a_post_that_may_have_been_processed_is_never_sent_again() {
    let fates: [fn(usize) -> Fate; 2] = [|_| Fate::Crash, |_| Fate::Reset(INTERNAL_ERROR)];
    for fate_of in fates {
        let (gate, _origin, processed) = start("", fate_of);
        assert_eq!(gate.connect().ask("POST /", &[], b"pay").status(), 502);
        assert_eq!(processed.load(SeqCst), 1);
    }
}

#[test]
fn a_server_that_refuses_everything_is_given_up_on() {
    let (gate, origin, _) = start("", |_| Fate::Reset(REFUSED_STREAM));
    assert_eq!((gate.connect().ask("POST /", &[], b"pay").status(), origin.connections()), (502, 1));
}

#[test]
fn one_streams_error_leaves_the_connection_in_use() {
    let (gate, origin, _) = start("", |n| if n % 2 == 0 { Fate::Reset(INTERNAL_ERROR) } else { Fate::Answer });
    let statuses = [(); 4].map(|()| gate.connect().ask("POST /", &[], b"pay").status());
    assert_eq!((statuses, origin.connections()), ([502, 200, 502, 200], 1));
}
