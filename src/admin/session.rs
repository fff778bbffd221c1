//! What the server knows of one connection.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::rc::Rc;
use std::time::Instant;

use super::Server;
use super::error::Result;
use super::resp::Protocol;
use super::transaction::{self, Queue, Watch};

/// The part of a session that other connections can see.
pub struct Client {
    pub id: usize,
    pub peer: String,
    connected: Instant,
    pub name: RefCell<String>,
    pub library: RefCell<String>,
    pub library_version: RefCell<String>,
    pub protocol: Cell<Protocol>,
    pub last_command: Cell<&'static str>,
    pub last_read: Cell<Instant>,
    pub is_blocked: Cell<bool>,
}

/// Its line in `CLIENT LIST`.
impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "id={} addr={} name={} age={} idle={} flags={} db=0 cmd={} user=default resp={} lib-name={} lib-ver={}",
            self.id,
            self.peer,
            self.name.borrow(),
            self.connected.elapsed().as_secs(),
            self.last_read.get().elapsed().as_secs(),
            if self.is_blocked.get() { 'b' } else { 'N' },
            self.last_command.get(),
            self.protocol.get() as u8,
            self.library.borrow(),
            self.library_version.borrow(),
        )
    }
}

pub struct Session {
    pub server: Rc<Server>,
    pub client: Rc<Client>,
    pub is_authenticated: bool,
    pub has_quit: bool,
    /// Present between `MULTI` and `EXEC`.
    pub queue: Option<Queue>,
    pub watch: Option<Watch>,
}

impl Session {
    pub fn new(server: Rc<Server>, peer: String) -> Self {
        server.connections_received.update(|count| count + 1);
        server.last_client_id.update(|id| id + 1);
        let client = Rc::new(Client {
            id: server.last_client_id.get(),
            peer,
            connected: Instant::now(),
            name: RefCell::default(),
            library: RefCell::default(),
            library_version: RefCell::default(),
            protocol: Cell::default(),
            last_command: Cell::new("NULL"),
            last_read: Cell::new(Instant::now()),
            is_blocked: Cell::new(false),
        });
        server.clients.borrow_mut().insert(client.id, client.clone());
        Self { is_authenticated: !server.needs_password(), server, client, has_quit: false, queue: None, watch: None }
    }

    pub fn authenticate(&mut self, user: &[u8], password: &[u8]) -> Result {
        if !(self.server.accepts(password) && user == b"default") {
            return Err("WRONGPASS invalid username-password pair or user is disabled.".into());
        }
        self.is_authenticated = true;
        Ok(())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        transaction::abandon(self);
        self.server.clients.borrow_mut().remove(&self.client.id);
    }
}
