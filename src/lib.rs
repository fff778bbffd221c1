//! A rate-limiting reverse proxy with an exact sliding window, and its limiter for a service of your own.
//!
//! No client has more than N requests admitted in any window of length W. [`RateLimiter::layer`] is middleware for
//! axum, tonic and other tower servers. `examples/service.rs` is a whole one.
//!
//! ```
//! # use std::net::SocketAddr;
//! # use axum::{Router, extract::ConnectInfo, routing::get};
//! let limiter = weirgate::RateLimiter::with_limit("100/min")?;
//! let layer = limiter.layer(|head| head.extensions.get::<ConnectInfo<SocketAddr>>().map(|peer| peer.ip()));
//! let app: Router = Router::new().route("/", get(async || "hello")).layer(layer);
//! # Ok::<_, weirgate::Error>(())
//! ```
//!
//! [`RateLimiter::take`] limits other work. Without tower, give each request's head to [`RateLimiter::check`].
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = weirgate::RateLimiter::builder().limit("mail", "100/h").build()?;
//! let permit = limiter.take("mail", "acme", 100).await?;
//! assert!(limiter.take("mail", "acme", 1).await.is_err());
//!
//! permit.settle(60);
//! assert_eq!(limiter.take("mail", "acme", 1).await?.remaining, Some(39));
//! # Ok(())
//! # }
//! ```

#![cfg_attr(not(feature = "server"), allow(unused, reason = "the server uses the rest"))]

mod engine;
mod http;
mod identity;
mod library;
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
mod upgrade;

pub use library::{Admission, Builder, Error, LimitedBody, Permit, RateLimit, RateLimitLayer, RateLimiter, TakeError};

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
pub mod usage;
#[doc(hidden)]
pub mod zset;
#[doc(hidden)]
pub use engine::take;
