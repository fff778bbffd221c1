//! A request to a language model: how many tokens it may use, and whether its reply will say.
//!
//! The body is walked once with memchr and is not checked, since servers accept more than JSON, such as `NaN`. Names are
//! compared without their escapes and case, as Go's decoder does.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use serde_json::{Map, Value};

use super::problem::Problem;
use super::text::folds_to;
use crate::usage::{Tokens, string_end};

const BYTES_PER_TOKEN: u64 = 4;
/// About what providers charge for a large image.
const TOKENS_PER_ATTACHMENT: u64 = 1600;
/// For a request that sets no cap.
const DEFAULT_OUTPUT: u64 = 1024;
/// A shorter value is counted as text, wherever it is.
const SHORTEST_ATTACHMENT: usize = 256;
/// Real requests have a few dozen.
const MOST_OPTIONS: usize = 1000;
const LONGEST_OPTION: usize = 1024;

const ATTACHMENT_NAMES: [&[u8]; 6] = [b"url", b"image_url", b"file_data", b"data", b"images", b"image"];
/// The endings of paths that run no model.
const COUNTING_PATHS: [&str; 4] = ["/count_tokens", ":countTokens", "/input_tokens", "/tokenize"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Setting {
    Cap,
    Candidates,
    /// Each of a list of prompts gets its own output.
    Prompts,
    Stream,
    StreamOptions,
    /// An object with more settings in it.
    Group,
}

/// In lower case.
const SETTINGS: [(&str, Setting); 16] = [
    ("max_tokens", Setting::Cap),
    ("max_completion_tokens", Setting::Cap),
    ("max_output_tokens", Setting::Cap),
    ("maxoutputtokens", Setting::Cap),
    ("num_predict", Setting::Cap),
    ("n_predict", Setting::Cap),
    ("n", Setting::Candidates),
    ("best_of", Setting::Candidates),
    ("candidatecount", Setting::Candidates),
    ("candidate_count", Setting::Candidates),
    ("prompt", Setting::Prompts),
    ("stream", Setting::Stream),
    ("stream_options", Setting::StreamOptions),
    ("options", Setting::Group),
    ("generationconfig", Setting::Group),
    ("generation_config", Setting::Group),
];

#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// `None` for a request that runs no model, such as one without a body.
    pub estimate: Option<Tokens>,
    /// Makes the reply report its usage, which the client has not asked for.
    pub edit: Option<Edit>,
}

/// A change to a request's body.
#[derive(Clone, Debug)]
pub struct Edit {
    /// What `range` is a part of, if the body was sent compressed.
    pub expanded: Option<Bytes>,
    pub range: Range<usize>,
    pub replacement: Bytes,
}

impl Prompt {
    pub(super) fn unread() -> Self {
        Self { estimate: Some(Tokens { output: DEFAULT_OUTPUT, ..Tokens::default() }), edit: None }
    }

    /// `paths` are the spellings of the request's path. `body` is owned if it was sent compressed.
    #[expect(clippy::ptr_arg, reason = "it matters whether it is owned")]
    pub(super) fn read(paths: &[&[u8]], body: &Cow<'_, [u8]>) -> Result<Self, Problem> {
        let only_counts = |path: &&[u8]| COUNTING_PATHS.iter().any(|ending| path.ends_with(ending.as_bytes()));
        if body.is_empty() || paths.iter().all(only_counts) {
            return Ok(Self::default());
        }
        let last_segments =
            || paths.iter().filter_map(|path| path.rsplit(|&byte| byte == b'/').find(|s| !s.is_empty()));
        let embeds = last_segments().all(|segment| segment.windows(5).any(|part| part.eq_ignore_ascii_case(b"embed")));
        let default_output = if embeds { 0 } else { DEFAULT_OUTPUT };
        let text = body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body).trim_ascii_start();
        if !text.starts_with(b"{") {
            let input = (body.len() as u64).div_ceil(BYTES_PER_TOKEN).min(TOKENS_PER_ATTACHMENT);
            return Ok(Self {
                estimate: Some(Tokens { input, output: default_output, ..Tokens::default() }),
                edit: None,
            });
        }
        let inside = body.len() - text.len() + 1;
        let walk = Walk::through(body, inside)?;
        let mut edit = None;
        if walk.streams && last_segments().any(|segment| segment.eq_ignore_ascii_case(b"completions")) {
            edit = ask_for_usage(body, inside, walk.stream_options)?.map(|(range, replacement)| Edit {
                expanded: matches!(body, Cow::Owned(_)).then(|| Bytes::copy_from_slice(body)),
                range,
                replacement,
            });
        }
        let outputs = walk.candidates.max(1).saturating_mul(walk.prompts.max(1));
        let estimate = Tokens {
            input: walk.text_bytes.div_ceil(BYTES_PER_TOKEN) + walk.attachments * TOKENS_PER_ATTACHMENT,
            output: walk.cap.unwrap_or(default_output).saturating_mul(outputs),
            ..Tokens::default()
        };
        Ok(Self { estimate: Some(estimate), edit })
    }
}

/// What to replace so that `stream_options.include_usage` is true, unless it plainly is.
fn ask_for_usage(
    body: &[u8],
    inside: usize,
    member: Option<Range<usize>>,
) -> Result<Option<(Range<usize>, Bytes)>, Problem> {
    let Some(member) = member else {
        return Ok(Some((inside..inside, Bytes::from_static(br#""stream_options":{"include_usage":true},"#))));
    };
    let text = Some(&body[member.clone()]).filter(|text| text.len() <= LONGEST_OPTION).ok_or(Problem::BodyMalformed)?;
    let parsed: Map<_, _> = serde_json::from_slice(&[b"{", text, b"}"].concat()).map_err(|_| Problem::BodyMalformed)?;
    let mut options = parsed.values().find_map(Value::as_object).cloned().unwrap_or_default();
    let is_include_usage = |name: &String| folds_to(name.as_bytes(), b"include_usage");
    if parsed.contains_key("stream_options")
        && options.get("include_usage") == Some(&Value::Bool(true))
        && options.keys().filter(|name| is_include_usage(name)).count() == 1
    {
        return Ok(None);
    }
    options.retain(|name, _| !is_include_usage(name));
    options.insert("include_usage".into(), true.into());
    Ok(Some((member, format!(r#""stream_options":{}"#, Value::Object(options)).into())))
}

/// What one pass over the body has found. Of a setting that is given twice, the costlier value counts.
#[derive(Default)]
struct Walk {
    text_bytes: u64,
    attachments: u64,
    cap: Option<u64>,
    candidates: u64,
    prompts: u64,
    streams: bool,
    /// From its name to the end of its value.
    stream_options: Option<Range<usize>>,
}

impl Walk {
    /// `at` is just inside the body's first brace.
    fn through(body: &[u8], mut at: usize) -> Result<Self, Problem> {
        let mut walk = Self::default();
        let mut depth = 1;
        let mut options = 0;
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
                b'}' | b']' => depth -= 1,
                b'{' | b'[' => {
                    walk.prompts += u64::from(depth == 2 && outer == Some(Setting::Prompts));
                    depth += 1;
                    setting = None;
                }
                b'"' => {
                    let Some(length) = string_end(&body[at..], &mut false) else { break };
                    let text = &body[at..at + length];
                    at += length + 1;
                    if body[at..].trim_ascii_start().starts_with(b":") {
                        name = text;
                        walk.text_bytes += length as u64;
                        if depth == 1 || (depth == 2 && outer == Some(Setting::Group)) {
                            options += 1;
                            setting = setting_named(&body[start..at]);
                        }
                        if options > MOST_OPTIONS {
                            return Err(Problem::TooManyFields);
                        }
                        if depth == 1 {
                            outer = setting;
                            if outer == Some(Setting::StreamOptions) && walk.stream_options.replace(start..at).is_some()
                            {
                                return Err(Problem::Repeated);
                            }
                        }
                        continue;
                    }
                    walk.prompts += u64::from(depth == 2 && outer == Some(Setting::Prompts));
                    walk.add_text(name, text);
                    walk.set(setting.take(), text);
                }
                _ => {
                    at += body[at..].iter().take_while(|byte| !b",]}\" \t\r\n".contains(byte)).count();
                    // A number in a list may be a token's id.
                    walk.text_bytes += BYTES_PER_TOKEN;
                    walk.set(setting.take(), &body[start..at]);
                }
            }
            if let (1, Some(Setting::StreamOptions), Some(member)) = (depth, outer, &mut walk.stream_options) {
                member.end = at;
            }
        }
        Ok(walk)
    }

    fn add_text(&mut self, name: &[u8], text: &[u8]) {
        // Text in other scripts may have no spaces either, but is full of escapes if it is ASCII.
        let is_base64 = |start: &[u8]| {
            start.iter().all(u8::is_ascii_graphic) && start.iter().filter(|&&byte| byte == b'\\').count() < 24
        };
        if ATTACHMENT_NAMES.contains(&name) && text.get(..SHORTEST_ATTACHMENT).is_some_and(is_base64) {
            self.attachments += 1;
        } else {
            self.text_bytes += text.len() as u64;
        }
    }

    /// Python's servers take `"100"` for 100, and `1` or `"yes"` for true.
    fn set(&mut self, setting: Option<Setting>, value: &[u8]) {
        let number = || Some(str::from_utf8(value).ok()?.trim().parse::<f64>().ok().filter(|n| *n >= 1.0)? as u64);
        match setting {
            _ if value == b"null" => {}
            // Ollama and llama.cpp take -1 for no cap.
            Some(Setting::Cap) => self.cap = self.cap.max(number().or(Some(DEFAULT_OUTPUT))),
            Some(Setting::Candidates) => self.candidates = self.candidates.max(number().unwrap_or(1)),
            Some(Setting::Stream) => self.streams |= !matches!(value, b"false" | b"0"),
            _ => {}
        }
    }
}

fn setting_named(quoted: &[u8]) -> Option<Setting> {
    let quoted = Some(quoted).filter(|quoted| quoted.len() <= LONGEST_OPTION)?;
    let name: String = serde_json::from_slice(quoted).ok()?;
    SETTINGS.iter().find(|(known, _)| folds_to(name.as_bytes(), known.as_bytes())).map(|(_, setting)| *setting)
}
