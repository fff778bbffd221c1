//! The admin port: the keyspace, served in the Redis protocol.
//!
//! Every connection runs on one thread, so commands are atomic towards each other as they are in Redis, and locks
//! are needed only against the limiter. Each of these imports only from those below it:
//!
//! - `server`: connections, and the dispatch of each command.
//! - `registry`: the table of all commands.
//! - `commands`: what each command does. A file's `COMMANDS` has a row for each of its functions.
//! - `state`: what a command is, and what it works on: the server, a session, watches and blocked clients.
//! - `db`, `lua`: access to sets, and scripts.
//! - `protocol`: RESP, arguments and errors.

pub mod client;
mod commands;
mod db;
mod limits;
mod lua;
mod protocol;
mod registry;
mod server;
mod state;

pub use protocol::format;
pub use registry::{command_list, limiter_help};
pub use server::serve;
pub use state::{AccountOf, Migration, Reload, SavedSession, Settings};
