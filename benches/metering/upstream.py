"""A model's server that answers from memory. The first number in the request's `model` is how many events it sends.

`burst-N` writes them all at once, `paced-N` each by itself, and `open-N` then stays silent.
"""

import asyncio
import contextlib
import functools
import random
import re
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from harness import model

HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\n%s\r\n\r\n"
PROMPT_TOKENS = 1000


@functools.cache
def reply(kind: bytes, count: int) -> list[bytes]:
    usage = model.chat_usage(PROMPT_TOKENS, count)
    if kind == b"embed":
        vectors = [{"object": "embedding", "index": n, "embedding": [round(random.uniform(-0.1, 0.1), 9) for _ in range(1536)]} for n in range(count)]
        body = model.compact({"object": "list", "data": vectors, "model": "small", "usage": usage})
        return [HEAD % (b"application/json", b"Content-Length: %d" % len(body)) + body]
    # LiteLLM ends a stream that repeats one word.
    words = [f" {number:04}" for number in range(count)]
    events = [model.chunk(event) for event in [*model.chat_stream(words, usage), b""]]
    pieces = [HEAD % (b"text/event-stream", b"Transfer-Encoding: chunked"), *events]
    return {b"burst": [b"".join(pieces)], b"paced": pieces, b"open": pieces[: count + 1]}[kind]


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        while True:
            length = re.findall(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[0]
            body = await reader.readexactly(int(length))
            kind, count = re.findall(rb'"(burst|paced|open|embed)-(\d+)"', body[:200] + body[-200:])[0]
            for piece in reply(kind, int(count)):
                writer.write(piece)
                await writer.drain()
                await asyncio.sleep(0)


async def main() -> None:
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), limit=1 << 20, backlog=4096)).serve_forever()


asyncio.run(main())
