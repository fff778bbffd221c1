//! Metrics, health checks and log output.

mod endpoint;
mod logs;
mod metrics;
mod throttle;

pub use endpoint::Endpoint;
pub use logs::{ACCESS_TARGET, AccessFile, Logs};
pub use metrics::Metrics;
pub use throttle::Throttle;
