"""An HTTP application to put behind a proxy, and a client to put in front."""

import contextlib
import http.client
import http.server
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from .processes import PATIENCE_SECONDS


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
