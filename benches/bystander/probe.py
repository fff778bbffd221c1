"""The bystander: 500 requests a second from an address of its own, every tenth on a new connection."""

import contextlib
import itertools
import multiprocessing
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection

from clients import connect, exchange

BYSTANDER = "127.0.0.3"
INTERVAL = 0.002


@dataclass
class Sample:
    seconds: list[float] = field(default_factory=list)
    failed: int = 0

    def p99_ms(self) -> float:
        return sorted(self.seconds)[len(self.seconds) * 99 // 100] * 1000


def measure(port: int, message: bytes, parent: Connection) -> None:
    """A request that starts late because the last one was slow counts from when it was due, so a stall shows in full."""
    sample, connection, due = Sample(), None, time.perf_counter()
    parent.send("started")
    for number in itertools.count():
        if (early := due - time.perf_counter()) > 0:
            time.sleep(early)
            due = time.perf_counter()
        with contextlib.suppress(OSError):
            connection = connection or connect(port, BYSTANDER)
        is_served = connection is not None and exchange(connection, message) == 200
        sample.seconds.append(time.perf_counter() - due)
        sample.failed += not is_served
        if connection and (number % 10 == 9 or not is_served):
            connection.close()
            connection = None
        due += INTERVAL
        if parent.poll():
            parent.send(sample)
            return


@contextlib.contextmanager
def probing(port: int, message: bytes) -> Iterator[Sample]:
    """Measures in a process of its own, until the block ends. The sample is filled in then."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=measure, args=(port, message, theirs), daemon=True)
    process.start()
    ours.recv()
    sample = Sample()
    try:
        yield sample
    finally:
        ours.send("stop")
        vars(sample).update(vars(ours.recv()))
        process.join()
