"""A proxy or an upstream on chosen cores. Linux only."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from harness.processes import cpu_seconds, free_ports, mib, running

# The proxy under test, with its Redis, has one core; the load and the upstream share the other.
SUBJECT_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]


def free_port() -> int:
    return free_ports(1)[0]


@dataclass
class Server:
    """One or more processes that together answer on `address`: host:port, or unix:/path. They end with `cleanup`."""

    folder: Path
    address: str
    cores: tuple[int, ...]
    cleanup: ExitStack
    roots: list[int] = field(default_factory=list)

    def run(self, *command: object, listens: int | None = None) -> None:
        self.roots.append(self.cleanup.enter_context(running(command, listens or self.address, self.folder, self.cores)).pid)

    def write(self, name: str, text: str) -> Path:
        (self.folder / name).write_text(text)
        return self.folder / name

    def pids(self, name: str = "") -> list[int]:
        children = [int(pid) for root in self.roots for pid in Path(f"/proc/{root}/task/{root}/children").read_text().split()]
        return [pid for pid in self.roots + children if Path(f"/proc/{pid}/comm").read_text().startswith(name)]

    def cpu_seconds(self, name: str = "") -> float:
        return sum(map(cpu_seconds, self.pids(name)))

    def resident_mib(self) -> float:
        return sum(mib(pid, "Pss") for pid in self.pids())
