//! Signs that a model will read more than the text of the request: files, stored content, or what a hosted tool finds.

use super::super::text::folds_to;

/// In lower case.
const NAMES: [&[u8]; 22] = [
    b"file",
    b"file_id",
    b"file_ids",
    b"file_url",
    b"file_data",
    b"filedata",
    b"url",
    b"image",
    b"images",
    b"image_url",
    b"audio",
    b"audio_url",
    b"video_url",
    b"previous_response_id",
    b"previous_interaction_id",
    b"conversation",
    b"container",
    b"cached_content",
    b"cachedcontent",
    b"encrypted_content",
    b"web_search_options",
    b"data_sources",
];

/// Providers keep adding kinds of content and of tools, so those that are known to be plain text are the ones listed.
const TEXT_TYPES: [&[u8]; 21] = [
    b"text",
    b"input_text",
    b"output_text",
    b"refusal",
    b"thinking",
    b"message",
    b"content",
    b"function",
    b"function_call",
    b"function_call_output",
    b"custom",
    b"tool_use",
    b"tool_result",
    b"json_object",
    b"json_schema",
    b"ephemeral",
    b"enabled",
    b"disabled",
    b"auto",
    b"any",
    b"tool",
];

/// The client chooses the names and types inside these.
pub(super) const SCHEMA_NAMES: [&[u8]; 4] = [b"parameters", b"schema", b"input_schema", b"format"];

/// `name` is as it was written, so one with an escape could be any. `depth` is 1 at the top level.
pub(super) fn is_reference(name: &[u8], depth: usize, value: &[u8]) -> bool {
    let is = |known: &[u8]| folds_to(name, known);
    match value {
        [b'n', b'u', b'l', b'l', ..] => false,
        // Nearly every name in a long conversation.
        _ if matches!(name, b"role" | b"content" | b"parts" | b"text") => false,
        [b'"', text @ ..] if is(b"type") => {
            !TEXT_TYPES.iter().any(|known| text.strip_prefix(*known).is_some_and(|rest| rest.starts_with(b"\"")))
        }
        // A stored prompt.
        [b'{', ..] if depth == 1 && is(b"prompt") => true,
        // An item of `input` needs no more than its `id`.
        _ => (depth == 3 && is(b"id")) || name.contains(&b'\\') || NAMES.into_iter().any(is),
    }
}
