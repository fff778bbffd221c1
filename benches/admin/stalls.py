"""The longest wait of a proxied request during heavy admin work."""

import http.client
import multiprocessing
import socket
import time
from collections.abc import Sequence

from harness.processes import free_ports
from harness.resp import Client, id_at
from servers import MILLION, weirgate


def answer_requests(listener: socket.socket) -> None:
    while True:
        connection, _ = listener.accept()
        with connection:
            while connection.recv(65536):
                connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


def repeat(port: int, commands: Sequence[Sequence[object]], seconds: float) -> None:
    client, end = Client(port), time.monotonic() + seconds
    while time.monotonic() < end:
        for command in commands:
            reply = client.call(*command)
            assert not reply.startswith("-") or "budget" in reply, reply


def fill_logs(client: Client) -> None:
    """The live log and one more, of a million entries each, and a million logs of one entry."""
    start = int(time.time() * 1000) - 600_000

    def entry(number: int) -> tuple[int, str]:
        millis = start + number // 10
        return millis, id_at(millis, number)

    for at in range(0, MILLION, 1000):
        entries = [entry(number) for number in range(at, at + 1000)]
        client.run(["ZADD", key, *(word for pair in entries for word in pair)] for key in ("rate:api:all", "rate:api:big"))
        client.run(["ZADD", f"rate:api:{at + index}", *pair] for index, pair in enumerate(entries))


def stalls(seconds: float) -> None:
    log, forever = "rate:api:all", "while true do pcall(redis.call, 'zcard', KEYS[1]) end"
    loops: dict[str, list[list[object]]] = {
        "nothing": [["BZPOPMIN", "none", 1]],
        "ZUNIONSTORE of other keys": [["ZUNIONSTORE", "out", 2, "a", "b"]],
        "ZUNIONSTORE of logs": [["ZUNIONSTORE", "rate:api:out", 2, log, "rate:api:big"]],
        "ZUNIONSTORE into the live log": [["ZUNIONSTORE", log, 2, log, "rate:api:big", "AGGREGATE", "MAX"]],
        "KEYS": [["KEYS", "*"]],
        "endless script on another key": [["EVAL", forever, 1, "a"]],
        "endless script on the live log": [["EVAL", forever, 1, log]],
        "ZADD that makes the live log a tree": [["ZADD", log, "+inf", "odd"], ["BZPOPMIN", "none", 1]],
        "ZUNIONSTORE of that tree": [["ZUNIONSTORE", "rate:api:out", 2, log, "a"]],
    }
    origin, [port] = socket.create_server(("127.0.0.1", 0)), free_ports(1)
    multiprocessing.Process(target=answer_requests, args=(origin,), daemon=True).start()
    with weirgate([0, 1], port, origin.getsockname()[1]) as server:
        server.fill("a", range(MILLION), MILLION)
        server.fill("b", range(MILLION // 2, MILLION + MILLION // 2), MILLION)
        fill_logs(server.client)
        proxy = http.client.HTTPConnection("127.0.0.1", port)
        for name, commands in loops.items():
            admin = multiprocessing.Process(target=repeat, args=(server.port, commands, seconds))
            admin.start()
            waits: list[float] = []
            while admin.is_alive():
                started = time.perf_counter()
                proxy.request("GET", "/")
                response = proxy.getresponse()
                assert (response.status, response.read()) == (200, b"")
                waits.append(time.perf_counter() - started)
                time.sleep(0.0005)
            assert admin.exitcode == 0
            print(f"{max(waits) * 1000:6.1f} ms longest of {len(waits):>6} requests: {name}", flush=True)
