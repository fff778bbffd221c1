#!/usr/bin/env python3
"""How fast `weirgate replay` reads each format, beside a script on Redis, and whether its memory follows a log's length.

    benches/replay.py [FOLDER]

The logs are made once in FOLDER (about 3 GB): 500 requests a second, each written up to 20 s late, from 50,000 clients
of whom a few send most.
"""

import argparse
import gzip
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness.processes import cpu_seconds, expect, free_ports, redis
from harness.resp import SLIDING_WINDOW, Client
from harness.tools import release_build

AGENT = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0.0.0 Safari/537.36"
LINES, RATE, START, ROUNDS = 1_000_000, 500, 1_709_251_200, 3
SETTINGS = """[policy.all]
limit = ["20/s", "1000/h"]
[policy.api]
match = { path = "/api/**" }
limit = "100/min"
[policy.login]
match = { path = "/login", method = "POST" }
limit = "5/15min"
count_status = 401
"""


def combined(at: float, ip: str, path: str) -> str:
    stamp = time.strftime("%d/%b/%Y:%H:%M:%S +0000", time.gmtime(at))
    return f'{ip} - - [{stamp}] "GET {path} HTTP/1.1" 200 5120 "https://example.com/" "{AGENT}"\n'


def nginx(at: float, ip: str, path: str) -> str:
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(at))
    return (
        f'{{"time_iso8601":"{stamp}","remote_addr":"{ip}","request":"GET {path} HTTP/1.1","status":"200",'
        f'"body_bytes_sent":"5120","request_time":"0.012","http_referer":"","http_user_agent":"{AGENT}"}}\n'
    )


def caddy(at: float, ip: str, path: str) -> str:
    return (
        f'{{"level":"info","ts":{at:.6f},"logger":"http.log.access","msg":"handled request","request":{{"remote_ip":"{ip}",'
        f'"remote_port":"41342","client_ip":"{ip}","proto":"HTTP/2.0","method":"GET","host":"example.com","uri":"{path}",'
        f'"headers":{{"User-Agent":["{AGENT}"],"Accept":["*/*"],"Accept-Encoding":["gzip, br"]}}}},"bytes_read":0,'
        '"user_id":"","duration":0.012034,"size":5120,"status":200,"resp_headers":{"Server":["Caddy"],"Content-Type":["text/html"]}}\n'
    )


def requests(lines: int, all_new: bool = False) -> Iterator[tuple[float, str, str]]:
    chance = random.Random(1)
    for number in range(lines):
        client = number if all_new else int(50_000 * chance.random() ** 4)
        path = f"/{chance.choice(('api/orders', 'static/img'))}/{chance.randrange(100_000)}?page=2"
        yield START + number / RATE - 20 * chance.random() ** 8, "10.%d.%d.%d" % tuple(client.to_bytes(3, "big")), path


def make(file: Path, form: Callable[[float, str, str], str], lines: int, all_new: bool = False) -> None:
    if not file.exists():
        with file.open("w") as out:
            out.writelines(form(*request) for request in requests(lines, all_new))


def measure(command: list[str | Path]) -> tuple[float, int, int]:
    """Lines a CPU-second, the peak resident memory in MiB, and the requests admitted."""
    child = subprocess.Popen(command, stdout=subprocess.PIPE)
    report = json.loads(child.stdout.read() if child.stdout else "")
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0 and report["unreadable"] == report["out_of_order"] == 0, report
    return report["requests"] / (usage.ru_utime + usage.ru_stime), usage.ru_maxrss // 1024, report["admitted"]


def measure_redis(folder: Path) -> tuple[float, int]:
    """Lines a second of Redis's CPU, and the requests admitted. Parsing and sorting them is not counted."""
    arrivals, [port] = sorted((int(at) * 1000, ip) for at, ip, _ in requests(LINES)), free_ports(1)
    with redis(port, folder) as server:
        client, before = Client(port), cpu_seconds(server.pid)
        script = client.call("SCRIPT", "LOAD", SLIDING_WINDOW)
        replies = client.run(["EVALSHA", script, 1, ip, at, 60_000, 100, number] for number, (at, ip) in enumerate(arrivals))
        return LINES / (cpu_seconds(server.pid) - before), replies.count(":1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("target/replay-logs"))
    folder: Path = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "three.toml").write_text(SETTINGS)
    make(folder / "combined", combined, LINES)
    make(folder / "combined-4x", combined, 4 * LINES)
    make(folder / "all-new", combined, LINES, all_new=True)
    make(folder / "all-new-4x", combined, 4 * LINES, all_new=True)
    make(folder / "nginx-json", nginx, LINES)
    make(folder / "caddy-json", caddy, LINES)
    if not (folder / "combined-gzip").exists():
        with (folder / "combined").open("rb") as plain, gzip.open(folder / "combined-gzip", "wb", 6) as packed:
            shutil.copyfileobj(plain, packed)
    weirgate, admitted = release_build(), {}
    logs = ("combined", "combined-4x", "all-new", "all-new-4x", "combined-gzip", "nginx-json", "caddy-json")
    rows = [(log, log, "--limit=100/min") for log in logs]
    for title, log, flag in [*rows, ("combined, 3 policies", "combined", f"--config={folder}/three.toml")]:
        rounds = [measure([weirgate, "replay", "--json", flag, folder / log]) for _ in range(ROUNDS)]
        speed, memory, admitted[title] = (statistics.median(figures) for figures in zip(*rounds))
        print(f"{title:22}{speed / 1e6:6.2f} million lines/s {memory:6.0f} MiB", flush=True)
    speed, by_redis = measure_redis(folder)
    expect("the requests that Redis admits", by_redis, admitted["combined"])
    print(f"{'a script on Redis':22}{speed / 1e6:6.2f} million lines/s, and admits the same {by_redis:,}")


main()
