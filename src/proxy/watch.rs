//! The timeouts of a client's connection, on one timer, and the signal to drain.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::Instant;

use super::burst;
use super::client::{Client, Phase};
use crate::config::Timeouts;
use crate::net::Alarm;

const IDLE_WHILE_DRAINING: Duration = Duration::from_secs(2);

pub(super) struct Watch {
    client: Rc<Client>,
    timeouts: Timeouts,
    pub idle_while_draining: Duration,
    alarm: Alarm,
}

impl Watch {
    pub async fn new(client: Rc<Client>, timeouts: Timeouts) -> Self {
        let task = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        client.worker.tasks.borrow_mut().insert(Rc::as_ptr(&client).addr(), task);
        Self { client, timeouts, idle_while_draining: IDLE_WHILE_DRAINING, alarm: Alarm::default() }
    }

    /// Polls until done, or `None` if the client takes too long. `poll` is told once when the worker starts to drain.
    pub async fn over<T>(&mut self, mut poll: impl FnMut(&mut Context<'_>, bool) -> Poll<T>) -> Option<T> {
        let (mut drained, mut waiting_in, mut deadline) = (false, None, burst::now());
        poll_fn(|cx| {
            let drain = self.client.worker.draining.get() && !std::mem::replace(&mut drained, true);
            if let Poll::Ready(result) = poll(cx, drain) {
                return Poll::Ready(Some(result));
            }
            let phase = self.client.phase();
            let state = Some((phase, self.client.progress.get()));
            if (std::mem::replace(&mut waiting_in, state) != state || drain) && phase != Phase::Serving {
                deadline = burst::now() + self.patience(phase, drained);
            }
            while self.alarm.poll(cx, deadline).is_ready() {
                if phase != Phase::Serving {
                    return Poll::Ready(None);
                }
                deadline = Instant::now() + self.patience(phase, drained);
            }
            Poll::Pending
        })
        .await
    }

    fn patience(&self, phase: Phase, draining: bool) -> Duration {
        match phase {
            Phase::Head | Phase::Idle if draining => self.idle_while_draining,
            Phase::Head => self.timeouts.header.duration(),
            Phase::Idle => self.timeouts.idle.duration(),
            // While serving it is only the time to the next look: an HTTP/2 stream can change phase without waking us.
            Phase::Serving | Phase::Blocked => self.timeouts.body.duration(),
            Phase::Tunnel => self.timeouts.stream.duration(),
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.client.worker.tasks.borrow_mut().remove(&Rc::as_ptr(&self.client).addr());
    }
}
