//! The Redis protocol: commands in, replies out.

pub mod number;
pub mod parser;
mod pen;
mod reply;

pub use reply::{Protocol, Reply};
