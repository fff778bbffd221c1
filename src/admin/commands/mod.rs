//! What each command does. To add one, write its function and put its row in the same file's `COMMANDS`. A new file's
//! `COMMANDS` also goes into `registry.rs`.

pub mod algebra;
pub mod connection;
mod entries;
pub mod expiry;
pub mod introspection;
pub mod keys;
pub mod keyspace;
pub mod members;
pub mod pop;
pub mod range;
pub mod rl;
pub mod sample;
pub mod scripting;
pub mod server;
mod syntax;
pub mod transaction;
