"""Metered replies beside nginx, which relays them unread, and LiteLLM's proxy. Linux only.

    python3 benches/metering [--seconds N] [--litellm PROGRAM] [ROW...]

Each proxy has one core to itself. The figure is its CPU time for one request. The row `open` gives memory instead.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from harness.processes import allow_many_files, cpu_seconds, expect, free_ports, mib, pinned, running
from harness.tools import from_apt, release_build
from harness.web import ask

SUBJECT_CORE, LOAD_CORE = sorted(os.sched_getaffinity(0))[:2]
OPEN_STREAMS = 5000
ROUNDS = 2
# LiteLLM does not start without a strong key.
KEY = f"sk-{secrets.token_hex(32)}"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
PARAGRAPH = 'The function returns "none" when the list is empty, and otherwise the first item that fits the pattern.\n' * 20


@dataclass(frozen=True)
class Row:
    model: str
    path: str = "/v1/chat/completions"
    prompt_bytes: int = 0

    def body(self) -> bytes:
        if "embeddings" in self.path:
            return json.dumps({"model": self.model, "input": ["Hello"] * 100, "encoding_format": "float"}).encode()
        texts = [PARAGRAPH] * (self.prompt_bytes // len(PARAGRAPH)) or ["Hello"]
        return json.dumps({"model": self.model, "messages": [{"role": "user", "content": text} for text in texts], "stream": True}).encode()


ROWS = {
    "100-events": Row("burst-100"),
    "100-events-paced": Row("paced-100"),
    "5000-events": Row("burst-5000"),
    "2MB-embeddings": Row("embed-100", "/v1/embeddings"),
    "200KB-prompt": Row("burst-100", prompt_bytes=200_000),
}


@dataclass(frozen=True)
class Proxy:
    name: str
    port: int
    pid: int


@contextlib.contextmanager
def weirgate(binary: Path, upstream: int, folder: Path) -> Iterator[Proxy]:
    port, metrics = free_ports(2)
    (folder / "weirgate.toml").write_text("threads = 1\npolicy.tokens = { limit = '1000G/min', actual_cost = 'tokens' }")
    flags = ["--listen", f"127.0.0.1:{port}", "--metrics", f"127.0.0.1:{metrics}", "--admin", "none", "--state-file", "none"]
    with running([binary, "--config", "weirgate.toml", "--upstream", f"127.0.0.1:{upstream}", *flags], port, folder, [SUBJECT_CORE]) as process:
        yield Proxy("weirgate", port, process.pid)
        page = ask(metrics, "/metrics").body.decode()
        expect("replies without usage", re.findall(r"weirgate_usage_missing_total\S+ (\d+)", page), ["0"])


@contextlib.contextmanager
def nginx(upstream: int, folder: Path) -> Iterator[Proxy]:
    [port] = free_ports(1)
    temporary = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; error_log stderr warn; events {{ worker_connections 19900; }}
        http {{ access_log off; keepalive_requests 1000000000; client_body_buffer_size 256k; {temporary}
            upstream origin {{ server 127.0.0.1:{upstream}; keepalive 64; keepalive_requests 1000000000; }}
            server {{ listen 127.0.0.1:{port} backlog=4096; location / {{
                proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection '';
                proxy_buffering off; proxy_buffer_size 64k; proxy_busy_buffers_size 64k; proxy_buffers 8 64k; }} }} }}""")
    with running([from_apt("nginx", "nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"], port, folder, [SUBJECT_CORE]) as process:
        yield Proxy("nginx", port, process.pid)


@contextlib.contextmanager
def litellm(program: str, upstream: int, folder: Path) -> Iterator[Proxy]:
    """Without a database, so it enforces no budget. It uses the price list in its package and sends no telemetry."""
    [port] = free_ports(1)
    base = {"api_base": f"http://127.0.0.1:{upstream}/v1", "api_key": "none"}
    models = [{"model_name": name, "litellm_params": {"model": f"openai/{name}", **base}} for name in {row.model for row in ROWS.values()}]
    (folder / "litellm.yaml").write_text(json.dumps({"model_list": models, "litellm_settings": {"telemetry": False}}))
    downloads = ["MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"]
    offline = ["env", *(f"LITELLM_LOCAL_{name}=True" for name in downloads), "LITELLM_LOG=ERROR", f"LITELLM_MASTER_KEY={KEY}"]
    command = [*offline, program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port, "--telemetry", "False"]
    with running(command, port, folder, [SUBJECT_CORE]) as process:
        yield Proxy("litellm", port, process.pid)


def load(proxy: Proxy, row: Row, seconds: int, folder: Path) -> int:
    """Returns how many requests were answered."""
    if proxy.name == "litellm":
        # One at a time, since requests that wrk abandons would be a large part of the few that it answers.
        deadline, count = time.monotonic() + seconds, 0
        while time.monotonic() < deadline:
            expect("the status", ask(proxy.port, row.path, HEADERS, row.body()).status, 200)
            count += 1
        return count
    (folder / "body").write_bytes(row.body())
    script = folder / "post.lua"
    script.write_text(f"wrk.method = 'POST'; wrk.headers['Content-Type'] = 'application/json'; wrk.body = io.open('{folder}/body'):read('*a')")
    command = ["wrk", "-t1", "-c8", f"-d{seconds}s", "-s", script, f"http://127.0.0.1:{proxy.port}{row.path}"]
    output = subprocess.check_output(pinned(command, [LOAD_CORE]), text=True)
    expect("errors", re.findall("Non-2xx.*|Socket errors.*", output), [])
    return int(re.findall(r"(\d+) requests in", output)[0])


def compare(proxies: list[Proxy], name: str, seconds: int, folder: Path) -> None:
    row = ROWS[name]
    cpu = dict.fromkeys(proxies, 0.0)
    requests = dict.fromkeys(proxies, 0)
    for proxy in proxies:
        reply = ask(proxy.port, row.path, HEADERS, row.body())
        items = len(re.findall(rb'"content":" \d{4}"|"embedding":', reply.body))
        expect(f"a whole reply from {proxy.name}", (reply.status, items), (200, int(row.model.split("-")[1])))
    for proxy in proxies * ROUNDS:
        before = cpu_seconds(proxy.pid)
        requests[proxy] += load(proxy, row, seconds, folder)
        cpu[proxy] += cpu_seconds(proxy.pid) - before
    ours, *_ = micros = [cpu[proxy] / requests[proxy] * 1e6 for proxy in proxies]
    figures = [f"{proxy.name} {each:,.0f} µs ({each / ours:.2f}x, {requests[proxy] / seconds / ROUNDS:,.0f}/s)" for proxy, each in zip(proxies, micros)]
    print(f"{name}: {', '.join(figures)}", flush=True)


def kib_for_each_open_stream(proxy: Proxy) -> float:
    body = Row("open-3").body()
    request = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
    before = mib(proxy.pid, "Anonymous")
    with contextlib.ExitStack() as held:
        for _ in range(OPEN_STREAMS):
            client = held.enter_context(socket.create_connection(("127.0.0.1", proxy.port), timeout=30))
            client.sendall(request)
            expect("an answer", client.recv(4096)[:12], b"HTTP/1.1 200")
        time.sleep(1)
        return (mib(proxy.pid, "Anonymous") - before) * 1024 / OPEN_STREAMS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[*ROWS, "open"], help=", ".join([*ROWS, "open"]))
    parser.add_argument("--seconds", type=int, default=1, help=f"of each of {ROUNDS} rounds")
    parser.add_argument("--litellm", help="the `litellm` program, from `pip install 'litellm[proxy]'`; it takes nginx's place")
    arguments = parser.parse_args()
    allow_many_files()
    binary = release_build()
    [upstream] = free_ports(1)
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        folder = Path(temporary)
        stack.enter_context(running([sys.executable, Path(__file__).resolve().with_name("upstream.py"), upstream], upstream, folder, [LOAD_CORE]))
        if timed := [name for name in arguments.rows if name != "open"]:
            peer = litellm(arguments.litellm, upstream, folder) if arguments.litellm else nginx(upstream, folder)
            with weirgate(binary, upstream, folder) as ours, peer as other:
                for name in timed:
                    compare([ours, other], name, arguments.seconds, folder)
        if "open" in arguments.rows:
            for fresh in (weirgate(binary, upstream, folder), nginx(upstream, folder)):
                with fresh as proxy:
                    print(f"open: {proxy.name} {kib_for_each_open_stream(proxy):.1f} KiB for each of {OPEN_STREAMS:,} streams", flush=True)


main()
