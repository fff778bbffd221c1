//! The sorted set.

mod footprint;
mod id;

pub use footprint::allocated;
pub use id::{EntryId, Millis};
