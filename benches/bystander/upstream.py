"""The application. `/stuck` never answers, `/large` sends 16 MiB, `/slow` takes 50 ms, `/connections` says how many it
has accepted, and a body with "guess" in it gets 401."""

import asyncio
import contextlib
import sys

LARGE = bytes(16 << 20)
accepted = 0


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    global accepted
    accepted += 1
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        while True:
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(field.split(": ", 1) for field in fields)
            status = 401 if b"guess" in await reader.readexactly(int(headers.get("content-length", 0))) else 200
            path = line.split()[1]
            if path == "/stuck":
                await reader.read()
                return
            if path == "/slow":
                await asyncio.sleep(0.05)
            body = {"/large": LARGE, "/connections": str(accepted).encode()}.get(path, b"ok")
            writer.write(f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
            await writer.drain()


async def main() -> None:
    await (await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]), backlog=4096)).serve_forever()


asyncio.run(main())
