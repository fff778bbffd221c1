//! An HTTP/2 connection to the upstream, which carries many requests at once.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::task::spawn_local;
use tokio::time::Instant;

use super::decode::LARGEST_HEAD;
use super::permits::Permit;
use super::resend::Attempt;
use crate::http::failure::Failure;
use crate::net::Stream;

/// Servers allow at least this many streams as a rule. Past it another connection is opened, so that long streams
/// never make a short request queue.
pub const STREAMS_PER_CONNECTION: usize = 100;

/// Runs hyper's HTTP/2 tasks on the current worker.
#[derive(Clone, Copy)]
struct LocalTasks;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalTasks {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

/// The pool has one handle and each stream another. The connection closes with the last.
pub struct Multiplexed {
    pub sender: SendRequest<Attempt>,
    state: Rc<State>,
}

struct State {
    last_used: Cell<Instant>,
    is_closing: Cell<bool>,
    retire_at: Option<Instant>,
    _permit: Permit,
}

impl Multiplexed {
    pub async fn start(stream: Stream, permit: Permit, retire_at: Option<Instant>) -> Result<Self, Failure> {
        let mut builder = Builder::new(LocalTasks);
        let handshake = builder.max_header_list_size(LARGEST_HEAD as u32).handshake(TokioIo::new(stream));
        let (sender, connection) = handshake.await.map_err(Failure::http2)?;
        spawn_local(connection);
        let state = State { last_used: Instant::now().into(), is_closing: false.into(), retire_at, _permit: permit };
        Ok(Self { sender, state: Rc::new(state) })
    }

    pub fn has_room(&self) -> bool {
        Rc::strong_count(&self.state) <= STREAMS_PER_CONNECTION
    }

    /// A handle for one more stream.
    pub fn share(&self) -> Self {
        self.state.last_used.set(Instant::now());
        Self { sender: self.sender.clone(), state: self.state.clone() }
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed() && !self.state.is_closing.get()
    }

    /// No further request will use it.
    pub fn retire(&self) {
        self.state.is_closing.set(true);
    }

    pub fn is_worth_keeping(&self, now: Instant, longest_idle: Duration) -> bool {
        let is_wanted = now - self.state.last_used.get() < longest_idle;
        self.is_open() && is_wanted && self.state.retire_at.is_none_or(|at| now < at)
    }
}
