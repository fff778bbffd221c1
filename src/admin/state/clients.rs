//! The open connections, as `CLIENT LIST` shows them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;
use std::time::Instant;

use crate::admin::protocol::Protocol;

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

#[derive(Default)]
pub struct Clients {
    pub by_id: RefCell<BTreeMap<usize, Rc<Client>>>,
    last_id: Cell<usize>,
}

impl Clients {
    pub fn add(&self, peer: String) -> Rc<Client> {
        self.last_id.update(|id| id + 1);
        let client = Rc::new(Client {
            id: self.last_id.get(),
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
        self.by_id.borrow_mut().insert(client.id, client.clone());
        client
    }
}
