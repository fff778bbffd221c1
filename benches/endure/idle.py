"""What an idle connection costs in the proxy's own memory, beside nginx and HAProxy."""

import contextlib
import socket
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from gate import Run
from harness.processes import Process, expect, free_ports, mib, running
from harness.tools import from_apt

CONNECTIONS = 9000
# Long enough for each allocator to give back what has been freed.
SETTLE_SECONDS = 4
UPLOAD = 1_000_000
HEAD = "HTTP/1.1\r\nHost: a\r\n"
# What each client sends, and how each answer begins.
KINDS: dict[str, list[tuple[bytes, bytes]]] = {
    "keep-alive": [(f"GET / {HEAD}\r\n".encode(), b"HTTP/1.1 200")],
    "after three requests": [(f"GET / {HEAD}\r\n".encode(), b"HTTP/1.1 200")] * 3,
    "after a 1 MB upload": [(f"POST / {HEAD}Content-Length: {UPLOAD}\r\n\r\n".encode() + bytes(UPLOAD), b"HTTP/1.1 200")],
    "WebSocket": [
        (f"GET / {HEAD}Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode(), b"HTTP/1.1 101"),
        (b"\x81\x82\0\0\0\0hi", b"\x81"),
    ],
}
Started = Iterator[tuple[Process, int]]


@contextlib.contextmanager
def weirgate(run: Run, upstream: int) -> Started:
    with run.gate("policy.api.limit = '1000000/s'", upstream) as gate:
        yield gate.process, gate.port


@contextlib.contextmanager
def nginx(run: Run, upstream: int) -> Started:
    [port] = free_ports(1)
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (run.folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr warn; events {{ worker_connections 19900; }}
        http {{ access_log off; keepalive_timeout 600; {temporary}
            map $http_upgrade $connection_upgrade {{ default upgrade; '' ''; }}
            upstream origin {{ server 127.0.0.1:{upstream}; keepalive 8; }}
            server {{ listen 127.0.0.1:{port}; location / {{
                proxy_pass http://origin; proxy_http_version 1.1; proxy_request_buffering off; proxy_read_timeout 600;
                proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $connection_upgrade; }} }} }}""")
    with running([from_apt("nginx", "nginx"), "-e", "stderr", "-p", run.folder, "-c", "nginx.conf"], port, run.folder) as process:
        yield process, port


@contextlib.contextmanager
def haproxy(run: Run, upstream: int) -> Started:
    [port] = free_ports(1)
    lines = ["global", "nbthread 1", "maxconn 9500", "listen api", "mode http", "http-reuse always", f"bind 127.0.0.1:{port}"]
    lines += [f"timeout {kind} 600s" for kind in ("connect", "client", "server")] + [f"server origin 127.0.0.1:{upstream}"]
    (run.folder / "haproxy.cfg").write_text("\n".join(lines) + "\n")
    with running([from_apt("haproxy", "haproxy"), "-db", "-f", "haproxy.cfg"], port, run.folder) as process:
        yield process, port


def connect(port: int, exchanges: list[tuple[bytes, bytes]]) -> socket.socket:
    client = socket.create_connection(("127.0.0.1", port), timeout=30)
    # A reset leaves no port in TIME_WAIT for the next run to miss.
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    for request, start in exchanges:
        client.sendall(request)
        answer = client.recv(4096)
        expect("an answer", answer[: len(start)], start)
        while answer.startswith(b"HTTP/1.1 200") and not answer.endswith(b"\0\0"):
            answer += client.recv(4096)
    return client


def kib_each(process: Process, port: int, exchanges: list[tuple[bytes, bytes]]) -> float:
    with contextlib.ExitStack() as held:
        held.enter_context(connect(port, exchanges))
        time.sleep(1)
        before = mib(process.pid, "Anonymous")
        for _ in range(CONNECTIONS):
            held.enter_context(connect(port, exchanges))
        time.sleep(SETTLE_SECONDS)
        expect("all are open", len(list(Path(f"/proc/{process.pid}/fd").iterdir())) > CONNECTIONS, True)
        return (mib(process.pid, "Anonymous") - before) * 1024 / CONNECTIONS


def idle(run: Run) -> None:
    proxies: list[Callable[[Run, int], contextlib.AbstractContextManager[tuple[Process, int]]]] = [weirgate, nginx, haproxy]
    for kind, exchanges in KINDS.items():
        figures = []
        for proxy in proxies:
            [upstream] = free_ports(1)
            with run.upstream(upstream), proxy(run, upstream) as (process, port):
                figures.append(f"{proxy.__name__} {kib_each(process, port, exchanges):.2f}")
        print(f"idle: KiB for each of {CONNECTIONS:,} connections, {kind}: {', '.join(figures)}", flush=True)
