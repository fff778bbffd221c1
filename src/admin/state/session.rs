//! What the server knows of one connection.

use std::rc::Rc;

use super::clients::Client;
use super::{Role, Server, Watch};
use crate::admin::protocol::Result;
use crate::engine::take::Take;

pub enum State {
    /// Until `AUTH` or `HELLO` gives the password.
    Unauthenticated,
    Ready,
    /// From `MULTI` until `EXEC` or `DISCARD`.
    InTransaction(Queue),
    /// A command could not be queued, so `EXEC` will fail.
    InFailedTransaction,
    /// After `QUIT`.
    Closing {
        was_authenticated: bool,
    },
}

/// A transaction's commands, each as its name and arguments.
#[derive(Default)]
pub struct Queue {
    pub commands: Vec<Vec<Vec<u8>>>,
    pub bytes: usize,
}

pub struct Session {
    pub server: Rc<Server>,
    pub client: Rc<Client>,
    pub state: State,
    pub role: Role,
    pub watch: Option<Watch>,
    /// Takes of a pipeline that are to be decided together, before anything else is done or answered.
    pub gathered_takes: Vec<Take>,
}

impl State {
    pub fn initial(server: &Server) -> Self {
        if server.needs_password() { Self::Unauthenticated } else { Self::Ready }
    }
}

impl Session {
    pub fn new(server: Rc<Server>, peer: String) -> Self {
        server.connections_received.update(|count| count + 1);
        Self {
            client: server.clients.add(peer),
            state: State::initial(&server),
            role: Role::default(),
            server,
            watch: None,
            gathered_takes: Vec::new(),
        }
    }

    pub fn is_authenticated(&self) -> bool {
        !matches!(self.state, State::Unauthenticated | State::Closing { was_authenticated: false })
    }

    pub fn is_in_transaction(&self) -> bool {
        matches!(self.state, State::InTransaction(_) | State::InFailedTransaction)
    }

    pub fn authenticate(&mut self, user: &[u8], password: &[u8]) -> Result {
        let role = self.server.role_of(password).filter(|_| user == b"default");
        self.role = role.ok_or("WRONGPASS invalid username-password pair or user is disabled.")?;
        self.state = State::Ready;
        Ok(())
    }

    /// Drops the queued commands and the watches.
    pub fn discard_transaction(&mut self) {
        self.watch = None;
        if self.is_in_transaction() {
            self.state = State::Ready;
        }
    }

    /// The memory of the queued commands and the watched keys.
    pub fn held_bytes(&self) -> usize {
        let queued = if let State::InTransaction(queue) = &self.state { queue.bytes } else { 0 };
        queued + self.watch.as_ref().map_or(0, Watch::bytes)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.server.clients.by_id.borrow_mut().remove(&self.client.id);
    }
}
