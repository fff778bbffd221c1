//! What each command does. The table says which function serves which name.

pub mod algebra;
pub mod connection;
pub mod entries;
pub mod expiry;
pub mod introspection;
pub mod keys;
pub mod keyspace;
pub mod members;
pub mod pop;
pub mod range;
pub mod sample;
pub mod server;
