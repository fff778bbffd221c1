"""The state file: killed while saving, out of space, and large."""

import random
import resource
import time

from gate import Run, command, expect, free_ports, running, until

SETTINGS = "policy.api.limit = '100/d'"


def logs(clients: int) -> list[str]:
    now = f"{int(time.time() * 1000):012x}"
    return [f"ZADD rate:api:{n:016x} {int(now, 16)} {now[:8]}-{now[8:]}-7000-8000-{n:012x}" for n in range(clients)]


def kills(run: Run) -> None:
    """Round n leaves n members in each of two sets, so what a start finds says which save it opened."""
    state, rounds, mid_save = run.folder / "state", 0, 0
    with run.gate(SETTINGS) as gate:
        command(gate.admin, *logs(100_000))
    for _ in range(100):
        with run.gate(SETTINGS) as gate:
            found = [command(gate.admin, query) for query in ("ZCARD a", "ZCARD b", "DBSIZE")]
            expect("the last complete state", found, [f":{rounds}", f":{rounds}", f":{100_000 + 2 * bool(rounds)}"])
            command(gate.admin, f"ZADD a 0 {rounds}", f"ZADD b 0 {rounds}")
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
        command(gate.admin, "DEL a")
        until("the save has failed", lambda: "the last saved state stands" in gate.log.read_text())
    with run.gate(SETTINGS) as gate:
        expect("the state after saves that had no room", command(gate.admin, "ZCARD a"), f":{rounds}")
    print("kills: saves that ran out of room lost no earlier state")


def start(run: Run) -> None:
    """CPU time from the start of the process to serving a million logs, beside Redis loading the same keys."""
    commands, [port] = logs(1_000_000), free_ports(1)
    redis = ["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", "3600 1"]
    with run.gate(SETTINGS) as gate, running(redis, port, run.folder):
        command(gate.admin, *commands)
        command(port, *commands)
    with run.gate(SETTINGS) as gate:
        ours = gate.cpu_seconds()
        expect("the keys", command(gate.admin, "DBSIZE"), ":1000000")
    with running(redis, port, run.folder) as process:
        until("Redis has loaded", lambda: command(port, "DBSIZE") == ":1000000")
        theirs = type(gate)(process, port, port, gate.log).cpu_seconds()
    print(f"start: a million logs take {ours:.2f} s of CPU; Redis takes {theirs:.2f} s")
