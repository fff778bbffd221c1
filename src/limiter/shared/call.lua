#!lua
-- Runs one call. The first line makes a replica, or a server that is out of memory, turn it away before any of it runs.
--
-- KEYS: for each log, the log, its ban, its override and its requests in flight.
-- ARGV: the time, if the server's is not to be used; the time after which the caller has given up; the lease of a slot;
-- then for each operation its shape, or nothing to repeat the last, and a text. A shape is two doubles, the count and
-- window of a plain decision or else zeros, and then `[name, logs, arguments...]` in JSON.
local KEYS, ARGV, call = KEYS, ARGV, redis.call
local format, pack, floor = string.format, struct.pack, math.floor

local now = tonumber(ARGV[1])
if not now then
  local time = call('TIME')
  now = time[1] * 1000 + floor(time[2] / 1000)
end
if now > tonumber(ARGV[2]) then return redis.error_reply('LATE the call came after its deadline') end

-- Left to itself, Redis may write a round number as 1e+8, and then refuse it.
local function digits_of(number) return format('%d', number) end
local function id_head_of(time) return format('%08x-%04x', floor(time / 65536), time % 65536) end

-- Few clients have a ban or an override, so one look usually settles it for the whole call.
local marks = { KEYS[2], KEYS[3] }
for n = 2, #KEYS / 4 do marks[2 * n - 1], marks[2 * n] = KEYS[4 * n - 2], KEYS[4 * n - 1] end
local any_marks = call('EXISTS', unpack(marks)) > 0

-- Defining these costs as much as a few decisions, so it waits until one is needed.
local function define_ops()
  local function memo(make)
    return setmetatable({}, { __index = function(known, key) known[key] = make(key) return known[key] end })
  end
  local digits, id_head, lease, max, min = memo(digits_of), memo(id_head_of), tonumber(ARGV[3]), math.max, math.min
  -- include rule.lua, ops.lua
  return ops, memo(function(shape) return cjson.decode(shape:sub(17)) end)
end

local score, head, count, window, expiry = digits_of(now), id_head_of(now)

-- `ops.decide` for the commonest request, at two thirds of the cost: one limit, a cost of 1 and nothing else. It
-- answers nothing, and records nothing, where it meets anything unusual.
local function decide_plainly(k, tail)
  local log, size = KEYS[k], 0
  if any_marks and call('EXISTS', KEYS[k + 1], KEYS[k + 2]) > 0 then return end
  local oldest = tonumber(call('ZRANGE', log, '0', '0', 'WITHSCORES')[2])
  if oldest and oldest <= now - window then
    call('ZREMRANGEBYSCORE', log, '-inf', digits_of(now - window))
    oldest = tonumber(call('ZRANGE', log, '0', '0', 'WITHSCORES')[2])
  end
  if oldest then
    size = call('ZCARD', log)
    if size > count or oldest > now or oldest % 1 ~= 0 then return end
    if size == count then return pack('<ddddddddds', now, now, 1, oldest + window, 0, size, oldest + window, 0, 0, '') end
  end
  call('ZADD', log, score, head .. tail)
  -- To GT, a key without an expiry has the latest of all.
  if size == 0 or call('PEXPIREAT', log, expiry, 'GT') == 0 then call('PEXPIREAT', log, expiry, 'NX') end
  return pack('<ddddddddds', now, now, 0, 0, 0, size + 1, (oldest or now) + window, 0, 0, '')
end

local answers, k, shape, ops, decoded = {}, 1
for n = 1, (#ARGV - 3) / 2 do
  local text, ok, answer, logs = ARGV[2 * n + 3], true, nil, 1
  if ARGV[2 * n + 2] ~= '' then
    shape = ARGV[2 * n + 2]
    count, window = struct.unpack('<dd', shape)
    expiry = digits_of(now + window)
  end
  if count > 0 then ok, answer = pcall(decide_plainly, k, text) end
  if ok and not answer then
    if not ops then ops, decoded = define_ops() end
    local op = decoded[shape]
    logs, ok, answer = op[2], pcall(ops[op[1]], k, text, op[3], op[4], op[5], op[6])
  end
  if not ok then
    -- Somebody's string under a log's name spoils that log alone.
    local problem = type(answer) == 'table' and answer.err or tostring(answer)
    if not problem:find('WRONGTYPE') then return redis.error_reply(problem) end
  end
  answers[n], k = ok and (answer or 0), k + 4 * logs
end
return answers
