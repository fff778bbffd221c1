//! Reading one field from a request's body.
//!
//! Frameworks merge the query, forms and JSON into one set of parameters, ignore the case of names, and often ignore
//! the content type. So a field is looked for in every such place, all finds must agree, and a body that cannot be
//! read is refused. The time is linear in the body.

mod coding;
mod field;
mod json;
mod media_type;
mod multipart;

use std::borrow::Cow;

use http::HeaderMap;

pub(super) use field::{Field, Value};
use media_type::{Format, MediaType};

use super::problem::Problem;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Found {
    /// One for each item of a batch, or else one.
    pub items: Vec<Value>,
    /// The other value that an application would find in a compressed form if it ignored `Content-Encoding`.
    pub unexpanded: Value,
}

/// A whole body, expanded once for all the fields that are read from it.
pub(super) struct Content<'a> {
    headers: &'a HeaderMap,
    sent: &'a [u8],
    expanded: Result<Cow<'a, [u8]>, Problem>,
}

impl<'a> Content<'a> {
    pub fn new(headers: &'a HeaderMap, sent: &'a [u8], most_bytes: usize) -> Self {
        Self { headers, sent, expanded: coding::expand(headers, sent, most_bytes) }
    }

    /// Owned if it was sent compressed.
    pub fn expanded(&self) -> Result<&Cow<'a, [u8]>, Problem> {
        self.expanded.as_ref().map_err(|problem| *problem)
    }

    /// The body from its first brace on, if it is a JSON object. One that only another parser could read as an object is
    /// refused, whatever its type, since servers ignore that.
    pub fn json_object(&self) -> Result<Option<&[u8]>, Problem> {
        let body = self.expanded()?;
        MediaType::of(self.headers)?.check_charset()?;
        if json::is_disguised(body) {
            return Err(Problem::BodyType);
        }
        Ok(json::document(body).filter(|text| text.starts_with(b"{")))
    }

    /// Whether it is a file, or a form that can hold one.
    pub fn is_upload(&self) -> bool {
        MediaType::of(self.headers).is_ok_and(MediaType::is_upload)
    }

    pub fn find(&self, field: &Field, query: &[u8]) -> Result<Found, Problem> {
        let mut value = Value::default();
        let mut unexpanded = Value::default();
        let mut items = Vec::new();
        field.find_in_form(query, |found| value.add(found))?;
        let body = self.expanded()?;
        if !body.is_empty() {
            let is_compressed = matches!(body, Cow::Owned(_));
            let media_type = MediaType::of(self.headers)?;
            media_type.check_charset()?;
            let document = json::document(body);
            if let Some(document) = document {
                items = json::find(document, field, &mut value)?;
            }
            match media_type.format() {
                Format::Multipart if is_compressed => return Err(Problem::BodyType),
                Format::Multipart => multipart::find(media_type, body, field, |found| value.add(found))?,
                // JSON in UTF-16 has zero bytes, and some parsers detect it unasked.
                Format::Form if memchr::memchr(0, body).is_none() => {
                    field.find_in_form(body, |found| value.add(found))?;
                    if is_compressed {
                        field.find_in_form(self.sent, |found| unexpanded.add(found))?;
                    }
                }
                _ if document.is_some() => {}
                Format::Json => return Err(Problem::BodyMalformed),
                _ => return Err(Problem::BodyType),
            }
        }
        if items.is_empty() {
            items.push(value);
        } else if let Some(shared) = &value.0 {
            items.iter_mut().try_for_each(|item| item.add(shared))?;
        }
        Ok(Found { items, unexpanded })
    }

    /// The value of `_method`. An error means that it could be anything: it has several, or parsers may disagree.
    /// Unlike a key, it is looked for only where a framework would, so that other bodies pass as they are.
    pub fn method_override(&self) -> Result<Value, Problem> {
        let field = Field::of_form(METHOD_FIELD);
        let mut value = Value::default();
        let body = self.expanded.as_deref().unwrap_or(self.sent);
        let mut readings = vec![self.sent];
        readings.extend(Some(body).filter(|_| matches!(self.expanded, Ok(Cow::Owned(_)))));
        let media_type = MediaType::of(self.headers)?;
        // Express reads Brotli and UTF-16, which are not read here.
        if !media_type.0.is_empty() && matches!(media_type.format(), Format::Form | Format::Json) {
            let charset = media_type::parameter(media_type.0, b"charset")?.unwrap_or_default().to_ascii_lowercase();
            let is_wide = [b"utf-16", b"utf-32"].iter().any(|name| charset.starts_with(*name));
            if is_wide || self.expanded == Err(Problem::BodyType) {
                return Err(Problem::BodyType);
            }
        }
        for body in readings.into_iter().filter(|body| !body.is_empty()) {
            match media_type.format() {
                Format::Form => field.find_in_form(body, |found| value.add(found))?,
                Format::Multipart => multipart::find(media_type, body, &field, |found| value.add(found))?,
                // Rack reads these as forms too, but they are mostly something else.
                Format::OtherMultipart => _ = multipart::find(media_type, body, &field, |found| value.add(found)),
                Format::Json => json::find_in_object(body, &field, &mut value)?,
                Format::Other => {}
            }
        }
        Ok(value)
    }
}

/// The parameter in which Rails, Laravel, Symfony, Spring and Express let a POST name another method.
pub(super) const METHOD_FIELD: &str = "_method";

/// Whether a body with these headers is one in which a framework looks for [`METHOD_FIELD`].
pub(super) fn may_override_method(headers: &HeaderMap) -> bool {
    MediaType::of(headers).map_or(true, |media_type| media_type.format() != Format::Other)
}

/// Whether these headers announce JSON.
pub(super) fn is_json(headers: &HeaderMap) -> bool {
    MediaType::of(headers).is_ok_and(|media_type| media_type.format() == Format::Json)
}
