//! Envoy's rate limit service and outbound mode, from outside the binary.
#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;
#[path = "../../src/proxy/envoy/messages.rs"]
mod messages;

mod client;
mod response;
mod service;
mod vendor;
