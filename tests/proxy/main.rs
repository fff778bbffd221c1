//! The binary, from outside: over real sockets, in front of a mock upstream.
#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;

mod limiting;
