"""The state file: killed while saving, out of space, and large."""

import random
import resource
import time

from gate import Run
from harness.processes import cpu_seconds, expect, free_ports, redis, until
from harness.resp import Client, id_at

SETTINGS = "policy.api.limit = '100/d'"


def logs(clients: int) -> list[list[object]]:
    now = int(time.time() * 1000)
    return [["ZADD", f"rate:api:{n:016x}", now, id_at(now, n)] for n in range(clients)]


def kills(run: Run) -> None:
    """Round n leaves n members in each of two sets, so what a start finds says which save it opened."""
    state, rounds, mid_save = run.folder / "state", 0, 0
    with run.gate(SETTINGS) as gate:
        Client(gate.admin).run(logs(100_000))
    for _ in range(100):
        with run.gate(SETTINGS) as gate:
            found = [gate.command(query) for query in ("ZCARD a", "ZCARD b", "DBSIZE")]
            expect("the last complete state", found, [f":{rounds}", f":{rounds}", f":{100_000 + 2 * bool(rounds)}"])
            Client(gate.admin).run(["ZADD", key, 0, rounds] for key in "ab")
            before = state.stat().st_ino
            # SIGTERM starts a save at once.
            gate.process.terminate()
            time.sleep(random.uniform(0, 0.06))
            gate.process.kill()
        rounds += state.stat().st_ino != before
        mid_save += (run.folder / "state.tmp").exists()
    print(f"kills: 100 starts opened the last complete state; {mid_save} kills were mid-save, {rounds} after it")

    with run.gate(SETTINGS) as gate:
        resource.prlimit(gate.process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        gate.command("DEL a")
        until("the save has failed", lambda: "the last saved state stands" in gate.log.read_text())
    with run.gate(SETTINGS) as gate:
        expect("the state after saves that had no room", gate.command("ZCARD a"), f":{rounds}")
    print("kills: saves that ran out of room lost no earlier state")


def start(run: Run) -> None:
    """CPU time from the start of the process to serving a million logs, beside Redis loading the same keys."""
    commands, [port] = logs(1_000_000), free_ports(1)
    with run.gate(SETTINGS) as gate, redis(port, run.folder, save="3600 1"):
        Client(gate.admin).run(commands)
        Client(port).run(commands)
    with run.gate(SETTINGS) as gate:
        ours = gate.cpu_seconds()
        expect("the keys", gate.command("DBSIZE"), ":1000000")
    with redis(port, run.folder, save="3600 1") as process:
        until("Redis has loaded", lambda: Client(port).call("DBSIZE") == ":1000000")
        theirs = cpu_seconds(process.pid)
    print(f"start: a million logs take {ours:.2f} s of CPU; Redis takes {theirs:.2f} s")
