//! The binary, from outside: over real sockets, in front of a mock upstream.
#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;

mod bounds;
mod cli;
mod connections;
mod deployments;
mod http1;
mod http2;
mod lifecycle;
mod limiting;
mod logins;
mod pool;
mod resends;
mod signals;
mod spellings;
mod transports;

/// For tests that are not about limits.
const OPEN: &str = "\npolicy.all.limit = '100000/h'";
