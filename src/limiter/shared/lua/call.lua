#!lua
-- Runs one call: a batch of operations. The first line makes a replica, or a server that is out of memory, turn it away
-- before any of it runs. `call.rs` builds the call.
--
-- KEYS: every log, then their bans, their overrides, their sums, and if any is needed, their requests in flight.
-- ARGV: the numbers below; the calendar; then runs of operations: their shape, how many they are, and the data of each.
-- A shape is two doubles, the count and window of a plain decision or else zeros, and then the operation in JSON.
-- A call across the slots of a Cluster has one log for each operation, and its keys at the end of ARGV.
local KEYS, ARGV, call = KEYS, ARGV, redis.call
local format, floor, pack, unpack_bytes = string.format, math.floor, struct.pack, struct.unpack

-- Times are the store's clock plus `offset`, which cancels the steps that it has made.
local now, offset, earliest, deadline, lease, replica, logs, operations, undeclared =
  unpack_bytes('<ddddddddd', ARGV[1])
local across_slots = undeclared > 0
if across_slots then KEYS = { unpack(ARGV, #ARGV - undeclared + 1) } end
if now == 0 then
  local time = redis.pcall('TIME')
  if time.err then
    -- Some managed stores refuse TIME. The expiry that they give a key tells their time as well.
    local key = KEYS[3 * logs + 1]
    local left = call('PTTL', key)
    if left == -2 then call('ZADD', key, '0', '') end
    if left < 0 then call('PEXPIRE', key, '60000') end
    now = call('PEXPIRETIME', key) - (left < 0 and 60000 or left) + offset
    if left == -2 then call('UNLINK', key) elseif left == -1 then call('PERSIST', key) end
  else
    now = time[1] * 1000 + floor(time[2] / 1000) + offset
  end
end
if now > deadline or now < earliest then
  return redis.error_reply("LATE the call came after its deadline, or the store's clock has stepped")
end

-- How far each of a log's other keys is from it in KEYS.
local BAN, OVERRIDE, SUMS, BUSY = logs, 2 * logs, 3 * logs, 4 * logs
-- Freeing a long log stops the server, so it outlives its entries, and a replica unlinks it meanwhile.
local LONG_LOG, LONG_LOG_GRACE = 10000, 60000
local ANSWER = '<ddddddddds'
-- The entries that this call may still read or remove in bulk.
local budget = 1000

-- Left to itself, Redis may write a round number as 1e+8, and then refuse it.
local function digits_of(number) return format('%d', number) end
local function id_head_of(time) return format('%08x-%04x', floor(time / 65536), time % 65536) end

-- Most logs have no ban, override or sums, so one look usually settles it for the whole call.
local any_companions = not across_slots and call('EXISTS', unpack(KEYS, BAN + 1, BUSY)) > 0

-- Defining these costs as much as a few decisions, so it waits until one is needed.
local function define_run()
  local max, min = math.max, math.min
  local function memo(make)
    return setmetatable({}, { __index = function(known, key) known[key] = make(key) return known[key] end })
  end
  local digits, id_head = memo(digits_of), memo(id_head_of)
  -- Raised by an operation that has made progress, but must be sent again to finish.
  local AGAIN = { err = 'AGAIN' }
  -- include window.lua, log.lua, rule.lua, ops.lua
  local decoded = memo(function(shape) return cjson.decode(shape:sub(17)) end)
  return function(k, shape, data)
    local op = decoded[shape]
    local ok, answer = pcall(ops[op.op], k, op, data)
    close_logs()
    return ok, answer, op.rules and #op.rules or 1
  end
end

local score, id_start = digits_of(now), id_head_of(now)
local count, window, expiry

-- `ops.decide` for the commonest request: one sliding limit, a cost of 1 and nothing else. It answers nothing, and
-- records nothing, where it meets anything unusual.
local function decide_plainly(k, id_tail)
  local log, size = KEYS[k], 0
  if any_companions and call('EXISTS', KEYS[k + BAN], KEYS[k + OVERRIDE], KEYS[k + SUMS]) > 0 then return end
  local first = call('ZRANGE', log, '0', '0', 'WITHSCORES')
  local oldest = tonumber(first[2])
  if oldest then
    if #first[1] > 36 then return end
    size = call('ZCARD', log)
    if oldest <= now - window then
      local start = digits_of(now - window)
      if size > budget and call('ZCOUNT', log, '-inf', start) > budget then return end
      local expired = call('ZREMRANGEBYSCORE', log, '-inf', start)
      size, budget = size - expired, budget - expired
      oldest = tonumber(call('ZRANGE', log, '0', '0', 'WITHSCORES')[2])
    end
  end
  oldest = oldest or now
  if size > count or oldest > now or oldest % 1 ~= 0 then return end
  local frees_at = oldest + window
  if size == count then return pack('<ddddddddddds', now, now, 1, frees_at, 0, size, frees_at, size, size, 0, 0, '') end
  call('ZADD', log, score, id_start .. id_tail)
  local expires = size + 1 < LONG_LOG and expiry or digits_of(expiry + LONG_LOG_GRACE)
  -- To GT, a key without an expiry has the latest of all.
  if size == 0 or call('PEXPIREAT', log, expires, 'GT') == 0 then call('PEXPIREAT', log, expires, 'NX') end
  -- The full answer would cost the store 5% more.
  return pack('<ddd', now, size + 1, frees_at)
end

local answers, k, at = {}, 1, 3
local shape, run
local same_shape_until = 0
for n = 1, operations do
  local ok, answer, its_logs = true, nil, 1
  if n > same_shape_until then
    shape, same_shape_until, at = ARGV[at], n + ARGV[at + 1] - 1, at + 2
    count, window = unpack_bytes('<dd', shape)
    if count > 0 then expiry = digits_of(now + window - offset) end
  end
  local data = ARGV[at]
  if across_slots then
    -- This fails, before anything is written, if the slot is on another node or on its way there.
    local found = redis.pcall('EXISTS', KEYS[k + BAN], KEYS[k + OVERRIDE], KEYS[k + SUMS])
    if type(found) == 'table' then answer = { ok = 'ELSEWHERE' } else any_companions = found > 0 end
  end
  if count > 0 and #data == 23 and not answer then ok, answer = pcall(decide_plainly, k, data) end
  if ok and not answer then
    run = run or define_run()
    ok, answer, its_logs = run(k, shape, data)
  end
  if not ok then
    local problem = type(answer) == 'table' and answer.err or tostring(answer)
    -- Somebody's string under a log's name spoils that log alone.
    if problem:find('WRONGTYPE') then answer = false
    elseif problem == 'AGAIN' then answer = { ok = problem }
    else return redis.error_reply(problem) end
  end
  answers[n], k, at = answer == nil and 0 or answer, k + its_logs, at + 1
end
return answers
