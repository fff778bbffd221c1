//! What one line of a log says about its request, or why it cannot be read.

use std::net::IpAddr;

use http::StatusCode;

use crate::zset::Millis;

/// Completes "this line ...".
pub type ParseError = &'static str;

pub struct LogEntry {
    pub time: Millis,
    /// Whether `time` is when the request began. Most servers log when it ended.
    pub time_is_start: bool,
    pub peer: IpAddr,
    pub status: Option<StatusCode>,
    pub duration: Option<Millis>,
    /// The size of the response's body.
    pub bytes: Option<u64>,
}
