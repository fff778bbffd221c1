"""A Redis client that pipelines, and the usual sliding-window script, which is the exact peer."""

import itertools
import socket
from collections.abc import Iterable, Sequence

SLIDING_WINDOW = """
    redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', ARGV[1] - ARGV[2])
    if redis.call('ZCARD', KEYS[1]) >= tonumber(ARGV[3]) then return 0 end
    redis.call('ZADD', KEYS[1], ARGV[1], ARGV[4])
    redis.call('PEXPIRE', KEYS[1], ARGV[2])
    return 1"""
PIPELINE = 2000


class Client:
    """A reply is its first line, such as ":1", or the text of a bulk string."""

    def __init__(self, port: int) -> None:
        self.file = socket.create_connection(("127.0.0.1", port)).makefile("rwb")

    def send(self, words: Sequence[object]) -> None:
        parts = [str(word) for word in words]
        self.file.write((f"*{len(parts)}\r\n" + "".join(f"${len(part)}\r\n{part}\r\n" for part in parts)).encode())

    def read(self) -> str:
        line = self.file.readline().decode().strip()
        if line.startswith("*"):
            for _ in range(int(line[1:])):
                self.read()
        elif line.startswith("$") and line != "$-1":
            return self.file.read(int(line[1:]) + 2).decode().strip()
        return line

    def call(self, *words: object) -> str:
        self.send(words)
        self.file.flush()
        return self.read()

    def run(self, commands: Iterable[Sequence[object]]) -> list[str]:
        """Fails on an error reply."""
        replies: list[str] = []
        rest = iter(commands)
        while count := sum(1 for _ in map(self.send, itertools.islice(rest, PIPELINE))):
            self.file.flush()
            replies += [self.read() for _ in range(count)]
        errors = [reply for reply in replies if reply.startswith("-")]
        assert not errors, errors[0]
        return replies


def id_at(millis: int, number: int) -> str:
    """A request id, which keeps a log in its own encoding if `millis` is its score."""
    return f"{millis >> 16:08x}-{millis & 0xFFFF:04x}-7000-8000-{number:012x}"
