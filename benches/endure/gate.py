"""A weirgate process, and what it holds. Linux only."""

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.processes import Process, cpu_seconds, expect, free_ports, mib, output_file, running, until
from harness.resp import Client


@dataclass(frozen=True)
class Run:
    binary: Path
    folder: Path
    minutes: float

    @contextlib.contextmanager
    def gate(self, settings: str, upstream: int | None = 1) -> Iterator["Gate"]:
        port, admin = free_ports(2)
        (self.folder / "weirgate.toml").write_text(settings)
        flags = f"-c weirgate.toml --listen {port} --admin {admin} --metrics 0 --state-file state"
        flags += f" --upstream {upstream}" if upstream else ""
        with running([self.binary, *flags.split()], admin, self.folder) as process:
            gate = Gate(process, port, admin, output_file(self.folder, admin))
            until("it is ready", lambda: " is ready" in gate.log.read_text())
            yield gate
        expect("a panic", "panicked" in gate.log.read_text(), False)

    def upstream(self, port: int) -> contextlib.AbstractContextManager[Process]:
        return running([sys.executable, Path(__file__).with_name("upstream.py"), str(port)], port, self.folder)


@dataclass(frozen=True)
class Gate:
    process: Process
    port: int
    admin: int
    log: Path

    def command(self, line: str) -> str:
        return Client(self.admin).call(*line.split())

    def pid(self) -> int:
        """Of the process that serves, which an upgrade changes."""
        upgrades = re.findall(r"handed over.* process_id=(\d+)", self.log.read_text())
        return int(upgrades[-1]) if upgrades else self.process.pid

    def mib(self, field: str = "VmRSS") -> float:
        return mib(self.pid(), field)

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.pid()}/fd").iterdir()))

    def cpu_seconds(self) -> float:
        return cpu_seconds(self.process.pid)
