//! One worker's connections to the upstream. Each worker has an equal part of `bounds.upstream_connections`.

use std::cell::{Cell, RefCell};
use std::io::ErrorKind;
use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::time::Duration;

use metrics::{counter, gauge};
use tokio::time::{Instant, timeout};

use super::connection::Connection;
use super::multiplexed::{Multiplexed, STREAMS_PER_CONNECTION};
use super::permits::{Holder, Permit, Permits};
use super::resend::CopiedBytes;
use crate::config::Config;
use crate::http::failure::Failure;
use crate::net::{Alpn, Descriptors, Dialer, Protocol, Stream};
use crate::telemetry::Throttle;

const LONGEST_IDLE: Duration = Duration::from_secs(30);
/// Servers close idle connections after this long or more, as a rule.
const SHORTEST_USUAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A request that cannot be sent twice takes a connection only if the server should keep it open this much longer.
const CLOSE_MARGIN: Duration = Duration::from_millis(250);
/// The idle timeout that is assumed once the server has closed a connection sooner than is usual.
const SHORT_TIMEOUT: Duration = Duration::from_millis(500);
/// Connections to a name are replaced this often, so that traffic follows the name.
const NAMED_LIFETIME: Duration = Duration::from_secs(10);

/// What kind of connection a request needs.
#[derive(Clone, Copy)]
pub struct Requirements {
    /// The client's, whose share it counts in.
    pub address: IpAddr,
    /// Sending the request twice can do no harm.
    pub replayable: bool,
    pub may_use_http2: bool,
    /// No other client may use the connection, now or later.
    pub is_private: bool,
}

/// A connection or a stream, for one request.
pub enum Checkout {
    Http1(Box<Connection>, Permit),
    Http2(Lease),
}

pub struct Lease {
    pub connection: Multiplexed,
    /// `None` if the connection was opened on the client's own permit.
    _stream_permit: Option<Permit>,
}

impl Checkout {
    pub fn http2(connection: Multiplexed, stream_permit: Option<Permit>) -> Self {
        Self::Http2(Lease { connection, _stream_permit: stream_permit })
    }

    pub fn is_open(&mut self) -> bool {
        match self {
            Self::Http1(connection, _) => connection.seems_open() && connection.stream.get_ref().is_silent(),
            Self::Http2(lease) => lease.connection.is_open(),
        }
    }
}

#[derive(Default)]
pub struct Pool {
    /// The most recently used last. They are boxed because each request takes one out and moves it around.
    #[expect(clippy::vec_box)]
    idle: RefCell<Vec<Box<Connection>>>,
    multiplexed: RefCell<Vec<Multiplexed>>,
    /// One for each connection that is not in `idle`.
    connections: Rc<Permits>,
    /// One for each stream on the connections in `multiplexed`.
    streams: Rc<Permits>,
    pub(super) copied: CopiedBytes,
    /// The server has closed an idle connection sooner than is usual, and none has lasted that long since.
    closes_early: Cell<bool>,
    /// The last TLS handshake settled on HTTP/1.
    declined_http2: Cell<bool>,
    /// Held while opening a connection that others will be able to share.
    opening: tokio::sync::Mutex<()>,
    /// This pool's part of the gauge.
    reported: Cell<usize>,
    full_warning: Throttle,
}

fn bound_per_worker(config: &Config) -> usize {
    let settings = &config.settings;
    let bound = settings.bounds.upstream_connections;
    let bound = bound.map_or_else(|| Descriptors::of_process().upstream(), NonZeroUsize::get);
    (bound / settings.threads.unwrap_or(NonZeroUsize::MIN)).max(1)
}

fn retirement(dialer: &Dialer) -> Option<Instant> {
    dialer.upstream().is_named().then(|| Instant::now() + NAMED_LIFETIME)
}

async fn connect(dialer: &Dialer, config: &Config, alpn: Alpn) -> Result<Stream, Failure> {
    match timeout(config.settings.timeouts.connect.duration(), dialer.connect(alpn)).await {
        Ok(Ok(stream)) => Ok(stream),
        Ok(Err(error)) if error.kind() == ErrorKind::QuotaExceeded => Err(Failure::NoConnection(Some(error))),
        Ok(Err(error)) => Err(Failure::Connect(error)),
        Err(_) => Err(Failure::ConnectTimeout),
    }
}

/// Opens an HTTP/1 connection, in place of one that the caller has a permit for.
pub(super) async fn reconnect(dialer: &Dialer, config: &Config) -> Result<Box<Connection>, Failure> {
    Ok(Connection::new(connect(dialer, config, Alpn::Http1).await?, retirement(dialer)))
}

fn speaks_http2(stream: &Stream, dialer: &Dialer) -> bool {
    dialer.upstream().protocol == Protocol::H2c || stream.negotiated_http2()
}

impl Pool {
    /// An idle HTTP/1 connection, if one will do and there is no need to wait.
    pub(super) fn try_checkout(&self, needs: Requirements, config: &Config, now: Instant) -> Option<Checkout> {
        if needs.may_use_http2 && !self.declined_http2.get() {
            return None;
        }
        let permit = self.connections.try_acquire(bound_per_worker(config), Some(needs.address))?;
        Some(Checkout::Http1(self.take_idle(now, needs.replayable)?, permit))
    }

    pub(super) async fn checkout(
        &self,
        needs: Requirements,
        dialer: &Dialer,
        config: &Config,
    ) -> Result<Checkout, Failure> {
        if needs.may_use_http2
            && !needs.is_private
            && !self.declined_http2.get()
            && let Some(stream) = self.checkout_stream(needs.address, dialer, config).await?
        {
            return Ok(stream);
        }
        let mut permit = self.acquire(&self.connections, bound_per_worker(config), Some(needs.address), config).await?;
        if (!needs.may_use_http2 || self.declined_http2.get())
            && let Some(connection) = self.take_idle(Instant::now(), needs.replayable)
        {
            return Ok(Checkout::Http1(connection, permit));
        }
        self.close_surplus(config);
        let stream = connect(dialer, config, if needs.may_use_http2 { Alpn::Http1And2 } else { Alpn::Http1 }).await?;
        if !(needs.may_use_http2 && speaks_http2(&stream, dialer)) {
            return Ok(Checkout::Http1(Connection::new(stream, retirement(dialer)), permit));
        }
        if needs.is_private {
            return Ok(Checkout::http2(Multiplexed::start(stream, permit, None).await?, None));
        }
        self.declined_http2.set(false);
        permit.leave_share();
        Ok(Checkout::http2(self.add_multiplexed(stream, permit, dialer).await?, None))
    }

    /// `None` if the server turns out to speak only HTTP/1.
    async fn checkout_stream(
        &self,
        address: IpAddr,
        dialer: &Dialer,
        config: &Config,
    ) -> Result<Option<Checkout>, Failure> {
        let bound = bound_per_worker(config).saturating_mul(STREAMS_PER_CONNECTION);
        let permit = self.acquire(&self.streams, bound, Some(address), config).await?;
        let connection = match self.share_multiplexed() {
            Some(connection) => Some(connection),
            None => {
                let opening = self.open_multiplexed(dialer, config);
                timeout(config.settings.timeouts.connect.duration(), opening).await.map_err(|_| {
                    let is_full = self.connections.in_use() >= bound_per_worker(config);
                    if is_full { Failure::NoConnection(None) } else { Failure::ConnectTimeout }
                })??
            }
        };
        Ok(connection.map(|connection| Checkout::http2(connection, Some(permit))))
    }

    async fn open_multiplexed(&self, dialer: &Dialer, config: &Config) -> Result<Option<Multiplexed>, Failure> {
        let _lock = self.opening.lock().await;
        let opened_meanwhile = self.share_multiplexed();
        if opened_meanwhile.is_some() || self.declined_http2.get() {
            return Ok(opened_meanwhile);
        }
        let permit = self.acquire(&self.connections, bound_per_worker(config), None, config).await?;
        self.close_surplus(config);
        let stream = connect(dialer, config, Alpn::Http1And2).await?;
        if speaks_http2(&stream, dialer) {
            return self.add_multiplexed(stream, permit, dialer).await.map(Some);
        }
        self.declined_http2.set(true);
        let mut connection = Connection::new(stream, retirement(dialer));
        connection.go_idle(Instant::now());
        self.put_back(connection);
        Ok(None)
    }

    async fn add_multiplexed(&self, stream: Stream, permit: Permit, dialer: &Dialer) -> Result<Multiplexed, Failure> {
        let connection = Multiplexed::start(stream, permit, retirement(dialer)).await?;
        self.multiplexed.borrow_mut().push(connection.share());
        Ok(connection)
    }

    fn share_multiplexed(&self) -> Option<Multiplexed> {
        let mut connections = self.multiplexed.borrow_mut();
        connections.retain(Multiplexed::is_open);
        connections.iter().find(|connection| connection.has_room()).map(Multiplexed::share)
    }

    /// Waits for as long as connecting may take.
    async fn acquire(
        &self,
        permits: &Rc<Permits>,
        bound: usize,
        holder: Holder,
        config: &Config,
    ) -> Result<Permit, Failure> {
        // Waiting would hold a descriptor too: the client's.
        if Descriptors::are_short() && permits.held_by(holder) >= Descriptors::SHARE_WHEN_SHORT {
            counter!("weirgate_descriptors_refused_total").increment(1);
            return Err(Failure::NoConnection(None));
        }
        if let Some(permit) = permits.try_acquire(bound, holder) {
            return Ok(permit);
        }
        counter!("weirgate_upstream_waits_total").increment(1);
        if self.full_warning.is_due() {
            tracing::warn!(
                address = holder.map(tracing::field::display),
                "bounds.upstream_connections is reached, or an address's share of it; requests wait",
            );
        }
        let waited = timeout(config.settings.timeouts.connect.duration(), permits.enqueue(holder)).await;
        waited.ok().and_then(Result::ok).ok_or(Failure::NoConnection(None))
    }

    /// Closes the idle connections that the bound has no room for, oldest first.
    fn close_surplus(&self, config: &Config) {
        let room = bound_per_worker(config).saturating_sub(self.connections.in_use());
        let mut idle = self.idle.borrow_mut();
        let surplus = idle.len().saturating_sub(room);
        idle.drain(..surplus);
    }

    fn take_idle(&self, now: Instant, replayable: bool) -> Option<Box<Connection>> {
        let mut idle = self.idle.borrow_mut();
        loop {
            let mut connection = idle.pop()?;
            if connection.retire_at.is_some_and(|at| at <= now) || !self.is_still_open(&mut connection, now) {
                continue;
            }
            if replayable {
                return Some(connection);
            }
            let timeout = if self.closes_early.get() { SHORT_TIMEOUT } else { SHORTEST_USUAL_TIMEOUT };
            let is_fresh = connection.idle_for(now) + CLOSE_MARGIN < timeout;
            // The runtime learns of a close only between tasks, so the kernel is asked. A connection that fails is
            // closed, since a new one is about to take its place.
            return (is_fresh && connection.stream.get_ref().is_silent()).then_some(connection);
        }
    }

    /// Also updates `closes_early` from how long the connection has lasted.
    fn is_still_open(&self, connection: &mut Connection, now: Instant) -> bool {
        let is_open = connection.seems_open();
        match (is_open, connection.idle_for(now) < SHORTEST_USUAL_TIMEOUT) {
            (false, true) => self.closes_early.set(true),
            (true, false) => self.closes_early.set(false),
            _ => {}
        }
        is_open
    }

    pub(super) fn put_back(&self, connection: Box<Connection>) {
        self.idle.borrow_mut().push(connection);
    }

    /// Lets go of connections that are closed, long idle or due to be replaced.
    pub(super) fn prune(&self, now: Instant) {
        let mut idle = self.idle.borrow_mut();
        idle.retain_mut(|connection| connection.idle_for(now) < LONGEST_IDLE && self.is_still_open(connection, now));
        self.multiplexed.borrow_mut().retain(|connection| connection.is_worth_keeping(now, LONGEST_IDLE));
        self.connections.prune();
        self.streams.prune();
        self.report(self.connections.in_use() + idle.len());
    }

    fn report(&self, open: usize) {
        gauge!("weirgate_upstream_connections").increment(open as f64 - self.reported.replace(open) as f64);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.report(0);
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixStream;

    use super::*;

    const MILLISECOND: Duration = Duration::from_millis(1);

    /// Adds a connection that went idle at `since`, and returns the server's end.
    fn add_idle(pool: &Pool, since: Instant) -> UnixStream {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut connection = Connection::new(Stream::Unix(ours), None);
        connection.go_idle(since);
        pool.put_back(connection);
        theirs
    }

    #[tokio::test]
    async fn a_post_does_not_take_a_connection_whose_close_the_runtime_has_yet_to_see() {
        let pool = Pool::default();
        let now = Instant::now();
        drop(add_idle(&pool, now));
        assert!(pool.take_idle(now, false).is_none());
    }

    #[tokio::test]
    async fn a_post_keeps_clear_of_the_servers_idle_close_as_far_as_that_is_known() {
        let pool = Pool::default();
        let start = Instant::now();
        let post_reuses_after = |millis: u32| {
            let _server = add_idle(&pool, start);
            pool.take_idle(start + millis * MILLISECOND, false).is_some()
        };
        assert_eq!([300, 700, 800, 5000].map(post_reuses_after), [true, true, false, false]);

        drop(add_idle(&pool, start));
        while !pool.idle.borrow().is_empty() {
            tokio::task::yield_now().await;
            pool.prune(start + 600 * MILLISECOND);
        }
        assert_eq!([200, 300].map(post_reuses_after), [true, false]);
        assert_eq!([1500, 300].map(post_reuses_after), [false, true]);
    }
}
