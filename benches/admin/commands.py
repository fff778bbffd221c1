"""What each sorted-set command costs, beside Redis."""

import os
import random
import statistics
import subprocess
import time
from collections.abc import Sequence

from harness.processes import cpu_seconds, mib
from harness.tools import from_redis
from servers import MILLION, Server, both

BENCHMARK = from_redis("redis-benchmark")
R = "__rand_int__"
MEMBER = f"element:{R}"

HEADLINE = [
    f"ZADD a {R} {MEMBER}",
    f"ZINCRBY a 1 {MEMBER}",
    f"ZSCORE a {MEMBER}",
    f"ZRANK a {MEMBER}",
    f"ZCOUNT a {R} +inf",
    "ZRANGE a 0 99 WITHSCORES",
]
READS = [
    "ZCARD a",
    f"ZLEXCOUNT lex [{MEMBER} +",
    f"ZMSCORE a {MEMBER} {MEMBER} {MEMBER}",
    f"ZREVRANK a {MEMBER} WITHSCORE",
    "ZREVRANGE a 0 9 WITHSCORES",
    f"ZRANGEBYSCORE a {R} +inf WITHSCORES LIMIT 0 10",
    f"ZREVRANGEBYSCORE a {R} -inf WITHSCORES LIMIT 0 10",
    f"ZRANGEBYLEX lex [{MEMBER} + LIMIT 0 10",
    f"ZREVRANGEBYLEX lex [{MEMBER} - LIMIT 0 10",
    "ZRANGESTORE out a 0 49",
    "ZRANDMEMBER a 5",
    "ZSCAN a 0",
]
ALGEBRA = [f"{name} 2 a b" for name in ("ZUNION", "ZINTER", "ZDIFF", "ZINTERCARD")] + [
    f"{name} out 2 a b" for name in ("ZUNIONSTORE", "ZINTERSTORE", "ZDIFFSTORE")
]
# Each of these takes one member from a fresh copy. redis-benchmark cannot spell that, so this script sends them.
REMOVALS = [
    "ZREM {key} {member}",
    "ZREMRANGEBYRANK {key} 20 20",
    "ZREMRANGEBYSCORE {key} {number} {number}",
    "ZREMRANGEBYLEX {key} [{member} [{member}",
    "ZPOPMIN {key}",
    "ZPOPMAX {key}",
    "ZMPOP 1 {key} MIN",
    "BZPOPMIN {key} 1",
    "BZPOPMAX {key} 1",
    "BZMPOP 1 1 {key} MAX",
]


def cost(server: Server, command: str, count: int, pipeline: int, spread: int) -> float:
    """The server's CPU microseconds a command. redis-benchmark fails on any error reply."""
    clients = max(1, min(8, count // pipeline // 4))
    options = ["-p", server.port, "-n", count, "-P", pipeline, "-c", clients, "-r", spread, "-q"]
    before = cpu_seconds(server.pid)
    load = [BENCHMARK, *map(str, options), *command.split()]
    subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
    return (cpu_seconds(server.pid) - before) * 1e6 / count


def measure_removal(server: Server, command: str, size: int, count: int, pipeline: int) -> float:
    copies, chance = max(1, count * 2 // size), random.Random(1)
    # Not COPY: weirgate would put off its cost until the removals.
    source = "lex" if "LEX" in command else "a"
    server.client.run(["ZRANGESTORE", f"copy:{copy}", source, 0, -1] for copy in range(copies))
    targets = [(copy, number) for copy in range(copies) for number in chance.sample(range(size), count // copies)]
    chance.shuffle(targets)
    commands = [command.format(key=f"copy:{copy}", number=n, member=f"element:{n:012}").split() for copy, n in targets]
    before = cpu_seconds(server.pid)
    for at in range(0, len(commands), pipeline):
        server.client.run(commands[at : at + pipeline])
    return (cpu_seconds(server.pid) - before) * 1e6 / len(commands)


def measure(server: Server, command: str, size: int, pipeline: int) -> float:
    count = 64_000 if pipeline > 1 else 4_000
    if command in ALGEBRA:
        count, pipeline = (2_048, pipeline) if size < MILLION else (1, 1)
    elif command in REMOVALS:
        return measure_removal(server, command, size, count, pipeline)
    elif pipeline > 1 and ("RANGE" in command or "SCAN" in command):
        count //= 5
    elif pipeline > 1:
        count *= 2
    return cost(server, command, count, pipeline, size)


def compare(commands: Sequence[str], sizes: Sequence[int], pipelines: Sequence[int], rounds: int) -> None:
    ratios: list[float] = []
    print(f"{'members':>8} {'-P':>3} {'weirgate µs':>12} {'Redis µs':>12} {'ratio':>6}  command")
    os.sched_setaffinity(0, {1})
    for size in sizes:
        with both() as servers:
            for server in servers:
                server.fill("a", range(size), size)
                if any(command in ALGEBRA for command in commands):
                    server.fill("b", range(size // 2, size + size // 2), size)
                if any("LEX" in command for command in commands):
                    server.fill("lex", range(size), 0)
            for command, pipeline in ((command, pipeline) for command in commands for pipeline in pipelines):
                costs = [[measure(server, command, size, pipeline) for server in servers] for _ in range(rounds)]
                ours, redis = map(statistics.median, zip(*costs))
                ratios.append(redis / ours)
                print(f"{size:>8} {pipeline:>3} {ours:>12.2f} {redis:>12.2f} {ratios[-1]:>6.2f}  {command}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def memory() -> None:
    with both() as servers:
        for name, server in zip(("weirgate", "Redis"), servers):
            before = mib(server.pid)
            server.fill("a", range(MILLION), MILLION)
            time.sleep(2)
            print(f"{name}: {(mib(server.pid) - before) * 2**20 / MILLION:.1f} bytes a member")
