//! HAProxy's `option httplog`:
//! `ip:port [time] frontend backend/server 0/0/1/9/10 status bytes - - ---- 1/1/0/0/0 0/0 {captures} "request"`.

use super::entry::{LogEntry, ParseError};
use super::parser::{NO_CLIENT, NO_REQUEST, Parser};
use super::text::{number, status, words};

/// `None` if the line is of another format.
pub(super) fn parse(
    parser: &mut Parser,
    before: &[u8],
    time: &[u8],
    after: &[u8],
) -> Option<Result<LogEntry, ParseError>> {
    let mut fields = words(after);
    let mut timers = fields.nth(2)?.split(|byte| *byte == b'/');
    let duration = number(timers.nth(4)?)?;
    let status = status(fields.next()?);
    let bytes = fields.next().and_then(number);
    let mut read = || {
        let time = parser.times.read(time)?;
        // The port is always there, and an IPv6 address has no brackets.
        let client = words(before).next_back().ok_or(NO_CLIENT)?;
        let peer = parser.address(&client[..memchr::memrchr(b':', client).ok_or(NO_CLIENT)?])?;
        // It is the last field, and lacks its closing quote if syslog has cut the line.
        parser.request_line(after.split(|byte| *byte == b'"').nth(1).ok_or(NO_REQUEST)?)?;
        Ok(LogEntry { time, time_is_start: true, peer, status, duration: Some(duration), bytes })
    };
    Some(read())
}
