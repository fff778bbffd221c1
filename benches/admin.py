#!/usr/bin/env python3
"""The admin port beside Redis 8.8, and its effect on proxied requests.

    benches/admin.py headline     six commands, pipelined, on sets of 100 and of a million members
    benches/admin.py all          all 35 commands (--size, --pipeline and --only choose which runs)
    benches/admin.py memory       bytes a member of a million-member set
    benches/admin.py stalls       the longest wait of a proxied request during heavy admin work

Needs Linux, two cores, a release build (or $WEIRGATE), and Redis 8.8's redis-server and redis-benchmark on PATH.
"""

import argparse
import contextlib
import http.client
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

WEIRGATE = os.environ.get("WEIRGATE", str(Path(__file__).parent.parent / "target/release/weirgate"))
MILLION = 1_000_000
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


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Client:
    def __init__(self, port: int) -> None:
        deadline = time.monotonic() + 10
        while True:
            try:
                self.file = socket.create_connection(("127.0.0.1", port)).makefile("rwb")
                return
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def send(self, words: Sequence[object]) -> None:
        parts = [str(word) for word in words]
        self.file.write((f"*{len(parts)}\r\n" + "".join(f"${len(part)}\r\n{part}\r\n" for part in parts)).encode())

    def read(self) -> bytes:
        """Reads a reply, and gives its first line."""
        line = self.file.readline()
        if line.startswith(b"*"):
            for _ in range(int(line[1:])):
                self.read()
        elif line.startswith(b"$") and line != b"$-1\r\n":
            self.file.readline()
        return line.strip()

    def call(self, *words: object) -> bytes:
        self.send(words)
        self.file.flush()
        return self.read()

    def run(self, commands: Iterable[Sequence[object]]) -> None:
        count = sum(1 for _ in map(self.send, commands))
        self.file.flush()
        errors = [reply for reply in (self.read() for _ in range(count)) if reply.startswith(b"-")]
        assert not errors, errors[0]

    def fill(self, key: str, numbers: range, scores: int) -> None:
        """Adds members in random order, with scores below `scores`."""
        chance = random.Random(key)
        shuffled = chance.sample(numbers, len(numbers))
        pairs = [word for number in shuffled for word in (int(chance.random() * scores), f"element:{number:012}")]
        for at in range(0, len(pairs), 2000):
            self.run([["ZADD", key, *pairs[at : at + 2000]]])


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        self.pid, self.port, self.client = process.pid, port, Client(port)

    def cpu_seconds(self) -> float:
        return sum(int(task.read_text().split()[0]) for task in Path(f"/proc/{self.pid}/task").glob("*/schedstat")) / 1e9

    def resident_bytes(self) -> int:
        return int(Path(f"/proc/{self.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def cost(self, command: str, count: int, pipeline: int, spread: int) -> float:
        """The server's CPU microseconds a command. redis-benchmark fails on any error reply."""
        clients = max(1, min(8, count // pipeline // 4))
        options = ["-p", self.port, "-n", count, "-P", pipeline, "-c", clients, "-r", spread, "-q"]
        before = self.cpu_seconds()
        load = ["redis-benchmark", *map(str, options), *command.split()]
        subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
        return (self.cpu_seconds() - before) * 1e6 / count


@contextlib.contextmanager
def running(command: Sequence[str]) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def weirgate(cores: str, listen: int = 0, upstream: int = 1) -> Iterator[Server]:
    port = free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".toml") as settings:
        settings.write(
            f'listen = "127.0.0.1:{listen}"\nupstream = "127.0.0.1:{upstream}"\nmax_memory = "4GiB"\nthreads = 1\n'
            f'state_file = "none"\nmetrics.listen = "none"\npolicy.api = {{ key = "global", limit = "100000000/h" }}\n'
        )
        settings.flush()
        command = ["taskset", "-c", cores, WEIRGATE, "--config", settings.name, "--admin", f"127.0.0.1:{port}"]
        with running(command) as process:
            yield Server(process, port)


@contextlib.contextmanager
def both() -> Iterator[tuple[Server, Server]]:
    port = free_port()
    command = ["taskset", "-c", "0", "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with weirgate("0") as ours, running(command) as redis:
        yield ours, Server(redis, port)


def measure_removal(server: Server, command: str, size: int, count: int, pipeline: int) -> float:
    copies, chance = max(1, count * 2 // size), random.Random(1)
    # Not COPY: weirgate would put off its cost until the removals.
    source = "lex" if "LEX" in command else "a"
    server.client.run(["ZRANGESTORE", f"copy:{copy}", source, 0, -1] for copy in range(copies))
    targets = [(copy, number) for copy in range(copies) for number in chance.sample(range(size), count // copies)]
    chance.shuffle(targets)
    commands = [command.format(key=f"copy:{copy}", number=n, member=f"element:{n:012}").split() for copy, n in targets]
    before = server.cpu_seconds()
    for at in range(0, len(commands), pipeline):
        server.client.run(commands[at : at + pipeline])
    return (server.cpu_seconds() - before) * 1e6 / len(commands)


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
    return server.cost(command, count, pipeline, size)


def compare(commands: Sequence[str], sizes: Sequence[int], pipelines: Sequence[int], rounds: int) -> None:
    ratios: list[float] = []
    print(f"{'members':>8} {'-P':>3} {'weirgate µs':>12} {'Redis µs':>12} {'ratio':>6}  command")
    os.sched_setaffinity(0, {1})
    for size in sizes:
        with both() as servers:
            for server in servers:
                server.client.fill("a", range(size), size)
                if any(command in ALGEBRA for command in commands):
                    server.client.fill("b", range(size // 2, size + size // 2), size)
                if any("LEX" in command for command in commands):
                    server.client.fill("lex", range(size), 0)
            for command, pipeline in ((command, pipeline) for command in commands for pipeline in pipelines):
                costs = [[measure(server, command, size, pipeline) for server in servers] for _ in range(rounds)]
                ours, redis = map(statistics.median, zip(*costs))
                ratios.append(redis / ours)
                print(f"{size:>8} {pipeline:>3} {ours:>12.2f} {redis:>12.2f} {ratios[-1]:>6.2f}  {command}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")


def memory() -> None:
    with both() as servers:
        for name, server in zip(("weirgate", "Redis"), servers):
            before = server.resident_bytes()
            server.client.fill("a", range(MILLION), MILLION)
            time.sleep(2)
            print(f"{name}: {(server.resident_bytes() - before) / MILLION:.1f} bytes a member")


def answer_requests(listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        with connection:
            while connection.recv(65536):
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


def repeat(port: int, commands: Sequence[Sequence[object]], seconds: float) -> None:
    client, end = Client(port), time.monotonic() + seconds
    while time.monotonic() < end:
        for command in commands:
            reply = client.call(*command)
            assert not reply.startswith(b"-") or b"budget" in reply, reply


def fill_logs(client: Client) -> None:
    """The live log and one more, of a million entries each, and a million logs of one entry."""
    start = int(time.time() * 1000) - 600_000

    def entry(number: int) -> tuple[int, str]:
        millis = start + number // 10
        return millis, f"{millis >> 16:08x}-{millis & 0xFFFF:04x}-7000-8000-{number:012x}"

    for at in range(0, MILLION, 1000):
        entries = [entry(number) for number in range(at, at + 1000)]
        client.run(["ZADD", key, *(word for pair in entries for word in pair)] for key in ("rate:api:all", "rate:api:big"))
        client.run(["ZADD", f"rate:api:{at + index}", *pair] for index, pair in enumerate(entries))


def stalls(seconds: float) -> None:
    log, forever = "rate:api:all", "while true do pcall(redis.call, 'zcard', KEYS[1]) end"
    loops: dict[str, list[list[object]]] = {
        "nothing": [["BZPOPMIN", "none", 1]],
        "ZUNIONSTORE of other keys": [["ZUNIONSTORE", "out", 2, "a", "b"]],
        "ZUNIONSTORE of logs": [["ZUNIONSTORE", "rate:api:out", 2, log, "rate:api:big"]],
        "ZUNIONSTORE into the live log": [["ZUNIONSTORE", log, 2, log, "rate:api:big", "AGGREGATE", "MAX"]],
        "KEYS": [["KEYS", "*"]],
        "endless script on another key": [["EVAL", forever, 1, "a"]],
        "endless script on the live log": [["EVAL", forever, 1, log]],
        "ZADD that makes the live log a tree": [["ZADD", log, "+inf", "odd"], ["BZPOPMIN", "none", 1]],
        "ZUNIONSTORE of that tree": [["ZUNIONSTORE", "rate:api:out", 2, log, "a"]],
    }
    origin, port = socket.create_server(("127.0.0.1", 0)), free_port()
    multiprocessing.Process(target=answer_requests, args=(origin,), daemon=True).start()
    with weirgate("0,1", port, origin.getsockname()[1]) as server:
        server.client.fill("a", range(MILLION), MILLION)
        server.client.fill("b", range(MILLION // 2, MILLION + MILLION // 2), MILLION)
        fill_logs(server.client)
        proxy = http.client.HTTPConnection("127.0.0.1", port)
        for name, commands in loops.items():
            admin = multiprocessing.Process(target=repeat, args=(server.port, commands, seconds))
            admin.start()
            waits: list[float] = []
            while admin.is_alive():
                started = time.perf_counter()
                proxy.request("GET", "/")
                response = proxy.getresponse()
                assert (response.status, response.read()) == (200, b"")
                waits.append(time.perf_counter() - started)
                time.sleep(0.0005)
            assert admin.exitcode == 0
            print(f"{max(waits) * 1000:6.1f} ms longest of {len(waits):>6} requests: {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["headline", "all", "memory", "stalls"])
    parser.add_argument("--size", type=int, nargs="+", default=[100, MILLION], choices=[100, MILLION])
    parser.add_argument("--pipeline", type=int, nargs="+", default=[64, 1])
    parser.add_argument("--only", nargs="+", help="command names")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of each loop in `stalls`")
    options = parser.parse_args()
    if options.what == "headline":
        compare(HEADLINE, options.size, [64], options.rounds)
    elif options.what == "all":
        commands = HEADLINE + READS + ALGEBRA + REMOVALS
        chosen = [command for command in commands if not options.only or command.split()[0] in options.only]
        compare(chosen, options.size, options.pipeline, options.rounds)
    elif options.what == "memory":
        memory()
    else:
        stalls(options.seconds)


if __name__ == "__main__":
    main()
