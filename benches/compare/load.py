"""Sending load: wrk where it can, and h2load for HTTP/2, Unix sockets and a fixed rate."""

import json
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.processes import PATIENCE_SECONDS, pinned
from rows import MIB, Row
from server import LOAD_CORE, Server

TURN_SECONDS = 0.05
BROWSER_HEADERS = [
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
    "Accept: application/json, text/plain, */*",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Accept-Language: en-GB,en;q=0.9,de;q=0.8",
    "Referer: https://app.example.com/orders/recent?page=2",
    'Sec-Ch-Ua: "Chromium";v="140", "Not=A?Brand";v="24"',
    "Sec-Ch-Ua-Mobile: ?0",
    'Sec-Ch-Ua-Platform: "Linux"',
    "Sec-Fetch-Dest: empty",
    "Sec-Fetch-Mode: cors",
    "Sec-Fetch-Site: same-origin",
    "Cookie: " + "; ".join(f"cookie{n}={'0123456789abcdef' * 4}" for n in range(8)),
]


@dataclass(frozen=True)
class Result:
    statuses: Counter[int]
    socket_errors: int
    seconds: float
    p50_ms: float
    p99_ms: float


@dataclass(frozen=True)
class Load:
    """A load generator that has started, and how to read its output."""

    process: subprocess.Popen[str]
    read: Callable[[str], Result]

    def finish(self) -> Result:
        output, _ = self.process.communicate(timeout=PATIENCE_SECONDS)
        if self.process.returncode:
            raise RuntimeError(f"the load failed: {output}")
        return self.read(output)


def start(server: Server, row: Row, seconds: int, rate: float = 0) -> Load:
    return h2load(server, row, seconds, rate) if row.http2 or row.unix or rate else wrk(server, row, seconds)


def send_in_turns(servers: Sequence[Server], row: Row, seconds: int) -> list[Result]:
    """Loads one server at a time, in short turns, so that the machine's moods touch all alike. Latencies are void."""

    def give_turn(load: Load) -> Load:
        load.process.send_signal(signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        load.process.send_signal(signal.SIGSTOP)
        return load

    loads: list[Load] = []
    try:
        loads.extend(give_turn(start(server, row, seconds * len(servers))) for server in servers)
        while unfinished := [load for load in loads if load.process.poll() is None]:
            for load in unfinished:
                give_turn(load)
    finally:
        for load in loads:
            load.process.kill()
    return [load.finish() for load in loads]


def spawn(command: Sequence[object]) -> subprocess.Popen[str]:
    return subprocess.Popen(pinned(command, [LOAD_CORE]), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wrk(server: Server, row: Row, seconds: int) -> Load:
    headers = ["Host: api.example.com", *(BROWSER_HEADERS if row.browser else [])]
    headers += ["Connection: close"] if row.close else []
    headers += [f"Content-Length: {row.upload}"] if row.upload else []
    head = "\r\n".join([f"{'POST' if row.upload else 'GET'} {row.path} HTTP/1.1", *headers, "X-Api-Key: "])
    url = f"{'https' if row.tls else 'http'}://{server.address}"
    # Handing a large body to Lua would slow the load more than the proxy; wrk then counts the errors itself.
    arguments = [server.write("head", head), row.keys, row.upload, "tally" if row.download < MIB else "errors", server.folder / "keys"]
    script = Path(__file__).with_name("wrk.lua")
    command = ["wrk", "-t1", f"-c{row.connections}", f"-d{seconds}s", "--timeout=30s", "-s", script, url, "--", *arguments]

    def read(output: str) -> Result:
        report = json.loads(output.splitlines()[-1])
        return Result(+Counter({int(status): count for status, count in report.pop("statuses").items()}), **report)

    return Load(spawn(command), read)


def h2load(server: Server, row: Row, seconds: int, rate: float) -> Load:
    log = server.folder / "requests.log"
    log.unlink(missing_ok=True)
    streams = 4 if row.http2 else 1
    connections = row.connections // streams
    command: list[object] = ["h2load", f"-c{connections}", f"-m{streams}", f"-D{seconds}", f"--log-file={log}", "-HX-Api-Key: key-0"]
    command += [] if row.http2 else ["--h1"]
    command += [f"--rps={rate / connections}"] if rate else []
    command += [f"--base-uri={server.address}", "http://localhost/"] if row.unix else [f"http://{server.address}/"]

    def read(_: str) -> Result:
        lines = [line.split("\t") for line in log.read_text().splitlines()]
        millis = sorted(int(line[2]) / 1000 for line in lines)
        return Result(Counter(int(line[1]) for line in lines), 0, seconds, millis[len(millis) // 2], millis[len(millis) * 99 // 100])

    return Load(spawn(command), read)
