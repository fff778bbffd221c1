"""Large costs, long logs and full memory. Beside each, nobody may be refilled or wait long, and memory is bounded."""

import contextlib
import functools
import itertools
import struct
import time
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from clients import connect, exchange, offer, request
from harness.processes import free_ports, mib, output_file, redis, running, until
from harness.resp import Client
from harness.tools import from_apt
from harness.web import ask
from run import OFFENDER, Gate, Run
from scenarios import MIB, SCENARIOS, scenario

LONGEST_WAIT_MS = 50
# The peak resident size may pass `max_memory` by this much.
MARGIN_MIB, MARGIN_SHARE = 25, 0.15
DEFAULT_MEMORY_MIB = 256
NEIGHBOURS = [f"127.0.1.{number}" for number in range(1, 51)]
COMMON = """
max_memory = {max_memory}
policy.home = {{ match.path = '/', limit = '1000000/s' }}
policy.quota = {{ match.path = '/quota', limit = '3/day' }}
policy.api = {{ match.path = '/api/**', {policy} }}
"""
REPORTED = "actual_cost.header = 'X-Cost'"
BY_HEADER = "key = 'header:X-Key'"
# The application reports the cost that the query names.
NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
http {{
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    access_log off; keepalive_requests 1000000;
    server {{ listen 127.0.0.1:{port}; add_header X-Cost $arg_cost; return 200 ok; }}
}}"""


@dataclass(frozen=True)
class Store:
    port: int


def start_store(run: Run) -> Store:
    (port,) = free_ports(1)
    run.cleanup.enter_context(redis(port, run.folder))
    return Store(port)


def on_both_stores(function: Callable[[Run, Store | None], None]) -> None:
    SCENARIOS[function.__name__] = functools.partial(function, store=None)
    SCENARIOS[f"{function.__name__}_redis"] = lambda run: function(run, start_store(run))


def start(
    run: Run, policy: str, store: Store | None = None, max_mib: float = DEFAULT_MEMORY_MIB, on_failure: str = "local"
) -> Gate:
    """`policy` is the settings of the offender's policy. There is one worker, so the bystander shares it."""
    port, admin, metrics, upstream = free_ports(4)
    (run.folder / "nginx.conf").write_text(NGINX.format(port=upstream))
    nginx = [from_apt("nginx", "nginx"), "-e", "stderr", "-p", run.folder, "-c", "nginx.conf"]
    run.cleanup.enter_context(running(nginx, upstream, run.folder))
    settings = COMMON.format(max_memory=f"'{max_mib * 1024:.0f}KiB'", policy=policy)
    if store:
        url = f"redis://127.0.0.1:{store.port}"
        settings += f"store = {{ url = '{url}', prefix = 'app:', on_failure = '{on_failure}' }}"
    (run.folder / "weirgate.toml").write_text(settings)
    flags = f"-c weirgate.toml --listen {port} --admin {admin} --metrics {metrics} --upstream {upstream}"
    command = [run.binary, *flags.split(), "--threads", 1, "--state-file", "state"]
    process = run.cleanup.enter_context(running(command, admin, run.folder))
    run.cleanup.callback(process.kill)
    log = output_file(run.folder, admin)
    until("it is ready", lambda: " is ready" in log.read_text())
    return Gate(process, port, admin, metrics, upstream, log)


def metric(gate: Gate, name: str) -> float:
    """The sum of the series that start with `weirgate_` and `name`."""
    lines = ask(gate.metrics, "/metrics").body.decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"weirgate_{name}"))


def admitted(gate: Gate, source: str, count: int, path: str = "/quota", *headers: str) -> int:
    with connect(gate.port, source) as connection:
        return sum(exchange(connection, request(f"GET {path}", *headers)) == 200 for _ in range(count))


def flood(run: Run, gate: Gate, messages: Iterable[bytes], at_once: int = 8) -> Counter[int]:
    """Sends the messages from the offender as fast as they are answered, and counts the statuses."""
    connections, rest = [run.connect(gate.port) for _ in range(at_once)], iter(messages)
    statuses: Counter[int] = Counter()
    while batch := list(itertools.islice(rest, at_once)):
        for connection, message in zip(connections, batch):
            offer(connection, message)
        statuses.update(map(exchange, connections[: len(batch)]))
    return statuses


def invented_keys(count: int, each: int, path: str = "/api/a") -> Iterator[bytes]:
    return (request(f"GET {path}", f"X-Key: {number // each}") for number in range(count * each))


def check_admitted(run: Run, found: int, wanted: int) -> None:
    run.check(f"{found:,} admitted", found == wanted)


@contextlib.contextmanager
def watched(run: Run, gate: Gate, outages: int = 0) -> Iterator[None]:
    """Runs the bystander. Neighbours spend 2 of their 3 a day beforehand, and must get just the rest afterwards."""
    assert all(admitted(gate, source, 2) == 2 for source in NEIGHBOURS)
    with run.bystander(gate):
        yield
    longest = max(run.disturbed.seconds) * 1000
    run.check(f"longest wait {longest:.0f} ms", longest <= LONGEST_WAIT_MS)
    wrong = sum(admitted(gate, source, 3) != 1 for source in NEIGHBOURS)
    run.check(f"{wrong} of {len(NEIGHBOURS)} counts changed", wrong == 0)
    if (opened := metric(gate, "store_outages_total")) or outages:
        run.check(f"breaker opened {opened:.0f}x", opened == outages)
    peak, bound = mib(gate.process.pid, "VmHWM"), metric(gate, "memory_max_bytes") / MIB
    run.check(f"peak {peak:.1f} MiB at {bound:g}", peak <= MARGIN_MIB + bound * (1 + MARGIN_SHARE))


def write_state(file: Path, name: str, count: int, age_ms: int) -> None:
    """A state file of version 1, with one log whose entries share a millisecond."""
    now = time.time_ns() // 1_000_000
    ids = array("Q", [(now - age_ms) << 16 | 0x7000]) * (2 * count)
    ids[::2] = array("Q", range(1 << 63, (1 << 63) + count))
    head = b"WEIRGATE" + struct.pack("<IBI", 1, 1, len(name)) + name.encode()
    content = b"".join([head, struct.pack("<QQ", now + 86_400_000, count), ids, struct.pack("<BQ", 0, now)])
    with file.open("wb") as output:
        output.writelines([content, struct.pack("<I", zlib.crc32(content))])


@on_both_stores
def reported_costs(run: Run, store: Store | None) -> None:
    """Responses report costs of 50,000, a million and a billion, at a billion a day."""
    gate = start(run, f"{BY_HEADER}, limit = '1000000000/day', {REPORTED}", store)
    costs = [50_000, 1_000_000, 1_000_000_000]
    with watched(run, gate):
        for number in run.paced(2, count=len(costs)):
            admitted(gate, OFFENDER, 1, f"/api/a?cost={costs[number]}", f"X-Key: {number}")
    later = [admitted(gate, OFFENDER, 1, "/api/a", f"X-Key: {number}") for number in range(len(costs))]
    run.check(f"then admitted {later}", later == [1, 1, 0])


@on_both_stores
def costly_burst(run: Run, store: Store | None) -> None:
    """Bursts of 100 requests at once, at a cost of 1,000."""
    gate = start(run, "limit = '450000/day', cost = 1000", store)
    with watched(run, gate):
        bursts = [flood(run, gate, [request("GET /api/a")] * 100, at_once=100) for _ in run.paced(2, count=5)]
    check_admitted(run, sum(burst[200] for burst in bursts), 450)


@on_both_stores
def mass_expiry(run: Run, store: Store | None) -> None:
    """A million entries leave their window at once, because a reload shortens it."""
    name, count, age_ms = f"rate:api:{OFFENDER}", 1_000_000, 600_000
    if store:
        script = """
            local at = tonumber(ARGV[1])
            local start = string.format('%08x-%04x-7000-8000-', math.floor(at / 65536), at % 65536)
            for n = 1, ARGV[2] do redis.call('ZADD', KEYS[1], ARGV[1], start .. string.format('%012x', n)) end"""
        Client(store.port).run([["EVAL", script, 1, f"app:{name}", time.time_ns() // 1_000_000 - age_ms, count]])
    else:
        write_state(run.folder / "state", name, count, age_ms)
    gate = start(run, f"limit = '{count}/h'", store)
    assert admitted(gate, OFFENDER, 1, "/api/a") == 0
    settings = run.folder / "weirgate.toml"
    with watched(run, gate):
        settings.write_text(settings.read_text().replace(f"{count}/h", f"{count}/min"))
        Client(gate.admin).call("RL.RELOAD")
        # A replica remembers its refusal for a second.
        time.sleep(1.1)
        served = sum(admitted(gate, OFFENDER, 1, "/api/a") for _ in run.paced(100, count=200))
    check_admitted(run, served, 200)


@on_both_stores
def large_customers(run: Run, store: Store | None) -> None:
    """Two customers each make 400 calls of 100,000, at ten million a day."""
    gate = start(run, f"{BY_HEADER}, limit = '10000000/day', cost = 100000", store)
    with watched(run, gate):
        served = [admitted(gate, OFFENDER, 400, "/api/a", f"X-Key: {customer}") for customer in "ab"]
    run.check(f"{served} admitted", served == [100, 100])


@on_both_stores
def log_beyond_memory(run: Run, store: Store | None) -> None:
    """One client sends 90,000 at 60000/30d, with 512 KiB."""
    gate = start(run, "limit = '60000/30d'", store, max_mib=0.5)
    with watched(run, gate):
        statuses = flood(run, gate, itertools.repeat(request("GET /api/a"), 90_000))
    check_admitted(run, statuses[200], 60_000)


@on_both_stores
def invented_costs(run: Run, store: Store | None) -> None:
    """30,000 invented keys each reserve 1,000 and settle at 900, with 4 MiB."""
    gate = start(run, f"{BY_HEADER}, limit = '1000/day', cost = 1000, {REPORTED}", store, max_mib=4)
    with watched(run, gate):
        flood(run, gate, invented_keys(30_000, 1, "/api/a?cost=900"))


@on_both_stores
def invented_bans(run: Run, store: Store | None) -> None:
    """30,000 invented keys each earn a ban, with 4 MiB."""
    gate = start(run, f"{BY_HEADER}, limit = '1/day', ban = '1d'", store, max_mib=4)
    with watched(run, gate):
        flood(run, gate, invented_keys(30_000, 2))


@scenario
def outage_backlog_redis(run: Run) -> None:
    """The store refuses weirgate, under `allow`. Meanwhile 50,000 invented keys each spend and settle, with 4 MiB."""
    store = start_store(run)
    gate = start(run, f"{BY_HEADER}, limit = '1000/day', cost = 1000, {REPORTED}", store, max_mib=4, on_failure="allow")
    operator = Client(store.port)
    with watched(run, gate, outages=1):
        operator.run([["ACL", "SETUSER", "default", "-@scripting"]])
        statuses = flood(run, gate, invented_keys(50_000, 1, "/api/a?cost=900"))
        operator.run([["ACL", "SETUSER", "default", "+@all"]])
        until("the store is in use again", lambda: metric(gate, "store_up"))
    check_admitted(run, statuses[200], 50_000)


@on_both_stores
def invented_clients(run: Run, store: Store | None) -> None:
    """One address invents 50,000 keys and spends each, at 2 a day with 2 MiB."""
    gate = start(run, f"{BY_HEADER}, limit = '2/day'", store, max_mib=2)
    with watched(run, gate):
        flood(run, gate, invented_keys(50_000, 2))
    new = sum(admitted(gate, source, 3, "/api/a", f"X-Key: {source}") == 2 for source in NEIGHBOURS)
    run.check(f"{new} of {len(NEIGHBOURS)} newcomers served", new == len(NEIGHBOURS))


@scenario
def uncalled_route(run: Run) -> None:
    """5,000 addresses use 1 of 100 a day, with 256 KiB. A route that costs 100 must not prevent eviction."""
    gate = start(run, "limit = '100/day', cost = [{ match.path = '/api/export', cost = 100 }]", max_mib=0.25)
    with watched(run, gate):
        served = sum(admitted(gate, f"127.1.{number // 250}.{number % 250 + 1}", 1, "/api/a") for number in range(5000))
    check_admitted(run, served, 5000)


@scenario
def saving_long_log(run: Run) -> None:
    """A log of 13 million entries is saved."""
    count = 13_000_000
    write_state(run.folder / "state", f"rate:api:{OFFENDER}", count, age_ms=600_000)
    gate = start(run, "limit = '20000000/day'")
    with watched(run, gate):
        saves = metric(gate, "state_saves_total")
        assert admitted(gate, OFFENDER, 1, "/api/a") == 1
        until("it has saved", lambda: metric(gate, "state_saves_total") > saves)
    saved = (run.folder / "state").stat().st_size
    run.check(f"{saved / MIB:.0f} MiB saved", saved > 16 * count)
