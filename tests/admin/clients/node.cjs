// node-redis and ioredis, with their default settings.
const { deepEqual } = require("node:assert/strict");
const { createClient } = require("redis");
const Redis = require("ioredis");

const port = Number(process.argv[2]);
const SCRIPT = "return redis.call('zcard', KEYS[1])";

async function main() {
  const node = await createClient({ url: `redis://127.0.0.1:${port}` }).connect();
  const entries = [{ value: "a", score: 1.5 }, { value: "b", score: Infinity }];
  deepEqual(await node.zAdd("node", entries), 2);
  deepEqual(await node.zRangeWithScores("node", 0, -1), entries);
  deepEqual(await node.multi().zIncrBy("node", 1, "a").zCard("node").exec(), [2.5, 2]);
  deepEqual(await node.eval(SCRIPT, { keys: ["node"] }), 2);
  const scanned = new Set();
  for await (const step of node.zScanIterator("board")) step.forEach((entry) => scanned.add(entry.value));
  deepEqual(scanned.size, 5000);

  const io = new Redis(port, "127.0.0.1");
  io.on("error", (error) => { throw error; });
  const waiting = node.bzPopMin("node:jobs", 30);
  deepEqual(await io.zadd("node:jobs", 3, "job"), 1);
  deepEqual(await waiting, { key: "node:jobs", value: "job", score: 3 });
  deepEqual(await io.zrange("node", 0, 0, "WITHSCORES"), ["a", "2.5"]);
  deepEqual(await io.multi().zrem("node", "a").zcard("node").exec(), [[null, 1], [null, 1]]);
  io.defineCommand("size", { numberOfKeys: 1, lua: SCRIPT });
  deepEqual([await io.size("node"), await io.size("node")], [1, 1]);

  await Promise.all([node.close(), io.quit()]);
  console.log("passed");
}

main();
