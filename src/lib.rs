//! A rate-limiting reverse proxy with an exact sliding window, and its limiter for a service of your own.
//!
//! No client has more than N requests admitted in any window of length W. Give [`RateLimiter::check`] the head of each
//! request, and [`Admission::finish`] its response. Both take the `http` crate's types, as hyper and axum do.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = weirgate::RateLimiter::with_limit("1/min")?;
//! let (head, ()) = http::Request::get("/").body(())?.into_parts();
//! let peer = "203.0.113.7".parse()?;
//!
//! let mut response = http::Response::new("hello");
//! limiter.check(&head, peer, None).await.expect("the first passes").finish(&mut response);
//! assert_eq!(response.headers()["ratelimit"], "\"default\";r=0;t=60");
//!
//! let refusal = limiter.check(&head, peer, None).await.expect_err("the second does not");
//! assert_eq!(refusal.status(), 429);
//! # Ok(())
//! # }
//! ```
//!
//! `examples/service.rs` is a whole server.

#![cfg_attr(not(feature = "server"), allow(unused, reason = "the server uses the rest"))]

mod http;
mod identity;
#[cfg(feature = "server")]
mod proxy;
#[cfg(feature = "server")]
mod replay;
#[cfg(feature = "server")]
mod telemetry;
mod text_file;
#[cfg(feature = "server")]
mod top;

#[cfg(feature = "server")]
pub use proxy::embed::{Admission, Error, RateLimiter};

// Public only for the binary, the tests and the benchmarks. They may change in any release.
#[doc(hidden)]
pub mod address;
#[doc(hidden)]
#[cfg(feature = "server")]
pub mod admin;
#[doc(hidden)]
#[cfg(feature = "server")]
pub mod cli;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod keyspace;
#[doc(hidden)]
pub mod limiter;
#[doc(hidden)]
#[cfg(feature = "net")]
pub mod net;
#[doc(hidden)]
pub mod policy;
#[doc(hidden)]
pub mod zset;
