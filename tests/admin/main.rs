//! The admin port, over real sockets.

#![allow(clippy::unwrap_used)]

mod blocking;
mod cli;
#[path = "../common/mod.rs"]
mod common;
mod differential;
mod generator;
mod harness;
mod logs;
mod manual;
mod safety;
mod scripts;
mod takes;
