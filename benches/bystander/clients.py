"""HTTP by hand, so that a client can stop halfway."""

import contextlib
import socket
import struct
from collections.abc import Iterator

FORM = "Content-Type: application/x-www-form-urlencoded"
DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY = 0, 1, 3, 4, 6, 7
INITIAL_WINDOW_SIZE = 4


def connect(port: int, source: str, timeout: float = 2) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout, (source, 0))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def request(line: str, *headers: str, body: bytes = b"", length: int | None = None) -> bytes:
    """`line` is a method and a target. A `length` above the body's leaves the request unfinished."""
    fields = ["Host: api.test", *headers, *([f"Content-Length: {length or len(body)}"] if body or length else [])]
    return "\r\n".join([f"{line} HTTP/1.1", *fields, "", ""]).encode() + body


def offer(connection: socket.socket, message: bytes) -> None:
    """Sends as much as the other side takes."""
    with contextlib.suppress(OSError):
        connection.sendall(message)


def exchange(connection: socket.socket, message: bytes = b"") -> int:
    """Sends `message`, reads one response, and gives its status: 0 if there is none."""
    offer(connection, message)
    with contextlib.suppress(OSError, IndexError), connection.makefile("rb") as file:
        status, length = int(file.readline().split()[1]), 0
        while line := file.readline().strip().lower():
            if line.startswith(b"content-length:"):
                length = int(line.split(b":")[1])
        return status if len(file.read(length)) == length else 0
    return 0


class Http2:
    def __init__(self, connection: socket.socket, window: int = 65535) -> None:
        self.connection, self.next_stream, self.received = connection, 1, b""
        offer(connection, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, window))
        connection.settimeout(0.01)

    def send(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        offer(self.connection, len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload)

    def get(self, path: str) -> int:
        """Gives the stream's number."""
        stream, self.next_stream = self.next_stream, self.next_stream + 2
        # In HPACK: GET, http, then the path and the authority as literals.
        self.send(HEADERS, 5, stream, b"\x82\x86\x04" + bytes([len(path)]) + path.encode() + b"\x01\x01a")
        return stream

    def frames(self) -> Iterator[tuple[int, int]]:
        """The kind and the stream of each frame that has come."""
        with contextlib.suppress(OSError):
            self.received += self.connection.recv(1 << 16)
        while len(self.received) >= (end := 9 + int.from_bytes(self.received[:3], "big")):
            kind, flags, stream = struct.unpack(">BBI", self.received[3:9])
            self.received = self.received[end:]
            if kind == SETTINGS and not flags:
                self.send(SETTINGS, 1, 0, b"")
            yield kind, stream
