//! Timeouts for deadlines that keep moving.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep, sleep_until};

/// A deadline that moves later leaves the timer alone: it fires early, and is set again then. So a busy connection
/// arms a timer once in each timeout, not once for each request.
#[derive(Default)]
pub struct Deadline {
    timer: Option<Pin<Box<Sleep>>>,
    /// The address of the task that the timer will wake. The timer keeps that task's memory from being reused.
    wakes: usize,
}

impl Deadline {
    pub fn poll(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        let is_set = |timer: &Sleep| timer.deadline() <= deadline && !timer.is_elapsed();
        if self.wakes == cx.waker().data().addr() && self.timer.as_deref().is_some_and(is_set) {
            return Poll::Pending;
        }
        self.wakes = cx.waker().data().addr();
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if deadline < timer.deadline() {
            timer.as_mut().reset(deadline);
        }
        loop {
            // A task that has used up its turn would get `Pending` from a timer that has not noted whom to wake.
            ready!(pin!(unconstrained(timer.as_mut())).poll(cx));
            if timer.deadline() >= deadline {
                return Poll::Ready(());
            }
            timer.as_mut().reset(deadline);
        }
    }
}

/// A timeout on a wait that starts afresh with each piece of progress. It reads the clock only when it has to wait.
#[derive(Default)]
pub struct Stall {
    timer: Deadline,
    deadline: Option<Instant>,
}

impl Stall {
    pub fn progress(&mut self) {
        self.deadline = None;
    }

    pub fn start_at(&mut self, now: Instant, timeout: Duration) {
        self.deadline = Some(now + timeout);
    }

    /// Ready once there has been no progress for `timeout`.
    pub fn poll(&mut self, cx: &mut Context<'_>, timeout: Duration) -> Poll<()> {
        self.timer.poll(cx, *self.deadline.get_or_insert_with(|| Instant::now() + timeout))
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::task::coop::{consume_budget, has_budget_remaining};
    use tokio::time::timeout;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn it_fires_at_the_latest_deadline_for_the_latest_task_even_one_whose_turn_was_over() {
        for (first, last) in [(2, 1), (2, 2), (2, 3)] {
            let start = Instant::now();
            let mut timer = Deadline::default();
            assert!(poll_fn(|cx| Poll::Ready(timer.poll(cx, start + first * MINUTE))).await.is_pending());
            let other_task = tokio::spawn(async move {
                while has_budget_remaining() {
                    consume_budget().await;
                }
                poll_fn(|cx| timer.poll(cx, start + last * MINUTE)).await;
            });
            timeout(9 * MINUTE, other_task).await.unwrap().unwrap();
            assert_eq!(start.elapsed(), last * MINUTE);
        }
    }
}
