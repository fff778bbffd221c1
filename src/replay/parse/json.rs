//! JSON lines, by the names that nginx's variables, Caddy, Traefik and weirgate give their fields.

use std::borrow::Cow;
use std::fmt;

use http::StatusCode;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{Headers, LogEntry, ParseError, Parser, time};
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
    Policy,
    Client,
}

const SLOTS: usize = Slot::Client as usize + 1;
/// The ranks of times at which a request began.
const START_RANKS: u8 = 4;
/// The ranks of durations say their units.
const MILLIS_PER_UNIT: [f64; 3] = [1e3, 1.0, 1e-6];

/// Where a field goes, and its rank: of two that fill one slot, the higher stands.
fn slot_of(name: &str) -> Option<(Slot, u8)> {
    Some(match name {
        "time" | "time_local" | "time_iso8601" => (Slot::Time, 0),
        "timestamp" | "@timestamp" | "ts" => (Slot::Time, 1),
        "msec" => (Slot::Time, 2),
        "StartLocal" | "StartUTC" | "start_time" => (Slot::Time, START_RANKS),
        "ClientAddr" | "remote" | "client_addr" => (Slot::Peer, 0),
        "ip" | "remote_addr" | "remote_ip" | "ClientHost" => (Slot::Peer, 1),
        "client_ip" => (Slot::Peer, 2),
        "method" | "request_method" | "RequestMethod" => (Slot::Method, 0),
        "path" | "uri" | "url" | "RequestPath" => (Slot::Target, 0),
        "request_uri" => (Slot::Target, 1),
        "args" | "query" | "query_string" => (Slot::Query, 0),
        "request" => (Slot::Request, 0),
        "server_name" | "vhost" => (Slot::Host, 0),
        "host" | "RequestHost" => (Slot::Host, 1),
        "http_host" => (Slot::Host, 2),
        "status" | "DownstreamStatus" => (Slot::Status, 0),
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

pub(super) fn parse(parser: &mut Parser, text: &[u8]) -> Result<LogEntry, ParseError> {
    // nginx passes clients' invalid UTF-8 through.
    let text = std::str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text), Cow::Borrowed);
    let mut fields = Fields { parser, slots: Default::default() };
    let mut reader = serde_json::Deserializer::from_str(&text);
    Node { fields: &mut fields, place: Place::Line }.deserialize(&mut reader).map_err(|_| "is not valid JSON")?;

    let text = |slot: Slot| match &fields.slots[slot as usize] {
        Some((Scalar::Text(text), _)) => Some(text.as_bytes()),
        _ => None,
    };
    let status = fields.number(Slot::Status).and_then(|(status, _)| StatusCode::from_u16(status as u16).ok());
    let duration = fields.number(Slot::Duration).map(|(length, unit)| length * MILLIS_PER_UNIT[usize::from(unit)]);
    let bytes = fields.number(Slot::Bytes).map(|(bytes, _)| bytes as u64);
    let parser = &mut *fields.parser;
    let (time, rank) = match fields.slots[Slot::Time as usize].as_ref().ok_or(time::ERROR)? {
        (Scalar::Text(text), rank) => (parser.times.read(text.as_bytes())?, *rank),
        (Scalar::Number(number), rank) => (time::unix(*number).ok_or(time::ERROR)?, *rank),
    };
    let peer = parser.peer(text(Slot::Peer).unwrap_or_default())?;
    let method = text(Slot::Method).unwrap_or(b"GET");
    match (text(Slot::Request), text(Slot::Target), text(Slot::Query)) {
        (Some(line), None, _) if line.starts_with(b"/") => parser.method_and_target(method, line)?,
        (Some(line), ..) if !line.starts_with(b"/") => parser.request_line(line)?,
        (_, Some(path), Some(query)) if !path.contains(&b'?') => {
            parser.method_and_target(method, &[path, b"?", query].concat())?
        }
        (_, Some(target), _) => parser.method_and_target(method, target)?,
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
    Ok(LogEntry { time, time_is_start, peer, status, duration: duration.map(|d| d.ceil() as Millis), bytes })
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
                (None, "user_agent" | "referer" | "x_forwarded_for") => (Side::Request, name),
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
#[derive(serde::Deserialize)]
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
        while let Some(Name(name)) = map.next_key()? {
            match self.fields.parser.place_of(self.place, &name) {
                Some(place) => map.next_value_seed(Node { fields: self.fields, place })?,
                None => map.next_value::<IgnoredAny>().map(drop)?,
            }
        }
        Ok(())
    }
}
