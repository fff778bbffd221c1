//! Replacing the running binary, and running under systemd.
#![allow(clippy::unwrap_used)]

mod admin;
mod calls;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod limits;
mod service;
mod sockets;
