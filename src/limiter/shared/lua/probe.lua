#!lua
-- Tries each command that the limiter needs on an unused key, and answers those that are refused.
local commands = {
  { 'ZADD', '0', 'a' }, { 'ZINCRBY', '1', 'b' }, { 'EXISTS' }, { 'ZCARD' }, { 'ZCOUNT', '0', '1' },
  { 'ZSCORE', 'a' }, { 'ZMSCORE', 'a' }, { 'ZRANK', 'a' }, { 'ZREVRANK', 'a' },
  { 'ZSCAN', '0' }, { 'ZRANGE', '0', '0' }, { 'ZRANGEBYSCORE', '0', '1' }, { 'ZREVRANGEBYSCORE', '1', '0' },
  { 'PERSIST' }, { 'PEXPIRE', '1000' }, { 'PTTL' }, { 'PEXPIRETIME' }, { 'PEXPIREAT', '1', 'GT' },
  { 'ZPOPMIN' }, { 'ZREM', 'a' }, { 'ZREMRANGEBYRANK', '0', '0' }, { 'ZREMRANGEBYSCORE', '0', '1' }, { 'UNLINK' },
}
local refused = {}
for _, command in ipairs(commands) do
  local answer = redis.pcall(command[1], KEYS[1], unpack(command, 2))
  if type(answer) == 'table' and answer.err then refused[#refused + 1] = command[1] end
end
return refused
