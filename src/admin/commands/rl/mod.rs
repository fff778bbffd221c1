//! The `RL.` commands: the limiter's own view of policies and clients.

pub mod edit;
pub mod report;
mod target;
