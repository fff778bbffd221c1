"""The application. `/stuck` never answers, `/large` sends 1 MiB, `/slow` takes 50 ms, `/connections` says how many it
has accepted, and a short body with "guess" in it gets 401."""

import asyncio
import contextlib
import gc
import sys

LARGE = bytes(1 << 20)
accepted = 0


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    global accepted
    accepted += 1
    with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
        while True:
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = dict(field.split(": ", 1) for field in fields)
            unread = int(headers.get("content-length", 0))
            start = await reader.readexactly(min(unread, 100))
            unread -= len(start)
            # In pieces, so that the application is not what holds the bystander up.
            while unread and (piece := await reader.read(unread)):
                unread -= len(piece)
            status = 401 if b"guess" in start else 200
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


gc.disable()
asyncio.run(main())
