//! What a reply has reported so far.
//!
//! Streams repeat their counts, each time as a total. So the last value of each count stands, and only different
//! counts are added.

use std::sync::{Arc, LazyLock};

use super::paths::{Count, Field, Paths};
use super::scanner::Found;

/// For estimates.
pub const BYTES_PER_TOKEN: u64 = 4;

/// OpenAI's chat and Anthropic, OpenAI's Responses stream, and Anthropic's `message_start`.
const USAGE_OBJECTS: [&str; 3] = ["/usage", "/response/usage", "/message/usage"];
const IN_USAGE_OBJECTS: [(&str, Count); 11] = [
    ("prompt_tokens", Count::Prompt),
    ("prompt_tokens_details/cached_tokens", Count::CachedPart),
    ("prompt_tokens_details/cache_write_tokens", Count::WrittenPart),
    ("completion_tokens", Count::Output),
    ("input_tokens", Count::Input),
    ("input_tokens_details/cached_tokens", Count::CachedPart),
    ("input_tokens_details/cache_write_tokens", Count::WrittenPart),
    ("cache_read_input_tokens", Count::CacheRead),
    ("cache_creation_input_tokens", Count::CacheCreation),
    ("output_tokens", Count::Output),
    ("total_tokens", Count::Total),
];
const ELSEWHERE: [(&str, Field); 17] = [
    ("/choices/0", Field::Content),
    ("/error", Field::Error),
    ("/response/error", Field::Error),
    ("/type", Field::Type),
    ("/object", Field::Type),
    ("/status", Field::Status),
    ("/response/status", Field::Status),
    ("/message/usage", Field::Opening),
    // Gemini
    ("/usageMetadata", Field::Cumulative),
    ("/usageMetadata/promptTokenCount", Field::Count(Count::Prompt)),
    ("/usageMetadata/cachedContentTokenCount", Field::Count(Count::CachedPart)),
    ("/usageMetadata/toolUsePromptTokenCount", Field::Count(Count::ToolInput)),
    ("/usageMetadata/candidatesTokenCount", Field::Count(Count::Output)),
    ("/usageMetadata/thoughtsTokenCount", Field::Count(Count::Thoughts)),
    ("/candidates/0/finishReason", Field::FinishReason),
    // Ollama
    ("/prompt_eval_count", Field::Count(Count::Prompt)),
    ("/eval_count", Field::Count(Count::Output)),
];

/// Where the events of streams have their text.
const TEXTS: [&str; 16] = [
    "/choices/0/delta/content",
    "/choices/0/delta/reasoning",
    "/choices/0/delta/reasoning_content",
    "/choices/0/delta/refusal",
    "/choices/0/delta/tool_calls/0/function/arguments",
    "/choices/0/text",
    // OpenAI's Responses, and Anthropic
    "/delta",
    "/delta/text",
    "/delta/thinking",
    "/delta/partial_json",
    // Gemini
    "/candidates/0/content/parts/0/text",
    // Ollama, and llama.cpp
    "/message/content",
    "/message/thinking",
    "/response",
    "/thinking",
    "/content",
];

/// Where the APIs of language models report tokens.
pub fn token_paths() -> Arc<Paths> {
    static PATHS: LazyLock<Arc<Paths>> = LazyLock::new(|| {
        let mut paths = Paths::new(["_tokens", "ount", "error"]);
        for object in USAGE_OBJECTS {
            for (name, count) in IN_USAGE_OBJECTS {
                paths.insert(&format!("{object}/{name}"), Field::Count(count));
            }
        }
        ELSEWHERE.into_iter().for_each(|(pointer, field)| paths.insert(pointer, field));
        TEXTS.into_iter().for_each(|pointer| paths.insert(pointer, Field::Text));
        paths.into()
    });
    PATHS.clone()
}

/// No token is in two of these.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    pub input: u64,
    pub cached_input: u64,
    pub cache_write: u64,
    pub output: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Progress {
    #[default]
    Nothing,
    /// The input is known, and a later event will give the output.
    Opened,
    /// The counts are right so far.
    Running,
    Final,
}

/// What the document that is being read has shown.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Document {
    has_counts: bool,
    number: Option<f64>,
    is_opening: bool,
    has_content: bool,
    is_cumulative: bool,
    has_finish_reason: bool,
    is_error: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    counts: [Option<u64>; Count::Total as usize + 1],
    number: Option<f64>,
    progress: Progress,
    /// The end of the reply makes the counts final.
    is_cumulative: bool,
    has_failed: bool,
    document: Document,
    /// The event that is being read had usage and nothing else for the client.
    is_only_usage: bool,
}

impl Report {
    /// Whether the reply has said what it cost in the end.
    pub fn is_final(&self) -> bool {
        self.progress == Progress::Final
    }

    /// Whether a stream has had the provider's error event.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn has_input(&self) -> bool {
        Tokens { output: 0, ..self.tokens() } != Tokens::default()
    }

    /// The number at a pointer: the last in a stream, or the sum over a batch.
    pub fn number(&self) -> Option<f64> {
        self.number
    }

    pub fn tokens(&self) -> Tokens {
        let given = |count: Count| self.counts[count as usize];
        let get = |count: Count| given(count).unwrap_or(0);
        let beside_input = get(Count::CacheRead) + get(Count::CacheCreation);
        let mut input = given(Count::Prompt).unwrap_or(get(Count::Input) + beside_input) + get(Count::ToolInput);
        let mut output = get(Count::Output) + get(Count::Thoughts);
        // A reranker gives only a total, and some servers count reasoning nowhere else.
        let unexplained = get(Count::Total).saturating_sub(input + output);
        *if input == 0 { &mut input } else { &mut output } += unexplained;
        let cached_input = get(Count::CachedPart).max(get(Count::CacheRead)).min(input);
        let cache_write = get(Count::WrittenPart).max(get(Count::CacheCreation)).min(input - cached_input);
        Tokens { input: input - cached_input - cache_write, cached_input, cache_write, output }
    }

    /// While this holds, an event without counts can still make them final.
    pub(super) fn is_running(&self) -> bool {
        self.progress == Progress::Running
    }

    pub(super) fn note(&mut self, found: Found<'_>, is_stream: bool) {
        match found {
            Found::Value(field, text) => self.note_value(field, text),
            Found::ObjectEnd => self.end_document(is_stream),
            Found::ItemEnd => {
                self.document.number = self.document.number.map(|item| item + self.number.unwrap_or(0.0));
                self.end_document(true);
            }
            // OpenAI's `[DONE]` reads as a list too.
            Found::ListEnd if self.is_running() => self.progress = Progress::Final,
            Found::ListEnd | Found::Text(_) => {}
        }
    }

    fn note_value(&mut self, field: Field, text: &[u8]) {
        let number = || str::from_utf8(text).ok()?.parse().ok().filter(|number: &f64| *number >= 0.0);
        match field {
            Field::Count(count) => {
                let Some(number) = number() else { return };
                // Small enough that no sum of counts overflows.
                self.counts[count as usize] = Some((number.ceil() as u64).min(1 << 53));
                self.document.has_counts = true;
            }
            Field::Number => self.document.number = number(),
            Field::Opening => self.document.is_opening = true,
            Field::Status => self.document.is_opening |= matches!(text, b"queued" | b"in_progress"),
            Field::Content => self.document.has_content = true,
            Field::Cumulative => self.document.is_cumulative = true,
            Field::FinishReason => self.document.has_finish_reason = true,
            Field::Error => self.document.is_error |= text != b"false",
            Field::Type => self.document.is_error |= text == b"error",
            Field::Text => {}
        }
    }

    fn end_document(&mut self, is_stream: bool) {
        let document = std::mem::take(&mut self.document);
        self.has_failed |= is_stream && document.is_error;
        let has_content = document.has_content || document.is_error;
        if document.number.is_some() {
            self.number = document.number;
            self.progress = Progress::Final;
        } else if document.has_counts {
            self.is_cumulative = document.is_cumulative;
            self.is_only_usage = !has_content;
            let goes_on = has_content || (document.is_cumulative && !document.has_finish_reason);
            self.progress = match is_stream {
                _ if document.is_opening => Progress::Opened,
                // Some servers fill in zeros until they know.
                true if self.tokens() == Tokens::default() => Progress::Opened,
                true if goes_on => Progress::Running,
                _ => Progress::Final,
            };
        }
    }

    /// Returns whether the event had usage and nothing else for the client.
    pub(super) fn end_event(&mut self) -> bool {
        self.document = Document::default();
        std::mem::take(&mut self.is_only_usage)
    }

    pub(super) fn end_reply(&mut self) {
        if self.is_running() && self.is_cumulative {
            self.progress = Progress::Final;
        }
    }
}
