"""A weirgate process, and what it holds. Linux only."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from peers import ask, expect, free_ports, running, until

__all__ = ["Gate", "Run", "ask", "command", "expect", "free_ports", "running", "until"]


@dataclass(frozen=True)
class Run:
    binary: Path
    folder: Path
    minutes: float

    @contextlib.contextmanager
    def gate(self, settings: str, upstream: int = 1) -> Iterator["Gate"]:
        port, admin = free_ports(2)
        (self.folder / "weirgate.toml").write_text(settings)
        flags = f"-c weirgate.toml --listen {port} --admin {admin} --metrics 0 --upstream {upstream} --state-file state"
        with running([self.binary, *flags.split()], admin, self.folder) as process:
            gate = Gate(process, port, admin, self.folder / f"{self.binary.name}-{admin}.out")
            until("it is ready", lambda: " is ready" in gate.log.read_text())
            yield gate
        expect("a panic", "panicked" in gate.log.read_text(), False)

    def upstream(self, port: int) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        return running([sys.executable, Path(__file__).with_name("upstream.py"), str(port)], port, self.folder)


@dataclass(frozen=True)
class Gate:
    process: subprocess.Popen[bytes]
    port: int
    admin: int
    log: Path

    def mib(self, field: str = "VmRSS") -> float:
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    def descriptors(self) -> int:
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))

    def cpu_seconds(self) -> float:
        return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{self.process.pid}/task").glob("*/schedstat")) / 1e9


def command(port: int, *lines: str) -> str:
    """Sends inline commands whose replies are one line each, and returns the last reply."""
    with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile() as replies:
        for start in range(0, len(lines), 2000):
            batch = lines[start : start + 2000]
            connection.sendall("".join(f"{line}\r\n" for line in batch).encode())
            last = [replies.readline() for _ in batch][-1]
        return last.strip()
