-- The rule, as `local/decide.rs` states it.

local ops = {}

local function set_companion(key, member, ends)
  any_companions = true
  call('UNLINK', key)
  call('ZADD', key, digits[ends], member)
  expire_at(key, ends)
end

local UNITS = { ms = 1, s = 1000, min = 60000, h = 3600000, d = DAY_LENGTH }
local PERIODS = { ['calendar day'] = CALENDAR_DAY, ['calendar week'] = CALENDAR_WEEK, month = CALENDAR_MONTH }

-- Limits as RL.OVERRIDE writes them, or nothing for any other text.
local function parse_limits(text)
  local limits, longest = {}, 0
  local rest = (text .. ', '):gsub('([1-9]%d*)/(%d*)(%l[%l ]*), ', function(count, length, unit)
    local window = length == '' and PERIODS[unit] or (tonumber(length) or 1) * (UNITS[unit] or 0)
    if window >= 0 and window <= longest then return end
    limits[#limits + 1], longest = { count = tonumber(count), window = window }, max(longest, window)
    return ''
  end)
  return (rest == '' or text == 'unlimited') and limits
end

local any_ban_or_override

local function set_ban(k, ends)
  any_ban_or_override = true
  set_companion(KEYS[k + BAN], id_head[ends] .. NO_ID_TAIL, ends)
end

-- The ban and the override that are in force, and the limits and the retention that follow. A time of 0 means none.
local function read_client(k, terms)
  local client = { limits = terms.limits, retention = terms.retention, banned_until = 0, overridden_until = 0, override = '',
    log = false, cost = 0, fits_at = 0, retry_at = 0, cause = 0 }
  if any_ban_or_override == nil then
    any_ban_or_override = across_slots or any_companions and call('EXISTS', unpack(KEYS, BAN + 1, SUMS)) > 0
  end
  if not (any_companions and any_ban_or_override) or call('EXISTS', KEYS[k + BAN], KEYS[k + OVERRIDE]) == 0 then return client end
  local banned_until = time_at(KEYS[k + BAN], '-1') or 0
  if banned_until > now then client.banned_until = banned_until end
  local overridden_until, text = time_at(KEYS[k + OVERRIDE], '-1')
  local limits = text and overridden_until > now and parse_limits(text)
  if limits then
    client.limits, client.overridden_until, client.override = limits, overridden_until, text
    client.retention = retention_with(terms.retention, limits)
  end
  return client
end

local function catch_up(log, limits)
  for i = 1, log.sums and #limits or 0 do
    local _, _, is_exact = measure(log, limits[i].window, now)
    if not is_exact then error(AGAIN) end
  end
end

-- What is used of a limit, and when more is next free.
local function usage(log, limit, time)
  local count, extra = measure(log, limit.window, time)
  local used = count + extra
  local next_to_leave = used > 0 and last_time_over(log, limit.window, time, min(used, limit.count) - 1)
  return used, next_to_leave and window_end(limit.window, next_to_leave) or time
end

-- A cost above a limit never fits, and is told to come back a window after `latest`.
local function fit_time(log, limits, cost, latest)
  catch_up(log, limits)
  local fits_at = 0
  for i = 1, #limits do
    local limit = limits[i]
    local must_leave = cost > limit.count and latest or last_time_over(log, limit.window, now, limit.count - cost)
    if must_leave then fits_at = max(fits_at, window_end(limit.window, must_leave)) end
  end
  return fits_at
end

-- A request in flight is scored by the end of its lease, which its replica renews. A take's may end later.
local function take_slot(busy, id, from)
  call('ZREMRANGEBYSCORE', busy, '-inf', digits[now])
  call('ZADD', busy, 'GT', digits[from + lease], id)
  expire_at(busy, (time_at(busy, '-1')))
end

local function count_in_flight(k) return call('ZCOUNT', KEYS[k + BUSY], '(' .. digits[now], '+inf') end

-- Whether a request that still counts may yet be given back.
local function has_unsettled(k, limits)
  local retention = retention_with({ 0 }, limits)
  for _, id in ipairs(call('ZREVRANGEBYSCORE', KEYS[k + BUSY], '+inf', '(' .. digits[now], 'LIMIT', '0', SMALLEST_STEP)) do
    if retention_end(retention, time_of_id(id) or now) > now then return true end
  end
end

local function never_fits(limits, cost)
  for _, limit in ipairs(limits) do
    if cost > limit.count then return true end
  end
end

local ADMITTED, OVER_LIMIT, BANNED, TOO_BUSY = 0, 1, 2, 3

local function check(k, rule, cost)
  local client, max_wait = read_client(k, rule), rule.max_wait or 0
  local limits, fits_at = client.limits, 0
  if limits[1] then
    client.log = open_log(k, rule, client.retention)
    trim(client.log)
    fits_at = fit_time(client.log, limits, cost, now + max_wait)
    if fits_at > now + max_wait and recount(client.log) then fits_at = fit_time(client.log, limits, cost, now + max_wait) end
  end
  local over_limit = fits_at > now + max_wait
  if over_limit and rule.ban and client.banned_until == 0 and not never_fits(limits, cost)
    and not (rule.settles_later and has_unsettled(k, limits)) then
    client.banned_until = now + rule.ban
    set_ban(k, client.banned_until)
  end
  client.cost, client.fits_at, client.retry_at = cost, fits_at, max(fits_at - max_wait, client.banned_until)
  client.cause = client.banned_until > 0 and BANNED or over_limit and OVER_LIMIT
    or rule.concurrent and count_in_flight(k) >= rule.concurrent and TOO_BUSY or ADMITTED
  return client
end

-- `id` is nothing unless the request is to be recorded.
local function commit(k, rule, client, id, time, merge_age)
  local log, is_recorded = client.log, id and client.cause == ADMITTED
  if is_recorded and rule.holds_slot then take_slot(KEYS[k + BUSY], id, time + (rule.lease or lease) - lease) end
  local tightest, least, its_used, its_frees_at, used_of_longest = 1, math.huge, 0, 0, 0
  if log then
    if is_recorded and client.cost > 0 then
      add_entry(log, id, time, client.cost)
      log.expiry = expiry_after(log, time)
      -- GT fails where a later entry has set the expiry, and also where there is none.
      if log.size == 1 then expire_at(log.key, log.expiry)
      elseif not expire_at(log.key, log.expiry, 'GT') then expire(log) end
    else
      expire(log)
    end
    merge_days(log, merge_age)
    for i = 1, #client.limits do
      local limit = client.limits[i]
      local used, frees_at = usage(log, limit, time)
      local left = max(limit.count - used, 0)
      used_of_longest = used
      if left < least or (left == least and frees_at > its_frees_at) then
        tightest, least, its_used, its_frees_at = i, left, used, frees_at
      end
    end
  end
  return pack(ANSWER, client.cause, client.retry_at, tightest - 1, its_used, its_frees_at, log and log.size or 0,
    used_of_longest, client.banned_until, client.overridden_until, client.override)
end

-- Checks every log of a request, then adds to all of them or to none. `data` is its id less the millisecond, and then
-- its costs unless all are 1.
function ops.decide(k, op, data)
  local clients, release, is_admitted = {}, now, true
  for i = 1, #op.rules do
    local rule = op.rules[i]
    clients[i] = check(k + i - 1, rule, #data > 23 and unpack_bytes('<d', data, 16 + 8 * i) or 1)
    if not rule.shadow then
      release, is_admitted = max(release, clients[i].fits_at), is_admitted and clients[i].cause == ADMITTED
    end
  end
  local id = is_admitted and not op.peek and id_head[release] .. data:sub(1, 23)
  local time = is_admitted and release or now
  local answer = pack('<dd', now, time)
  for i = 1, #op.rules do answer = answer .. commit(k + i - 1, op.rules[i], clients[i], id, time, op.merge_age or 0) end
  return answer
end

function ops.extend_ban(k, op)
  if (time_at(KEYS[k + BAN], '-1') or 0) < now + op.length then set_ban(k, now + op.length) end
end

-- As `local/adjust.rs` has it. Answers how much is left to give back, if a step was not enough.
function ops.refund(k, op, data)
  local client, left, starts = read_client(k, op.terms), unpack_bytes('<d', data), {}
  for i, limit in ipairs(client.limits) do starts[i] = window_start(limit.window, now) end
  if not starts[1] then return 0 end
  table.sort(starts)
  local log, is_unfinished = open_log(k, op.terms, client.retention), false
  for i = #starts, 1, -1 do
    left, is_unfinished = take_oldest(log, starts[i], left)
    if left == 0 or is_unfinished then break end
  end
  expire(log)
  return is_unfinished and left or 0
end
