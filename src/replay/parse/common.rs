//! Common and Combined Log Format: `ip - user [time] "request" status bytes "referer" "agent" ...`.

use smallvec::SmallVec;

use super::entry::{LogEntry, ParseError};
use super::parser::{NO_CLIENT, NO_REQUEST, Parser};
use super::text::{number, quoted, status, words};
use crate::policy::parse_address;

const UNSURE: ParseError = "has several words that could be the client";
/// The quoted fields after the size. nginx's stock configuration adds the third.
const TRAILING_HEADERS: [&str; 3] = ["referer", "user-agent", "x-forwarded-for"];

/// `who` is before the time, and `rest` after it.
pub(super) fn parse(parser: &mut Parser, who: &[u8], time: &[u8], rest: &[u8]) -> Result<LogEntry, ParseError> {
    let (request, after) = quoted(rest).ok_or(NO_REQUEST)?;
    let time = parser.times.read(time)?;
    let who: SmallVec<[&[u8]; 12]> = words(who).collect();
    let (before, client) = find_client(&who)?;
    // X-Forwarded-For may be logged in place of the peer.
    let listed = before.iter().rev().take_while(|word| word.strip_suffix(b",").is_some_and(is_address)).count();
    let (before, list) = before.split_at(before.len() - listed);
    let peer = match list {
        [] => parser.peer_or_list(client)?,
        _ => parser.peer_or_list(&[&list.concat(), client].concat())?,
    };
    // Apache's vhost_combined starts with the site.
    match before {
        [site] if is_name(site) => parser.request.offer("host", site),
        [.., site] if is_site_and_port(site) => parser.request.offer("host", site),
        _ => {}
    }
    parser.request_line(&request)?;
    let status = after.trim_ascii_start().get(..3).and_then(status);

    if parser.request.are_wanted() {
        let mut rest = after;
        for name in TRAILING_HEADERS {
            let Some((value, after)) = quoted(rest) else { break };
            parser.request.offer(name, &value);
            rest = after;
        }
    }
    // Apache writes `-` for none.
    let size = |word: &[u8]| if word == b"-" { Some(0) } else { str::from_utf8(word).ok()?.parse().ok() };
    let bytes = if parser.wants_bytes { words(after).nth(1).and_then(size) } else { None };
    Ok(LogEntry { time, time_is_start: true, peer, status, duration: None, bytes })
}

/// The words before the client, and the client. It is the word before the `-` and the user's name. Any words may come
/// before it, and the name is whatever the client sent, so two that fit make the line unreadable.
fn find_client<'w, 't>(who: &'w [&'t [u8]]) -> Result<(&'w [&'t [u8]], &'t [u8]), ParseError> {
    if let [client, b"-", _] = who {
        return Ok((&[], without_prefix(client)));
    }
    let contains = |word: &[u8], client: &[u8]| memchr::memmem::find(word, client).is_some();
    let mut found = who.windows(3).enumerate().filter_map(|(at, words)| {
        let client = Some(words[0]).filter(|_| words[1] == b"-").map(without_prefix)?;
        let is_last_name = at + 3 == who.len() && is_name(client) && client.contains(&b'.');
        (is_address(client) || is_last_name).then_some((&who[..at], client))
    });
    match (found.next(), who) {
        (Some((_, client)), _) if found.any(|(_, other)| other != client) => Err(UNSURE),
        // With no user, the client can be nowhere else.
        (Some((_, client)), [.., last, b"-", b"-"]) if !contains(last, client) => Err(NO_CLIENT),
        // After a prefix, what looks like a long user name may be the rest of the prefix and the real client.
        (Some(([_, ..], client)), [.., last, b"-", _]) if !contains(last, client) => Err(UNSURE),
        (Some(found), _) => Ok(found),
        // With an identity from identd, or without those two fields.
        (None, [client, others @ ..]) if is_address(client) && others.len() < 3 => {
            let could_be_prefix = others.iter().any(|word| word.ends_with(b":") || is_address(word));
            if could_be_prefix { Err(UNSURE) } else { Ok((&[], client)) }
        }
        (None, _) => Err(NO_CLIENT),
    }
}

/// `access.log:192.0.2.1`, as `grep` writes it.
fn without_prefix(word: &[u8]) -> &[u8] {
    let end = word.iter().rposition(|byte| b":|".contains(byte)).map(|at| &word[at + 1..]);
    end.filter(|end| is_address(end) && !is_address(word)).unwrap_or(word)
}

/// An address, or a list of them without spaces.
fn is_address(word: &[u8]) -> bool {
    word.split(|byte| *byte == b',').all(|item| parse_address(item).is_some())
}

fn is_name(word: &[u8]) -> bool {
    word.iter().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(byte))
}

fn is_site_and_port(word: &[u8]) -> bool {
    let Some(colon) = word.iter().rposition(|byte| *byte == b':') else { return false };
    is_name(&word[..colon]) && number::<u16>(&word[colon + 1..]).is_some()
}
