//! Finding a field in `multipart/form-data`.

use memchr::memmem;

use super::super::problem::{Problem, sole};
use super::field::{Field, MOST_FIELDS};
use super::media_type::{MediaType, parameter};

/// Gives `found` each of the field's values.
pub fn find(
    media_type: MediaType<'_>,
    body: &[u8],
    field: &Field,
    mut found: impl FnMut(&[u8]) -> Result<(), Problem>,
) -> Result<(), Problem> {
    let delimiter = [b"--", parameter(media_type.0, b"boundary")?.ok_or(Problem::BodyMalformed)?].concat();
    let mut delimiters = memmem::find_iter(body, &delimiter);
    let mut start = delimiters.next().ok_or(Problem::BodyMalformed)? + delimiter.len();
    for (compared, end) in delimiters.enumerate() {
        if compared == MOST_FIELDS {
            return Err(Problem::TooManyFields);
        }
        if let Some(value) = value_in(&body[start..end], field)? {
            found(value)?;
        }
        start = end + delimiter.len();
    }
    if body[start..].starts_with(b"--") { Ok(()) } else { Err(Problem::BodyMalformed) }
}

/// `part` is all that lies between two delimiters.
fn value_in<'b>(part: &'b [u8], field: &Field) -> Result<Option<&'b [u8]>, Problem> {
    let part = part.strip_prefix(b"\r\n").ok_or(Problem::BodyMalformed)?;
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let Ok(httparse::Status::Complete((length, headers))) = httparse::parse_headers(part, &mut headers) else {
        return Err(Problem::BodyMalformed);
    };
    let header = |name| sole(headers.iter().filter(|h| h.name.eq_ignore_ascii_case(name)).map(|h| h.value));
    let name = parameter(header("content-disposition")?.unwrap_or_default(), b"name")?;
    if !field.is_named(name.ok_or(Problem::BodyMalformed)?) {
        return Ok(None);
    }
    MediaType(header("content-type")?.unwrap_or_default()).check_charset()?;
    match header("content-transfer-encoding")? {
        None | Some(b"7bit" | b"8bit" | b"binary") => {}
        Some(_) => return Err(Problem::BodyType),
    }
    part[length..].strip_suffix(b"\r\n").map(Some).ok_or(Problem::BodyMalformed)
}
