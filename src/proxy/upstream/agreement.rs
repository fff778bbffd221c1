//! The response parser against hyper's client. A byte's disagreement on where a response ends would hand the rest to
//! whichever client uses the connection next.

use std::io::Cursor;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use fastrand::Rng;
use http::{Method, Request};
use http_body_util::{BodyExt, Empty};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, ReadBuf};

use super::whole;

#[derive(Debug, PartialEq)]
struct Reading {
    status: u16,
    body: Vec<u8>,
    /// The bytes that the response takes up.
    length: usize,
}

fn ours(wire: &[u8], method: &Method, step: usize) -> Option<Reading> {
    let whole::Response { status, body, length, .. } = whole::read(wire, method == Method::HEAD, step)?;
    Some(Reading { status, body, length })
}

/// Gives one byte at a time, and says nothing more until it is told to go on.
struct Trickle {
    wire: Cursor<Vec<u8>>,
    gate: tokio::sync::mpsc::UnboundedReceiver<()>,
}

impl AsyncRead for Trickle {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<std::io::Result<()>> {
        ready!(self.gate.poll_recv(cx));
        let mut byte = [0];
        let count = std::io::Read::read(&mut self.wire, &mut byte)?;
        out.put_slice(&byte[..count]);
        Poll::Ready(Ok(()))
    }
}

/// The response ends at the byte with which hyper has all of it.
async fn hypers(wire: &[u8], method: &Method) -> Option<Reading> {
    let (go_on, gate) = tokio::sync::mpsc::unbounded_channel();
    let socket = tokio::io::join(Trickle { wire: Cursor::new(wire.into()), gate }, tokio::io::sink());
    let mut builder = hyper::client::conn::http1::Builder::new();
    let handshake = builder.allow_spaces_after_header_name_in_responses(true).handshake(TokioIo::new(socket));
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let response = sender.send_request(Request::builder().method(method).body(Empty::<Bytes>::new()).unwrap());
    let reading = tokio::spawn(async {
        let response = response.await.ok()?;
        Some((response.status().as_u16(), response.into_body().collect().await.ok()?.to_bytes()))
    });
    for sent in 0..=wire.len() + 1 {
        // The clock is virtual, so this returns once every task has done all that it can.
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
        if reading.is_finished() {
            let (status, body) = reading.await.unwrap()?;
            return Some(Reading { status, body: body.into(), length: sent.min(wire.len()) });
        }
        _ = go_on.send(());
    }
    None
}

/// A response that keeps the rules.
fn generate(rng: &mut Rng, method: &Method) -> Vec<u8> {
    const TRICKY: [&str; 7] = ["a", "\r\n", "0\r\n\r\n", "HTTP/1.1 200 OK\r\n", "\n", ";", "5"];
    let text = |rng: &mut Rng| (0..rng.usize(1..4)).map(|_| rng.choice(TRICKY).unwrap()).collect::<String>();
    let status = rng.choice([200, 200, 200, 404, 204, 304]).unwrap();
    let version = rng.choice(["1.1", "1.1", "1.1", "1.0"]).unwrap();
    let mut head =
        String::from(rng.choice(["", "", "HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 103 \r\n\r\n"]).unwrap());
    head += &format!("HTTP/{version} {status} X\r\n");
    head += rng.choice(["", "Connection: close\r\n", "Connection: keep-alive\r\n", "A : b\r\n"]).unwrap();
    let mut body = text(rng);
    match rng.usize(..5) {
        0 => {}
        1 | 2 if version == "1.1" => {
            head += rng.choice(["Transfer-Encoding: chunked\r\n", "transfer-encoding:CHUNKED \r\n"]).unwrap();
            body.clear();
            for _ in 0..rng.usize(..3) {
                let data = text(rng);
                let extension = rng.choice(["", "", ";a=b", " ;a=\"1;\""]).unwrap();
                body += &format!("{:0width$X}{extension}\r\n{data}\r\n", data.len(), width = rng.usize(..3));
            }
            body += rng.choice(["0\r\n\r\n", "00;x\r\n\r\n", "0\r\nA: 1\r\nB: 2\r\n\r\n"]).unwrap();
        }
        _ => head += &format!("Content-Length: {}\r\n", body.len()).repeat(rng.usize(1..=2)),
    }
    let has_body = method != Method::HEAD && !matches!(status, 204 | 304);
    format!("{head}\r\n{}", if has_body { &body } else { "" }).into()
}

fn damage(rng: &mut Rng, wire: &mut Vec<u8>) {
    const SPLICES: [&str; 14] = [
        "",
        "\r",
        "\n",
        "\r\n",
        " ",
        "\t",
        "0",
        "1",
        ";",
        ",",
        "+",
        "\0",
        "Content-Length: 3\r\n",
        "Transfer-Encoding: chunked\r\n",
    ];
    let line_ends = (0..wire.len()).filter(|&at| matches!(wire[at], b'\r' | b'\n')).collect::<Vec<_>>();
    let start = if rng.bool() { rng.usize(..wire.len()) } else { rng.choice(line_ends).unwrap() + rng.usize(..2) };
    let end = wire.len().min(start + rng.usize(..3));
    wire.splice(start..end, rng.choice(SPLICES).unwrap().bytes());
}

#[tokio::test(start_paused = true)]
async fn every_response_that_we_accept_ends_where_hyper_says() {
    let mut rng = Rng::with_seed(14);
    let mut damaged_but_accepted = 0;
    for case in 0..4000 {
        let method = rng.choice([Method::GET, Method::GET, Method::GET, Method::HEAD]).unwrap();
        let mut wire = generate(&mut rng, &method);
        let damages = case % 4;
        (0..damages).for_each(|_| damage(&mut rng, &mut wire));
        wire.extend(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx");
        let shown = format!("{method}: {}", wire.escape_ascii());

        let reading = ours(&wire, &method, wire.len());
        assert_eq!(reading, ours(&wire, &method, rng.usize(1..8)), "{shown}");
        assert!(reading.is_some() || damages > 0, "{shown}");
        if reading.is_some() {
            assert_eq!(reading, hypers(&wire, &method).await, "{shown}");
            damaged_but_accepted += usize::from(damages > 0);
        }
    }
    assert!(damaged_but_accepted > 500, "{damaged_but_accepted}");
}
