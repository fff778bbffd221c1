"""Sending load: wrk where it can, and h2load for HTTP/2, Unix sockets and a fixed rate."""

import json
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from process import LOAD_CORE, Server, pinned
from rows import MIB, Row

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


def send(server: Server, row: Row, seconds: float, rate: float = 0) -> Result:
    return h2load(server, row, seconds, rate) if row.http2 or row.unix or rate else wrk(server, row, seconds)


def output_of(command: list[object]) -> str:
    return subprocess.run(pinned(list(map(str, command)), LOAD_CORE), check=True, capture_output=True, text=True, timeout=120).stdout


def wrk(server: Server, row: Row, seconds: float) -> Result:
    headers = ["Host: api.example.com", *(BROWSER_HEADERS if row.browser else [])]
    headers += ["Connection: close"] if row.close else []
    headers += [f"Content-Length: {row.upload}"] if row.upload else []
    head = "\r\n".join([f"{'POST' if row.upload else 'GET'} {row.path} HTTP/1.1", *headers, "X-Api-Key: "])
    url = f"{'https' if row.tls else 'http'}://{server.address}"
    # Handing a large body to Lua would slow the load more than the proxy; wrk then counts the errors itself.
    arguments = [server.write("head", head), row.keys, row.upload, "tally" if row.download < MIB else "errors", server.folder / "keys"]
    script = Path(__file__).with_name("wrk.lua")
    command = ["wrk", "-t1", f"-c{row.connections}", f"-d{round(seconds)}s", "--timeout=30s", "-s", script, url, "--", *arguments]
    report = json.loads(output_of(command).splitlines()[-1])
    statuses = Counter({int(status): count for status, count in report.pop("statuses").items()})
    return Result(+statuses, **report)


def h2load(server: Server, row: Row, seconds: float, rate: float) -> Result:
    log = server.folder / "requests.log"
    log.unlink(missing_ok=True)
    streams = 4 if row.http2 else 1
    connections = row.connections // streams
    command: list[object] = ["h2load", f"-c{connections}", f"-m{streams}", f"-D{seconds}", f"--log-file={log}", "-HX-Api-Key: key-0"]
    command += [] if row.http2 else ["--h1"]
    command += [f"--rps={rate / connections}"] if rate else []
    command += [f"--base-uri={server.address}", "http://localhost/"] if row.unix else [f"http://{server.address}/"]
    output_of(command)
    lines = [line.split("\t") for line in log.read_text().splitlines()]
    micros = sorted(int(line[2]) for line in lines)
    return Result(Counter(int(line[1]) for line in lines), 0, seconds, micros[len(micros) // 2] / 1000, micros[len(micros) * 99 // 100] / 1000)
