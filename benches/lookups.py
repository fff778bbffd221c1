"""A million invented keys from one address: the questions that reach the application, and weirgate's memory. Linux only."""

import http.server
import socket
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
from harness.processes import free_ports, mib, running
from harness.tools import release_build

KEYS = 1_000_000
PIPELINE = 200
SETTINGS = """upstream = "127.0.0.1:{app}"
accounts = {{ lookup_url = "http://127.0.0.1:{app}/whose-key", lookup_secret = "secret" }}
policy.api = {{ key = "account", on_missing_key = "reject", limit = ["50/s", "1000/month"] }}
"""
questions: list[float] = []


class KnowsNobody(http.server.BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        questions.append(time.monotonic())
        self.send_error(404)

    def log_message(self, format: str, *args: object) -> None:
        pass


def send(connection: socket.socket, numbers: range) -> Counter[str]:
    connection.sendall(b"".join(b"GET / HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer invented-%d\r\n\r\n" % n for n in numbers))
    answers = b""
    while answers.count(b"}\n") < len(numbers):
        received = connection.recv(1 << 20)
        assert received, "weirgate closed the connection"
        answers += received
    return Counter(answer[:3].decode() for answer in answers.split(b"HTTP/1.1 ")[1:])


def main() -> None:
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as name, http.server.ThreadingHTTPServer(("127.0.0.1", 0), KnowsNobody) as app:
        threading.Thread(target=app.serve_forever, daemon=True).start()
        file = Path(name) / "weirgate.toml"
        file.write_text(SETTINGS.format(app=app.server_port))
        command = [release_build(), "--config", file, "--listen", f"127.0.0.1:{port}", "--admin", "none", "--metrics", "none"]
        with running(command, port, Path(name)) as gate, socket.create_connection(("127.0.0.1", port)) as connection:
            statuses: Counter[str] = Counter()
            started = time.monotonic()
            print("| invented keys | seconds | questions | resident MiB |\n|--:|--:|--:|--:|")
            for first in range(0, KEYS, PIPELINE):
                statuses += send(connection, range(first, first + PIPELINE))
                if first + PIPELINE in (KEYS // 100, KEYS // 10, KEYS):
                    print(f"| {first + PIPELINE:,} | {time.monotonic() - started:.1f} | {len(questions)} | {mib(gate.pid):.1f} |")
            print(f"statuses: {dict(statuses)}")


main()
