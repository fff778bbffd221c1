"""Running servers on loopback, waiting on them, and reading what they use."""

import contextlib
import itertools
import os
import random
import resource
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .tools import WEIRGATE, from_redis

PATIENCE_SECONDS = 60
Process = subprocess.Popen[bytes]

# Each is handed out once, and all lie below the range that outgoing connections take their ports from.
PORTS = iter(random.sample(range(21000, 32000), 11000))


def free_ports(count: int) -> list[int]:
    def is_free(port: int) -> bool:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return True
        return False

    return list(itertools.islice(filter(is_free, PORTS), count))


def until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if holds():
                return
        time.sleep(0.05)
    raise TimeoutError(f"gave up waiting for {what}")


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r}, found {found!r}")


def answers(address: int | str) -> bool:
    """`address` is a port, or ends in one, or is unix:/path."""
    kind, _, rest = str(address).rpartition(":")
    with socket.socket(socket.AF_UNIX if kind == "unix" else socket.AF_INET) as probe:
        return probe.connect_ex(rest if kind == "unix" else ("127.0.0.1", int(rest))) == 0


def pinned(command: Sequence[object], cores: Sequence[int]) -> list[str]:
    return [*(["taskset", "-c", ",".join(map(str, cores))] if cores else []), *map(str, command)]


def output_file(folder: Path, address: int | str) -> Path:
    return folder / f"{Path(str(address)).name}.out"


@contextlib.contextmanager
def running(command: Sequence[object], address: int | str, folder: Path, cores: Sequence[int] = ()) -> Iterator[Process]:
    """Runs a server with `folder` as its home, and shows its output if the check fails."""
    log, environment = output_file(folder, address), {"PATH": os.environ["PATH"], "HOME": str(folder)}
    with log.open("wb") as output:
        process = subprocess.Popen(pinned(command, cores), cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        until(f"{command[0]} on {address}", lambda: process.poll() is not None or answers(address))
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} exited with {process.returncode}")
        yield process
    except BaseException:
        print(log.read_text(errors="replace")[-4000:])
        raise
    finally:
        process.terminate()
        process.wait()


def weirgate(settings: str, port: int, folder: Path, metrics: str = "none") -> contextlib.AbstractContextManager[Process]:
    file = folder / f"weirgate-{port}.toml"
    file.write_text(settings)
    flags = ["--listen", f"127.0.0.1:{port}", "--admin", "none", "--metrics", metrics, "--state-file", "none"]
    return running([WEIRGATE, "--config", file, *flags], port, folder)


def redis(port: int, folder: Path, cores: Sequence[int] = (), save: str = "") -> contextlib.AbstractContextManager[Process]:
    return running([from_redis("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", save], port, folder, cores)


def allow_many_files() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


def cpu_seconds(pid: int) -> float:
    """User and kernel time of every thread, from the scheduler's own clock. Linux only."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def mib(pid: int, field: str = "VmRSS") -> float:
    """A figure of /proc, such as VmHWM for the peak, or Pss to count shared pages once. Linux only."""
    lines = Path(f"/proc/{pid}/{'status' if field.startswith('Vm') else 'smaps_rollup'}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 1024
