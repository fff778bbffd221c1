//! Reading one field from a request's body.
//!
//! Frameworks merge the query, forms and JSON into one set of parameters, ignore the case of names, and often ignore
//! the content type. So a field is looked for in every such place, all finds must agree, and a body that cannot be
//! read is refused.

use std::fmt;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use memchr::memmem;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::Problem;
use super::glob::fold_case;
use super::request::{Body, Request, form_pairs, split_once, unquote};
use super::source::sole;

/// A field's place: `user[email]` in a form is `/user/email` in JSON.
pub(super) struct Field(Vec<Vec<u8>>);

impl Field {
    pub fn of_form(name: &str) -> Self {
        Self::of_form_bytes(name.as_bytes())
    }

    fn of_form_bytes(name: &[u8]) -> Self {
        let steps = name.split(|byte| b"[]".contains(byte)).map(<[u8]>::trim_ascii).filter(|step| !step.is_empty());
        Self(steps.map(|step| fold_case(step).into_owned()).collect())
    }

    pub fn of_pointer(pointer: &str) -> Self {
        let steps = pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"));
        Self(steps.map(|step| fold_case(step.as_bytes()).into_owned()).collect())
    }

    fn is_named(&self, name: &[u8]) -> bool {
        Self::of_form_bytes(name).0.starts_with(&self.0)
    }

    fn find_in_form(&self, form: &[u8], found: &mut Vec<Vec<u8>>) {
        found.extend(form_pairs(form).filter(|(name, _)| self.is_named(name)).map(|(_, value)| value.into_owned()));
    }
}

pub(super) fn field(request: &Request<'_>, field: &Field) -> Result<Option<Vec<u8>>, Problem> {
    let body = match request.body {
        Body::Unread => return Err(Problem::BodyUnread),
        Body::TooLarge => return Err(Problem::BodyTooLarge),
        Body::Whole(body) => body,
    };
    let mut found = Vec::new();
    field.find_in_form(request.uri.query().unwrap_or_default().as_bytes(), &mut found);
    if !body.is_empty() {
        find_in_body(request, body, field, &mut found)?;
    }
    sole(found.into_iter().map(|value| trimmed(&value).to_vec()))
}

/// Without the white space that `trim()` or `strip()` would take, and the control characters that Java's does.
pub(super) fn trimmed(value: &[u8]) -> &[u8] {
    let blank = |c: char| c.is_whitespace() || c.is_control() || c == '\u{feff}';
    std::str::from_utf8(value).map_or(value.trim_ascii(), |text| text.trim_matches(blank).as_bytes())
}

fn find_in_body(request: &Request<'_>, body: &[u8], field: &Field, found: &mut Vec<Vec<u8>>) -> Result<(), Problem> {
    if request.header_values(&CONTENT_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"identity")) {
        return Err(Problem::BodyType);
    }
    let header = CONTENT_TYPE;
    let content_type = sole(request.header_values(&header))?.unwrap_or_default();
    let media_type =
        content_type.split(|&byte| byte == b';').next().unwrap_or_default().trim_ascii().to_ascii_lowercase();
    check_charset(content_type)?;
    let json = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body).trim_ascii_start();
    let looks_like_json = matches!(json.first(), Some(b'{' | b'['));
    if looks_like_json {
        let mut reader = serde_json::Deserializer::from_slice(json);
        Search { steps: &field.0, found }.deserialize(&mut reader).map_err(|_| Problem::BodyMalformed)?;
    }
    match media_type.as_slice() {
        b"multipart/form-data" => find_in_parts(content_type, body, field, found),
        // JSON in UTF-16 has zero bytes, and some parsers detect it unasked.
        b"" | b"application/x-www-form-urlencoded" if !body.contains(&0) => {
            field.find_in_form(body, found);
            Ok(())
        }
        _ if looks_like_json => Ok(()),
        other if other.ends_with(b"json") => Err(Problem::BodyMalformed),
        _ => Err(Problem::BodyType),
    }
}

fn check_charset(content_type: &[u8]) -> Result<(), Problem> {
    match parameter(content_type, b"charset")?.map(<[u8]>::to_ascii_lowercase).as_deref() {
        None | Some(b"utf-8" | b"utf8" | b"us-ascii" | b"iso-8859-1") => Ok(()),
        Some(_) => Err(Problem::BodyType),
    }
}

/// Parsers disagree on `name*=` and on backslashes, so neither is accepted.
fn parameter<'h>(header: &'h [u8], name: &[u8]) -> Result<Option<&'h [u8]>, Problem> {
    let parameters = header.split(|&byte| byte == b';').filter_map(|parameter| split_once(parameter, b'='));
    let named = parameters.filter_map(|(found, value)| {
        let found = found.trim_ascii();
        let plain = split_once(found, b'*').map_or(found, |(plain, _)| plain);
        let is_clear = plain == found && !value.contains(&b'\\');
        plain.eq_ignore_ascii_case(name).then(|| is_clear.then(|| unquote(value)))
    });
    sole(named)?.map(|value| value.ok_or(Problem::BodyMalformed)).transpose()
}

fn find_in_parts(content_type: &[u8], body: &[u8], field: &Field, found: &mut Vec<Vec<u8>>) -> Result<(), Problem> {
    let delimiter = [b"--", parameter(content_type, b"boundary")?.ok_or(Problem::BodyMalformed)?].concat();
    let starts: Vec<usize> = memmem::find_iter(body, &delimiter).collect();
    if !starts.last().is_some_and(|last| body[last + delimiter.len()..].starts_with(b"--")) {
        return Err(Problem::BodyMalformed);
    }
    for pair in starts.windows(2) {
        let part = body[pair[0] + delimiter.len()..pair[1]].strip_prefix(b"\r\n").ok_or(Problem::BodyMalformed)?;
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let Ok(httparse::Status::Complete((length, headers))) = httparse::parse_headers(part, &mut headers) else {
            return Err(Problem::BodyMalformed);
        };
        let header = |name| sole(headers.iter().filter(|h| h.name.eq_ignore_ascii_case(name)).map(|h| h.value));
        let name = parameter(header("content-disposition")?.unwrap_or_default(), b"name")?;
        if field.is_named(name.ok_or(Problem::BodyMalformed)?) {
            check_charset(header("content-type")?.unwrap_or_default())?;
            match header("content-transfer-encoding")? {
                None | Some(b"7bit" | b"8bit" | b"binary") => {}
                Some(_) => return Err(Problem::BodyType),
            }
            found.push(part[length..].strip_suffix(b"\r\n").ok_or(Problem::BodyMalformed)?.to_vec());
        }
    }
    Ok(())
}

/// Walks JSON without building it, and sees every copy of a repeated name, which a parsed map would hide.
struct Search<'s> {
    steps: &'s [Vec<u8>],
    found: &'s mut Vec<Vec<u8>>,
}

impl Search<'_> {
    fn scalar<E>(self, value: impl fmt::Display) -> Result<(), E> {
        if self.steps.is_empty() {
            self.found.push(value.to_string().into_bytes());
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text or a number")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.scalar("")
    }

    fn visit_bool<E>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_str<E>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let (step, steps) = self.steps.split_first().ok_or_else(|| serde::de::Error::custom("not a scalar"))?;
        while let Some(name) = map.next_key::<String>()? {
            if *fold_case(name.as_bytes()) == **step {
                map.next_value_seed(Search { steps, found: self.found })?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let (step, rest) = self.steps.split_first().ok_or_else(|| serde::de::Error::custom("not a scalar"))?;
        let wanted = std::str::from_utf8(step).ok().and_then(|step| step.parse::<usize>().ok());
        for index in 0.. {
            let item = match wanted {
                Some(wanted) if wanted != index => items.next_element::<IgnoredAny>()?.map(drop),
                Some(_) => items.next_element_seed(Search { steps: rest, found: self.found })?,
                // A list in place of an object is a batch, as in GraphQL and JSON-RPC: each item is a request.
                None => items.next_element_seed(Search { steps: self.steps, found: self.found })?,
            };
            if item.is_none() {
                break;
            }
        }
        Ok(())
    }
}
