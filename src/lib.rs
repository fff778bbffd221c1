//! A rate-limiting reverse proxy with an exact sliding window.

pub mod keyspace;
pub mod policy;
pub mod zset;
