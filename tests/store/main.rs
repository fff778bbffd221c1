//! Replicas of the real binary on real servers, and the `RL.` commands on both stores.
#![allow(clippy::unwrap_used)]

mod blocks;
mod commands;
#[path = "../common/mod.rs"]
mod common;
mod fleet;
mod forwarding;
mod interop;
mod managed;
mod on_call;
mod outages;
mod settings;
mod sharing;
mod shutdown;
mod weights;
