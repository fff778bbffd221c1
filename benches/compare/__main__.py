"""weirgate beside nginx, HAProxy, and nginx + Lua + Redis. Run: python3 benches/compare [ROW...]"""

import argparse
import math
import resource
import statistics
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from load import send
from peers import PEERS, Setup, origin
from process import LOAD_CORE, SUBJECT_CORE, Server, free_port
from rows import ROWS, Row

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = "nginx libnginx-mod-http-lua lua-nginx-redis haproxy redis-server wrk nghttp2-client openssl"


@dataclass(frozen=True)
class Round:
    cpu_micros: float
    redis_micros: float
    per_second: float
    p50_ms: float
    p99_ms: float


def measure(name: str, server: Server, row: Row, seconds: float, rate: float) -> Round:
    before, redis_before = server.cpu_seconds(), server.cpu_seconds("redis")
    result = send(server, row, seconds, rate)
    cpu, redis_cpu = server.cpu_seconds() - before, server.cpu_seconds("redis") - redis_before
    requests = result.statuses.total()
    wrong = requests - result.statuses[429 if row.refuse else 200]
    # nginx's slowest rate still lets each key through once a minute.
    leaked = min(result.statuses[200], row.keys) if row.refuse and name == "nginx" else 0
    if wrong > leaked or result.socket_errors or not requests:
        raise SystemExit(f"{row.name}, {name}: statuses {dict(result.statuses)}, {result.socket_errors} socket errors")
    return Round(cpu / requests * 1e6, redis_cpu / requests * 1e6, requests / result.seconds, result.p50_ms, result.p99_ms)


def compare(row: Row, binary: Path, rounds: int, seconds: float) -> None:
    with ExitStack() as cleanup:

        def new_server(*cores: int) -> Server:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            folder.chmod(0o755)
            server = Server(folder, f"unix:{folder}/socket" if row.unix else f"127.0.0.1:{free_port()}", cores)
            cleanup.callback(server.stop)
            return server

        upstream = new_server(LOAD_CORE)
        origin(upstream, row)
        servers = {name: new_server(*(SUBJECT_CORE, LOAD_CORE)[: row.threads]) for name in row.peers}
        # weirgate last: a long warm-up of the others would outlast its window, and leave it with no logs.
        for name, server in reversed(servers.items()):
            PEERS[name](server, Setup(row, upstream.address, binary))
            # Until every key has been seen, so that no round pays for first requests.
            warm_up = 1
            while (sent := send(server, row, warm_up).statuses.total()) < row.keys and row.keys < 1000 * sent:
                warm_up = math.ceil(warm_up * 1.2 * row.keys / sent)
        rate = row.pace and row.pace * measure("nginx", servers["nginx"], replace(row, pace=0), seconds, 0).per_second

        results: dict[str, list[Round]] = {name: [] for name in row.peers}
        for number in range(rounds):
            for name in row.peers[:: -1 if number % 2 else 1]:
                results[name].append(measure(name, servers[name], row, seconds, rate))

        for name, measured in results.items():
            middle = Round(*map(statistics.median, zip(*map(astuple, measured))))
            ratio = statistics.median(theirs.cpu_micros / ours.cpu_micros for theirs, ours in zip(measured, results[row.peers[0]]))
            in_redis = f" ({middle.redis_micros:.1f} in Redis)" if middle.redis_micros else ""
            cells = [row.name, name, f"{middle.cpu_micros:.2f}{in_redis}", f"{ratio:.2f}", f"{middle.per_second:,.0f}"]
            cells += [f"{middle.p50_ms:.2f}", f"{middle.p99_ms:.2f}", f"{servers[name].resident_mib():.0f}"]
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    rows = {row.name: row for row in ROWS}
    parser = argparse.ArgumentParser(prog="benches/compare", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(rows)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of each round")
    parser.add_argument("--binary", type=Path, help="default: build one")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    subprocess.run([ROOT / "scripts/install", "apt", *PACKAGES.split()], check=True)
    if not options.binary:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=ROOT, check=True)
    binary = (options.binary or ROOT / "target/release/weirgate").resolve()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    print("| row | proxy | CPU µs a request | times the first's CPU | requests/s | p50 ms | p99 ms | MiB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in options.rows or rows:
        compare(rows[name], binary, options.rounds, options.seconds)


main()
