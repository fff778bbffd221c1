//! A mock upstream, with a thread for each connection.

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use parking_lot::{Condvar, Mutex};

use super::{Message, Wire, eventually};

#[derive(Default)]
struct State {
    seen: Mutex<Vec<Message>>,
    connections: AtomicUsize,
    released: Mutex<bool>,
    release: Condvar,
}

pub struct Origin {
    pub address: String,
    state: Arc<State>,
}

impl Origin {
    /// Answers with the request's body, or `ok`. Request headers steer it: `X-Status` sets the status, each `X-Reply`
    /// is a header line to send back, and `X-Hold` delays the answer until [`Self::release`].
    pub fn echo() -> Self {
        Self::listen(|mut wire, _, state| {
            while let Ok(request) = wire.read() {
                state.seen.lock().push(request.clone());
                state.release.wait_while(&mut state.released.lock(), |released| {
                    request.header("x-hold").is_some() && !*released
                });
                let status = request.header("x-status").unwrap_or("200");
                if request.line.starts_with("HEAD ") {
                    wire.write(format!("HTTP/1.1 {status} OK\r\nContent-Length: 2\r\n\r\n"));
                } else {
                    wire.reply(
                        status,
                        &request.all("x-reply"),
                        if request.body.is_empty() { b"ok" } else { &request.body },
                    );
                }
            }
        })
    }

    /// Runs `script` on each connection, with its number from 0.
    pub fn scripted(script: impl Fn(Wire, usize) + Send + Sync + 'static) -> Self {
        Self::listen(move |wire, number, _| script(wire, number))
    }

    fn listen(serve: impl Fn(Wire, usize, &State) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let origin = Self { address: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let (state, serve) = (origin.state.clone(), Arc::new(serve));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (number, state, serve) = (state.connections.fetch_add(1, SeqCst), state.clone(), serve.clone());
                thread::spawn(move || serve(Wire::tcp(stream), number, &state));
            }
        });
        origin
    }

    /// The requests that an echoing origin has read.
    pub fn seen(&self) -> Vec<Message> {
        self.state.seen.lock().clone()
    }

    pub fn last(&self) -> Message {
        self.state.seen.lock().last().unwrap().clone()
    }

    pub fn wait_for(&self, requests: usize) {
        eventually("the upstream has the requests", || self.state.seen.lock().len() >= requests);
    }

    pub fn connections(&self) -> usize {
        self.state.connections.load(SeqCst)
    }

    pub fn release(&self) {
        *self.state.released.lock() = true;
        self.state.release.notify_all();
    }
}
