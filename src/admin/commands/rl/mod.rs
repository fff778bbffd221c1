//! The `RL.` commands: the limiter's own view of policies and clients.

pub mod bans;
pub mod edit;
pub mod forget;
pub mod ranking;
pub mod report;
mod rows;
pub mod take;
mod target;
