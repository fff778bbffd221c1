"""What a scenario works with: weirgate in front of an application, the offender's connections, and the results."""

import contextlib
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from clients import connect, request
from harness.processes import Process, free_ports, mib, output_file, running, until
from probe import Sample, probing

OFFENDER = "127.0.0.2"
LARGEST_RATIO = 3


@dataclass(frozen=True)
class Gate:
    process: Process
    port: int
    admin: int
    metrics: int
    upstream: int
    log: Path

    def mib(self) -> float:
        return mib(self.process.pid)


@dataclass
class Run:
    binary: Path
    folder: Path
    seconds: float
    cleanup: contextlib.ExitStack
    quiet: Sample = field(default_factory=Sample)
    disturbed: Sample = field(default_factory=Sample)
    checks: list[tuple[str, bool]] = field(default_factory=list)

    def start(self, settings: str, open_files: int | None = None) -> Gate:
        """There is one worker, so the bystander shares it with the offender."""
        port, admin, metrics, upstream = free_ports(4)
        application = [sys.executable, Path(__file__).with_name("upstream.py"), upstream]
        self.cleanup.enter_context(running(application, upstream, self.folder))
        (self.folder / "weirgate.toml").write_text(settings)
        flags = f"-c weirgate.toml --listen {port} --admin {admin} --metrics {metrics} --upstream {upstream}"
        limit = ["prlimit", f"--nofile={open_files}"] if open_files else []
        command = [*limit, self.binary, *flags.split(), "--threads", 1, "--state-file", "state"]
        process = self.cleanup.enter_context(running(command, admin, self.folder))
        # A graceful stop would wait for requests that never end.
        self.cleanup.callback(process.kill)
        log = output_file(self.folder, admin)
        until("it is ready", lambda: " is ready" in log.read_text())
        return Gate(process, port, admin, metrics, upstream, log)

    def connect(self, port: int, source: str = OFFENDER, timeout: float = 2) -> socket.socket:
        """It stays open until the scenario ends."""
        return self.cleanup.enter_context(connect(port, source, timeout))

    @contextlib.contextmanager
    def bystander(self, gate: Gate, message: bytes = request("GET /")) -> Iterator[None]:
        """Takes the quiet figure, then measures for the length of the block, and for `seconds` at least."""
        with probing(gate.port, message):
            time.sleep(0.2)
        with probing(gate.port, message) as self.quiet:
            time.sleep(self.seconds / 2)
        with probing(gate.port, message) as self.disturbed:
            end = time.monotonic() + self.seconds
            yield
            time.sleep(max(0, end - time.monotonic()))

    def paced(self, per_second: float, count: int | None = None) -> Iterator[int]:
        """Counts at that rate: `count` times, or else for `seconds`."""
        start = time.monotonic()
        for number in range(count or int(per_second * self.seconds)):
            if count is None and time.monotonic() > start + self.seconds:
                return
            time.sleep(max(0, start + number / per_second - time.monotonic()))
            yield number

    def check(self, finding: str, is_right: bool) -> None:
        self.checks.append((finding, is_right))

    def ratio(self) -> float:
        return self.disturbed.p99_ms() / self.quiet.p99_ms()

    def passes(self) -> bool:
        is_served = self.quiet.failed + self.disturbed.failed == 0
        return is_served and self.ratio() <= LARGEST_RATIO and all(is_right for _, is_right in self.checks)

    def row(self) -> str:
        cells = [
            f"{self.quiet.failed + self.disturbed.failed} of {len(self.quiet.seconds) + len(self.disturbed.seconds)}",
            f"{self.quiet.p99_ms():.2f} ms",
            f"{self.disturbed.p99_ms():.2f} ms",
            f"{self.ratio():.1f}",
            "; ".join(finding if is_right else f"**{finding}**" for finding, is_right in self.checks),
            "pass" if self.passes() else "FAIL",
        ]
        return " | ".join(cells)
