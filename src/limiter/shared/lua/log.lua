-- One client's log. A member `<id>:<weight>` has that weight, and any other weighs 1.
--
-- Redis counts members, so a log with weights has a second sorted set, its sums. The first member of that is a packed
-- cache: for each window, by how much the log's newest `count` members weigh more than their number. Following a window
-- as it slides reads each entry once. The cache also has the log's size, and starts afresh when that is wrong. An
-- operation pops the cache and adds it back, and a second, empty member keeps the set and its expiry alive meanwhile.
--
-- Entries that only the calendar still counts merge into one a day, and then no longer say whose they were. So the other
-- members of the sums, `<day>:<replica>`, are scored by what each replica has added, and a resync adds only the rest.

local MAX_WEIGHT = 2 ^ 53
-- What an operation may read or remove when the call's budget is spent.
local SMALLEST_STEP = 64
local MOST_WINDOWS = 8
local HEX = '[0-9a-f]'
local ID = '^' .. HEX:rep(8) .. '%-' .. HEX:rep(4) .. '%-7' .. HEX:rep(3) .. '%-[89ab]' .. HEX:rep(3) .. '%-' .. HEX:rep(12)
local WEIGHTED = ID .. ':([1-9]%d*)$'
local NONE = {}
local NO_ID_TAIL = '-7000-8000-000000000000'

local function step_size() return max(budget, SMALLEST_STEP) end

local function weight_of(member)
  local weight = #member > 37 and tonumber(member:match(WEIGHTED))
  return weight and weight <= MAX_WEIGHT and weight or 1
end

local function member_of(id, weight) return weight == 1 and id or id .. ':' .. digits[weight] end

local function time_of_id(id) return tonumber(id:sub(1, 8) .. id:sub(10, 13), 16) end

local function time_of_score(score) return math.ceil(max(0, min(score, 2 ^ 48 - 1))) end

local function time_at(key, rank)
  local entry = call('ZRANGE', key, rank, rank, 'WITHSCORES')
  if entry[1] then return time_of_score(entry[2]), entry[1] end
end

local function expire_at(key, time, ...) return call('PEXPIREAT', key, digits[time - offset], ...) == 1 end

local function forget_sums(log)
  log.sums, log.counted_at, log.merged_through, log.is_recounted = {}, now, 0, true
end

local HEADER, SUM = '<dddddd', '<ddd'

-- Says whether the sums fit the log.
local function read_sums(log, packed)
  local size, at
  size, log.oldest, log.counted_at, log.merged_through, log.shares_since, log.sums_expiry, at = unpack_bytes(HEADER, packed)
  log.sums = {}
  while at < #packed do
    local window, count, extra
    window, count, extra, at = unpack_bytes(SUM, packed, at)
    log.sums[#log.sums + 1] = { window = window, count = count, extra = extra, start = false, is_exact = false }
  end
  return size == log.size
end

local opened = {}

-- `terms` say how the log's policy keeps it. An override may make the retention longer than theirs.
local function open_log(k, terms, retention)
  local log = {
    k = k, key = KEYS[k], terms = terms, retention = retention, has_calendar = #retention > 1,
    start = retention_start(retention), size = call('ZCARD', KEYS[k]), oldest = false, expiry = false,
    sums = false, counted_at = 0, merged_through = 0, shares_since = -1, sums_expiry = 0,
  }
  local stored = any_companions and call('ZPOPMIN', KEYS[k + SUMS]) or NONE
  local has_sums = stored[2] == '-inf' and log.size > 0
  if not (has_sums and read_sums(log, stored[1])) then
    local first
    if log.size > 0 then log.oldest, first = time_at(log.key, '0') end
    if stored[1] and not has_sums then call('UNLINK', KEYS[k + SUMS]) end
    if has_sums or terms.has_weights or log.has_calendar or (first and #first > 37) then forget_sums(log) end
  end
  if log.has_calendar and log.shares_since < 0 then log.shares_since = log.size > 0 and now or 0 end
  opened[#opened + 1] = log
  return log
end

local function write_sums(log)
  local key, is_needed, packed = KEYS[log.k + SUMS], log.size > 0, ''
  for i = 1, #log.sums do
    local sum = log.sums[i]
    if sum.start or (sum.count > 0 and #log.sums <= MOST_WINDOWS) then
      packed = packed .. pack(SUM, sum.window, sum.count, sum.extra)
    end
    if sum.count == log.size and sum.extra == 0 and not (log.terms.has_weights or log.has_calendar) then is_needed = false end
  end
  if not is_needed then return call('UNLINK', key) end
  any_companions = true
  -- The sums must last as long as the log. Lasting a window longer spares setting that each time.
  local expiry = log.expiry or call('PEXPIRETIME', log.key) + offset
  local is_due = expiry > log.sums_expiry or log.sums_expiry == 0
  if is_due then log.sums_expiry = expiry + log.retention[1] end
  packed = pack(HEADER, log.size, log.oldest, log.counted_at, log.merged_through, log.shares_since, log.sums_expiry) .. packed
  if not is_due then return call('ZADD', key, '-inf', packed) end
  call('ZADD', key, '-inf', packed, '+inf', '')
  if expiry - offset > 0 then expire_at(key, log.sums_expiry) end
end

local function close_logs()
  for i = #opened, 1, -1 do
    if opened[i].sums then write_sums(opened[i]) end
    opened[i] = nil
  end
end

local function expiry_after(log, newest)
  return retention_end(log.retention, newest) + (log.size >= LONG_LOG and LONG_LOG_GRACE or 0)
end

-- Makes the log last as long as its newest entry counts. A `condition` is one of PEXPIREAT's.
local function expire(log, ...)
  if log.size == 0 then return end
  local expiry = expiry_after(log, (time_at(log.key, '-1')))
  log.expiry = expire_at(log.key, expiry, ...) and expiry or nil
end

-- Moves a sum by at most `step` entries towards being of the newest `count`, and says whether it got there.
local function move_sum(log, sum, count, step)
  if count == sum.count then return true end
  -- Past 2^53 a sum is rounded, and subtracting would keep the error.
  if count < sum.count and (count < sum.count - count or sum.extra >= MAX_WEIGHT) then sum.count, sum.extra = 0, 0 end
  local direction = count > sum.count and 1 or -1
  step = min(step, direction * (count - sum.count))
  if step > 0 then
    local newer = direction > 0 and sum.count or sum.count - step
    for _, member in ipairs(call('ZRANGE', log.key, digits[-newer - step], digits[-newer - 1])) do
      sum.extra = sum.extra + direction * (weight_of(member) - 1)
    end
    sum.count, budget = sum.count + direction * step, budget - step
  end
  return sum.count == count
end

-- The number of entries in the window at `time`, by how much they weigh more, and whether that is known yet.
local function measure(log, window, time)
  local start, sums, sum = window_start(window, time), log.sums or NONE, nil
  for i = 1, #sums do
    if sums[i].window == window then sum = sums[i] end
  end
  if sum and sum.start == start and sum.is_exact then return sum.count, sum.extra, true end
  local count = log.size
  if count > 0 and log.oldest <= start then count = call('ZCOUNT', log.key, '(' .. digits[start], '+inf') end
  if not log.sums then return count, 0, true end
  if count == log.size and count > 0 and log.oldest <= start then log.oldest = time_at(log.key, '0') end
  if not sum then
    sum = { window = window, count = 0, extra = 0 }
    log.sums[#log.sums + 1] = sum
  end
  sum.start, sum.is_exact = start, move_sum(log, sum, count, step_size())
  return count, sum.extra, sum.is_exact
end

-- The time of the newest entry in the window that must leave so that no more than `weight` stays, if any must. Where
-- finding it would take too long, the entries not yet read are taken to weigh 1, which gives a later time.
local function last_time_over(log, window, time, weight)
  local count, extra = log.size, 0
  if log.sums then count, extra = measure(log, window, time) end
  local over, read, page = count + extra - weight, 0, 4
  if over <= 0 then return end
  local most = extra > 0 and over > 1 and min(count, step_size()) or 0
  while over > 0 and read < most do
    local rank = log.size - count + read
    for _, member in ipairs(call('ZRANGE', log.key, digits[rank], digits[rank + min(page, most - read) - 1])) do
      if over > 0 then over, read = over - weight_of(member), read + 1 end
    end
    page = page * 4
  end
  budget = budget - read
  local rank = min(log.size - count + read + max(over, 0), log.size) - 1
  return rank == 0 and log.oldest or (time_at(log.key, digits[rank]))
end

-- An edit that left the size as it was goes unseen, so sums are counted again before they refuse or are reported. That
-- is done for a long log only as often as costs the store next to nothing.
local function recount(log)
  if not log.sums or log.is_recounted then return false end
  if log.size > SMALLEST_STEP and now - log.counted_at < 10 * log.size then return false end
  local merged_through = log.merged_through
  forget_sums(log)
  log.merged_through, log.oldest = merged_through, time_at(log.key, '0')
  return true
end

local function share_of(time) return digits[day_number(time)] .. ':' .. digits[replica] end

local function forget_old_shares(log)
  local first_day = day_number(log.start + 1)
  if day_number(log.oldest) == first_day then return end
  for _, share in ipairs(call('ZRANGE', KEYS[log.k + SUMS], '0', '999')) do
    if (tonumber(share:match('^%d+')) or first_day) < first_day then call('ZREM', KEYS[log.k + SUMS], share) end
  end
end

-- Removes a step's worth of the entries that no window counts.
local function trim(log)
  if log.size == 0 or log.oldest > log.start then return end
  if log.has_calendar then forget_old_shares(log) end
  local expired = call('ZCOUNT', log.key, '-inf', digits[log.start])
  if expired == 0 then return end
  if expired == log.size then
    call('UNLINK', log.key)
    log.size, log.oldest = 0, nil
    return log.sums and forget_sums(log)
  end
  expired = min(expired, step_size())
  for _, sum in ipairs(log.sums or NONE) do
    if sum.count > log.size - expired then move_sum(log, sum, log.size - expired, expired) end
  end
  call('ZREMRANGEBYRANK', log.key, '0', digits[expired - 1])
  log.size, log.oldest, budget = log.size - expired, time_at(log.key, '0'), budget - expired
end

-- Tells the sums of a member that has just been added (1), or is about to be removed (-1).
local function update_sums(log, member, time, weight, direction)
  local sums, newer = log.sums or NONE, nil
  for i = 1, #sums do
    local sum = sums[i]
    if sum.count < log.size then newer = newer or call('ZREVRANK', log.key, member) end
    if sum.count >= log.size or newer < sum.count + max(direction, 0) then
      if direction < 0 and sum.extra >= MAX_WEIGHT then
        sum.count, sum.extra, sum.is_exact = 0, 0, false
      else
        sum.count, sum.extra = sum.count + direction, sum.extra + direction * (weight - 1)
        sum.is_exact = sum.is_exact and time > sum.start
      end
    end
  end
end

local function add_member(log, member, time, weight)
  if call('ZADD', log.key, digits[time], member) == 0 then return false end
  if weight > 1 and not log.sums then forget_sums(log) end
  update_sums(log, member, time, weight, 1)
  log.size, log.oldest = log.size + 1, min(log.oldest or time, time)
  return true
end

local function remove_member(log, member, time, weight)
  update_sums(log, member, time, weight, -1)
  log.size = log.size - call('ZREM', log.key, member)
  if time <= log.oldest then log.oldest = time_at(log.key, '0') end
end

local function add_to_share(log, time, weight)
  if log.has_calendar then call('ZINCRBY', KEYS[log.k + SUMS], digits[weight], share_of(time)) end
end

local function add_entry(log, id, time, weight)
  if not add_member(log, member_of(id, weight), time, weight) then return end
  add_to_share(log, time, weight)
  if log.has_calendar and time < log.merged_through then log.merged_through = window_start(CALENDAR_DAY, time) end
end

-- Lowers the weight of an entry, or removes it for 0. It does nothing if the entry is gone.
local function lighten_entry(log, id, reserved, spent)
  local member, time = member_of(id, reserved), time_of_id(id)
  if not call('ZSCORE', log.key, member) then return end
  if spent > 0 then add_member(log, member_of(id, spent), time, spent) end
  remove_member(log, member, time, reserved)
  add_to_share(log, time, spent - reserved)
end

-- Takes up to `left` weight from the entries later than `after` and up to now, the oldest first. Returns what it did not
-- take, and whether it stopped at the end of a step.
local function take_oldest(log, after, left)
  local most = min(left, floor(step_size() / 4))
  local found = call('ZRANGEBYSCORE', log.key, '(' .. digits[after], digits[now], 'WITHSCORES', 'LIMIT', '0', digits[most])
  for i = 1, #found, 2 do
    local member, time, weight = found[i], time_of_score(found[i + 1]), weight_of(found[i])
    if weight > left then add_member(log, member_of(member:sub(1, 36), weight - left), time, weight - left) end
    remove_member(log, member, time, weight)
    add_to_share(log, time, -min(weight, left))
    left, budget = max(left - weight, 0), budget - 4
    if left == 0 then break end
  end
  return left, #found == 2 * most
end

local function merge_entries(log, entries)
  if #entries < 2 then return end
  local newest, weight = entries[#entries], 0
  for _, entry in ipairs(entries) do weight = min(weight + entry.weight, MAX_WEIGHT) end
  local id_tail = newest.member:find(ID) and newest.member:sub(14, 36) or NO_ID_TAIL
  -- As `EntryId::merged`.
  local merged = member_of(id_head[newest.time] .. '-7f' .. id_tail:sub(4), weight)
  add_member(log, merged, newest.time, weight)
  for _, entry in ipairs(entries) do
    if entry.member ~= merged then remove_member(log, entry.member, entry.time, entry.weight) end
  end
end

-- Makes one entry of each day's, among those that only the calendar counts and that are at least `age` old. It stops at
-- one that has yet to be settled, since settling finds it by its id.
local function merge_days(log, age)
  local terms = log.terms
  if not log.has_calendar or (terms.settles_later and not terms.holds_slot) then return end
  local through = now - max(log.retention[1], age)
  local found = call('ZRANGEBYSCORE', log.key, digits[log.merged_through], digits[through], 'WITHSCORES',
    'LIMIT', '0', digits[floor(step_size() / 2)])
  local same_day = {}
  local any_in_flight = terms.settles_later or (#found > 2 and call('EXISTS', KEYS[log.k + BUSY]) == 1)
  for i = 1, #found, 2 do
    local entry = { member = found[i], time = time_of_score(found[i + 1]), weight = weight_of(found[i]) }
    local lease_end = any_in_flight and call('ZSCORE', KEYS[log.k + BUSY], entry.member:sub(1, 36))
    if lease_end and tonumber(lease_end) > now then break end
    if same_day[1] and days[entry.time] ~= days[same_day[1].time] then
      merge_entries(log, same_day)
      same_day = {}
    end
    same_day[#same_day + 1], log.merged_through = entry, entry.time
  end
  merge_entries(log, same_day)
  budget = budget - #found
end
