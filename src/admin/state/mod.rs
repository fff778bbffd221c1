//! What a command is, and the state that it works on.

mod blocked;
mod clients;
mod command;
mod flags;
mod keys;
mod migration;
mod role;
mod server;
mod session;
mod watch;

pub use blocked::Wait;
pub use command::{
    Call, Command, Group, Later, Run, SessionCall, Started, Table, Unresolved, container, help, later, row,
};
pub use flags::Flags;
pub use keys::Keys;
pub use migration::{Destination, Migration, Presence, SavedSession};
pub use role::Role;
pub use server::{AccountOf, REDIS_VERSION, Reload, Server, Settings};
pub use session::{Queue, Session, State};
pub use watch::Watch;
