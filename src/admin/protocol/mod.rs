//! The Redis protocol: commands in, replies out.

pub mod args;
mod error;
pub mod format;
mod glob;
pub mod number;
pub mod parser;
mod reply;
mod short_entry;

pub use args::{Args, at_least, integer, is, is_flush_mode, one_of};
pub use error::{Error, Result, excerpt};
pub use glob::Glob;
pub use reply::{Protocol, Reply};
