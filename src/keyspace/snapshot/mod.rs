//! The state file, which carries the keyspace over a restart.

mod file;
mod format;

pub use file::{Restored, StateError, StateFile};
