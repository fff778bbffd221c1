#!/usr/bin/env python3
"""What blocked networks cost a request that is not blocked. Needs Linux, two cores and wrk, and takes about 30 s.

Three servers decide requests from 10,000 addresses, in turns. Two have no blocks, and their difference is the noise.
Decision mode has the cheapest requests, so the ratio is higher there than in the proxy.
"""

import contextlib
import ipaddress
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
from harness.processes import cpu_seconds, expect, free_ports, mib, pinned, running
from harness.resp import Client
from harness.tools import from_apt, release_build
from harness.web import ask

BLOCKS = 100_000
CLIENTS = 10_000
TURNS = 8
SETTINGS = 'mode = "decide"\ntrusted_proxies = "127.0.0.1"\nstate_file = "none"\nthreads = 1\npolicy.site.limit = "1000/s"'
SCRIPT = """
local requests, at = {}, 0
function init()
  for ip in io.lines("addresses") do table.insert(requests, wrk.format("GET", "/", { ["X-Forwarded-For"] = ip })) end
end
function request() at = at % #requests + 1 return requests[at] end
"""


def networks(rng: random.Random) -> set[ipaddress.IPv4Network]:
    """Every prefix length from 16 to 32 is in use, and most are long, as in public block lists."""
    found: set[ipaddress.IPv4Network] = set()
    while len(found) < BLOCKS:
        length = rng.choice([24, 32] * 16 + [rng.randint(16, 32)])
        found.add(ipaddress.IPv4Network((rng.getrandbits(32), length), strict=False))
    return found


def cpu_per_request(pid: int, port: int, folder: Path) -> float:
    before = cpu_seconds(pid)
    load = [from_apt("wrk", "wrk"), "-t1", "-c32", "-d1s", "-s", "load.lua", f"http://127.0.0.1:{port}"]
    output = subprocess.check_output(pinned(load, [1]), cwd=folder, text=True)
    expect("refusals", "Non-2xx" in output, False)
    return (cpu_seconds(pid) - before) / int(re.findall(r"(\d+) requests in", output)[0]) * 1e6


def main(folder: Path, stack: contextlib.ExitStack) -> None:
    rng = random.Random(1)
    blocked = networks(rng)
    candidates = (ipaddress.IPv4Network(rng.getrandbits(32)) for _ in range(CLIENTS))
    clients = [one for one in candidates if not any(one.supernet(new_prefix=n) in blocked for n in range(16, 33))]
    (folder / "addresses").write_text("".join(f"{one.network_address}\n" for one in clients))
    (folder / "load.lua").write_text(SCRIPT)
    (folder / "weirgate.toml").write_text(SETTINGS)
    binary = release_build()
    servers = {}
    for name in ["no blocks", "no blocks, again", f"{BLOCKS:,} blocks"]:
        port, admin = free_ports(2)
        command = [binary, "--config", "weirgate.toml", "--listen", port, "--admin", admin, "--metrics", "none"]
        process = stack.enter_context(running(command, admin, folder, [0]))
        servers[name] = (process.pid, port)

    memory, started = mib(process.pid), time.monotonic()
    Client(admin).run(["RL.BLOCK", network, "1h"] for network in blocked)
    print(f"{BLOCKS:,} RL.BLOCK in {time.monotonic() - started:.1f} s, and {mib(process.pid) - memory:.0f} MiB")
    expect("a blocked address", ask(port, "/", {"X-Forwarded-For": str(min(blocked).network_address)}).status, 403)

    turns = [{name: cpu_per_request(*server, folder) for name, server in servers.items()} for _ in range(TURNS)]
    for name in servers:
        ratio = statistics.median(turn[name] / turn["no blocks"] for turn in turns)
        print(f"{name:18} {statistics.median(turn[name] for turn in turns):6.2f} µs of CPU a request  {ratio:.3f}x")


with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as servers_running:
    main(Path(temporary), servers_running)
