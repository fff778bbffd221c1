"""weirgate beside nginx, HAProxy, and nginx + Lua + Redis. Run: python3 benches/compare [ROW...]"""

import argparse
import math
import statistics
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from harness.processes import allow_many_files
from harness.tools import install, release_build
from load import Result, send_in_turns, start
from peers import PEERS, Setup, origin
from rows import ROWS, Row
from server import LOAD_CORE, SUBJECT_CORE, Server, free_port

PACKAGES = "nginx libnginx-mod-http-lua lua-nginx-redis haproxy redis-server wrk nghttp2-client openssl"


def checked(name: str, row: Row, result: Result) -> Result:
    requests = result.statuses.total()
    wrong = requests - result.statuses[429 if row.refuse else 200]
    # nginx's slowest rate still lets each key through once a minute.
    leaked = min(result.statuses[200], row.keys) if row.refuse and name == "nginx" else 0
    if wrong > leaked or result.socket_errors or not requests:
        raise SystemExit(f"{row.name}, {name}: statuses {dict(result.statuses)}, {result.socket_errors} socket errors")
    return result


def cpu_micros(servers: dict[str, Server], row: Row, seconds: int) -> dict[str, tuple[float, float]]:
    """Each proxy's CPU for a request, and its Redis's share of that."""
    before = [(server.cpu_seconds(), server.cpu_seconds("redis")) for server in servers.values()]
    results, costs = send_in_turns(list(servers.values()), row, seconds), {}
    for (name, server), (cpu, in_redis), result in zip(servers.items(), before, results):
        scale = 1e6 / checked(name, row, result).statuses.total()
        costs[name] = (server.cpu_seconds() - cpu) * scale, (server.cpu_seconds("redis") - in_redis) * scale
    return costs


def timings(servers: dict[str, Server], row: Row, seconds: int, rate: float) -> dict[str, tuple[float, float, float]]:
    """Each proxy's requests a second, p50 and p99, from a run of its own."""
    results = {name: checked(name, row, start(server, row, seconds, rate).finish()) for name, server in servers.items()}
    return {name: (it.statuses.total() / it.seconds, it.p50_ms, it.p99_ms) for name, it in results.items()}


def compare(row: Row, binary: Path, baseline: Path | None, rounds: int, seconds: int) -> None:
    with ExitStack() as cleanup:

        def new_server(*cores: int) -> Server:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            folder.chmod(0o755)
            return Server(folder, f"unix:{folder}/socket" if row.unix else f"127.0.0.1:{free_port()}", cores, cleanup)

        upstream = new_server(LOAD_CORE)
        origin(upstream, row)
        servers = {name: new_server(*(SUBJECT_CORE, LOAD_CORE)[: row.threads]) for name in row.peers}
        # weirgate last: a long warm-up of the others would outlast its window, and leave it with no logs.
        for name, server in reversed(servers.items()):
            PEERS[name](server, Setup(row, upstream.address, binary, baseline))
            # Until every key has been seen, so that no round pays for first requests.
            warm_up = 1
            while (sent := start(server, row, warm_up).finish().statuses.total()) < row.keys and row.keys < 1000 * sent:
                warm_up = math.ceil(warm_up * 1.2 * row.keys / sent)
        rate = row.pace and row.pace * timings(servers, row, seconds, 0)["nginx"][0]
        costs = [cpu_micros(servers, row, seconds) for _ in range(0 if rate else rounds)]
        times = [timings(servers, row, seconds, rate) for _ in range(rounds if row.timed else 0)]

        for name in row.peers:
            cells = [row.name, name, "", "", "", "", "", f"{servers[name].resident_mib():.0f}"]
            if costs:
                cpu, in_redis = map(statistics.median, zip(*(cost[name] for cost in costs)))
                ratios = [cost[name][0] / cost[row.peers[0]][0] for cost in costs]
                cells[2] = f"{cpu:.1f} ({in_redis:.1f} in Redis)" if in_redis else f"{cpu:.1f}"
                cells[3] = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})" if name != row.peers[0] else ""
            if times:
                per_second, p50, p99 = map(statistics.median, zip(*(timing[name] for timing in times)))
                cells[4:7] = f"{per_second:,.0f}", f"{p50:.2f}", f"{p99:.2f}"
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    rows = {row.name: row for row in ROWS}
    parser = argparse.ArgumentParser(prog="benches/compare", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"default: all of {', '.join(rows)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="for each proxy in a round")
    parser.add_argument("--baseline", type=Path, help="another build of weirgate, to run beside this one")
    parser.add_argument("--only", metavar="PROXY", nargs="+", help="run only these proxies beside the first")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows):
        parser.error(f"no such row: {', '.join(unknown)}")
    install("apt", *PACKAGES.split())
    binary = release_build()
    allow_many_files()

    print("| row | proxy | CPU µs a request | times the first's CPU | requests/s | p50 ms | p99 ms | MiB |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name in options.rows or rows:
        first, *others = rows[name].peers
        others = [peer for peer in others if not options.only or peer in options.only]
        if options.baseline and (other_build := first.replace("weirgate", "baseline")) in PEERS:
            others.append(other_build)
        compare(replace(rows[name], peers=(first, *others)), binary, options.baseline, options.rounds, options.seconds)


main()
