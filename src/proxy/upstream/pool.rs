//! One worker's connections to the upstream.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};
use tokio::time::{Instant, timeout};

use super::http2::{Lease, Multiplexed};
use super::{Failure, connect};
use crate::config::Config;
use crate::net::{Alpn, Dialer, Protocol, Stall, Stream};
use crate::proxy::burst::BurstStream;

const LONGEST_IDLE: Duration = Duration::from_secs(30);
/// A request that cannot be sent twice takes only a connection that was in use this recently. Servers close idle
/// connections after a second or more, so it never meets such a close halfway.
const SAFE_IDLE: Duration = Duration::from_millis(250);
/// After this long, the runtime's knowledge that a connection is open is worth a system call to confirm.
const UNCHECKED_IDLE: Duration = Duration::from_millis(2);
/// Connections to a name are replaced this often, so that traffic follows the name.
const NAMED_LIFETIME: Duration = Duration::from_secs(10);
const SMALL_READ: usize = 32 * 1024;
const LARGE_READ: usize = 256 * 1024;

thread_local! {
    /// Most responses are read and passed on in one turn, so one buffer serves them all and stays in the cache.
    static SHARED_BUFFER: Cell<BytesMut> = Cell::default();
}

pub struct Connection {
    pub stream: BurstStream,
    pub received: BytesMut,
    pub outgoing: Vec<u8>,
    pub stall: Stall,
    /// `None` until it has carried a request.
    pub idle_since: Option<Instant>,
    retire_at: Option<Instant>,
}

pub(super) fn retirement(dialer: &Dialer) -> Option<Instant> {
    dialer.upstream().is_named().then(|| Instant::now() + NAMED_LIFETIME)
}

impl Connection {
    pub fn new(stream: Stream, dialer: &Dialer) -> Box<Self> {
        let (received, outgoing, stall) = Default::default();
        Box::new(Self {
            stream: BurstStream::new(stream),
            received,
            outgoing,
            stall,
            idle_since: None,
            retire_at: retirement(dialer),
        })
    }

    /// Reads more into `received`; false at the end of the stream. `expected` is how much is known to be coming.
    #[inline]
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, expected: u64) -> Poll<std::io::Result<bool>> {
        let wanted = (expected.min(LARGE_READ as u64) as usize).max(SMALL_READ);
        if self.received.capacity() == 0 {
            self.received = SHARED_BUFFER.take();
        }
        // Asking for all of it rewinds a buffer whose pieces have been sent, so the same cache lines serve again.
        if !self.received.try_reclaim(wanted) && self.received.capacity() - self.received.len() < wanted / 4 {
            let mut fresh = BytesMut::with_capacity(self.received.len() + wanted);
            fresh.extend_from_slice(&self.received);
            self.received = fresh;
        }
        let result = std::pin::pin!(self.stream.read_buf(&mut self.received)).poll(cx).map_ok(|read| read > 0);
        if expected == 0 {
            self.share_buffer();
        }
        result
    }

    #[inline]
    fn share_buffer(&mut self) {
        if self.received.is_empty() {
            SHARED_BUFFER.set(std::mem::take(&mut self.received));
        }
    }

    /// By what the runtime has heard, which costs no system call.
    #[inline]
    fn seems_open(&mut self) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        Pin::new(&mut self.stream).poll_read(&mut cx, &mut ReadBuf::new(&mut [0])).is_pending()
    }

    #[inline]
    fn idle_for(&self, now: Instant) -> Duration {
        self.idle_since.map_or(Duration::ZERO, |since| now - since)
    }
}

pub enum Opened {
    Http1(Box<Connection>),
    Http2(Lease),
}

#[derive(Default)]
pub struct Pool {
    /// The most recently used last. They are boxed because each request takes one out and moves it about.
    #[expect(clippy::vec_box)]
    idle: RefCell<Vec<Box<Connection>>>,
    multiplexed: RefCell<Vec<Multiplexed>>,
    /// The last TLS handshake settled on HTTP/1.
    declined_http2: Cell<bool>,
    /// Held while opening a connection that others will be able to share.
    opening: tokio::sync::Mutex<()>,
}

impl Pool {
    #[inline]
    pub fn may_speak_http2(&self) -> bool {
        !self.declined_http2.get()
    }

    #[inline]
    pub fn take_http1(&self, now: Instant, replayable: bool) -> Option<Box<Connection>> {
        let mut idle = self.idle.borrow_mut();
        loop {
            let mut connection = idle.pop()?;
            if connection.retire_at.is_some_and(|at| at <= now) || !connection.seems_open() {
                continue;
            }
            if replayable {
                return Some(connection);
            }
            let idle_for = connection.idle_for(now);
            // One that is too old is closed, since a new one is about to take its place.
            return (idle_for < UNCHECKED_IDLE || (idle_for < SAFE_IDLE && connection.stream.is_silent()))
                .then_some(connection);
        }
    }

    #[inline]
    pub fn put_back(&self, mut connection: Box<Connection>, now: Instant) {
        connection.idle_since = Some(now);
        connection.share_buffer();
        self.idle.borrow_mut().push(connection);
    }

    pub async fn open(&self, dialer: &Dialer, config: &Config, may_use_http2: bool) -> Result<Opened, Failure> {
        if !may_use_http2 {
            return Ok(Opened::Http1(Connection::new(connect(dialer, config, Alpn::Http1).await?, dialer)));
        }
        let opening = async {
            let mut turn = None;
            if self.may_speak_http2() && self.lease_http2().is_none() {
                turn = Some(self.opening.lock().await).filter(|_| self.may_speak_http2());
            }
            if let Some(lease) = self.lease_http2() {
                return Ok(Opened::Http2(lease));
            }
            let stream = connect(dialer, config, Alpn::Http1And2).await?;
            self.declined_http2.set(dialer.upstream().protocol == Protocol::Https && !stream.negotiated_http2());
            if self.declined_http2.get() {
                return Ok(Opened::Http1(Connection::new(stream, dialer)));
            }
            let multiplexed = Multiplexed::start(stream, retirement(dialer)).await?;
            let lease = multiplexed.lease();
            self.multiplexed.borrow_mut().push(multiplexed);
            drop(turn);
            Ok(Opened::Http2(lease))
        };
        timeout(config.settings.timeouts.connect.duration(), opening).await.unwrap_or(Err(Failure::ConnectTimeout))
    }

    fn lease_http2(&self) -> Option<Lease> {
        self.multiplexed.borrow().iter().find(|connection| connection.has_room()).map(Multiplexed::lease)
    }

    /// Lets go of connections that are closed, long idle or due to be replaced.
    pub fn prune(&self) {
        let now = Instant::now();
        self.idle
            .borrow_mut()
            .retain_mut(|connection| connection.idle_for(now) < LONGEST_IDLE && connection.seems_open());
        self.multiplexed.borrow_mut().retain(|connection| connection.is_worth_keeping(now, LONGEST_IDLE));
    }
}
