//! One connection, from its first byte to its close.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::batch::Batch;
use super::buffered::Buffered;
use super::dispatch::{self, Pending};
use super::migrate;
use crate::admin::commands::rl::take::answer_gathered;
use crate::admin::limits::{
    AUTHENTICATED, MAX_INPUT, MAX_UNREAD, TIME_TO_AUTHENTICATE, TIME_TO_READ, UNAUTHENTICATED, WORKER,
};
use crate::admin::protocol::parser::{Limits, MAX_INLINE, Malformed, Parser};
use crate::admin::protocol::{Args, Error, Protocol, Reply, Result};
use crate::admin::state::{Destination, Later, Role, SavedSession, Session, Started, State, Wait};

/// Replies are sent once there are this many bytes of them, while they are still in the cache.
const SEND_AT: usize = 128 << 10;

pub struct Connection {
    session: Session,
    io: Buffered,
    parser: Parser,
    /// The length of the command that the parser has, if that command waits for the batch to end.
    parsed: Option<usize>,
    batch: Batch,
    /// A second handle on the socket, made when the client first blocks, by which others see whether it has left.
    socket: Option<Rc<OwnedFd>>,
    /// The last command that blocked, encoded. After an upgrade the new process runs it again.
    blocking_command: Vec<u8>,
}

/// Why no further command can run yet.
enum Pause {
    NeedsInput,
    HasOutput,
    Blocked(Wait),
    Later {
        reply: Later,
        writes: bool,
    },
    /// The batch's last command may wait for long.
    BlockedInBatch,
    Closing,
}

impl Connection {
    pub fn new(session: Session, io: Buffered) -> Self {
        Self {
            session,
            io,
            parser: Parser::default(),
            parsed: None,
            batch: Batch::default(),
            socket: None,
            blocking_command: Vec::new(),
        }
    }

    pub fn restore(&mut self, saved: SavedSession) {
        migrate::restore(&mut self.session, &saved, &mut self.io.reply);
        self.io.input.put_back(&saved.unread);
    }

    pub async fn serve(mut self) {
        match self.run_until_closed().await {
            Ok(Some(destination)) => _ = Box::pin(self.migrate(destination)).await,
            Ok(None) => self.close().await,
            Err(error) => tracing::debug!(peer = self.session.client.peer, %error, "admin connection lost"),
        }
    }

    async fn migrate(mut self, destination: Destination) -> io::Result<()> {
        timeout(TIME_TO_READ, poll_fn(|cx| self.io.poll_send(cx))).await??;
        let saved = migrate::save(&self.session, self.io.input.unread().to_vec());
        migrate::send(self.io.stream, saved, destination).await
    }

    pub async fn refuse(mut self, error: Error) {
        self.io.reply.error(&error);
        self.close().await;
    }

    async fn close(self) {
        let Self { session, mut io, parser, .. } = self;
        let max_wait = if session.is_authenticated() { TIME_TO_READ } else { Duration::from_secs(1) };
        drop((session, parser));
        io.input.clear();
        _ = timeout(max_wait, poll_fn(|cx| io.poll_send(cx))).await;
        // Closing with input unread would reset the connection, and the peer might never see the last error.
        let linger = async {
            io.stream.shutdown().await?;
            tokio::io::copy(&mut io.stream, &mut tokio::io::sink()).await
        };
        _ = timeout(Duration::from_secs(1), linger).await;
    }

    /// Gives the process that the connection must move to, if that is why it ended.
    async fn run_until_closed(&mut self) -> io::Result<Option<Destination>> {
        let mut last_authenticated = Instant::now();
        loop {
            if let Some(destination) = self.session.server.settings.migration.destination()
                && self.parsed.is_none()
            {
                return Ok(Some(destination));
            }
            self.io.update_reply_share();
            let pause = self.run_commands();
            answer_gathered(&mut self.session, &mut self.io.reply);
            self.io.input.update_share(self.session.held_bytes() + self.parser.held_bytes());
            self.io.update_reply_share();
            let is_open = if self.session.is_authenticated() {
                last_authenticated = self.session.client.last_read.get();
                self.wait_out(pause).await?
            } else {
                let left = TIME_TO_AUTHENTICATE.checked_sub(last_authenticated.elapsed()).ok_or(ErrorKind::TimedOut)?;
                timeout(left, self.wait_out(pause)).await??
            };
            if !is_open {
                return Ok(None);
            }
        }
    }

    fn limits(&self) -> &'static Limits {
        match (self.session.is_authenticated(), self.session.role) {
            (false, _) => &UNAUTHENTICATED,
            (true, Role::Worker) => &WORKER,
            (true, Role::Operator) => &AUTHENTICATED,
        }
    }

    fn run_commands(&mut self) -> Pause {
        let enough = self.io.unsent() + SEND_AT;
        while self.io.unsent() < enough && !self.batch.is_full() {
            let limits = self.limits();
            let input = self.io.input.unread();
            let length = match self.parsed.take().map_or_else(|| self.parser.parse(input, limits), |it| Ok(Some(it))) {
                Ok(Some(length)) => length,
                Ok(None) => return Pause::NeedsInput,
                Err(malformed) => return self.refuse_malformed(malformed),
            };
            let argv: SmallVec<[_; 8]> = self.parser.arguments(input).collect();
            let pending = if self.batch.is_empty() {
                dispatch::execute(&mut self.session, &argv, &mut self.io.reply)
            } else if dispatch::is_batched(&argv) {
                self.batch
                    .keep_order(self.io.reply.protocol, |reply| dispatch::execute(&mut self.session, &argv, reply))
            } else {
                self.parsed = Some(length);
                return Pause::HasOutput;
            };
            if let Some(Pending::Blocked(_) | Pending::Batched(Started { may_block: true, .. })) = pending {
                self.blocking_command = encode(&argv);
            }
            drop(argv);
            self.parser.shrink();
            self.io.input.consume(length);
            match pending {
                Some(Pending::Blocked(wait)) => return Pause::Blocked(wait),
                Some(Pending::Later { reply, writes }) => return Pause::Later { reply, writes },
                Some(Pending::Batched(Started { reply, may_block })) => match self.batch.start(reply) {
                    Some(reply) => self.add_late_reply(reply, true),
                    None if may_block => return Pause::BlockedInBatch,
                    None => {}
                },
                None if matches!(self.session.state, State::Closing { .. }) => return Pause::Closing,
                None => {}
            }
        }
        Pause::HasOutput
    }

    fn refuse_malformed(&mut self, malformed: Malformed) -> Pause {
        let Limits { arguments, argument_bytes, command_bytes } = self.limits();
        let invalid = if self.session.is_authenticated() { "invalid" } else { "unauthenticated" };
        let cause = match malformed {
            Malformed::ArrayLength => "invalid multibulk length".into(),
            Malformed::BulkLength => "invalid bulk length".into(),
            Malformed::NotBulk(byte) => format!("expected '$', got '{}'", byte.escape_ascii()),
            Malformed::BulkEnd => "a bulk string is longer than its stated length".into(),
            Malformed::Quotes => "unbalanced quotes in request".into(),
            Malformed::TooManyArguments => format!("{invalid} multibulk length (the limit is {arguments} arguments)"),
            Malformed::ArgumentTooLong => format!("{invalid} bulk length (the limit is {argument_bytes} bytes)"),
            Malformed::CommandTooLong => format!("too big request (the limit is {command_bytes} bytes)"),
            Malformed::InlineTooLong => format!("too big inline request (the limit is {MAX_INLINE} bytes)"),
            Malformed::Http => {
                let peer = &self.session.client.peer;
                tracing::warn!(peer, "closed an HTTP connection to the admin port, which speaks the Redis protocol");
                return Pause::Closing;
            }
        };
        self.batch.push_ready(Err(format!("ERR Protocol error: {cause}").into()));
        Pause::Closing
    }

    /// Waits until commands can run again, and says whether they ever will.
    async fn wait_out(&mut self, pause: Pause) -> io::Result<bool> {
        if !matches!(pause, Pause::BlockedInBatch) {
            poll_fn(|cx| self.poll_batch(cx)).await;
        }
        match pause {
            Pause::BlockedInBatch => return Box::pin(self.block_in_batch()).await,
            Pause::Closing => return Ok(false),
            Pause::Blocked(wait) => return Box::pin(self.block(wait)).await,
            Pause::Later { reply, writes } => self.add_late_reply(reply.await, writes),
            Pause::HasOutput => self.send_replies().await?,
            Pause::NeedsInput => {
                if self.io.unsent() >= self.most_unread() {
                    // This may read ahead, so look for commands again before waiting for more.
                    return self.send_replies().await.map(|()| true);
                }
                if self.io.input.is_full() {
                    return Ok(self.refuse_input());
                }
                let received = poll_fn(|cx| {
                    _ = self.io.poll_send(cx)?;
                    self.io.poll_receive(cx)
                });
                let is_open = tokio::select! {
                    biased;
                    count = received => count? > 0,
                    () = self.session.server.settings.migration.begun() => true,
                };
                self.session.client.last_read.set(Instant::now());
                return Ok(is_open);
            }
        }
        Ok(true)
    }

    /// Part of a command cannot be skipped, so the connection ends. Returns false, as `wait_out` then does.
    fn refuse_input(&mut self) -> bool {
        self.io.input.share.report_refusals(1);
        self.io.reply.error(&Error::NO_ROOM_FOR_INPUT);
        false
    }

    /// The reply to a write is never refused for its size, since the write has happened.
    fn add_late_reply(&mut self, late: Result<Reply>, writes: bool) {
        self.io.update_reply_share();
        let reply = &mut self.io.reply;
        let start = reply.bytes().len();
        reply.begin();
        let added = late.and_then(|late| {
            reply.check_size(if writes { 0 } else { late.bytes().len() })?;
            reply.append(&late);
            Ok(())
        });
        reply.finish(start, added);
    }

    fn most_unread(&self) -> usize {
        if self.session.is_authenticated() {
            self.io.reply.ceiling.clamp(SEND_AT, MAX_UNREAD)
        } else {
            UNAUTHENTICATED.command_bytes
        }
    }

    /// Sends what the socket takes, and waits while the peer is too far behind.
    async fn send_replies(&mut self) -> io::Result<()> {
        let most_unread = self.most_unread();
        let most_input = if self.session.is_authenticated() { MAX_INPUT } else { UNAUTHENTICATED.command_bytes };
        loop {
            let before = self.io.unsent();
            let progress = poll_fn(|cx| {
                _ = self.io.poll_send(cx)?;
                if self.io.unsent() < before.max(most_unread) {
                    return Poll::Ready(io::Result::Ok(()));
                }
                _ = self.io.poll_read_ahead(cx, most_input)?;
                Poll::Pending
            });
            timeout(TIME_TO_READ, progress).await??;
            if self.io.unsent() < most_unread {
                return Ok(());
            }
        }
    }

    /// Ready once every command of the batch has its reply.
    fn poll_batch(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(reply) = ready!(self.batch.poll_next(cx)) {
            self.add_late_reply(reply, true);
        }
        Poll::Ready(())
    }

    /// Sends and reads ahead for a blocked client. Ready if it has left, or has sent more than there is room for.
    fn poll_departure(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        _ = self.io.poll_send(cx)?;
        if self.io.poll_read_ahead(cx, MAX_INPUT)?.is_ready() || self.io.input.unread().len() >= MAX_INPUT {
            return Poll::Ready(Ok(()));
        }
        if self.io.input.is_full() {
            self.refuse_input();
            return Poll::Ready(Ok(()));
        }
        Poll::Pending
    }

    /// Waits for a batch whose last command may block, and says whether the connection is still open.
    async fn block_in_batch(&mut self) -> io::Result<bool> {
        let server = self.session.server.clone();
        let mut migration = pin!(server.settings.migration.begun());
        let mut shutdown = pin!(server.shutdown_begun());
        let is_open = poll_fn(|cx| {
            if self.poll_batch(cx).is_ready() {
                return Poll::Ready(Ok(true));
            }
            if self.batch.len() > 1 {
                return Poll::Pending;
            }
            if migration.as_mut().poll(cx).is_ready() {
                self.io.input.put_back(&self.blocking_command);
                return Poll::Ready(Ok(true));
            }
            if shutdown.as_mut().poll(cx).is_ready() {
                self.add_late_reply(Err("ERR the rate limiter is shutting down".into()), true);
                return Poll::Ready(Ok(true));
            }
            self.poll_departure(cx).map_ok(|()| false)
        });
        let is_open = is_open.await;
        // Gives back what a command that is still waiting had reserved.
        self.batch = Batch::default();
        is_open
    }

    /// Waits for a blocking command's reply or timeout, and says whether the connection is still open.
    async fn block(&mut self, wait: Wait) -> io::Result<bool> {
        if self.socket.is_none() {
            self.socket = self.io.stream.as_fd().try_clone_to_owned().ok().map(Rc::new);
        }
        let server = self.session.server.clone();
        let mut expired = pin!(tokio::time::sleep(wait.timeout));
        let (waiter, mut answer) =
            server.blocked.join(&server.keyspace, wait, self.session.client.clone(), self.socket.clone());
        let mut migration = pin!(server.settings.migration.begun());
        let is_open = poll_fn(|cx| {
            if let Poll::Ready(answer) = pin!(&mut answer).poll(cx) {
                return Poll::Ready(Ok(answer.map(|reply| self.io.reply.append(&reply)).is_ok()));
            }
            if migration.as_mut().poll(cx).is_ready() {
                self.io.input.put_back(&self.blocking_command);
                return Poll::Ready(Ok(true));
            }
            if self.poll_departure(cx)?.is_ready() {
                return Poll::Ready(Ok(false));
            }
            expired.as_mut().poll(cx).map(|()| self.io.reply.null_array()).map(|()| Ok(true))
        });
        let is_open = is_open.await;
        server.blocked.leave(&server.keyspace, &waiter);
        is_open
    }
}

fn encode(argv: Args) -> Vec<u8> {
    let mut encoded = Reply::new(Protocol::Resp2);
    encoded.bulks(argv);
    encoded.bytes().into()
}
