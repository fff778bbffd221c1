#!/usr/bin/env python3
"""The server's CPU for a call to the rate limit service, beside an HTTP/2 request in decision mode; and its latency.

One thread of weirgate has one core, and h2load has another. Both kinds of request are admitted and counted.
"""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
from harness.processes import cpu_seconds, expect, free_ports, pinned, running
from harness.resp import Client
from harness.tools import from_apt, release_build

SETTINGS = """
mode = "decide"
trusted_proxies = "127.0.0.1"
threads = 1
policy.http = { match = { path = "/checkout/**" }, limit = "1G/h" }
policy.envoy = { match = { domain = "shop", descriptor = { path = "/checkout*" } }, key = "descriptor:remote_address", limit = "1G/h" }
"""
CLIENT = "203.0.113.7"
CONNECTIONS, ROUNDS, REQUESTS = 4, 5, 40_000


def field(tag: int, value: bytes) -> bytes:
    return bytes([tag << 3 | 2, len(value)]) + value


def call_body() -> bytes:
    entries = [(b"remote_address", CLIENT.encode()), (b"path", b"/checkout/pay")]
    message = field(1, b"shop") + field(2, b"".join(field(1, field(1, key) + field(2, value)) for key, value in entries))
    return len(message).to_bytes(5, "big") + message


def load(*options: object) -> float:
    """Returns the requests a second."""
    command = [from_apt("h2load", "nghttp2-client"), f"-c{CONNECTIONS}", *options]
    found = re.search(r"([\d.]+) req/s", subprocess.check_output(pinned(command, [1]), text=True))
    assert found
    return float(found[1])


def measure(folder: Path, port: int, admin: int, pid: int) -> None:
    (folder / "call").write_bytes(call_body())
    url = f"http://127.0.0.1:{port}"
    method = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit"
    kinds = {
        "http": [f"-HX-Forwarded-For: {CLIENT}", "-HX-Forwarded-Uri: /checkout/pay", "-HX-Forwarded-Method: GET", url],
        "envoy": ["-d", str(folder / "call"), "-HContent-Type: application/grpc", "-HTE: trailers", f"{url}/{method}"],
    }
    peak = 0.0
    for streams in (1, 16):
        micros: dict[str, list[float]] = {kind: [] for kind in kinds}
        for kind in list(kinds) * ROUNDS:
            before = cpu_seconds(pid)
            rate = load(f"-m{streams}", f"-n{REQUESTS}", *kinds[kind])
            micros[kind].append((cpu_seconds(pid) - before) / REQUESTS * 1e6)
            peak = max(peak, rate if kind == "envoy" else 0)
        http, envoy = (statistics.median(micros[kind]) for kind in kinds)
        print(f"{streams} at once on each of {CONNECTIONS} connections: request {http:.1f} µs, call {envoy:.1f} µs, {envoy / http:.2f}x")
    counts = [Client(admin).call("ZCARD", f"rate:{kind}:{CLIENT}") for kind in kinds]
    expect("all were counted", counts, [f":{2 * ROUNDS * REQUESTS}"] * 2)
    log = folder / "calls.log"
    rate = load("-m16", "-D4", f"--rps={peak / 2 / CONNECTIONS}", f"--log-file={log}", *kinds["envoy"])
    millis = sorted(int(line.split("\t")[2]) / 1000 for line in log.read_text().splitlines())
    print(f"peak {peak:,.0f} calls/s; at {rate:,.0f}/s, p50 {millis[len(millis) // 2]:.2f} ms, p99 {millis[len(millis) * 99 // 100]:.2f} ms")


with tempfile.TemporaryDirectory() as name:
    folder, (port, admin) = Path(name), free_ports(2)
    (folder / "weirgate.toml").write_text(SETTINGS)
    flags = ["--listen", port, "--admin", admin, "--metrics", "none", "--state-file", "none"]
    with running([release_build(), "--config", "weirgate.toml", *flags], port, folder, [0]) as server:
        measure(folder, port, admin, server.pid)
