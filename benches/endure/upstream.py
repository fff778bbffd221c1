"""An upstream that notes each request's key, id and cost in seen.txt, reads any body, and sends as many bytes as `/N` asks.

After an upgrade to a WebSocket it echoes. On a model's path it streams a reply, whose usage is the request's Cost header.
"""

import asyncio
import base64
import contextlib
import hashlib
import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from harness.model import chat_stream, chat_usage, chunk

MIB = bytes(1 << 20)
seen = open("seen.txt", "a", buffering=1)


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: str) -> None:
    accept = base64.b64encode(hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()).decode()
    writer.write(f"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\n\r\n".encode())
    while received := await reader.read(4096):
        writer.write(received)


async def stream(writer: asyncio.StreamWriter, tokens: int) -> None:
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    for event in [*chat_stream(["word"] * 5, chat_usage(1, tokens - 1)), b""]:
        await asyncio.sleep(0.002)
        writer.write(chunk(event))
        await writer.drain()


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        while True:
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (field.split(": ", 1) for field in fields)}
            if "upgrade" in headers:
                return await echo(reader, writer, headers["sec-websocket-key"])
            note = headers.get("key", "-"), headers.get("x-request-id", "-"), headers.get("cost", "1")
            if line.split()[1] == "/v1/chat/completions":
                await reader.readexactly(int(headers["content-length"]))
                await stream(writer, int(headers["cost"]))
                # Only now, since a model that fails before it answers costs nothing.
                print(*note, file=seen)
                continue
            print(*note, file=seen)
            for unread in range(int(headers.get("content-length", 0)), 0, -len(MIB)):
                await reader.readexactly(min(unread, len(MIB)))
            length = int(line.split()[1][1:] or 2)
            writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n".encode())
            for unsent in range(length, 0, -len(MIB)):
                writer.write(MIB[:unsent])
                await writer.drain()


async def main() -> None:
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), limit=len(MIB))).serve_forever()


asyncio.run(main())
