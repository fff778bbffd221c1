"""Upgrades: under load, with many logs, and with the new process killed at each step."""

import collections
import contextlib
import http.client
import itertools
import os
import re
import signal
import socket
import ssl
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from gate import Gate, Run
from harness.processes import expect, free_ports, until
from harness.resp import Client, id_at
from harness.tools import from_apt

LIMIT = 20
KEYED = f"policy.api = {{ limit = '{LIMIT}/d', key = 'header:Key' }}\n"
DOWNLOAD_BYTES = 32 << 20
RANDOM_CLIENTS = """request = function()
  local n = math.random(0, %d - 1)
  return wrk.format(nil, nil, {["X-Forwarded-For"] = "10." .. bit.rshift(n, 16) .. "." .. bit.rshift(n, 8) %% 256 .. "." .. n %% 256})
end"""


def serving(gate: Gate) -> int:
    return int(gate.command("INFO server").split("process_id:")[1].split()[0])


def is_running(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    return False


@contextlib.contextmanager
def upgrading(gate: Gate) -> Iterator[Callable[[], None]]:
    """Gives a function that upgrades once. At the end every process but the last must have exited by itself."""
    processes = [gate.process.pid]

    def upgrade() -> None:
        os.kill(processes[-1], signal.SIGUSR2)
        until("a new process serves", lambda: serving(gate) != processes[-1])
        processes.append(serving(gate))

    try:
        yield upgrade
        until("the old processes have exited", lambda: not any(map(is_running, processes[:-1])))
        expect("the first process's exit status", gate.process.wait(), 0)
    finally:
        os.kill(processes[-1], signal.SIGTERM)
        until("the last process has exited", lambda: not is_running(processes[-1]))


class Load:
    """Clients that send a request again only if GOAWAY kept it from starting. Each key is sent twice its limit."""

    def __init__(self, port: int, certificate: Path | None) -> None:
        self.port = port
        self.certificate = certificate
        self.tls = certificate and ssl.create_default_context(cafile=certificate)
        self.numbers = itertools.count()
        self.answers: list[tuple[str, str, int]] = []
        self.redirected = 0
        self.is_over = threading.Event()

    def key(self) -> str:
        number = next(self.numbers)
        return f"{number // (10 * 2 * LIMIT)}-{number % 10}"

    def socket(self) -> socket.socket:
        plain = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        return self.tls.wrap_socket(plain, server_hostname="127.0.0.1") if self.tls else plain

    def connection(self) -> http.client.HTTPConnection:
        if self.tls:
            return http.client.HTTPSConnection("127.0.0.1", self.port, timeout=30, context=self.tls)
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)

    def http1(self, connection_header: str) -> None:
        connection = self.connection()
        while not self.is_over.wait(0.001):
            key = self.key()
            connection.request("POST", "/", b"body", {"Key": key, "Connection": connection_header})
            with connection.getresponse() as response:
                response.read()
            self.answers.append(("HTTP/1", key, response.status))
        connection.close()

    def http2(self) -> None:
        target = [f"https://127.0.0.1:{self.port}", str(self.certificate)] if self.tls else [f"http://127.0.0.1:{self.port}"]
        command = [from_apt("node", "nodejs"), str(Path(__file__).with_name("http2.cjs")), *target]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
            assert node.stdin and node.stdout
            unstarted: list[str] = []
            while unstarted or not self.is_over.wait(0.001):
                keys = unstarted or [self.key() for _ in range(5)]
                print(*keys, file=node.stdin, flush=True)
                statuses = list(zip(keys, map(int, node.stdout.readline().split()), strict=True))
                unstarted = [key for key, status in statuses if not status]
                self.answers += [("HTTP/2", key, status) for key, status in statuses if status]
                self.redirected += len(unstarted)

    def download(self, name: str) -> None:
        """Read slowly until the end of the check, so that it stays in the first process."""
        connection = self.connection()
        connection.request("GET", f"/{DOWNLOAD_BYTES}", headers={"Key": name})
        response = connection.getresponse()
        received = 0
        while not self.is_over.wait(0.1):
            received += len(response.read(16 << 10))
        expect("the download's length", received + len(response.read()), DOWNLOAD_BYTES)
        connection.close()
        self.answers.append(("download", name, response.status))

    def websockets(self, name: str, echoes: int) -> None:
        for number in itertools.takewhile(lambda _: not self.is_over.is_set(), itertools.count()):
            with self.socket() as tunnel, tunnel.makefile("rb") as replies:
                head = f"GET / HTTP/1.1\r\nHost: a\r\nKey: {name}{number}\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
                tunnel.sendall(f"{head}Sec-WebSocket-Key: a\r\n\r\n".encode())
                expect("the switch", list(iter(replies.readline, b"\r\n"))[0].split()[1], b"101")
                for _ in itertools.takewhile(lambda _: not self.is_over.wait(0.02), range(echoes)):
                    tunnel.sendall(b"\x82\x00")
                    expect("the echo", replies.read(2), b"\x82\x00")

    @contextlib.contextmanager
    def running(self, *clients: Callable[[], None]) -> Iterator[None]:
        with ThreadPoolExecutor(len(clients)) as pool:
            results = [pool.submit(client) for client in clients]
            try:
                yield
            finally:
                self.is_over.set()
        for result in results:
            result.result()

    def check(self, seen: Path) -> None:
        expect("statuses other than 200 and 429", {status for *_, status in self.answers} - {200, 429}, set())
        sent = collections.Counter(key for _, key, _ in self.answers)
        passed = collections.Counter(line.split()[0] for line in seen.read_text().splitlines())
        wrong = {key: passed[key] for key in sent | passed if passed[key] != min(LIMIT, sent[key])}
        expect("keys of which the upstream saw other than the limit", wrong, {})


def upgrades(run: Run) -> None:
    certificate = run.folder / "cert.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", "key.pem", "-out", certificate], cwd=run.folder, check=True, capture_output=True)
    for name, tls in [("plain", ""), ("TLS", "tls = { cert_file = 'cert.pem', key_file = 'key.pem' }")]:
        [upstream] = free_ports(1)
        for file in ("seen.txt", "state"):
            (run.folder / file).unlink(missing_ok=True)
        with run.upstream(upstream), run.gate(KEYED + tls, upstream) as gate, upgrading(gate) as upgrade:
            load = Load(gate.port, certificate if tls else None)
            with load.running(
                *[lambda: load.http1("keep-alive")] * 3,
                lambda: load.http1("close"),
                load.http2,
                lambda: load.download("download"),
                lambda: load.websockets("lasting", 10**6),
                lambda: load.websockets("brief", 20),
            ):
                until("the download has begun", lambda: "download" in (run.folder / "seen.txt").read_text())
                for _ in range(100):
                    upgrade()
        load.check(run.folder / "seen.txt")
        kinds = dict(collections.Counter(kind for kind, *_ in load.answers))
        full = sum(count >= LIMIT for count in collections.Counter(key for _, key, _ in load.answers).values())
        print(f"upgrades, {name}: 100, and no request failed of {kinds}; {full} clients got exactly the limit")
        print(f"upgrades, {name}: GOAWAY sent {load.redirected} requests that had not started to a new connection")


def log_name(number: int) -> str:
    return f"rate:api:10.{number >> 16}.{number >> 8 & 255}.{number & 255}"


def pauses(run: Run) -> None:
    """wrk asks for decisions on random clients, so that logs change as fast as they can during the copy."""
    settings = "mode = 'decide'\ntrusted_proxies = '127.0.0.1'\nmax_memory = '1GiB'\npolicy.api.limit = '100M/d'"
    for logs, entries, count in [(100_000, 100_000, 10), (1_000_000, 1_000_000, 3), (1, 1_000_000, 3)]:
        (run.folder / "state").unlink(missing_ok=True)
        (run.folder / "clients.lua").write_text(RANDOM_CLIENTS % logs)
        with run.gate(settings, upstream=None) as gate, upgrading(gate) as upgrade:
            now = int(time.time() * 1000)
            Client(gate.admin).run(["ZADD", log_name(n % logs), now, id_at(now, n)] for n in range(entries))
            flags = f"-t1 -c16 -d120s -s clients.lua http://127.0.0.1:{gate.port}/".split()
            with subprocess.Popen([from_apt("wrk", "wrk"), *flags], cwd=run.folder, stdout=subprocess.PIPE, text=True) as wrk:
                for _ in range(count):
                    time.sleep(0.2)
                    upgrade()
                time.sleep(0.2)
                wrk.send_signal(signal.SIGINT)
                report = wrk.communicate()[0]
            expect("the logs", gate.command("DBSIZE"), f":{logs}")
        expect("errors", re.findall("Socket errors.*|Non-2xx.*", report), [])
        pause = max(map(float, re.findall(r"pause_ms=([\d.]+)", gate.log.read_text())))
        slowest = report.split("Latency")[1].split()[2]
        rate = float(report.split("Requests/sec:")[1].split()[0])
        size = f"{entries:,} entries in {logs:,} logs"
        print(f"pauses: {size}, {count} upgrades at {rate:,.0f} requests/s: longest pause {pause:.1f} ms, slowest request {slowest}")


def failed_upgrades(run: Run) -> None:
    """strace kills the new process at its nth send or receive, for every n until it gets to serve."""
    program = run.folder / "weirgate"
    program.symlink_to(run.binary.resolve())
    [upstream] = free_ports(1)
    kills = collections.Counter[str]()
    with run.upstream(upstream), replace(run, binary=program).gate(KEYED, upstream) as gate:
        Client(gate.admin).run(["ZADD", f"set{n}", n, "member"] for n in range(20_000))
        for call in ("recvmsg", "recvfrom", "sendmsg"):
            for number in itertools.count(1):
                program.unlink()
                inject = f"-e trace={call} -e inject={call}:signal=KILL:when={number}"
                program.write_text(f'#!/bin/sh\nexec {from_apt("strace", "strace")} -D -o /dev/null {inject} {run.binary.resolve()} "$@"\n')
                program.chmod(0o700)
                had_served = kill_one(gate, f"{call}{number}")
                kills["after it served" if had_served else "before it served"] += 1
                if had_served:
                    break
        expect("operators' sets", gate.command("ZSCORE set19999 member"), "19999")
    print(f"failed_upgrades: nothing was lost in these kills of the new process: {dict(kills)}")


def kill_one(gate: Gate, key: str) -> bool:
    """Spends half a quota before the attempt and tries for a whole one after. Says whether the new process had served."""

    def passes(count: int) -> int:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gate.port)) as connection:
            statuses = []
            for _ in range(count):
                connection.request("GET", "/", headers={"Key": key})
                with connection.getresponse() as response:
                    response.read()
                statuses.append(response.status)
        return statuses.count(200)

    start = gate.log.stat().st_size

    def messages() -> str:
        return gate.log.read_bytes()[start:].decode()

    expect("requests before the kill", passes(LIMIT // 2), LIMIT // 2)
    gate.process.send_signal(signal.SIGUSR2)
    until("the attempt has an outcome", lambda: "cannot upgrade" in messages() or "handed over" in messages())
    if had_served := "handed over" in messages():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(messages().split("process_id=")[1].split()[0]), signal.SIGKILL)
    until("the old process serves on", lambda: "cannot upgrade" in messages())
    expect("requests after the kill", (passes(LIMIT), serving(gate)), (LIMIT // 2, gate.process.pid))
    return had_served
