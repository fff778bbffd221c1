"""The cases that are measured. A new one is a line in ROWS."""

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB
APPROXIMATE = ("weirgate", "nginx", "haproxy")
ALL = (*APPROXIMATE, "nginx+lua+redis")


@dataclass(frozen=True)
class Row:
    name: str
    # The first is what the others are compared with.
    peers: tuple[str, ...] = APPROXIMATE
    refuse: bool = False
    connections: int = 64
    keys: int = 10_000
    threads: int = 1
    download: int = 256
    upload: int = 0
    close: bool = False
    browser: bool = False
    http2: bool = False
    tls: bool = False
    unix: bool = False
    decide: bool = False
    # Whether to measure throughput and latency too.
    timed: bool = False
    # Requests a second, as a share of nginx's peak; 0 is as fast as they go.
    pace: float = 0
    path: str = "/"


ROWS = [
    Row("admit", ALL, timed=True),
    Row("refuse", ALL, refuse=True, timed=True),
    Row("half-rate", ("weirgate", "nginx"), timed=True, pace=0.5, keys=1),
    Row("1-connection", connections=1),
    Row("2000-connections", connections=2000),
    Row("new-connections", close=True),
    Row("new-connections-refused", close=True, refuse=True),
    Row("new-connections-two-threads", close=True, threads=2),
    Row("browser-headers", browser=True),
    Row("down-100B", download=100),
    Row("down-16KiB", download=16 * KIB),
    Row("down-10MiB", download=10 * MIB, connections=4, keys=1),
    Row("up-100B", upload=100),
    Row("up-16KiB", upload=16 * KIB),
    Row("up-10MiB", upload=10 * MIB, connections=4, keys=1),
    Row("http2", http2=True, keys=1),
    Row("http2-10MiB", http2=True, keys=1, download=10 * MIB, connections=4),
    Row("tls", tls=True),
    Row("tls-new-connections", tls=True, close=True),
    Row("unix-sockets", unix=True, keys=1),
    Row("one-key", keys=1),
    Row("million-keys", keys=1_000_000),
    Row("two-threads", threads=2),
    Row("decide", decide=True),
    Row("1000-policies", ("weirgate-1000-policies", "weirgate"), path="/v1/service500/items"),
    Row("accounts", ("weirgate", "weirgate-accounts")),
    Row("lookup", ("weirgate", "weirgate-lookup")),
    Row("jwt", ("weirgate", "weirgate-jwt")),
    Row("jwt-long", ("weirgate-long-key", "weirgate-long-jwt")),
    Row("bytes-256B", ("weirgate-bytes", "nginx")),
    Row("bytes-10MiB", ("weirgate-bytes", "nginx"), download=10 * MIB, connections=4, keys=1),
    Row("outbound", ("weirgate-outbound", "nginx")),
    Row("usage-page", ("weirgate-usage-page", "nginx"), decide=True, path="/rate_limit"),
    Row("weights", ("weirgate", "weirgate-cost-20000", "weirgate-month")),
    Row("shared-weights", ("weirgate-shared", "weirgate-shared-cost-20000", "weirgate-shared-month")),
    Row("shared-admit", ("weirgate-shared", "nginx+lua+redis")),
    Row("shared-1-connection", ("weirgate-shared", "nginx+lua+redis"), connections=1),
    Row("shared-cluster", ("weirgate-cluster", "nginx+lua+redis")),
    Row("shared-refuse", ("weirgate-shared", "nginx+lua+redis"), refuse=True),
]
