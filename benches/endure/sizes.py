"""What the process holds: idle, with huge bodies, after a flood, and over many reloads."""

import http.client
import socket
import threading
import time
from collections import Counter

from gate import Run
from harness.processes import expect, free_ports, until
from harness.web import ask

SETTINGS = "policy.api.limit = '1000000/s'"
HUGE = 5 << 30


def sizes(run: Run) -> None:
    [upstream] = free_ports(1)
    with run.upstream(upstream), run.gate(SETTINGS, upstream) as gate:
        ask(gate.port, "/")
        time.sleep(3)
        idle, cpu = gate.mib(), gate.cpu_seconds()
        time.sleep(5)
        print(f"sizes: idle, {idle:.1f} MiB and {(gate.cpu_seconds() - cpu) * 20:.3f}% of a core")

        connection = http.client.HTTPConnection("127.0.0.1", gate.port)
        connection.request("POST", f"/{HUGE}", (bytes(1 << 20) for _ in range(HUGE >> 20)), {"Content-Length": str(HUGE)})
        response, uploaded = connection.getresponse(), gate.mib("VmHWM")
        expect("the download", sum(map(len, iter(lambda: response.read(1 << 20), b""))), HUGE)
        print(f"sizes: at its peak, 5 GiB up adds {uploaded - idle:.1f} MiB; with 5 GiB down too, {gate.mib('VmHWM') - idle:.1f} MiB")


def flood(run: Run) -> None:
    with run.gate("policy.api = { key = 'query:k', limit = '1000/10s', cost = 200 }") as gate:
        before = gate.mib()
        with socket.create_connection(("127.0.0.1", gate.port)) as client, client.makefile("rb") as replies:
            for key in range(40_000):
                client.sendall(f"HEAD /?k={key} HTTP/1.1\r\nHost: a\r\n\r\n".encode())
                while replies.readline().strip():
                    pass
        peak = gate.mib()
        until("the logs have expired", lambda: gate.command("DBSIZE") == ":0")
        time.sleep(5)
        print(f"flood: {before:.0f} MiB before, {peak:.0f} MiB at its height, {gate.mib():.0f} MiB once the logs have expired")


def reloads(run: Run) -> None:
    [upstream], statuses, done = free_ports(1), Counter[tuple[str, int]](), threading.Event()

    def settings(hours: int) -> str:
        return f"{SETTINGS}\npolicy.once = {{ match.path = '/1', limit = '1/{hours}h' }}"

    def load() -> None:
        connection = http.client.HTTPConnection("127.0.0.1", gate.port)
        while not done.is_set():
            for path in ("/", "/1"):
                connection.request("GET", path)
                response = connection.getresponse()
                response.read()
                statuses[path, response.status] += 1

    with run.upstream(upstream), run.gate(settings(1), upstream) as gate:
        ask(gate.port, "/1")
        threads, memory = [threading.Thread(target=load) for _ in range(4)], []
        for thread in threads:
            thread.start()
        for number in range(1000):
            (run.folder / "new").write_text(settings(number + 2))
            (run.folder / "new").rename(run.folder / "weirgate.toml")
            expect("a reload", gate.command("RL.RELOAD")[:3], "+OK")
            memory.append(round(gate.mib(), 1))
        expect("every client still connected", all(thread.is_alive() for thread in threads), True)
        done.set()
        for thread in threads:
            thread.join()
    expect("the statuses", set(statuses), {("/", 200), ("/1", 429)})
    print(f"reloads: 1,000 under {statuses.total()} requests, none failed or refilled; MiB at each 200th: {memory[199::200]}")
