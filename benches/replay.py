#!/usr/bin/env python3
"""How fast `weirgate replay` reads each format, beside a script on Redis, and whether its memory follows a log's length.

    benches/replay.py [--formats] [FOLDER]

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
REQUEST_ID = "cc21d9b0-cf5c-432b-8c7e-98aeb7988cd2"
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


def iso(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at)) + f".{int(at % 1 * 1000):03}Z"


def syslog(at: float, ip: str, path: str) -> str:
    return "Mar  1 00:00:00 web1 nginx[811]: " + combined(at, ip, path)


def docker(at: float, ip: str, path: str) -> str:
    return json.dumps({"log": combined(at, ip, path), "stream": "stdout", "time": iso(at)}) + "\n"


def haproxy(at: float, ip: str, path: str) -> str:
    stamp = time.strftime("%d/%b/%Y:%H:%M:%S.000", time.gmtime(at))
    return (
        f"Mar  1 00:00:00 lb1 haproxy[811]: {ip}:41342 [{stamp}] web~ app/app1 0/0/1/11/12 200 5120 - - ---- 9/9/1/1/0 0/0 "
        f'"GET {path} HTTP/1.1"\n'
    )


def alb(at: float, ip: str, path: str) -> str:
    return (
        f"h2 {iso(at)} app/web/50dc6c495c0c9188 {ip}:41342 172.16.0.9:80 0.000 0.012 0.000 200 200 340 5120 "
        f'"GET https://example.com:443{path} HTTP/2.0" "{AGENT}" ECDHE-RSA-AES128-GCM-SHA256 TLSv1.2 '
        'arn:aws:elasticloadbalancing:us-east-2:123456789012:targetgroup/app/73e2d6bc24d8a067 "Root=1-58337281-1d84f3d7" '
        f'"example.com" "-" 1 {iso(at)} "forward" "-" "-" "172.16.0.9:80" "200" "-" "-"\n'
    )


def cloudfront(at: float, ip: str, path: str) -> str:
    stem, query = path.split("?")
    return (
        f"{iso(at)[:10]} {iso(at)[11:19]} LAX1-C3 5120 {ip} GET d111111abcdef8.cloudfront.net {stem} 200 - "
        f"{AGENT.replace(' ', '%20')} {query} - Miss {'x' * 54}== example.com https 340 0.012 - TLSv1.3 "
        "TLS_AES_128_GCM_SHA256 Miss HTTP/2.0 - - 41342 0.011 Miss text/html 4800 - -\n"
    ).replace(" ", "\t")


def envoy(at: float, ip: str, path: str) -> str:
    return f'[{iso(at)}] "GET {path} HTTP/2" 200 - 0 5120 12 11 "{ip}" "{AGENT}" "{REQUEST_ID}" "example.com" "172.16.0.9:80"\n'


def istio(at: float, ip: str, path: str) -> str:
    return (
        f'[{iso(at)}] "GET {path} HTTP/2" 200 - via_upstream - "-" 0 5120 12 11 "-" "{AGENT}" "{REQUEST_ID}" "example.com" '
        f'"172.16.0.9:80" inbound|8000|| 127.0.0.6:41854 172.16.0.9:80 {ip}:41342 - default\n'
    )


def istio_json(at: float, ip: str, path: str) -> str:
    return (
        '{"authority":"example.com","bytes_received":0,"bytes_sent":5120,"connection_termination_details":null,'
        f'"downstream_local_address":"172.16.0.9:80","downstream_remote_address":"{ip}:41342","duration":12,"method":"GET",'
        f'"path":"{path}","protocol":"HTTP/2","request_id":"{REQUEST_ID}","requested_server_name":null,"response_code":200,'
        f'"response_code_details":"via_upstream","response_flags":"-","route_name":"default","start_time":"{iso(at)}",'
        '"upstream_cluster":"inbound|8000||","upstream_host":"172.16.0.9:80","upstream_local_address":"127.0.0.6:41854",'
        f'"upstream_service_time":"11","upstream_transport_failure_reason":null,"user_agent":"{AGENT}","x_forwarded_for":null}}\n'
    )


FORMATS = (combined, syslog, docker, nginx, caddy, haproxy, alb, cloudfront, envoy, istio, istio_json)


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


def measure_formats(folder: Path, lines: int) -> None:
    weirgate = release_build()
    for form in FORMATS:
        log = folder / f"{form.__name__}-{lines}"
        make(log, form, lines)
        speed, memory, _ = max(measure([weirgate, "replay", "--json", "--limit=100/min", log]) for _ in range(ROUNDS))
        print(f"{form.__name__:22}{speed / 1e6:6.2f} million lines/s {memory:6.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("target/replay-logs"))
    parser.add_argument("--formats", action="store_true", help="only each format, on 200,000 lines: the best of three")
    arguments = parser.parse_args()
    folder: Path = arguments.folder
    folder.mkdir(parents=True, exist_ok=True)
    if arguments.formats:
        return measure_formats(folder, 200_000)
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
