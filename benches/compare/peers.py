"""Each proxy, set up to limit by X-Api-Key. The peers log nothing, add no header and keep every connection open."""

import base64
import hmac
import json
import random
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.processes import until
from harness.resp import SLIDING_WINDOW, Client
from harness.tools import from_apt
from rows import KIB, Row
from server import LOAD_CORE, Server, free_port

ADMIT_PER_MINUTE = 10_000_000
LUA_MODULES = "".join(f"load_module /usr/lib/nginx/modules/{name}_module.so;" for name in ("ndk_http", "ngx_http_lua"))


@dataclass(frozen=True)
class Setup:
    row: Row
    upstream: str
    binary: Path
    # Another build, for the rows that compare two.
    baseline: Path | None
    cost: int = 1
    window: str = "min"


def run_nginx(server: Server, http: str, workers: int = 1, lua: bool = False) -> None:
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    text = f"""{LUA_MODULES if lua else ""}
        daemon off; pid nginx.pid; error_log stderr warn; worker_processes {workers}; worker_rlimit_nofile 16384;
        events {{ worker_connections 8192; }}
        http {{ access_log off; keepalive_requests 1000000000; keepalive_timeout 600; client_max_body_size 0;
                {temporary} {http} }}"""
    server.run(from_apt("nginx", "nginx"), "-e", "stderr", "-p", server.folder, "-c", server.write("nginx.conf", text))


def origin(server: Server, row: Row) -> None:
    if row.upload:
        answer = f"client_body_buffer_size 16m; content_by_lua_block {{ ngx.req.read_body() ngx.header.content_length = {row.download} ngx.print('{'x' * row.download}') }}"
    elif row.download <= KIB:
        answer = f"return 200 '{'x' * row.download}';"
    else:
        server.write("body", "x" * row.download)
        answer = f"root {server.folder}; sendfile on; open_file_cache max=1; try_files /body =404;"
    site = f"server {{ listen {server.address} backlog=4096; location / {{ default_type application/json; {answer} }} }}"
    run_nginx(server, site, lua=bool(row.upload))


def certificate(server: Server) -> Path:
    """The key and the certificate in one file."""
    path = server.folder / "tls.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout -"
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    return path


def weirgate(server: Server, setup: Setup, extra: str = "", policies: dict[str, str] | None = None, limit: str = "") -> None:
    row = setup.row
    limit = limit or ("1/h" if row.refuse else f"{ADMIT_PER_MINUTE * setup.cost}/{setup.window}")
    lines = [f"listen = '{server.address}'", f"threads = {row.threads}", "state_file = 'state'"]
    lines += [f"admin.listen = '127.0.0.1:{free_port()}'", f"metrics.listen = '127.0.0.1:{free_port()}'"]
    lines += ["mode = 'decide'", "trusted_proxies = '127.0.0.1'"] if row.decide else [f"upstream = '{setup.upstream}'"]
    if row.tls:
        lines.append("tls = {{ cert_file = '{0}', key_file = '{0}' }}".format(certificate(server)))
    lines.append(extra)
    for name, settings in (policies or {"api": "key = 'header:X-Api-Key'"}).items():
        lines.append(f"[policy.{name}]\nlimit = '{limit}'\n{settings}" + f"\ncost = {setup.cost}" * (setup.cost > 1))
    server.run(setup.binary, "--config", server.write("weirgate.toml", "\n".join(lines)))


def weirgate_1000_policies(server: Server, setup: Setup) -> None:
    policies = {f"p{n}": f"key = 'header:X-Api-Key'\nmatch.path = '/v1/service{n}/**'" for n in range(1000)}
    weirgate(server, setup, policies=policies)


def weirgate_bytes(server: Server, setup: Setup) -> None:
    weirgate(server, setup, policies={"api": "key = 'header:X-Api-Key'\nactual_cost = 'bytes'"}, limit="1000T/min")


def weirgate_usage_page(server: Server, setup: Setup) -> None:
    """It answers without the upstream, as its peers do in decision mode."""
    weirgate(server, replace(setup, row=replace(setup.row, decide=False)), f"usage_path = '{setup.row.path}'")


def weirgate_accounts(server: Server, setup: Setup) -> None:
    rows = [f"key-{n},account-{n},pro\n" for n in range(1_000_000)]
    random.Random(1).shuffle(rows)
    server.write("keys.csv", "key,account,plan\n" + "".join(rows))
    accounts = "accounts = { from = 'header:X-Api-Key', file = 'keys.csv' }"
    weirgate(server, setup, accounts, {"api": "key = 'account'\non_missing_key = 'reject'"})


def weirgate_lookup(server: Server, setup: Setup) -> None:
    """The application is an nginx that gives each key an account of its own. Its CPU is not counted."""
    application = Server(server.folder, f"127.0.0.1:{free_port()}", (LOAD_CORE,), server.cleanup)
    answer = """ngx.req.read_body() ngx.print('{"plan":"pro","account":"account-', ngx.req.get_body_data():match("%d+"), '"}')"""
    run_nginx(application, f"server {{ listen {application.address}; location / {{ content_by_lua_block {{ {answer} }} }} }}", lua=True)
    accounts = f"accounts = {{ from = 'header:X-Api-Key', lookup_url = 'http://{application.address}/who', lookup_secret = 's' }}"
    weirgate(server, setup, accounts, {"api": "key = 'account'\non_missing_key = 'reject'"})


def weirgate_tokens(server: Server, setup: Setup, padding: int = 0, verify: bool = True) -> None:
    """Its load sends a token for each key: about 200 bytes, or with padding as long as an RS256 one."""

    def encode(data: bytes) -> str:
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    def token(number: int) -> str:
        claims = {"sub": f"user-{number}", "iss": "https://id.example", "exp": int(time.time()) + 3600, "scope": "x" * padding}
        message = ".".join(encode(json.dumps(part).encode()) for part in ({"alg": "HS256", "typ": "JWT"}, claims))
        return f"{message}.{encode(hmac.digest(b'secret', message.encode(), 'sha256'))}\n"

    server.write("keys", "".join(map(token, range(setup.row.keys))))
    jwt = "jwt = { from = 'header:X-Api-Key', secret = 'secret', issuer = 'https://id.example' }"
    weirgate(server, setup, jwt, {"api": "key = 'jwt:sub'\non_missing_key = 'reject'"} if verify else None)


def redis(server: Server, *options: object) -> int:
    port = free_port()
    server.run("redis-server", "--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", server.folder, *options, listens=port)
    return port


def weirgate_shared(server: Server, setup: Setup) -> None:
    weirgate(server, setup, extra=f"store = {{ url = 'redis://127.0.0.1:{redis(server)}', prefix = 'bench:' }}")


def weirgate_cluster(server: Server, setup: Setup) -> None:
    """One primary with every slot, since the cost of a decision does not depend on how many there are."""
    port = redis(server, "--cluster-enabled", "yes", "--cluster-port", free_port(), "--cluster-announce-ip", "127.0.0.1")
    Client(port).run([["CLUSTER", "ADDSLOTSRANGE", 0, 16383]])
    until("the Cluster is up", lambda: "cluster_state:ok" in Client(port).call("CLUSTER", "INFO"))
    weirgate(server, setup, extra=f"store = {{ url = 'redis+cluster://127.0.0.1:{port}', prefix = 'bench:' }}")


def nginx_proxy(server: Server, setup: Setup, shared: str, limit: str, lua: bool = False) -> None:
    row = setup.row
    options = " ".join(word for word, wanted in [("ssl", row.tls), ("http2", row.http2), ("reuseport", row.threads > 1)] if wanted)
    tls = "ssl_protocols TLSv1.3; ssl_certificate {0}; ssl_certificate_key {0};".format(certificate(server)) if row.tls else ""
    # Its defaults would send large bodies through temporary files, in small pieces.
    if max(row.download, row.upload) > 4 * KIB:
        limit += """proxy_max_temp_file_size 0; proxy_buffer_size 64k; proxy_buffers 8 64k;
            proxy_request_buffering off; client_body_buffer_size 256k;"""
    forward = "empty_gif;" if row.decide else "proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection '';"
    text = f"""{shared}
        upstream origin {{ server {setup.upstream}; keepalive 4096; keepalive_requests 1000000000; }}
        server {{ listen {server.address} backlog=4096 {options}; {tls} location / {{ {limit} {forward} }} }}"""
    run_nginx(server, text, row.threads, lua)


def nginx(server: Server, setup: Setup) -> None:
    rate, burst = ("1r/m", "") if setup.row.refuse else ("1000000r/s", "burst=1000000 nodelay")
    zone = f"limit_req_zone $http_x_api_key zone=api:256m rate={rate}; limit_req_status 429; limit_req_log_level info;"
    nginx_proxy(server, setup, zone, f"limit_req zone=api {burst};")


def nginx_lua_redis(server: Server, setup: Setup) -> None:
    port = redis(server)
    digest = Client(port).call("SCRIPT", "LOAD", SLIDING_WINDOW)
    window, count = (3_600_000, 1) if setup.row.refuse else (60_000, ADMIT_PER_MINUTE)
    check = f"""access_by_lua_block {{
        local redis = require("nginx.redis"):new()
        assert(redis:connect("127.0.0.1", {port}))
        local now = math.floor(ngx.now() * 1000)
        local admitted = assert(redis:evalsha("{digest}", 1, ngx.var.http_x_api_key, now, {window}, {count}, ngx.var.request_id))
        redis:set_keepalive(600000, 4096)
        if admitted == 0 then return ngx.exit(429) end
    }}"""
    nginx_proxy(server, setup, "", check, lua=True)


def haproxy(server: Server, setup: Setup) -> None:
    row = setup.row
    period, count = ("1h", 1) if row.refuse else ("1m", ADMIT_PER_MINUTE)
    options = f"ssl crt {certificate(server)}" if row.tls else "proto h2" if row.http2 else ""
    text = f"""
global
    nbthread {row.threads}
    maxconn 4096
    {"tune.bufsize 65536" if max(row.download, row.upload) > 4 * KIB else ""}
defaults
    mode http
    timeout connect 5s
    timeout client 600s
    timeout server 600s
    http-reuse always
listen api
    bind {server.address.replace("unix:", "unix@")} {options}
    stick-table type string len 32 size 2m expire {period} store http_req_rate({period})
    http-request track-sc0 req.hdr(x-api-key)
    http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt {count} }}
    {"http-request return status 200" if row.decide else ""}
    server origin {setup.upstream.replace("unix:", "unix@")}
"""
    server.run(from_apt("haproxy", "haproxy"), "-db", "-f", server.write("haproxy.cfg", text))


Peer = Callable[[Server, Setup], None]


def varied(peer: Peer, **changes: int | str) -> Peer:
    return lambda server, setup: peer(server, replace(setup, **changes))


def baseline(peer: Peer) -> Peer:
    return lambda server, setup: peer(server, replace(setup, binary=setup.baseline))


PEERS: dict[str, Peer] = {
    "weirgate": weirgate,
    "weirgate-1000-policies": weirgate_1000_policies,
    "weirgate-accounts": weirgate_accounts,
    "weirgate-lookup": weirgate_lookup,
    "weirgate-jwt": weirgate_tokens,
    "weirgate-long-jwt": partial(weirgate_tokens, padding=400),
    "weirgate-long-key": partial(weirgate_tokens, padding=400, verify=False),
    "weirgate-bytes": weirgate_bytes,
    "weirgate-outbound": partial(weirgate, extra="mode = 'outbound'"),
    "weirgate-usage-page": weirgate_usage_page,
    "weirgate-shared": weirgate_shared,
    "weirgate-cluster": weirgate_cluster,
    "weirgate-cost-20000": varied(weirgate, cost=20_000),
    "weirgate-month": varied(weirgate, window="month"),
    "weirgate-shared-cost-20000": varied(weirgate_shared, cost=20_000),
    "weirgate-shared-month": varied(weirgate_shared, window="month"),
    "baseline": baseline(weirgate),
    "baseline-shared": baseline(weirgate_shared),
    "baseline-cluster": baseline(weirgate_cluster),
    "nginx": nginx,
    "haproxy": haproxy,
    "nginx+lua+redis": nginx_lua_redis,
}
