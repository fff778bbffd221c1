"""An upstream that notes each request's key and id in seen.txt, reads any body, and sends as many bytes as `/N` asks.

After an upgrade it echoes.
"""

import asyncio
import base64
import contextlib
import hashlib
import sys

MIB = bytes(1 << 20)
seen = open("seen.txt", "a", buffering=1)


async def echo(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: str) -> None:
    accept = base64.b64encode(hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()).decode()
    writer.write(f"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\n\r\n".encode())
    while received := await reader.read(4096):
        writer.write(received)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        while True:
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (field.split(": ", 1) for field in fields)}
            if "upgrade" in headers:
                return await echo(reader, writer, headers["sec-websocket-key"])
            print(headers.get("key", "-"), headers.get("x-request-id", "-"), file=seen)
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
