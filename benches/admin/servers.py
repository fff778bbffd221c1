"""weirgate's admin port and a Redis, filled alike."""

import contextlib
import random
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.processes import Process, free_ports, redis, running
from harness.resp import Client
from harness.tools import release_build

MILLION = 1_000_000


class Server:
    def __init__(self, process: Process, port: int) -> None:
        self.pid, self.port, self.client = process.pid, port, Client(port)

    def fill(self, key: str, numbers: range, scores: int) -> None:
        """Adds members in random order, with scores below `scores`."""
        chance = random.Random(key)
        shuffled = chance.sample(numbers, len(numbers))
        pairs = [word for number in shuffled for word in (int(chance.random() * scores), f"element:{number:012}")]
        for at in range(0, len(pairs), 2000):
            self.client.run([["ZADD", key, *pairs[at : at + 2000]]])


@contextlib.contextmanager
def weirgate(cores: Sequence[int], listen: int = 0, upstream: int = 1) -> Iterator[Server]:
    [port] = free_ports(1)
    flags = f"-c weirgate.toml --listen {listen} --upstream {upstream} --admin {port} --metrics none --state-file none --threads 1"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weirgate.toml").write_text('max_memory = "4GiB"\npolicy.api = { key = "global", limit = "100000000/h" }')
        with running([release_build(), *flags.split()], port, Path(folder), cores) as process:
            yield Server(process, port)


@contextlib.contextmanager
def both() -> Iterator[tuple[Server, Server]]:
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as folder, weirgate([0]) as ours, redis(port, Path(folder), [0]) as theirs:
        yield ours, Server(theirs, port)
