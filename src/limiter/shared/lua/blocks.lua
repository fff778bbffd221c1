-- Writes to the blocks, KEYS[1], and reads what has changed. KEYS[2] is their journal: the members that were written
-- last, each scored by a number that counts up. `blocks.rs` makes the call.
--
-- ARGV: the time; the last number that the caller has seen; the journal's length; then members, each with a score, or
-- with '-' to remove it, or with '' to do nothing but note it.
local call, now, seen, length = redis.call, ARGV[1], ARGV[2], tonumber(ARGV[3])
local version = tonumber(call('ZRANGE', KEYS[2], -1, -1, 'WITHSCORES')[2]) or 0
-- The store has lost writes. The caller must add them back first.
if version < tonumber(seen) then return false end

for at = 4, #ARGV, 2 do
  local member, score = ARGV[at], ARGV[at + 1]
  if score == '-' then call('ZREM', KEYS[1], member) elseif score ~= '' then call('ZADD', KEYS[1], score, member) end
  version = version + 1
  call('ZADD', KEYS[2], string.format('%d', version), member)
end
if #ARGV > 3 then call('ZREMRANGEBYRANK', KEYS[2], 0, -length - 1) end

local ended = call('ZCOUNT', KEYS[1], '-inf', now)
if ended > 0 then call('ZREMRANGEBYRANK', KEYS[1], 0, math.min(ended, length) - 1) end

local changes = {}
for at, member in ipairs(call('ZRANGEBYSCORE', KEYS[2], '(' .. seen, '+inf')) do
  changes[at] = { member, call('ZSCORE', KEYS[1], member) }
end
return { version, call('ZCOUNT', KEYS[1], '(' .. now, '+inf'), changes }
