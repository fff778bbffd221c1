//! JSON lines, by the names that nginx's variables, Caddy, Traefik, Envoy, CloudFront and weirgate give their fields.

use std::borrow::Cow;
use std::fmt;
use std::sync::LazyLock;

use http::StatusCode;
use memchr::memmem::Finder;
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::cloudfront;
use super::entry::{LogEntry, ParseError};
use super::parser::{Headers, NO_REQUEST, Parser};
use super::time;
use crate::zset::Millis;

#[derive(Clone, Copy)]
enum Slot {
    Time,
    Peer,
    Method,
    Target,
    Query,
    Request,
    Host,
    Status,
    Duration,
    Bytes,
    Forwarded,
    /// Another log's line, which a collector has wrapped.
    Wrapped,
    Policy,
    Client,
}

const SLOTS: usize = Slot::Client as usize + 1;
/// The ranks of times at which a request began.
const START_RANKS: u8 = 4;
/// The rank of the status that only Envoy writes.
const ENVOY_RANK: u8 = 1;
/// The ranks of durations say their units.
const MILLIS_PER_UNIT: [f64; 3] = [1e3, 1.0, 1e-6];

static CLOUDFRONT_MARK: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("\"cs-uri-stem\""));

/// Where a field goes, and its rank: of two that fill one slot, the higher stands.
fn slot_of(name: &str) -> Option<(Slot, u8)> {
    Some(match name {
        "time" | "time_local" | "time_iso8601" => (Slot::Time, 0),
        "timestamp" | "@timestamp" | "ts" => (Slot::Time, 1),
        "msec" => (Slot::Time, 2),
        "StartLocal" | "StartUTC" | "start_time" => (Slot::Time, START_RANKS),
        "ClientAddr" | "remote" | "client_addr" | "downstream_remote_address" => (Slot::Peer, 0),
        "ip" | "remote_addr" | "remote_ip" | "ClientHost" => (Slot::Peer, 1),
        "client_ip" => (Slot::Peer, 2),
        "method" | "request_method" | "RequestMethod" => (Slot::Method, 0),
        "path" | "uri" | "url" | "RequestPath" | "x-envoy-origin-path" => (Slot::Target, 0),
        "request_uri" => (Slot::Target, 1),
        "args" | "query" | "query_string" => (Slot::Query, 0),
        "request" => (Slot::Request, 0),
        "server_name" | "vhost" => (Slot::Host, 0),
        "host" | "RequestHost" | "authority" | ":authority" => (Slot::Host, 1),
        "http_host" => (Slot::Host, 2),
        "status" | "DownstreamStatus" => (Slot::Status, 0),
        "response_code" => (Slot::Status, ENVOY_RANK),
        "x_forwarded_for" | "x-forwarded-for" => (Slot::Forwarded, 0),
        "log" | "line" => (Slot::Wrapped, 0),
        "message" | "MESSAGE" | "textPayload" | "jsonPayload" => (Slot::Wrapped, 1),
        "request_time" | "duration" => (Slot::Duration, 0),
        "duration_ms" => (Slot::Duration, 1),
        "Duration" => (Slot::Duration, 2),
        "bytes_sent" | "bytes" => (Slot::Bytes, 0),
        "body_bytes_sent" | "size" | "DownstreamContentSize" => (Slot::Bytes, 1),
        "policy" => (Slot::Policy, 0),
        "client" => (Slot::Client, 0),
        _ => return None,
    })
}

enum Scalar<'a> {
    Text(Cow<'a, str>),
    Number(f64),
}

struct Fields<'a, 'p> {
    parser: &'p mut Parser,
    slots: [Option<(Scalar<'a>, u8)>; SLOTS],
}

impl Fields<'_, '_> {
    fn number(&self, slot: Slot) -> Option<(f64, u8)> {
        match self.slots[slot as usize].as_ref()? {
            (Scalar::Text(text), rank) => Some((text.parse().ok()?, *rank)),
            (Scalar::Number(number), rank) => Some((*number, *rank)),
        }
    }
}

pub(super) enum Content {
    Request(LogEntry),
    Wrapped(String),
}

pub(super) fn parse(parser: &mut Parser, text: &[u8]) -> Result<Content, ParseError> {
    // nginx passes clients' invalid UTF-8 through.
    let text = std::str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text), Cow::Borrowed);
    if CLOUDFRONT_MARK.find(text.as_bytes()).is_some()
        && let Ok(line) = parse_cloudfront(parser, &text)
    {
        return Ok(Content::Request(line));
    }
    let mut fields = Fields { parser, slots: Default::default() };
    let mut reader = serde_json::Deserializer::from_str(&text);
    Node { fields: &mut fields, place: Place::Line }.deserialize(&mut reader).map_err(|_| "is not valid JSON")?;

    let text = |slot: Slot| match &fields.slots[slot as usize] {
        Some((Scalar::Text(text), _)) => Some(text.as_bytes()),
        _ => None,
    };
    // A collector's own fields may be named `ip`, `path` and `time` too.
    let has_request = text(Slot::Request).or(text(Slot::Method)).and(text(Slot::Peer)).is_some();
    if let Some(line) = text(Slot::Wrapped).filter(|_| !has_request) {
        return Ok(Content::Wrapped(String::from_utf8_lossy(line).into()));
    }
    let has_envoy_status = fields.number(Slot::Status).is_some_and(|(_, rank)| rank == ENVOY_RANK);
    let is_envoy = has_envoy_status && matches!(fields.slots[Slot::Time as usize], Some((_, START_RANKS)));
    let status = fields.number(Slot::Status).and_then(|(status, _)| StatusCode::from_u16(status as u16).ok());
    let bytes = fields.number(Slot::Bytes).map(|(bytes, _)| bytes as u64);
    let in_millis =
        |(length, unit): (f64, u8)| if is_envoy { length } else { length * MILLIS_PER_UNIT[usize::from(unit)] };
    let duration = fields.number(Slot::Duration).map(in_millis);
    let parser = &mut *fields.parser;
    let (time, rank) = match fields.slots[Slot::Time as usize].as_ref().ok_or(time::ERROR)? {
        (Scalar::Text(text), rank) => (parser.times.read(text.as_bytes())?, *rank),
        (Scalar::Number(number), rank) => (time::unix(*number).ok_or(time::ERROR)?, *rank),
    };
    let forwarded = text(Slot::Forwarded).unwrap_or_default();
    let peer = if is_envoy {
        parser.peer_or_last_forwarded(text(Slot::Peer), forwarded)?
    } else {
        parser.request.offer("x-forwarded-for", forwarded);
        parser.peer_or_list(text(Slot::Peer).unwrap_or_default())?
    };
    let method = text(Slot::Method).unwrap_or(b"GET");
    match (text(Slot::Request), text(Slot::Target), text(Slot::Query)) {
        (Some(line), None, _) if line.starts_with(b"/") => parser.method_and_target(method, line)?,
        (Some(line), ..) if !line.starts_with(b"/") => parser.request_line(line)?,
        (_, Some(path), Some(query)) if !path.contains(&b'?') => {
            parser.method_and_target(method, &[path, b"?", query].concat())?
        }
        (_, Some(target), _) => parser.method_and_target(method, target)?,
        // A TCP connection.
        (_, None, _) if is_envoy => return Err(NO_REQUEST),
        (_, None, _) => {
            parser.method = Default::default();
            parser.uri = Default::default();
        }
    }
    parser.request.offer("host", text(Slot::Host).unwrap_or_default());
    if let [Some((Scalar::Text(policy), _)), Some((Scalar::Text(client), _))] = &fields.slots[Slot::Policy as usize..] {
        (**policy).clone_into(&mut parser.client.0);
        (**client).clone_into(&mut parser.client.1);
    }
    let time_is_start = rank == START_RANKS;
    let duration = duration.map(|millis| millis.ceil() as Millis);
    Ok(Content::Request(LogEntry { time, time_is_start, peer, status, duration, bytes }))
}

/// The fields of its text format, under their names.
fn parse_cloudfront(parser: &mut Parser, text: &str) -> Result<LogEntry, ParseError> {
    struct Known;

    impl<'a> Visitor<'a> for Known {
        type Value = Vec<(usize, Cow<'a, str>)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut found = Vec::with_capacity(16);
            while let Some(Name(name)) = map.next_key()? {
                match cloudfront::place_of(name.as_bytes()) {
                    Some(place) => found.push((place, map.next_value::<Name<'a>>()?.0)),
                    None => map.next_value::<IgnoredAny>().map(drop)?,
                }
            }
            Ok(found)
        }
    }
    let found =
        serde_json::Deserializer::from_str(text).deserialize_map(Known).map_err(|_| "is not CloudFront's JSON")?;
    let mut values = cloudfront::Values::default();
    found.iter().filter(|(_, value)| value != "-").for_each(|(place, value)| values[*place] = value.as_bytes());
    cloudfront::read(parser, values)
}

#[derive(Clone, Copy)]
enum Side {
    Request,
    Response,
}

/// What a JSON value is to the line.
#[derive(Clone, Copy)]
enum Place<'n> {
    Line,
    Slot(Slot, u8),
    Headers(Side),
    Header(Side, &'n str),
}

impl Parser {
    fn headers(&mut self, side: Side) -> &mut Headers {
        match side {
            Side::Request => &mut self.request,
            Side::Response => &mut self.response,
        }
    }

    fn place_of<'n>(&mut self, within: Place<'_>, name: &'n str) -> Option<Place<'n>> {
        const PREFIXES: [(&str, Side); 5] = [
            ("http_", Side::Request),
            ("request_", Side::Request),
            ("sent_http_", Side::Response),
            ("upstream_http_", Side::Response),
            ("downstream_", Side::Response),
        ];
        let (side, header) = match (within, name) {
            (Place::Headers(side), _) => (side, name),
            // Caddy nests the request's fields.
            (Place::Line | Place::Slot(Slot::Request, _), _) => match (slot_of(name), name) {
                (Some((slot, rank)), _) => return Some(Place::Slot(slot, rank)),
                (None, _) if !self.request.are_wanted() && !self.response.are_wanted() => return None,
                (None, "headers") => return Some(Place::Headers(Side::Request)),
                (None, "resp_headers") => return Some(Place::Headers(Side::Response)),
                (None, "user_agent" | "user-agent" | "referer") => (Side::Request, name),
                (None, _) => PREFIXES.iter().find_map(|(prefix, side)| Some((*side, name.strip_prefix(prefix)?)))?,
            },
            _ => return None,
        };
        self.headers(side).position(header).map(|_| Place::Header(side, header))
    }
}

struct Node<'f, 'a, 'p> {
    fields: &'f mut Fields<'a, 'p>,
    place: Place<'f>,
}

impl<'a> Node<'_, 'a, '_> {
    fn take<E>(self, value: Scalar<'a>) -> Result<(), E> {
        match (self.place, value) {
            (_, Scalar::Text(text)) if matches!(&*text, "" | "-") => {}
            (Place::Slot(slot, rank), value) => {
                let held = &mut self.fields.slots[slot as usize];
                if held.as_ref().is_none_or(|held| held.1 < rank) {
                    *held = Some((value, rank));
                }
            }
            (Place::Header(side, name), Scalar::Text(text)) => {
                self.fields.parser.headers(side).offer(name, text.as_bytes());
            }
            (Place::Header(side, name), Scalar::Number(number)) => {
                self.fields.parser.headers(side).offer(name, number.to_string().as_bytes());
            }
            _ => {}
        }
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for Node<'_, 'a, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// A field's name, borrowed from the line unless it has escapes.
#[derive(Deserialize)]
#[serde(transparent)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Visitor<'a> for Node<'_, 'a, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E>(self, _: bool) -> Result<(), E> {
        Ok(())
    }

    fn visit_i64<E>(self, number: i64) -> Result<(), E> {
        self.take(Scalar::Number(number as f64))
    }

    fn visit_u64<E>(self, number: u64) -> Result<(), E> {
        self.take(Scalar::Number(number as f64))
    }

    fn visit_f64<E>(self, number: f64) -> Result<(), E> {
        self.take(Scalar::Number(number))
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<(), E> {
        self.take(Scalar::Text(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        self.take(Scalar::Text(text.to_owned().into()))
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(Node { fields: self.fields, place: self.place })?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<(), A::Error> {
        if matches!(self.place, Place::Slot(Slot::Wrapped, _)) {
            let line = serde_json::Value::deserialize(MapAccessDeserializer::new(map))?;
            return self.take(Scalar::Text(line.to_string().into()));
        }
        while let Some(Name(name)) = map.next_key()? {
            match self.fields.parser.place_of(self.place, &name) {
                Some(place) => map.next_value_seed(Node { fields: self.fields, place })?,
                None => map.next_value::<IgnoredAny>().map(drop)?,
            }
        }
        Ok(())
    }
}
