//! `Content-Type`, and the parameters of it and of `Content-Disposition`.

use http::header::{CONTENT_TYPE, HeaderMap};

use super::super::problem::{Problem, sole};
use super::super::text::{split_once, unquote};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Also a body without a type, which Rack reads as a form.
    Form,
    Multipart,
    OtherMultipart,
    Json,
    Other,
}

#[derive(Clone, Copy)]
pub struct MediaType<'h>(pub &'h [u8]);

impl<'h> MediaType<'h> {
    pub fn of(headers: &'h HeaderMap) -> Result<Self, Problem> {
        let named = headers.iter().filter(|(name, _)| *name == CONTENT_TYPE || *name == "content_type");
        Ok(Self(sole(named.map(|(_, value)| value.as_bytes().trim_ascii()))?.unwrap_or_default()))
    }

    /// PHP and Rack end the type at a comma too, and Laravel takes any type with `/json` or `+json` in it for JSON.
    pub fn format(self) -> Format {
        let name =
            self.0.split(|byte| b";, ".contains(byte)).next().unwrap_or_default().trim_ascii().to_ascii_lowercase();
        let has = |part: &[u8]| memchr::memmem::find(self.0, part).is_some();
        match name.as_slice() {
            b"" | b"application/x-www-form-urlencoded" => Format::Form,
            b"multipart/form-data" => Format::Multipart,
            b"multipart/mixed" | b"multipart/related" => Format::OtherMultipart,
            // Streams of framed messages, whose client may wait for an answer before it ends the body.
            b"application/grpc+json" | b"application/connect+json" | b"application/x-ndjson" => Format::Other,
            _ if name.ends_with(b"json") || has(b"/json") || has(b"+json") => Format::Json,
            _ => Format::Other,
        }
    }

    pub fn is_upload(self) -> bool {
        let name = self.0.to_ascii_lowercase();
        let starts = ["multipart/", "audio/", "image/", "video/", "application/pdf", "application/octet-stream"];
        starts.iter().any(|start| name.starts_with(start.as_bytes()))
    }

    pub fn check_charset(self) -> Result<(), Problem> {
        match parameter(self.0, b"charset")?.map(<[u8]>::to_ascii_lowercase).as_deref() {
            None | Some(b"utf-8" | b"utf8" | b"us-ascii" | b"iso-8859-1") => Ok(()),
            Some(_) => Err(Problem::BodyType),
        }
    }
}

/// Parsers disagree on `name*=` and on backslashes, so neither is accepted. PHP takes single quotes too.
pub fn parameter<'h>(header: &'h [u8], name: &[u8]) -> Result<Option<&'h [u8]>, Problem> {
    let parameters = header.split(|&byte| byte == b';').filter_map(|parameter| split_once(parameter, b'='));
    let named = parameters.filter_map(|(found, value)| {
        let found = found.trim_ascii();
        let plain = split_once(found, b'*').map_or(found, |(plain, _)| plain);
        let is_clear = plain == found && !value.contains(&b'\\');
        plain.eq_ignore_ascii_case(name).then(|| is_clear.then(|| without_single_quotes(unquote(value))))
    });
    sole(named)?.map(|value| value.ok_or(Problem::BodyMalformed)).transpose()
}

fn without_single_quotes(value: &[u8]) -> &[u8] {
    value.strip_prefix(b"'").and_then(|inner| inner.strip_suffix(b"'")).unwrap_or(value)
}
