"""The server's CPU for one RL.TAKE, beside a sorted-set script on Redis and beside throttlecrab-server.

    python3 benches/take.py

Each server has one core and redis-benchmark the other. Every call is admitted. Needs Linux and two cores; the first run builds
throttlecrab-server.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness.processes import cpu_seconds, expect, free_ports, redis, running
from harness.resp import SLIDING_WINDOW, Client
from harness.tools import TOOLS, from_apt, from_redis, release_build

CLIENTS = 10_000
LIMIT = 1_000_000
CLIENT = "user-__rand_int__"
# As an application would call it: with the server's time, and a member that no other call has.
SCRIPT = """
    local time = redis.call('TIME')
    local ARGV = { time[1] * 1000 + math.floor(time[2] / 1000), ARGV[1], ARGV[2], time[1] .. time[2] }"""


@dataclass
class Server:
    name: str
    pid: int
    port: int
    command: list[object]

    def measure(self, count: int, pipeline: int) -> float:
        """CPU microseconds a call. redis-benchmark fails on any error reply."""
        options = ["-h", "127.0.0.1", "-p", self.port, "-n", count, "-P", pipeline, "-c", 50, "-r", CLIENTS, "-q"]
        load = [from_redis("redis-benchmark"), *map(str, options + self.command)]
        before = cpu_seconds(self.pid)
        subprocess.run(load, check=True, capture_output=True, timeout=60)
        return (cpu_seconds(self.pid) - before) * 1e6 / count


def throttlecrab() -> Path:
    root = TOOLS / "throttlecrab-server"
    if not (root / "bin/throttlecrab-server").exists():
        from_apt("protoc", "protobuf-compiler")
        subprocess.run(["cargo", "install", "--locked", "--root", root, "throttlecrab-server@0.4.40"], check=True)
    return root / "bin/throttlecrab-server"


def start(stack: contextlib.ExitStack, folder: Path) -> list[Server]:
    ours, scripted, crab = free_ports(3)
    (folder / "take.toml").write_text(f'listen = "none"\npolicy.p = {{ match = [], limit = "{LIMIT}/min" }}')
    flags = f"-c take.toml --admin {ours} --metrics none --state-file none".split()
    weirgate = stack.enter_context(running([release_build(), *flags], ours, folder, [0]))
    store = stack.enter_context(redis(scripted, folder, [0]))
    digest = Client(scripted).call("SCRIPT", "LOAD", SCRIPT + SLIDING_WINDOW)
    # Without a host, it listens on every interface.
    flags = f"--redis --redis-host 127.0.0.1 --redis-port {crab} --log-level error".split()
    peer = stack.enter_context(running([throttlecrab(), *flags], crab, folder, [0]))
    return [
        Server("weirgate", weirgate.pid, ours, ["RL.TAKE", "p", CLIENT]),
        Server("Redis script", store.pid, scripted, ["EVALSHA", digest, 1, CLIENT, 60_000, LIMIT]),
        Server("throttlecrab", peer.pid, crab, ["THROTTLE", CLIENT, LIMIT, LIMIT, 60]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        servers = start(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        os.sched_setaffinity(0, {1})
        calls = 0
        print(f"{'-P':>3} {'server':<14} {'µs':>6} {'range':>13} {'ratio':>6}")
        for pipeline, count in ((64, 64_000), (1, 10_000)):
            costs = [[server.measure(count, pipeline) for server in servers] for _ in range(rounds)]
            calls += rounds * count
            ours = statistics.median(cost[0] for cost in costs)
            for server, own in zip(servers, zip(*costs)):
                median = statistics.median(own)
                spread = f"{min(own):.2f}-{max(own):.2f}"
                print(f"{pipeline:>3} {server.name:<14} {median:>6.2f} {spread:>13} {median / ours:>6.1f}", flush=True)
        sizes = Client(servers[0].port).run(["ZCARD", f"rate:p:user-{number:012}"] for number in range(CLIENTS))
        expect("every take is in a log", sum(int(size[1:]) for size in sizes) >= calls, True)


main()
