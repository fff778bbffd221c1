"""Steady, slow, vanishing and ever-new clients, with costs, metered streams and takes, while the upstream is killed and restarted.

weirgate is upgraded throughout the first half. One process then serves the second, so that a leak has time to show.
"""

import bisect
import contextlib
import http.client
import itertools
import json
import random
import socket
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gate import Gate, Run
from harness.processes import expect, free_ports
from harness.resp import Client
from upgrade import upgrading

# For each policy, the count for a window in milliseconds. A client's name starts with its policy's.
LIMITS = {
    "plain": {1000: 10, 30_000: 200},
    "weighted": {1000: 40, 10_000: 300},
    "tokens": {10_000: 3000},
    "takes": {1000: 100, 10_000: 500},
}
POLICIES = {
    "plain": "concurrent = 8",
    "weighted": "cost = [{ match.header.Cost = '3', cost = 3 }, { match.header.Cost = '7', cost = 7 }]",
    "tokens": "actual_cost = 'tokens'",
    "takes": "hash_key = false",
}
SETTINGS = "timeouts = { header = '2s', body = '2s' }\n" + "".join(
    f"[policy.{name}]\nmatch.header.Key = '{name}-*'\nkey = 'header:Key'\n{POLICIES[name]}\n"
    f"limit = {[f'{count}/{window}ms' for window, count in limits.items()]}\n"
    for name, limits in LIMITS.items()
)
# A stream uses far less than it reserves, so its client comes near the limit only if the rest is given back.
RESERVED_TOKENS, USED_TOKENS = 300, range(20, 80)
PROMPT = json.dumps({"model": "small", "stream": True, "max_tokens": RESERVED_TOKENS, "messages": []})
SECONDS_PER_STEP, STEPS_PER_UPSTREAM = 5, 3


@dataclass(frozen=True)
class Admission:
    client: str
    id: str
    cost: int

    def millis(self) -> int:
        return int(self.id.replace("-", "")[:12], 16)


def one_of(policy: str, clients: int) -> str:
    return f"{policy}-{random.randrange(clients)}"


class Clients:
    def __init__(self, gate: Gate, end: float) -> None:
        self.gate = gate
        self.end = end
        self.statuses: list[int] = []
        self.takes: list[Admission] = []
        self.numbers = itertools.count()

    def repeat(self, action: Callable[[], None]) -> None:
        """A killed upstream cuts responses off, so an HTTP client's errors are expected."""
        while time.monotonic() < self.end:
            with contextlib.suppress(OSError, http.client.HTTPException):
                action()

    def keep_alive(self, headers: Callable[[], dict[str, str]], path: str = "/", body: str | None = None) -> None:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.gate.port, 30)) as connection:
            for _ in range(100):
                connection.request("POST" if body else "GET", path, body, headers())
                response = connection.getresponse()
                response.read()
                self.statuses.append(response.status)
                time.sleep(0.005)

    def steady(self) -> None:
        self.keep_alive(lambda: {"Key": one_of("plain", 10)})

    def new(self) -> None:
        self.keep_alive(lambda: {"Key": f"plain-new-{next(self.numbers)}"})

    def weighted(self) -> None:
        self.keep_alive(lambda: {"Key": one_of("weighted", 3), "Cost": random.choice("137")})

    def stream(self) -> None:
        def headers() -> dict[str, str]:
            return {"Key": one_of("tokens", 2), "Cost": str(random.choice(USED_TOKENS)), "Content-Type": "application/json"}

        self.keep_alive(headers, "/v1/chat/completions", PROMPT)

    def misbehave(self) -> None:
        """Leaves in the middle of a request, a download or a stream."""
        download = f"POST /20000000 HTTP/1.1\r\nHost: a\r\nKey: {one_of('plain', 10)}\r\nContent-Length: 4\r\n\r\nbody"
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nKey: tokens-leaving\r\nCost: {USED_TOKENS[-1]}\r\n"
        stream = f"{head}Content-Type: application/json\r\nContent-Length: {len(PROMPT)}\r\n\r\n{PROMPT}"
        with socket.create_connection(("127.0.0.1", self.gate.port)) as connection:
            connection.sendall(random.choice([download, download, stream])[: random.choice([20, -2, None])].encode())
            time.sleep(random.choice([0, 0, 0.05, 3]))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", random.randrange(2), 0))

    def take(self) -> None:
        """One connection lasts through every upgrade, and settles half of its takes for less."""
        admin = Client(self.gate.admin)
        with admin.file:
            while time.monotonic() < self.end:
                client, cost = one_of("takes", 3), random.randint(1, 9)
                admin.send(["RL.TAKE", "takes", client, cost])
                admin.file.flush()
                expect("the start of a take's reply", admin.file.readline(), b"*4\r\n")
                allowed, _, _, take_id = (admin.read() for _ in range(4))
                time.sleep(0.005)
                if allowed == ":1":
                    if random.randrange(2):
                        cost = random.randrange(cost)
                        expect("a settlement", admin.call("RL.SETTLE", "takes", client, take_id, cost), ":1")
                    self.takes.append(Admission(client, take_id, cost))


def peak(log: list[Admission], window: int) -> int:
    """The most that was spent in any window of that many milliseconds."""
    log = sorted(log, key=Admission.millis)
    times, totals = [entry.millis() for entry in log], [0, *itertools.accumulate(entry.cost for entry in log)]
    return max(totals[last + 1] - totals[bisect.bisect_right(times, at - window)] for last, at in enumerate(times))


def check(admissions: set[Admission]) -> None:
    for policy, limits in LIMITS.items():
        logs = defaultdict[str, list[Admission]](list)
        for entry in admissions:
            if entry.client.startswith(policy):
                logs[entry.client].append(entry)
        peaks = {window: max(peak(log, window) for log in logs.values()) for window in limits}
        report = ", ".join(f"{peaks[window]} of {count} in {window} ms" for window, count in limits.items())
        print(f"soak: {policy}: {sum(map(len, logs.values()))} admitted of {len(logs)} clients; the most was {report}")
        for window, count in limits.items():
            expect(f"{policy} is within {count} in {window} ms", peaks[window] <= count, True)
            expect(f"{policy} came near {count} in {window} ms", peaks[window] >= count * 0.75, True)


def soak(run: Run) -> None:
    [upstream], samples, upgrades = free_ports(1), list[tuple[int, int]](), 0
    with run.gate(SETTINGS, upstream) as gate, upgrading(gate) as upgrade:
        idle_descriptors, start = gate.descriptors(), time.monotonic()
        middle, end = start + run.minutes * 30, start + run.minutes * 60
        clients = Clients(gate, end)
        actions = [clients.steady, clients.new] * 3 + [clients.weighted, clients.stream] * 2 + [clients.misbehave] * 12
        with ThreadPoolExecutor(len(actions) + 2) as pool:
            results = [pool.submit(clients.repeat, action) for action in actions] + [pool.submit(clients.take) for _ in range(2)]
            while time.monotonic() < end:
                with run.upstream(upstream) as process:
                    for _ in range(STEPS_PER_UPSTREAM):
                        if time.monotonic() < middle:
                            upgrade()
                            upgrades += 1
                        time.sleep(SECONDS_PER_STEP)
                    samples.append((round(gate.mib()), gate.descriptors()))
                    process.kill()
        for result in results:
            result.result()
        time.sleep(5)
        expect("descriptors afterwards", gate.descriptors(), idle_descriptors)

    statuses = Counter(clients.statuses)
    expect("statuses other than 200, 429 and 502", set(statuses) - {200, 429, 502}, set())
    # A request that was sent again after the upstream closed its connection is there twice.
    lines = (line.split() for line in (run.folder / "seen.txt").read_text().splitlines())
    check({Admission(key, request_id, int(cost)) for key, request_id, cost in lines} | set(clients.takes))
    print(f"soak: {dict(statuses)}, no client over its limit; {upgrades} upgrades, {len(samples)} upstream restarts")
    print(f"soak: (MiB, descriptors) each minute: {samples[3::4] or samples}")
