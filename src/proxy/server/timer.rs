//! The timeouts of a client's connection, on one timer. A request's and an HTTP/2 stream's timeouts are their own.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use crate::config::Timeouts;
use crate::net::{Deadline, Stage};
use crate::policy::Span;
use crate::proxy::client::Client;
use crate::proxy::connection_state::{Phase, Status};
use crate::proxy::drain::Subscription;

/// At shutdown, how long a client may take to finish a request's head.
const HEAD_WHILE_DRAINING: Duration = Duration::from_secs(2);
/// An HTTP/2 connection's end waits for the client to answer a ping, and an idle client may not be listening.
pub(super) const IDLE_WHILE_DRAINING: Duration = Duration::from_millis(500);
/// After an upgrade. A close could cross a request, so a connection that is in use gets the time to send one.
const IDLE_AFTER_UPGRADE: Duration = Duration::from_secs(5);

/// It also wakes the connection's task at each new stage of the process.
pub(super) struct Timer {
    client: Rc<Client>,
    timeouts: ClientTimeouts,
    deadline: Deadline,
    wait: Wait,
    since: Instant,
    _drain: Subscription,
}

/// As they were when the connection began.
struct ClientTimeouts {
    header: Span,
    idle: Span,
    body: Span,
    stream: Span,
}

/// What the connection waits for. The timeout starts again whenever this changes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Wait {
    status: Status,
    stage: Stage,
}

impl Wait {
    fn of(client: &Client) -> Self {
        Self { status: client.state.status(), stage: client.worker.drain.stage() }
    }
}

impl Timer {
    pub async fn new(client: Rc<Client>, timeouts: Timeouts) -> Self {
        let Timeouts { header, idle, body, stream, .. } = timeouts;
        let timeouts = ClientTimeouts { header: *header, idle: *idle, body: *body, stream: *stream };
        let _drain = client.worker.drain.subscribe().await;
        Self { wait: Wait::of(&client), client, timeouts, deadline: Deadline::default(), since: Instant::now(), _drain }
    }

    pub fn body_timeout(&self) -> Duration {
        self.timeouts.body.duration()
    }

    /// Polls until done, or gives `None` if the client takes too long.
    pub fn run<T>(&mut self, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> impl Future<Output = Option<T>> {
        poll_fn(move |cx| match poll(cx) {
            Poll::Ready(result) => Poll::Ready(Some(result)),
            Poll::Pending => self.poll_timeout(cx).map(|()| None),
        })
    }

    /// Ready once the client has taken too long.
    pub fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.refresh();
        loop {
            ready!(self.deadline.poll(cx, self.since + self.timeout()));
            if self.wait.status.phase != Phase::Serving {
                return Poll::Ready(());
            }
            self.since = Instant::now();
        }
    }

    /// Ready once the present wait has lasted this long.
    pub fn poll_waited(&mut self, cx: &mut Context<'_>, duration: Duration) -> Poll<()> {
        self.refresh();
        self.deadline.poll(cx, self.since + duration)
    }

    /// How long the present wait has lasted.
    pub fn waited(&mut self) -> Duration {
        self.refresh();
        self.since.elapsed()
    }

    fn refresh(&mut self) {
        let wait = Wait::of(&self.client);
        if wait != self.wait && wait.status.phase != Phase::Serving {
            self.since = Instant::now();
        }
        self.wait = wait;
    }

    fn timeout(&self) -> Duration {
        match (self.wait.status.phase, self.wait.stage) {
            (Phase::Head, Stage::ShuttingDown { .. }) => HEAD_WHILE_DRAINING,
            (Phase::Head, _) => self.timeouts.header.duration(),
            (Phase::Idle, Stage::Serving) => self.timeouts.idle.duration(),
            (Phase::Idle, Stage::Standby | Stage::Replaced) => IDLE_AFTER_UPGRADE,
            (Phase::Idle, Stage::ShuttingDown { .. }) => IDLE_WHILE_DRAINING,
            // `Serving` never times out. It is checked this often, since an HTTP/2 stream can end without waking us.
            (Phase::Serving | Phase::Blocked, _) => self.body_timeout(),
            (Phase::Tunnel, _) => self.timeouts.stream.duration(),
        }
    }
}
