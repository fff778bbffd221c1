//! A rate-limiting reverse proxy with an exact sliding window.

pub mod admin;
pub mod cli;
pub mod config;
pub mod identity;
pub mod keyspace;
pub mod limiter;
pub mod net;
pub mod policy;
pub mod proxy;
pub mod telemetry;
pub mod replay;
pub mod zset;
