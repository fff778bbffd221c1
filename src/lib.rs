//! A rate-limiting reverse proxy with an exact sliding window.

pub mod zset;
