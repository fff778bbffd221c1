-- The rule, as `local/decide.rs` and `local/window.rs` state it. `call.lua` includes this file.

local function id_plus(id, steps)
  return steps == 0 and id or id:sub(1, 28) .. format('%08x', tonumber(id:sub(29), 16) + steps)
end

local function time_at(key, rank)
  local entry = call('ZRANGE', key, rank, rank, 'WITHSCORES')
  if entry[1] then return math.ceil(max(0, min(entry[2], 2 ^ 48 - 1))), entry[1] end
end

local function expire_after_newest(key, retention)
  local newest = time_at(key, '-1')
  if newest then call('PEXPIREAT', key, digits[newest + retention]) end
end

local function mark(key, member, ends)
  call('DEL', key)
  call('ZADD', key, digits[ends], member)
  call('PEXPIREAT', key, digits[ends])
end

local UNITS = { ms = 1, s = 1000, min = 60000, h = 3600000, d = 86400000 }

-- The limits in force, as count, window, count, window...; when a ban ends; when an override ends, and its text.
local function terms(k, limits)
  if not any_marks or call('EXISTS', KEYS[k + 1], KEYS[k + 2]) == 0 then return limits, 0, 0, '' end
  local banned_until = time_at(KEYS[k + 1], '-1') or 0
  local overridden_until, text = time_at(KEYS[k + 2], '-1')
  if banned_until <= now then banned_until = 0 end
  if not text or overridden_until <= now then return limits, banned_until, 0, '' end
  local given = {}
  local rest = (text .. ', '):gsub('([1-9]%d*)/(%d*)(%l+), ', function(count, length, unit)
    local window = (tonumber(length) or 1) * (UNITS[unit] or 0)
    if window <= (given[#given] or 0) then return end
    given[#given + 1], given[#given + 2] = tonumber(count), window
    return ''
  end)
  if rest ~= '' and text ~= 'unlimited' then return limits, banned_until, 0, '' end
  return given, banned_until, overridden_until, text
end

-- The time of the entry that has `newer` entries after it.
local function time_from_end(log, size, oldest, newer)
  if newer == size - 1 then return oldest elseif newer < size then return (time_at(log, digits[-newer - 1])) end
end

local function usage(log, size, oldest, count, window, time)
  local used = size
  if size > 0 and oldest <= time - window then used = call('ZCOUNT', log, '(' .. digits[time - window], '+inf') end
  return used, used > 0 and time_from_end(log, size, oldest, min(used, count) - 1) + window or time
end

-- A request in flight is scored by the end of its lease, which its replica renews.
local function take_slot(busy, id, from)
  call('ZREMRANGEBYSCORE', busy, '-inf', digits[now])
  call('ZADD', busy, digits[from + lease], id)
  expire_after_newest(busy, 0)
end

local function has_unsettled(busy, window)
  for _, id in ipairs(call('ZRANGEBYSCORE', busy, '(' .. digits[now], '+inf')) do
    if (tonumber(id:sub(1, 8) .. id:sub(10, 13), 16) or now) + window > now then return true end
  end
end

local LIMIT, BAN, BUSY = 1, 2, 3

local function check(k, rule)
  local cost, retention, patience, concurrent, ban, settles_later = rule[1], rule[2], rule[3], rule[4], rule[5], rule[6]
  local limits, banned_until, overridden_until, override = terms(k, rule[9])
  local log, longest, size, oldest, fits_at, ready_at = KEYS[k], limits[#limits], 0, nil, 0, now
  if longest then
    retention, oldest = max(retention, longest), time_at(log, '0')
    if oldest and oldest <= now - retention then
      call('ZREMRANGEBYSCORE', log, '-inf', digits[now - retention])
      oldest = time_at(log, '0')
    end
  end
  if oldest then
    size = call('ZCARD', log)
    for i = 1, #limits, 2 do
      local must_leave = time_from_end(log, size, oldest, max(limits[i] - cost, 0))
      if must_leave then fits_at = max(fits_at, must_leave + limits[i + 1]) end
    end
    if patience > 0 then ready_at = max(now, fits_at, min(time_from_end(log, size, oldest, 0), now + patience)) end
  end
  local over_limit = fits_at > now + patience
  if over_limit and banned_until == 0 and ban > 0 and not (settles_later and has_unsettled(KEYS[k + 3], longest)) then
    banned_until, any_marks = now + ban, true
    mark(KEYS[k + 1], id_head[banned_until] .. '-7000-8000-000000000000', banned_until)
  end
  local cause, retry_at = 0, max(fits_at - patience, banned_until)
  if banned_until > 0 then cause = BAN
  elseif over_limit then cause = LIMIT
  elseif concurrent > 0 and call('ZCOUNT', KEYS[k + 3], '(' .. digits[now], '+inf') >= concurrent then cause = BUSY end
  return { cause, ready_at, retry_at, limits, retention, size, oldest or false, banned_until, overridden_until, override }
end

local function commit(k, rule, found, id, time)
  local cause, _, retry_at, limits, retention, size, oldest, banned_until, overridden_until, override = unpack(found)
  local log, cost, tracks_flight, recorded = KEYS[k], rule[1], rule[7], id and cause == 0
  if recorded and tracks_flight then take_slot(KEYS[k + 3], id, time) end
  if recorded and limits[1] then
    for step = 0, cost - 1 do call('ZADD', log, digits[time], id_plus(id, step)) end
    if size == 0 then call('PEXPIREAT', log, digits[time + retention])
    elseif call('PEXPIREAT', log, digits[time + retention], 'GT') == 0 then expire_after_newest(log, retention) end
    size, oldest = size + cost, min(oldest or time, time)
  elseif size > 0 then
    expire_after_newest(log, retention)
  end
  local tightest, least, its_used, its_frees_at = 0, math.huge, 0, 0
  for i = 1, #limits, 2 do
    local used, frees_at = usage(log, size, oldest, limits[i], limits[i + 1], time)
    local left = max(limits[i] - used, 0)
    if left < least or (left == least and frees_at > its_frees_at) then
      tightest, least, its_used, its_frees_at = (i - 1) / 2, left, used, frees_at
    end
  end
  return pack('<ddddddds', cause, retry_at, tightest, its_used, its_frees_at, banned_until, overridden_until, override)
end

local ops = {}

-- Checks every log of a request, then adds to all of them or to none. `tail` is its id, less the millisecond.
function ops.decide(k, tail, rules)
  local found, release, admitted = {}, now, true
  for i = 1, #rules do
    found[i] = check(k + 4 * i - 4, rules[i])
    local shadow = rules[i][8]
    if not shadow then release, admitted = max(release, found[i][2]), admitted and found[i][1] == 0 end
  end
  local id, time = admitted and id_head[release] .. tail, admitted and release or now
  local answer = pack('<dd', now, time)
  for i = 1, #rules do answer = answer .. commit(k + 4 * i - 4, rules[i], found[i], id, time) end
  return answer
end
