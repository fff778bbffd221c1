#!/usr/bin/env python3
"""Workers call a strict local vendor through outbound mode. Fails on any 429, or below 90% of the vendor's rate."""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter, deque
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
from harness.processes import free_ports, running
from harness.tools import release_build


class Vendor:
    """Admits `rate` calls in any second, by the time at which each arrives."""

    def __init__(self, rate: int, jitter_ms: float) -> None:
        self.jitter = jitter_ms / 1000
        self.latest: deque[float] = deque([-1.0] * rate, rate)
        self.admitted: list[float] = []

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while line := await reader.readline():
            if line != b"\r\n":
                continue
            await asyncio.sleep(random.uniform(0, self.jitter))
            now = time.monotonic()
            fits = now - self.latest[0] >= 1
            if fits:
                self.latest.append(now)
                self.admitted.append(now)
            writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % (b"200 OK" if fits else b"429 Too Many Requests"))


async def work(port: int, calls: int, statuses: Counter[int]) -> None:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    for _ in range(calls):
        writer.write(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        head = await reader.readuntil(b"\r\n\r\n")
        await reader.readexactly(int(head.lower().split(b"content-length:")[1].split()[0]))
        statuses[int(head.split()[1])] += 1
    writer.close()


async def main(options: argparse.Namespace, folder: Path) -> bool:
    vendor, statuses = Vendor(options.rate, options.jitter_ms), Counter[int]()
    port, vendor_port = free_ports(2)
    await asyncio.start_server(vendor.serve, "127.0.0.1", vendor_port)
    margin = f"margin = '{options.margin}'" if options.margin else ""
    (folder / "weirgate.toml").write_text(f"mode = 'outbound'\n{margin}\npolicy.vendor.limit = '{options.rate}/s'")
    flags = ["--upstream", vendor_port, "--listen", port, "--admin", "none", "--metrics", "none", "--state-file", "none"]
    with running([release_build(), "--config", "weirgate.toml", *flags], port, folder):
        await asyncio.gather(*(work(port, options.calls // options.workers, statuses) for _ in range(options.workers)))
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    # The first second's calls wait for nothing, so they are left out.
    share = (len(vendor.admitted) - options.rate) / (vendor.admitted[-1] - vendor.admitted[options.rate - 1]) / options.rate
    print(f"{statuses.total()} calls at {options.rate}/s: {statuses[429]} got 429, at {share:.1%} of the vendor's rate")
    return set(statuses) == {200} and share >= 0.9


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rate", type=int, default=50, help="the vendor's calls a second")
parser.add_argument("--calls", type=int, default=1000)
parser.add_argument("--workers", type=int, default=40)
parser.add_argument("--jitter-ms", type=float, default=20, help="the most that the vendor's network delays a call")
parser.add_argument("--margin", help="in place of the default, such as 0s")
with tempfile.TemporaryDirectory() as name:
    sys.exit(0 if asyncio.run(main(parser.parse_args(), Path(name))) else 1)
