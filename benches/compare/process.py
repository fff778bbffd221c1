"""Starting servers on chosen cores, and reading what they use. Linux only."""

import os
import random
import socket
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

# The proxy under test, with its Redis, has one core; the load and the upstream share the other.
SUBJECT_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]


# Each is handed out once, and is low enough for a Cluster's bus, which takes the port plus 10,000.
PORTS = iter(random.sample(range(11000, 21000), 10000))


def free_port() -> int:
    return next(port for port in PORTS if not answers(f"127.0.0.1:{port}"))


def pinned(command: list[str], *cores: int) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores)), *command]


@dataclass
class Server:
    """One or more processes that together answer on `address`: host:port, or unix:/path."""

    folder: Path
    address: str
    cores: tuple[int, ...]
    processes: list[subprocess.Popen[bytes]] = field(default_factory=list)

    def run(self, *command: object, listens: str | None = None) -> None:
        log = self.folder / "output.log"
        with log.open("ab") as out:
            process = subprocess.Popen(pinned(list(map(str, command)), *self.cores), stdout=out, stderr=out)
        self.processes.append(process)
        deadline = time.monotonic() + 60
        while not answers(listens or self.address):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name

    def pids(self, name: str = "") -> list[int]:
        roots = [process.pid for process in self.processes]
        children = [int(pid) for root in roots for pid in Path(f"/proc/{root}/task/{root}/children").read_text().split()]
        return [pid for pid in roots + children if Path(f"/proc/{pid}/comm").read_text().startswith(name)]

    def cpu_seconds(self, name: str = "") -> float:
        """User and kernel time of every thread, from the scheduler's own clock."""
        threads = [thread for pid in self.pids(name) for thread in Path(f"/proc/{pid}/task").iterdir()]
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def resident_mib(self) -> float:
        """Proportional, so that pages shared by a master and its worker count once."""
        lines = [line for pid in self.pids() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024

    def stop(self) -> None:
        for process in reversed(self.processes):
            process.terminate()
            process.wait()


def answers(address: str) -> bool:
    is_unix = address.startswith("unix:")
    with socket.socket(socket.AF_UNIX if is_unix else socket.AF_INET) as probe:
        host, _, rest = address.partition(":")
        return probe.connect_ex(rest if is_unix else (host, int(rest))) == 0
