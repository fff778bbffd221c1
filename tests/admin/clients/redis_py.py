"""redis-py, with its default settings."""

import asyncio
import sys
import threading

import redis
import redis.asyncio

port = int(sys.argv[1])
client = redis.Redis(port=port)
assert client.zadd("py", {"a": 1, "b": 2.5, b"\xff": float("inf")}) == 3
assert [tuple(entry) for entry in client.zrange("py", 0, 1, withscores=True)] == [(b"a", 1), (b"b", 2.5)]
assert dict(client.zscan_iter("py")) == {b"a": 1, b"b": 2.5, b"\xff": float("inf")}
assert len(dict(client.zscan_iter("board"))) == 5000
assert b"py" in set(client.scan_iter())
assert client.pipeline().zincrby("py", 1, "a").expire("py", 60).zcard("py").execute() == [2, True, 3]
assert client.transaction(lambda pipe: (pipe.zcard("py"), pipe.multi(), pipe.zrem("py", "b")), "py") == [1]
assert client.register_script("return redis.call('zcard', KEYS[1]) + ARGV[1]")(keys=["py"], args=[5]) == 7
threading.Timer(0.05, client.zadd, ["py:jobs", {"job": 1}]).start()
assert tuple(client.bzpopmin("py:jobs", 30)) == (b"py:jobs", b"job", 1)
assert client.info()["blocked_clients"] == 0
assert client.client_info()["lib-name"].startswith("redis-py")
assert client.command()["zadd"]["arity"] == -4


async def asynchronously():
    async with redis.asyncio.Redis(port=port) as other:
        assert await other.zscore("py", "a") == 2


asyncio.run(asynchronously())
print("passed")
