//! Pipelined commands that have started, and wait together for a shared store. Their replies leave in order.

use std::collections::VecDeque;
use std::future::ready;
use std::task::{Context, Poll, Waker};

use crate::admin::protocol::{Protocol, Reply, Result};
use crate::admin::state::Later;

/// Enough to make a call's fixed cost small, and few enough to answer well within `store.timeout`.
const LARGEST: usize = 256;

#[derive(Default)]
pub struct Batch(VecDeque<Later>);

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= LARGEST
    }

    /// Runs a command as far as it goes without waiting. Gives its reply if that is there and no other comes before it.
    pub fn start(&mut self, mut command: Later) -> Option<Result<Reply>> {
        // Whatever is pending is polled again, with the connection's waker, before the connection sleeps on it.
        match command.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(reply) if self.is_empty() => return Some(reply),
            Poll::Ready(reply) => self.push_ready(reply),
            Poll::Pending => self.0.push_back(command),
        }
        None
    }

    /// Puts a reply that `run` writes at once, such as an error, behind those that are awaited.
    pub fn keep_order<T>(&mut self, protocol: Protocol, run: impl FnOnce(&mut Reply) -> T) -> T {
        let mut reply = Reply::new(protocol);
        let result = run(&mut reply);
        if !reply.bytes().is_empty() {
            self.push_ready(Ok(reply));
        }
        result
    }

    pub fn push_ready(&mut self, reply: Result<Reply>) {
        self.0.push_back(Box::pin(ready(reply)));
    }

    /// The next reply, or `None` after the last.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Reply>>> {
        let Some(first) = self.0.front_mut() else { return Poll::Ready(None) };
        first.as_mut().poll(cx).map(|reply| self.0.pop_front().map(|_| reply))
    }
}
