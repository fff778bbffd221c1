"""What the offender does. A scenario is a function with `@scenario` above it."""

import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable

from clients import FORM, GOAWAY, PING, RST_STREAM, Http2, exchange, offer, request
from harness.processes import cpu_seconds, until
from harness.resp import Client
from harness.tools import ROOT
from harness.web import ask
from probe import BYSTANDER
from run import OFFENDER, Gate, Run

SCENARIOS: dict[str, Callable[[Run], None]] = {}
MIB = 1 << 20
OPEN = "\npolicy.all.limit = '1000000/min'"
LOGIN = request("POST /login", FORM, body=b"username=bob&password=right")


def scenario(function: Callable[[Run], None]) -> Callable[[Run], None]:
    SCENARIOS[function.__name__] = function
    return function


def start_with_a_ban(run: Run) -> Gate:
    gate = run.start((ROOT / "examples" / "login.toml").read_text())
    guess = request("POST /login", FORM, body=b"username=alice&password=guess")
    statuses = [exchange(run.connect(gate.port), guess) for _ in range(6)]
    assert statuses[-1] == 429, statuses
    return gate


def first_line(connection: socket.socket, command: bytes = b"") -> bytes:
    """Of an admin command's reply; empty if none comes."""
    offer(connection, command)
    with contextlib.suppress(OSError):
        return connection.recv(100).split(b"\r\n")[0]
    return b""


def check_other_ports(run: Run, gate: Gate) -> None:
    health = exchange(run.connect(gate.metrics, BYSTANDER, 1), request("GET /healthz"))
    run.check(f"/healthz {health or 'silent'}", health == 200)
    answers = first_line(run.connect(gate.admin, BYSTANDER, 1), b"PING\r\n") == b"+PONG"
    run.check(f"admin {'answers' if answers else 'silent'}", answers)


def check_growth(run: Run, gate: Gate, before: float, most: float) -> None:
    growth = gate.mib() - before
    run.check(f"{growth:+.0f} MiB", growth <= most)


@scenario
def held_bodies(run: Run) -> None:
    """A banned address holds 65 unfinished bodies of 4 MiB."""
    gate = start_with_a_ban(run)
    unfinished = request("POST /login", FORM, body=b"a" * (4 * MIB - 1), length=4 * MIB)
    with run.bystander(gate, LOGIN):
        for number in run.paced(32, count=65):
            # The first 64 come to just under 256 MiB, and the last needs only a little to pass that.
            offer(run.connect(gate.port), unfinished if number < 64 else unfinished[:1000])
        time.sleep(1)


@scenario
def stalled_grpc(run: Run) -> None:
    """HTTP/1.1 POSTs that call themselves gRPC, and stall."""
    gate = run.start("timeouts.body = '1s'" + OPEN)
    with run.bystander(gate):
        stalled = []
        for _ in run.paced(100, count=100):
            stalled.append(run.connect(gate.port, timeout=0.01))
            offer(stalled[-1], request("POST /", "Content-Type: application/grpc", body=b"a", length=2))
        time.sleep(1.5)
    ended = sum(exchange(connection) != 0 for connection in stalled)
    run.check(f"{ended} of 100 timed out", ended == 100)


@scenario
def zero_window(run: Run) -> None:
    """An HTTP/2 stream that never opens its window, beside one that waits for the upstream: with PINGs, and without."""
    gate = run.start("timeouts.body = '1s'" + OPEN)
    with run.bystander(gate):
        clients = [Http2(run.connect(gate.port), window=0) for _ in range(2)]
        blocked = [client.get("/large") for client in clients]
        for client in clients:
            client.get("/stuck")
        frames: list[list[tuple[int, int]]] = [[], []]
        for _ in run.paced(10, count=25):
            clients[0].send(PING, 0, 0, bytes(8))
            for client, seen in zip(clients, frames):
                seen += client.frames()
    for name, stream, seen in zip(["with PINGs", "without"], blocked, frames):
        is_alone = [frame for frame in seen if frame[0] in (RST_STREAM, GOAWAY)] == [(RST_STREAM, stream)]
        run.check(f"{name}: {'' if is_alone else 'not '}reset alone", is_alone)


@scenario
def stuck_clients(run: Run) -> None:
    """700 clients wait for a stuck upstream, with 1,024 descriptors."""
    # Loopback has no share of clients' connections, so a PROXY header gives the offender an outside address.
    gate = run.start(f"proxy_protocol = true\ntrusted_proxies = '{OFFENDER}'" + OPEN, open_files=1024)
    with run.bystander(gate):
        for _ in run.paced(500, count=700):
            offer(run.connect(gate.port), b"PROXY TCP4 192.0.2.2 127.0.0.1 1000 80\r\n" + request("GET /stuck"))
        check_other_ports(run, gate)


@scenario
def stuck_streams(run: Run) -> None:
    """Five HTTP/2 connections of 250 streams wait for a stuck upstream, with 1,024 descriptors."""
    gate = run.start(OPEN, open_files=1024)
    with run.bystander(gate):
        clients = [Http2(run.connect(gate.port)) for _ in range(5)]
        for number in run.paced(1000, count=1250):
            clients[number % 5].get("/stuck")
        check_other_ports(run, gate)


@scenario
def escaped_paths(run: Run) -> None:
    """200 refused requests a second, each with 1.9 KB of escapes in its path, under 20 policies for paths."""
    routes = "".join(f"\npolicy.r{n} = {{ match.path = '/api/*/route{n}', limit = '9/h' }}" for n in range(19))
    gate = run.start("policy.api = { match.path = '/api/**', limit = '1/h' }" + routes)
    message = request("GET /api/a/" + "%5c/.%253b%2f//%C3%89/.%5c/.//%3b/.//;x//..//%255c//" * 36)
    connection = run.connect(gate.port)
    exchange(connection, request("GET /api/a"))
    with run.bystander(gate):
        statuses = {exchange(connection, message) for _ in run.paced(200)}
    run.check(f"got {sorted(statuses)}", statuses <= {400, 429})

    def cost(refused: bytes) -> float:
        before = cpu_seconds(gate.process.pid)
        for _ in range(500):
            exchange(connection, refused)
        return cpu_seconds(gate.process.pid) - before

    times = cost(message) / cost(request("GET /api/a"))
    run.check(f"{times:.0f}x the CPU of a plain refusal", times <= 10)


@scenario
def large_forms(run: Run) -> None:
    """Four refused forms of 4 MiB a second, under a policy that must read them."""
    gate = run.start("policy.login = { key = 'form:username', limit = '1/h', count_status = 401 }")
    exchange(run.connect(gate.port), request("POST /login", FORM, body=b"username=alice&password=guess"))
    message = request("POST /login", FORM, body=b"%41=&" * (4 * MIB // 5 - 3) + b"username=alice")
    with run.bystander(gate, LOGIN):
        statuses = {exchange(run.connect(gate.port), message) for _ in run.paced(4)}
    run.check(f"got {sorted(statuses)}", statuses <= {400, 413, 429})


@scenario
def idle_uploads(run: Run) -> None:
    """200 connections go idle after an upload of 1 MB."""
    gate = run.start(OPEN)
    upload, before = request("POST /", body=bytes(1_000_000)), gate.mib()
    with run.bystander(gate):
        for _ in run.paced(100, count=200):
            assert exchange(run.connect(gate.port), upload) == 200
    time.sleep(2)
    check_growth(run, gate, before, most=20)


@scenario
def unread_replies(run: Run) -> None:
    """24 admin connections ask for 90 MiB each, and never read."""
    gate = run.start(OPEN)
    Client(gate.admin).call("ZADD", "large", 1, "x" * MIB)
    before = gate.mib()
    with run.bystander(gate):
        for _ in run.paced(12, count=24):
            offer(run.connect(gate.admin), b"ZRANDMEMBER large -90\r\n")
    reply = first_line(run.connect(gate.admin, BYSTANDER, 10), b"ZRANDMEMBER large -10\r\n")
    run.check(f"another's 10 MiB {'sent' if reply == b'*10' else 'refused'}", reply == b"*10")
    check_growth(run, gate, before, most=512)


@scenario
def long_pattern(run: Run) -> None:
    """`KEYS` with a pattern of 100 kB against a name of 200 kB, twice a second."""
    gate = run.start(OPEN)
    Client(gate.admin).call("ZADD", "a" * 200_000, 1, "x")
    keys = b"*2\r\n$4\r\nKEYS\r\n$100002\r\n*" + b"a" * 100_000 + b"b\r\n"
    with run.bystander(gate):
        replies = [first_line(run.connect(gate.admin, timeout=1), keys) for _ in run.paced(2)]
    run.check(f"{sum(map(bool, replies))} of {len(replies)} answered", all(replies))
    check_other_ports(run, gate)


@scenario
def account_reloads(run: Run) -> None:
    """A request stays in flight across each of four reloads of a million accounts."""
    rows = "".join(f"{os.urandom(32).hex()},account-{number}\n" for number in range(1_000_000))
    versions = [run.folder / f"keys-{number}.csv" for number in range(5)]
    for file in versions:
        file.write_text("key_sha256,account\n" + rows)
    versions.pop().rename(run.folder / "keys.csv")
    gate = run.start("accounts.file = 'keys.csv'\npolicy.all = { key = 'account', limit = '1000000/min' }")
    with run.bystander(gate):
        before = gate.mib()
        for done, file in enumerate(versions):
            offer(run.connect(gate.port), request("GET /stuck"))
            file.rename(run.folder / "keys.csv")
            until("it has reloaded", lambda: gate.log.read_text().count("reloaded the settings") > done)
    time.sleep(2)
    check_growth(run, gate, before, most=80)


@scenario
def post_bursts(run: Run) -> None:
    """12 bursts of 50 POSTs, 0.3 s apart."""
    gate = run.start(OPEN)
    connections = [run.connect(gate.port) for _ in range(50)]
    statuses: set[int] = set()
    with run.bystander(gate):
        for _ in run.paced(1 / 0.35, count=12):
            for connection in connections:
                offer(connection, request("POST /slow", body=b"event"))
            statuses.update(map(exchange, connections))
    opened = int(ask(gate.upstream, "/connections").body)
    run.check(f"{opened} upstream connections", opened <= 60)
    run.check(f"got {sorted(statuses)}", statuses == {200})


@scenario
def log_rotation(run: Run) -> None:
    """The access log is moved away, and SIGUSR1 sent."""
    gate = run.start("log.access = 'access.log'" + OPEN)
    log = run.folder / "access.log"
    with run.bystander(gate):
        log.rename(run.folder / "access.log.1")
        gate.process.send_signal(signal.SIGUSR1)
    is_reopened = log.exists() and log.stat().st_size > 0
    run.check(f"{'' if is_reopened else 'not '}reopened", is_reopened)
