//! AWS's Application and Classic Load Balancers:
//! `time balancer ip:port target 0.001 0.010 0.000 status status bytes bytes "request" "agent" ...`.

use super::entry::{LogEntry, ParseError};
use super::parser::{NO_CLIENT, NO_REQUEST, Parser};
use super::text::{number, quoted, status, words};
use crate::zset::Millis;

/// `before` ends at the first quote. `None` if the line is of another format.
pub(super) fn parse(parser: &mut Parser, before: &[u8], rest: &[u8]) -> Option<Result<LogEntry, ParseError>> {
    let mut fields = words(before).rev();
    let bytes = Some(number(fields.next()?)?);
    let status = status(fields.nth(2)?);
    // A step that did not happen is -1.
    let seconds = fields.by_ref().take(3).map(|step| Some(number::<f64>(step)?.max(0.0))).sum::<Option<f64>>()?;
    let client = fields.nth(1)?;
    let time = parser.times.read(fields.nth(1)?).ok()?;
    let mut read = || {
        let peer = parser.address(&client[..memchr::memrchr(b':', client).ok_or(NO_CLIENT)?])?;
        let (request, after) = quoted(rest).ok_or(NO_REQUEST)?;
        parser.request_line(&request)?;
        if parser.request.are_wanted() {
            // The target is a whole URL.
            parser.request.offer("host", request.split(|byte| *byte == b'/').nth(2).unwrap_or_default());
            parser.request.offer("user-agent", &quoted(after).unwrap_or_default().0);
        }
        Ok(LogEntry {
            time,
            time_is_start: false,
            peer,
            status,
            duration: Some((seconds * 1e3).round() as Millis),
            bytes,
        })
    };
    Some(read())
}
