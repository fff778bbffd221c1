//! One pass over the JSON of a request to a model, for its size and its settings.
//!
//! Servers read more than JSON, and not all in the same way. `NaN` and `Infinity` pass, and names are compared without
//! their escapes and case, as Go's decoder does. What could hide a setting is refused: comments, names without double
//! quotes, a setting that is given twice, and a count that is not a plain number.

use std::ops::Range;

use memchr::{memchr, memchr_iter};

use super::super::problem::Problem;
use super::super::text::folds_to;
use super::api::Api;
use super::references::{SCHEMA_NAMES, is_reference};
use crate::usage::{BYTES_PER_TOKEN, string_end};

/// A shorter value is counted as text, wherever it is.
const SHORTEST_ATTACHMENT: usize = 256;
/// Base64, hex and the like have about three times the tokens of as much prose.
const ENCODED_WEIGHT: u64 = 3;
/// Text is taken for encoded in blocks of this length.
const ENCODED_BLOCK: usize = 64;
/// Real requests have a few dozen.
const MOST_OPTIONS: usize = 1000;
pub(super) const LONGEST_OPTION: usize = 1024;

const ATTACHMENT_NAMES: [&[u8]; 6] = [b"url", b"image_url", b"file_data", b"data", b"images", b"image"];
/// The objects and lists that lead to an attachment. In any other, such as a tool's schema or arguments, all is text.
const WAY_TO_ATTACHMENTS: [&[u8]; 16] = [
    b"messages",
    b"contents",
    b"requests",
    b"content",
    b"parts",
    b"output",
    b"source",
    b"file",
    b"images",
    b"image_url",
    b"audio_url",
    b"video_url",
    b"input_audio",
    b"inlineData",
    b"inline_data",
    b"functionResponse",
];
const TYPE_NAMES: [&[u8]; 4] = [b"type", b"media_type", b"mimeType", b"mime_type"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Setting {
    Cap,
    /// A cap that the path's API may ignore, so that it can only raise the estimate.
    ForeignCap,
    Candidates,
    /// Each of a list of prompts gets its own output.
    Prompts,
    Stream,
    StreamOptions,
    Background,
    /// An object with more settings in it.
    Group,
}

/// In lower case. Names in one row are spellings of one setting.
const SETTINGS: [(&[&str], Setting); 15] = [
    (&["max_tokens"], Setting::Cap),
    (&["max_completion_tokens"], Setting::Cap),
    (&["max_output_tokens", "maxoutputtokens"], Setting::Cap),
    (&["num_predict"], Setting::Cap),
    (&["n_predict"], Setting::Cap),
    (&["n"], Setting::Candidates),
    (&["n_cmpl"], Setting::Candidates),
    (&["best_of"], Setting::Candidates),
    (&["candidate_count", "candidatecount"], Setting::Candidates),
    (&["prompt"], Setting::Prompts),
    (&["stream"], Setting::Stream),
    (&["stream_options"], Setting::StreamOptions),
    (&["background"], Setting::Background),
    (&["options"], Setting::Group),
    (&["generation_config", "generationconfig"], Setting::Group),
];

#[derive(Default)]
pub(super) struct Walk {
    pub text_bytes: u64,
    pub attachments: u64,
    pub has_references: bool,
    /// The largest that the path's API obeys.
    pub cap: Option<u64>,
    pub foreign_cap: u64,
    /// Ollama and llama.cpp take -1 for no cap.
    pub lifts_cap: bool,
    pub candidates: u64,
    pub prompts: u64,
    pub streams: bool,
    pub in_background: bool,
    /// From its name to the end of its value.
    pub stream_options: Option<Range<usize>>,
    part: Part,
    options: Options,
}

/// The innermost object. Its type may come before its data or after.
#[derive(Default)]
struct Part {
    attachments: u64,
    attachment_bytes: u64,
    is_text: bool,
}

/// The names so far at the top level and in groups.
#[derive(Default)]
struct Options {
    count: usize,
    /// The last name at the top level.
    outer_name: String,
    /// A bit for each row of [`SETTINGS`]: at the top level, and in the present group.
    given: [u16; 2],
}

impl Walk {
    /// `at` is just inside the body's first brace.
    pub fn through(api: Api, body: &[u8], mut at: usize) -> Result<Self, Problem> {
        let mut walk = Self::default();
        let mut depth = 1_usize;
        // Deeper than this there are no attachments.
        let mut text_below = usize::MAX;
        let mut schema_below = usize::MAX;
        let mut name: &[u8] = b"";
        // Those of the member at the top level, and of the member that a scalar would now belong to.
        let mut outer = None;
        let mut setting = None;
        while depth > 0
            && let Some(&byte) = body.get(at)
        {
            let start = at;
            at += 1;
            match byte {
                b',' | b':' | b' ' | b'\t' | b'\r' | b'\n' => continue,
                b'}' | b']' => {
                    depth -= 1;
                    name = b"";
                    walk.end_part();
                    if depth <= text_below {
                        text_below = usize::MAX;
                    }
                    if depth <= schema_below {
                        schema_below = usize::MAX;
                    }
                }
                b'{' | b'[' => {
                    walk.prompts += u64::from(depth == 2 && outer == Some(Setting::Prompts));
                    // An object names one stored prompt.
                    outer.take_if(|outer| *outer == Setting::Prompts && depth == 1 && byte == b'{');
                    // Below the top, `input` has a tool's arguments.
                    if !(name.is_empty() || WAY_TO_ATTACHMENTS.contains(&name) || (depth == 1 && name == b"input")) {
                        text_below = text_below.min(depth);
                    }
                    if SCHEMA_NAMES.contains(&name) {
                        schema_below = schema_below.min(depth);
                    }
                    if name != b"images" {
                        name = b"";
                    }
                    depth += 1;
                    walk.set(setting.take(), &[byte])?;
                }
                b'"' => {
                    let Some(length) = string_end(&body[at..], &mut false) else { break };
                    let text = &body[at..at + length];
                    at += length + 1;
                    if let Some(value) = body[at..].trim_ascii_start().strip_prefix(b":") {
                        name = text;
                        walk.has_references = walk.has_references
                            || (depth <= schema_below && is_reference(name, depth, value.trim_ascii_start()));
                        walk.text_bytes += length as u64;
                        if depth == 1 || (depth == 2 && outer == Some(Setting::Group)) {
                            setting = walk.options.note(api, &body[start..at], depth == 2)?;
                        }
                        if depth == 1 {
                            outer = setting;
                            if outer == Some(Setting::StreamOptions) {
                                walk.stream_options = Some(start..at);
                            }
                        }
                        continue;
                    }
                    walk.prompts += u64::from(depth == 2 && outer == Some(Setting::Prompts));
                    walk.add_text(if depth > text_below { b"" } else { name }, text);
                    walk.set(setting.take(), &body[start..at])?;
                }
                _ => {
                    at += body[at..].iter().take_while(|byte| !b",]}\" \t\r\n".contains(byte)).count();
                    let word = &body[start..at];
                    if !matches!(word, b"true" | b"false" | b"null" | b"NaN" | b"Infinity" | b"-Infinity")
                        && !word.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'+' | b'-' | b'.' | b'e' | b'E'))
                    {
                        return Err(Problem::BodyMalformed);
                    }
                    // A number in a list may be a token's id.
                    walk.text_bytes += BYTES_PER_TOKEN;
                    walk.set(setting.take(), word)?;
                }
            }
            if let (1, Some(Setting::StreamOptions), Some(member)) = (depth, outer, &mut walk.stream_options) {
                member.end = at;
            }
        }
        walk.end_part();
        Ok(walk)
    }

    fn add_text(&mut self, name: &[u8], text: &[u8]) {
        // Text in other scripts may have no spaces either, but is full of escapes if it is ASCII.
        let is_base64 = |start: &[u8]| {
            start.iter().all(u8::is_ascii_graphic)
                && start.iter().filter(|&&byte| byte == b'\\').count() < 24
                && !start.starts_with(b"data:text")
                && memchr::memchr(b' ', text).is_none()
        };
        if ATTACHMENT_NAMES.contains(&name) && text.get(..SHORTEST_ATTACHMENT).is_some_and(is_base64) {
            self.part.attachments += 1;
            self.part.attachment_bytes += weighted_length(text);
        } else {
            self.part.is_text |= text.starts_with(b"text") && TYPE_NAMES.contains(&name);
            self.text_bytes += weighted_length(text);
        }
    }

    fn end_part(&mut self) {
        match std::mem::take(&mut self.part) {
            Part { is_text: true, attachment_bytes, .. } => self.text_bytes += attachment_bytes,
            Part { attachments, .. } => self.attachments += attachments,
        }
    }

    /// `value` is as it was written. Python's servers take `"100"` for 100, and `1` or `"yes"` for true.
    fn set(&mut self, setting: Option<Setting>, value: &[u8]) -> Result<(), Problem> {
        let Some(setting) = setting.filter(|_| value != b"null") else { return Ok(()) };
        let count = || {
            let number = str::from_utf8(value).ok().and_then(|text| text.trim_matches('"').trim().parse::<f64>().ok());
            number.map(|number| number as u64).ok_or(Problem::BodyMalformed)
        };
        let is_on = !matches!(value, b"false" | b"0");
        match setting {
            Setting::Cap | Setting::ForeignCap if count()? == 0 => self.lifts_cap = true,
            Setting::Cap => self.cap = self.cap.max(Some(count()?)),
            Setting::ForeignCap => self.foreign_cap = self.foreign_cap.max(count()?),
            Setting::Candidates => self.candidates = self.candidates.max(count()?),
            Setting::Stream => self.streams |= is_on,
            Setting::Background => self.in_background |= is_on,
            Setting::Prompts | Setting::StreamOptions | Setting::Group => {}
        }
        Ok(())
    }
}

/// The length of prose with about as many tokens.
fn weighted_length(text: &[u8]) -> u64 {
    let is_encoded = |block: &&[u8]| {
        memchr(b' ', block).is_none() && block.is_ascii() && memchr_iter(b'\\', block).count() < ENCODED_BLOCK / 10
    };
    let encoded = text.chunks_exact(ENCODED_BLOCK).filter(is_encoded).count() * ENCODED_BLOCK;
    text.len() as u64 + encoded as u64 * (ENCODED_WEIGHT - 1)
}

impl Options {
    /// The setting that a name stands for.
    fn note(&mut self, api: Api, quoted: &[u8], in_group: bool) -> Result<Option<Setting>, Problem> {
        self.count += 1;
        if self.count > MOST_OPTIONS {
            return Err(Problem::TooManyFields);
        }
        let quoted = Some(quoted).filter(|quoted| quoted.len() <= LONGEST_OPTION);
        let name: String = quoted.and_then(|quoted| serde_json::from_slice(quoted).ok()).unwrap_or_default();
        let is_named = |known: &&str| folds_to(name.as_bytes(), known.as_bytes());
        let Some(row) = SETTINGS.iter().position(|(names, _)| names.iter().any(is_named)) else { return Ok(None) };
        let given = &mut self.given[usize::from(in_group)];
        if *given & (1 << row) != 0 {
            return Err(Problem::Repeated);
        }
        *given |= 1 << row;
        let is_obeyed = api.obeys_cap(if in_group { &self.outer_name } else { "" }, &name);
        if !in_group {
            self.outer_name = name;
            self.given[1] = 0;
        }
        Ok(Some(match SETTINGS[row].1 {
            Setting::Cap if !is_obeyed => Setting::ForeignCap,
            setting => setting,
        }))
    }
}
