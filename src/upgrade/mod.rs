//! Replacing the running process with a new one, while the limits stay exact.
//!
//! | step | the old process (`handover`) | the new process (`takeover`) |
//! |---|---|---|
//! | 1 | starts the binary, with a socket as its standard input | loads its settings, and says hello |
//! | 2 | sends the listeners, the state file's lock and the clock | |
//! | 3 | sends the keys and what it knows of accounts and issuers, and then what has changed meanwhile. It still serves | prepares to serve |
//! | 4 | locks the keyspace, and sends the last changes. This is the pause | says that it has them, and serves |
//! | 5 | stops accepting and unlocks. From now on it asks the new process for decisions (`link`) | answers (`predecessors`) |
//! | 6 | finishes its requests, and exits | after a second, saves the state and confirms |
//!
//! Until that confirmation the old process keeps its listeners and its keys. If anything fails, it kills the new one
//! and serves on.
//!
//! The two may be different releases. Messages are JSON, so that a field with a default can be added. Any other change
//! to them, or to the state file's records, needs a new `PROTOCOL`.

mod channel;
mod handover;
mod link;
mod messages;
mod predecessors;
mod takeover;

pub use handover::{Handover, Service};
pub use link::Link;
pub use messages::PortOrigin;
pub use predecessors::Predecessors;
pub use takeover::{Inherited, Probation, Takeover};
