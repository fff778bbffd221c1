//! The state file, which carries the keyspace over a restart, and the copy that carries it over an upgrade.

mod file;
mod format;
mod transfer;

pub use file::{Restored, StateError, StateFile};
pub use transfer::{Export, LockedExport, import};
