//! Finding a field in JSON. It walks the text without building it, and so sees every copy of a repeated name.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::super::problem::Problem;
use super::super::text::folds_to;
use super::field::{Field, Value};

/// Each item may be a client of its own, with a log of its own to check.
const LONGEST_BATCH: usize = 100;

/// The body from its first bracket on, if it starts as an object or a list does.
pub fn document(body: &[u8]) -> Option<&[u8]> {
    let text = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body).trim_ascii_start();
    matches!(text.first(), Some(b'{' | b'[')).then_some(text)
}

/// Whether a lenient parser may find an object where [`document`] finds none, or finds one in another encoding: Python
/// detects UTF-16 and UTF-32, and others pass over comments, control characters and repeated byte order marks.
pub fn is_disguised(body: &[u8]) -> bool {
    let is_filler = |byte: &&u8| matches!(byte, 0..=b' ' | 0xef | 0xbb | 0xbf | 0xfe | 0xff);
    match (document(body), &body[body.iter().take_while(is_filler).count()..]) {
        (Some(text), _) => text.get(1) == Some(&0),
        (None, rest) => matches!(rest, [b'{', ..] | [b'/', b'*' | b'/', ..]),
    }
}

/// Adds the field to `value`, or returns it for each item of a batch.
pub fn find(document: &[u8], field: &Field, value: &mut Value) -> Result<Vec<Value>, Problem> {
    let mut progress = Progress::default();
    match search(document, field, value, &mut progress) {
        Ok(()) => Ok(progress.items),
        Err(_) => Err(progress.problem.unwrap_or(Problem::BodyMalformed)),
    }
}

/// Adds the field to `value` if the body is an object. One that is not JSON is no error, and has no field.
pub fn find_in_object(body: &[u8], field: &Field, value: &mut Value) -> Result<(), Problem> {
    let Some(object) = document(body).filter(|text| text.starts_with(b"{")) else { return Ok(()) };
    match search(object, field, value, &mut Progress::default()) {
        Err(error) if error.is_data() => Err(Problem::BodyMalformed),
        _ => Ok(()),
    }
}

fn search(document: &[u8], field: &Field, value: &mut Value, progress: &mut Progress) -> serde_json::Result<()> {
    let mut reader = serde_json::Deserializer::from_slice(document);
    Search { steps: &field.steps, value, progress }.deserialize(&mut reader).map(drop)
}

#[derive(Default)]
struct Progress {
    items: Vec<Value>,
    /// Why the search stopped, since serde's errors carry only text.
    problem: Option<Problem>,
}

impl Progress {
    fn stop<E: Error>(&mut self, problem: Problem) -> E {
        self.problem = Some(problem);
        E::custom(problem)
    }
}

#[derive(PartialEq, Eq)]
enum Kind {
    Object,
    Other,
}

struct Search<'s> {
    /// What is left of the way to the field.
    steps: &'s [Vec<u8>],
    value: &'s mut Value,
    progress: &'s mut Progress,
}

impl Search<'_> {
    fn text<E: Error>(self, text: &str) -> Result<Kind, E> {
        if self.steps.is_empty() {
            self.value.add(text.as_bytes()).map_err(|problem| self.progress.stop(problem))?;
        }
        Ok(Kind::Other)
    }

    fn scalar<E: Error>(self, value: impl fmt::Display) -> Result<Kind, E> {
        if self.steps.is_empty() { self.text(&value.to_string()) } else { Ok(Kind::Other) }
    }

    /// A list in place of an object is a batch, as in GraphQL and JSON-RPC: each object in it is a request.
    fn batch<'de, A: SeqAccess<'de>>(self, mut list: A) -> Result<Kind, A::Error> {
        let Self { steps, progress, .. } = self;
        loop {
            let mut item = Value::default();
            let before = progress.items.len();
            let Some(kind) = list.next_element_seed(Search { steps, value: &mut item, progress })? else {
                return Ok(Kind::Other);
            };
            let holds_a_batch = progress.items.len() > before;
            if item.0.is_some() || (kind == Kind::Object && !holds_a_batch) {
                progress.items.push(item);
            }
            if progress.items.len() > LONGEST_BATCH {
                return Err(progress.stop(Problem::BatchTooLong));
            }
        }
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = Kind;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Kind, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = Kind;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text or a number")
    }

    fn visit_unit<E: Error>(self) -> Result<Kind, E> {
        self.text("")
    }

    fn visit_bool<E: Error>(self, value: bool) -> Result<Kind, E> {
        self.scalar(value)
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Kind, E> {
        self.scalar(value)
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Kind, E> {
        self.scalar(value)
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Kind, E> {
        self.scalar(value)
    }

    fn visit_str<E: Error>(self, value: &str) -> Result<Kind, E> {
        self.text(value)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Kind, A::Error> {
        let (step, steps) = self.steps.split_first().ok_or_else(|| Error::custom("not a scalar"))?;
        while let Some(is_step) = map.next_key_seed(NameIs(step))? {
            if is_step {
                map.next_value_seed(Search { steps, value: self.value, progress: self.progress })?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(Kind::Object)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Kind, A::Error> {
        let (step, steps) = self.steps.split_first().ok_or_else(|| Error::custom("not a scalar"))?;
        let Some(wanted) = str::from_utf8(step).ok().and_then(|step| step.parse::<usize>().ok()) else {
            return self.batch(list);
        };
        for index in 0.. {
            let item = if index == wanted {
                list.next_element_seed(Search { steps, value: self.value, progress: self.progress })?.map(drop)
            } else {
                list.next_element::<IgnoredAny>()?.map(drop)
            };
            if item.is_none() {
                break;
            }
        }
        Ok(Kind::Other)
    }
}

/// Compares an object's next name with a step, without copying it.
struct NameIs<'s>(&'s [u8]);

impl<'de> DeserializeSeed<'de> for NameIs<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for NameIs<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a name")
    }

    fn visit_str<E>(self, name: &str) -> Result<bool, E> {
        Ok(folds_to(name.as_bytes(), self.0))
    }
}
