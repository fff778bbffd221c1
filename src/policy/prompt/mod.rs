//! A request to a language model: how many tokens it may use, and whether its reply will say.

mod api;
mod references;
mod walk;

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use serde_json::{Map, Value};

pub(super) use api::runs_no_model;

use super::body::Content;
use super::glob::Reading;
use super::problem::Problem;
use super::text::folds_to;
use crate::usage::{BYTES_PER_TOKEN, Tokens};
use api::Api;
use walk::{LONGEST_OPTION, Walk};

/// About what providers charge for a large image.
const TOKENS_PER_ATTACHMENT: u64 = 1600;
/// For a request that sets no cap.
const DEFAULT_OUTPUT: u64 = 1024;

#[derive(Clone, Debug, Default)]
pub struct Prompt {
    /// `None` for a request without a body.
    pub estimate: Option<Tokens>,
    /// The estimate covers all of the input, since there are no files and nothing stored.
    pub is_only_text: bool,
    /// Makes the reply report its usage, which the client has not asked for.
    pub edit: Option<Edit>,
    /// The work goes on after the reply has ended.
    pub in_background: bool,
    /// It only lists models or counts tokens.
    pub runs_no_model: bool,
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
        Self::of_estimate(0, DEFAULT_OUTPUT)
    }

    /// `paths` gives the spellings of the request's path.
    pub(super) fn read<'p, P: Iterator<Item = &'p [u8]>>(
        paths: impl Fn(Reading) -> P,
        content: &Content<'_>,
    ) -> Result<Self, Problem> {
        let body = content.expanded()?;
        if body.is_empty() {
            return Ok(Self::default());
        }
        let apis = |reading| paths(reading).map(Api::of);
        // An API favours the client only if every spelling agrees on it.
        let api = apis(Reading::All).reduce(|a, b| if a == b { a } else { Api::Unknown }).unwrap_or(Api::Unknown);
        let default_output = if api == Api::Embeddings { 0 } else { DEFAULT_OUTPUT };
        let Some(object) = content.json_object()? else {
            let most = if content.is_upload() { TOKENS_PER_ATTACHMENT } else { u64::MAX };
            return Ok(Self::of_estimate((body.len() as u64).div_ceil(BYTES_PER_TOKEN).min(most), default_output));
        };
        let inside = body.len() - object.len() + 1;
        let walk = Walk::through(api, body, inside)?;
        let cap = walk.cap.filter(|_| !walk.lifts_cap);
        let in_background = walk.in_background && apis(Reading::Any).any(|api| api == Api::Responses);
        if in_background && cap.is_none() {
            return Err(Problem::UncappedBackground);
        }
        let mut edit = None;
        if walk.streams && apis(Reading::Any).any(|api| matches!(api, Api::Chat | Api::Completions)) {
            edit = ask_for_usage(body, inside, walk.stream_options)?.map(|(range, replacement)| Edit {
                expanded: matches!(body, Cow::Owned(_)).then(|| Bytes::copy_from_slice(body)),
                range,
                replacement,
            });
        }
        let input = walk.text_bytes.div_ceil(BYTES_PER_TOKEN) + walk.attachments * TOKENS_PER_ATTACHMENT;
        let each = cap.unwrap_or(default_output).max(walk.cap.unwrap_or(0)).max(walk.foreign_cap);
        let outputs = walk.candidates.max(1).saturating_mul(walk.prompts.max(1));
        let is_only_text = walk.attachments == 0 && !walk.has_references;
        Ok(Self { edit, in_background, is_only_text, ..Self::of_estimate(input, each.saturating_mul(outputs)) })
    }

    fn of_estimate(input: u64, output: u64) -> Self {
        Self { estimate: Some(Tokens { input, output, ..Tokens::default() }), ..Self::default() }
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
