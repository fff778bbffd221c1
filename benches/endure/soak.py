"""Steady, slow, vanishing and ever-new clients, while the upstream is killed and restarted."""

import contextlib
import http.client
import itertools
import random
import socket
import struct
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from gate import Run
from harness.processes import expect, free_ports

LIMITS = {1000: 10, 30_000: 200}
SETTINGS = "timeouts = { header = '2s', body = '2s' }\npolicy.api = { key = 'header:Key', limit = ['10/s', '200/30s'], concurrent = 8 }"


def soak(run: Run) -> None:
    [upstream], statuses, fresh = free_ports(1), Counter[int](), itertools.count()
    end = time.monotonic() + run.minutes * 60

    def keep_alive(key: Callable[[], str]) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gate.port, 30)) as connection:
            for _ in range(100):
                connection.request("GET", "/", headers={"Key": key()})
                response = connection.getresponse()
                response.read()
                statuses[response.status] += 1
                time.sleep(0.005)

    def misbehave() -> None:
        head = f"POST /20000000 HTTP/1.1\r\nHost: a\r\nKey: steady-{random.randrange(10)}\r\nContent-Length: 4\r\n\r\nbody"
        with socket.create_connection(("127.0.0.1", gate.port)) as connection:
            connection.sendall(head[: random.choice([20, -2, None])].encode())
            time.sleep(random.choice([0, 0, 0.05, 3]))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", random.randrange(2), 0))

    def repeat(action: Callable[[], None]) -> None:
        while time.monotonic() < end:
            with contextlib.suppress(OSError, http.client.HTTPException):
                action()

    actions = [lambda: keep_alive(lambda: f"steady-{random.randrange(10)}"), lambda: keep_alive(lambda: f"new-{next(fresh)}")] * 3
    with run.gate(SETTINGS, upstream) as gate:
        threads = [threading.Thread(target=repeat, args=[action]) for action in actions + [misbehave] * 12]
        idle_descriptors, samples = gate.descriptors(), []
        for thread in threads:
            thread.start()
        while time.monotonic() < end:
            with run.upstream(upstream) as process:
                time.sleep(15)
                samples.append((round(gate.mib()), gate.descriptors()))
                process.kill()
        for thread in threads:
            thread.join()
        time.sleep(5)
        expect("descriptors afterwards", gate.descriptors(), idle_descriptors)

    times = defaultdict[str, list[int]](list)
    for key, request_id in set(tuple(line.split()) for line in (run.folder / "seen.txt").read_text().splitlines()):
        times[key].append(int(request_id.replace("-", "")[:12], 16))
    for (key, log), (window, count) in itertools.product(times.items(), LIMITS.items()):
        log.sort()
        expect(f"{key} within {count} in {window} ms", all(later - first >= window for first, later in zip(log, log[count:])), True)
    print(f"soak: {dict(statuses)} from {len(times)} clients, none over its limit; {len(samples)} upstream restarts")
    print(f"soak: (MiB, descriptors) each minute: {samples[3::4]}")
