//! Which model API a request's path belongs to.

use http::Method;

use super::super::path::segments;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Api {
    /// OpenAI's, and vLLM's for SageMaker.
    Chat,
    Completions,
    Responses,
    Anthropic,
    Gemini,
    Ollama,
    LlamaCpp,
    Embeddings,
    Unknown,
}

/// The first that fits counts.
const ENDINGS: [(&str, Api); 11] = [
    ("/chat/completions", Api::Chat),
    ("/invocations", Api::Chat),
    ("/completions", Api::Completions),
    ("/responses", Api::Responses),
    ("/messages", Api::Anthropic),
    (":generateContent", Api::Gemini),
    (":streamGenerateContent", Api::Gemini),
    ("/api/chat", Api::Ollama),
    ("/api/generate", Api::Ollama),
    ("/completion", Api::LlamaCpp),
    ("/infill", Api::LlamaCpp),
];
const EMBEDDING_ENDINGS: [&str; 5] = ["/embeddings", "/embedding", "/embed", ":embedContent", ":batchEmbedContents"];
const COUNTING_ENDINGS: [&str; 3] = ["/messages/count_tokens", ":countTokens", "/responses/input_tokens"];
const LISTING_ENDINGS: [&str; 5] = ["/models", "/api/tags", "/api/ps", "/api/version", "/health"];

impl Api {
    pub fn of(path: &[u8]) -> Self {
        let path = &path[..path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1)];
        let fits = |ending: &str| {
            path.len().checked_sub(ending.len()).is_some_and(|at| path[at..].eq_ignore_ascii_case(ending.as_bytes()))
        };
        let otherwise = || if EMBEDDING_ENDINGS.into_iter().any(fits) { Self::Embeddings } else { Self::Unknown };
        ENDINGS.into_iter().find(|(ending, _)| fits(ending)).map_or_else(otherwise, |(_, api)| api)
    }

    /// Whether it ends its output at the member `name` of `group`, which is empty at the top level.
    pub fn obeys_cap(self, group: &str, name: &str) -> bool {
        matches!(
            (self, group, name),
            (Self::Chat, "", "max_tokens" | "max_completion_tokens")
                | (Self::Completions | Self::Anthropic, "", "max_tokens")
                | (Self::Responses, "", "max_output_tokens")
                | (Self::Gemini, "generationConfig" | "generation_config", "maxOutputTokens" | "max_output_tokens")
                | (Self::Ollama, "options", "num_predict")
                | (Self::LlamaCpp, "", "n_predict")
        )
    }
}

/// Whether the call only counts tokens, or lists or describes models.
pub(in crate::policy) fn runs_no_model(method: &Method, path: &[u8]) -> bool {
    let before = |ending: &str| path.strip_suffix(ending.as_bytes());
    // After a colon comes an action on the model.
    let before_a_model = || {
        let last = path.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
        path[..last].strip_suffix(b"/models").filter(|_| !path[last..].contains(&b':'))
    };
    let base = COUNTING_ENDINGS.into_iter().find_map(before).or_else(|| match *method {
        Method::GET | Method::HEAD => LISTING_ENDINGS.into_iter().find_map(before).or_else(before_a_model),
        _ => None,
    });
    path == b"/tokenize" || base.is_some_and(leads_to_no_model)
}

/// A server that routes by a path's start may never look at its ending, nor resolve its dots.
fn leads_to_no_model(base: &[u8]) -> bool {
    let mut ends = (0..=base.len()).filter(|&at| matches!(base.get(at), None | Some(b'/' | b':' | b';')));
    segments(base).all(|segment| !matches!(segment, b"" | b"." | b".."))
        && ends.all(|end| Api::of(&base[..end]) == Api::Unknown)
}
