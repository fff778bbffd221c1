"""An upstream that notes each request's key and id in seen.txt, reads any body, and sends as many bytes as `/N` asks."""

import asyncio
import contextlib
import sys

MIB = bytes(1 << 20)
seen = open("seen.txt", "a", buffering=1)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        while True:
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(field.split(": ", 1) for field in fields)
            print(headers.get("key", "-"), headers["x-request-id"], file=seen)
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
