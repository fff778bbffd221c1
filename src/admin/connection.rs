//! One connection, from its first byte to its close.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::blocking::Wait;
use super::dispatch::{self, Pending};
use super::error::{Error, Result};
use super::limits::{AUTHENTICATED, MAX_INPUT, MAX_UNREAD, TIME_TO_AUTHENTICATE, TIME_TO_READ, UNAUTHENTICATED};
use super::resp::Reply;
use super::resp::parser::{Limits, MAX_INLINE, Malformed, Parser};
use super::session::Session;
use super::unread::Share;
use super::wire::Wire;
use crate::net::Stream;

/// Replies are sent once there are this many bytes of them, while they are still in the cache.
const SEND_AT: usize = 128 << 10;

pub struct Connection {
    session: Session,
    wire: Wire,
    parser: Parser,
    /// A second handle on the socket, made when the client first blocks.
    socket: Option<Rc<OwnedFd>>,
}

/// Why no further command can run yet.
enum Pause {
    NeedsInput,
    HasOutput,
    Pending(Pending),
    Closing,
}

impl Connection {
    pub fn new(session: Session, stream: Stream, share: Share) -> Self {
        Self { session, wire: Wire::new(stream, share), parser: Parser::default(), socket: None }
    }

    pub async fn serve(mut self) {
        if let Err(error) = self.converse().await {
            return tracing::debug!(peer = self.session.client.peer, %error, "admin connection lost");
        }
        self.close().await;
    }

    pub async fn refuse(mut self, error: Error) {
        self.wire.reply.error(&error);
        self.close().await;
    }

    async fn close(self) {
        let Self { session, mut wire, .. } = self;
        let patience = if session.is_authenticated { TIME_TO_READ } else { Duration::from_secs(1) };
        drop(session);
        _ = timeout(patience, poll_fn(|cx| wire.poll_send(cx))).await;
        // Closing with input unread would reset the connection, and the peer might never see the last error.
        let linger = async {
            wire.stream.shutdown().await?;
            tokio::io::copy(&mut wire.stream, &mut tokio::io::sink()).await
        };
        _ = timeout(Duration::from_secs(1), linger).await;
    }

    async fn converse(&mut self) -> io::Result<()> {
        let mut trusted_at = Instant::now();
        loop {
            self.wire.update_share();
            let pause = self.run_commands();
            self.wire.update_share();
            let is_open = if self.session.is_authenticated {
                trusted_at = self.session.client.last_read.get();
                self.sit_out(pause).await?
            } else {
                let left = TIME_TO_AUTHENTICATE.checked_sub(trusted_at.elapsed()).ok_or(ErrorKind::TimedOut)?;
                timeout(left, self.sit_out(pause)).await??
            };
            if !is_open {
                return Ok(());
            }
        }
    }

    fn limits(&self) -> &'static Limits {
        if self.session.is_authenticated { &AUTHENTICATED } else { &UNAUTHENTICATED }
    }

    fn run_commands(&mut self) -> Pause {
        let enough = self.wire.unsent() + SEND_AT;
        while self.wire.unsent() < enough {
            let limits = self.limits();
            let input = self.wire.input.unread();
            let length = match self.parser.parse(input, limits) {
                Ok(Some(length)) => length,
                Ok(None) => {
                    if input.is_empty() {
                        self.parser.shrink();
                    }
                    return Pause::NeedsInput;
                }
                Err(malformed) => return self.complain(malformed),
            };
            let mut words = SmallVec::<[&[u8]; 16]>::new();
            self.parser.arguments(input).for_each(|word| words.push(word));
            let pending = if words.is_empty() {
                None
            } else {
                dispatch::execute(&mut self.session, &words, &mut self.wire.reply)
            };
            drop(words);
            self.wire.input.consume(length);
            match pending {
                Some(pending) => return Pause::Pending(pending),
                None if self.session.has_quit => return Pause::Closing,
                None => {}
            }
        }
        Pause::HasOutput
    }

    #[cold]
    fn complain(&mut self, malformed: Malformed) -> Pause {
        let Limits { arguments, argument_bytes, command_bytes } = self.limits();
        let invalid = if self.session.is_authenticated { "invalid" } else { "unauthenticated" };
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
        self.wire.reply.error(&format!("ERR Protocol error: {cause}").into());
        Pause::Closing
    }

    /// Waits until commands can run again, and says whether they ever will.
    async fn sit_out(&mut self, pause: Pause) -> io::Result<bool> {
        match pause {
            Pause::Closing => return Ok(false),
            Pause::Pending(Pending::Blocked(wait)) => return Box::pin(self.block(wait)).await,
            Pause::Pending(Pending::Later { reply, writes }) => self.add_late_reply(reply.await, writes),
            Pause::HasOutput => self.relieve().await?,
            Pause::NeedsInput => {
                if self.wire.unsent() >= self.most_unread() {
                    // This may read ahead, so look for commands again before waiting for more.
                    return self.relieve().await.map(|()| true);
                }
                let received = poll_fn(|cx| {
                    _ = self.wire.poll_send(cx)?;
                    self.wire.poll_receive(cx)
                });
                let is_open = received.await? > 0;
                self.session.client.last_read.set(Instant::now());
                return Ok(is_open);
            }
        }
        Ok(true)
    }

    /// The reply to a write is never refused for its size, since the write has happened.
    fn add_late_reply(&mut self, late: Result<Reply>, writes: bool) {
        self.wire.update_share();
        let reply = &mut self.wire.reply;
        let start = reply.bytes().len();
        reply.begin();
        let added = late.and_then(|late| {
            reply.check_size(if writes { 0 } else { late.bytes().len() })?;
            reply.append(&late);
            Ok(())
        });
        reply.settle(start, added);
    }

    fn most_unread(&self) -> usize {
        if self.session.is_authenticated {
            self.wire.reply.ceiling.clamp(SEND_AT, MAX_UNREAD)
        } else {
            UNAUTHENTICATED.command_bytes
        }
    }

    /// Sends what the socket takes, and waits while the peer is too far behind.
    async fn relieve(&mut self) -> io::Result<()> {
        let (most_unread, most_input) = (self.most_unread(), self.limits().command_bytes);
        loop {
            let before = self.wire.unsent();
            let progress = poll_fn(|cx| {
                _ = self.wire.poll_send(cx)?;
                if self.wire.unsent() < before.max(most_unread) {
                    return Poll::Ready(io::Result::Ok(()));
                }
                _ = self.wire.poll_read_ahead(cx, most_input)?;
                Poll::Pending
            });
            timeout(TIME_TO_READ, progress).await??;
            if self.wire.unsent() < most_unread {
                return Ok(());
            }
        }
    }

    async fn block(&mut self, wait: Wait) -> io::Result<bool> {
        if self.socket.is_none() {
            self.socket = self.wire.stream.as_fd().try_clone_to_owned().ok().map(Rc::new);
        }
        let (server, mut expired) = (&self.session.server, pin!(tokio::time::sleep(wait.timeout)));
        let (waiter, mut answer) =
            server.blocked.join(&server.keyspace, wait, self.session.client.clone(), self.socket.clone());
        let is_open = poll_fn(|cx| {
            if let Poll::Ready(answer) = pin!(&mut answer).poll(cx) {
                return Poll::Ready(Ok(answer.map(|reply| self.wire.reply.append(&reply)).is_ok()));
            }
            _ = self.wire.poll_send(cx)?;
            if self.wire.poll_read_ahead(cx, MAX_INPUT)?.is_ready() || self.wire.input.unread().len() >= MAX_INPUT {
                return Poll::Ready(Ok(false));
            }
            expired.as_mut().poll(cx).map(|()| self.wire.reply.null_array()).map(|()| Ok(true))
        });
        let is_open = is_open.await;
        server.blocked.leave(&server.keyspace, &waiter);
        is_open
    }
}
