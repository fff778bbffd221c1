"""Replies in the shapes that OpenAI and Anthropic document."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

Json = dict[str, Any]


def compact(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def chat_usage(prompt: int, output: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def chat_head(kind: str) -> Json:
    return {"id": "chatcmpl-0123456789abcdefghijklmnopqrs", "object": kind, "created": 1760000000, "model": "small", "system_fingerprint": "fp_0123456789"}


def chat(words: Sequence[str], usage: Json) -> Json:
    message = {"role": "assistant", "content": "".join(words)}
    return {**chat_head("chat.completion"), "choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}


def chat_stream(words: Sequence[str], usage: Json | None) -> Iterator[bytes]:
    """`usage` is for a request with `stream_options.include_usage`."""
    head = chat_head("chat.completion.chunk")
    for delta, reason in [*(({"content": word}, None) for word in words), ({}, "stop")]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        yield b"data: %s\n\n" % compact({**head, "choices": [choice], **({"usage": None} if usage else {})})
    if usage:
        yield b"data: %s\n\n" % compact({**head, "choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


def named(kind: str, **fields: object) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (kind.encode(), compact({"type": kind, **fields}))


def response(words: Sequence[str], prompt: int, output: int) -> Json:
    content = [{"type": "output_text", "text": "".join(words), "annotations": []}]
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
    usage = {"input_tokens": prompt, "input_tokens_details": {"cached_tokens": prompt // 2}, "output_tokens": output, "total_tokens": prompt + output}
    return {"id": "resp_1", "object": "response", "status": "completed", "model": "small", "output": [item], "usage": usage}


def response_stream(words: Sequence[str], prompt: int, output: int) -> Iterator[bytes]:
    whole = response(words, prompt, output)
    yield named("response.created", response={**whole, "status": "in_progress", "output": [], "usage": None})
    yield from (named("response.output_text.delta", item_id="msg_1", output_index=0, content_index=0, delta=word) for word in words)
    yield named("response.completed", response=whole)


def message(words: Sequence[str], prompt: int, output: int) -> Json:
    third = prompt // 3
    usage = {"input_tokens": prompt - 2 * third, "cache_read_input_tokens": third, "cache_creation_input_tokens": third, "output_tokens": output}
    content = [{"type": "text", "text": "".join(words)}]
    return {"id": "msg_1", "type": "message", "role": "assistant", "model": "small", "content": content, "stop_reason": "end_turn", "usage": usage}


def message_stream(words: Sequence[str], prompt: int, output: int) -> Iterator[bytes]:
    yield named("message_start", message={**message([], prompt, 1), "content": [], "stop_reason": None})
    yield named("content_block_start", index=0, content_block={"type": "text", "text": ""})
    yield from (named("content_block_delta", index=0, delta={"type": "text_delta", "text": word}) for word in words)
    yield named("content_block_stop", index=0)
    yield named("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": output})
    yield named("message_stop")


def chunk(data: bytes) -> bytes:
    """In HTTP/1.1's chunked coding. An empty one ends the body."""
    return b"%x\r\n%s\r\n" % (len(data), data)
