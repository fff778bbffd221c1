//! Replacing the running binary, and running under systemd.
#![allow(clippy::unwrap_used)]

mod accounts;
mod admin;
#[path = "../identity/application.rs"]
#[allow(dead_code)]
mod application;
mod calls;
#[path = "../common/mod.rs"]
mod common;
mod failures;
mod limits;
mod service;
mod sockets;
