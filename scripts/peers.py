"""Installing, starting and asking the real programs that the checks in interop.d run against."""

from __future__ import annotations

import contextlib
import http.client
import http.server
import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / "target" / "tools"
WEIRGATE = os.path.abspath(os.environ.get("WEIRGATE", ROOT / "target" / "debug" / "weirgate"))
PATIENCE_SECONDS = 60


def install(*words: str) -> str:
    return subprocess.check_output([ROOT / "scripts" / "install", *words], text=True).strip()


def from_apt(program: str, package: str) -> str:
    path = os.environ["PATH"] + ":/usr/sbin"
    if not shutil.which(program, path=path):
        install("apt", package)
    return shutil.which(program, path=path) or program


def from_conda(program: str, package: str) -> str:
    return f"{install('conda', package)}/{program}"


def from_pip(name: str, *packages: str) -> Path:
    """Makes the packages importable, from a folder of their own."""
    folder = TOOLS / f"{name}-{sys.implementation.cache_tag}"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, *packages], check=True)
    sys.path.insert(0, str(folder))
    return folder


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


@contextlib.contextmanager
def running(command: Sequence[str | Path], port: int, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a server with `folder` as its home, and shows its output if the check fails."""
    log = folder / f"{Path(command[0]).name}-{port}.out"
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        until(f"port {port}", lambda: process.poll() is not None or socket.create_connection(("127.0.0.1", port)).close() is None)
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} exited with {process.returncode}")
        yield process
    except BaseException:
        print(log.read_text(errors="replace")[-4000:])
        raise
    finally:
        process.terminate()
        process.wait()


def weirgate(settings: str, port: int, folder: Path, metrics: str = "none") -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
    file = folder / f"weirgate-{port}.toml"
    file.write_text(settings)
    flags = ["--listen", f"127.0.0.1:{port}", "--admin", "none", "--metrics", metrics, "--state-file", "none"]
    return running([WEIRGATE, "--config", file, *flags], port, folder)


@contextlib.contextmanager
def application(files: Mapping[str, bytes] | None = None) -> Iterator[int]:
    """Answers 200 with the request's body, or with one of `files`, and yields its port."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = (files or {}).get(self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Application", "reached")
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, format: str, *args: object) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes


def ask(
    port: int, path: str, headers: Mapping[str, str] | None = None, body: bytes | None = None, source: str = "127.0.0.1"
) -> Answer:
    """A GET, or a POST if there is a body."""
    connection = http.client.HTTPConnection("127.0.0.1", port, PATIENCE_SECONDS, (source, 0))
    with contextlib.closing(connection):
        connection.request("GET" if body is None else "POST", path, body, dict(headers or {}))
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r}, found {found!r}")
