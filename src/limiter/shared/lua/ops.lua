-- What else is done to logs. `op.rs` describes each operation.

local function open_terms(k, op) return open_log(k, op.terms, op.terms.retention) end

local function expire_no_sooner(log)
  expire(log, 'GT')
  if not log.expiry then expire(log, 'NX') end
end

-- The weight of the member with this id, if the log has one. Such a member sorts just after the bare id.
local function weight_of_id(log, id, time)
  if call('ZADD', log.key, digits[time], id) == 0 then return 1 end
  local next_rank = digits[call('ZRANK', log.key, id) + 1]
  local following = call('ZRANGE', log.key, next_rank, next_rank)[1]
  call('ZREM', log.key, id)
  return following and following:sub(1, 37) == id .. ':' and weight_of(following)
end

-- As `EntryId::settled` and `EntryId::is_take`.
local function settled(id) return id:sub(1, 15) .. 'e' .. id:sub(17) end
local function is_take(id) return id:find('^[89ab]', 16) end

function ops.add(k, op, data)
  local log, at = open_terms(k, op), 1
  while at < #data do
    local id, weight, day_total
    id, weight, day_total, at = unpack_bytes('<c36dd', data, at)
    local time = time_of_id(id)
    if is_take(id) and weight_of_id(log, settled(id), time) then
      weight = 0
    elseif log.has_calendar and day_total > 0 then
      local share = tonumber(call('ZSCORE', KEYS[k + SUMS], share_of(time))) or 0
      weight = time >= log.shares_since and min(weight, day_total - share) or 0
      while weight > 0 and weight_of_id(log, id, time) do id = id:sub(1, 28) .. format('%08x', math.random(2 ^ 31 - 1)) end
    elseif (weight > 1 or log.sums) and weight_of_id(log, id, time) then
      weight = 0
    end
    if weight > 0 then add_entry(log, id, time, weight) end
  end
  expire_no_sooner(log)
  merge_days(log, op.merge_age or 0)
end

function ops.settle(k, op, data)
  local id, reserved, spent = unpack_bytes('<c36dd', data)
  if op.releases_slot then call('ZREM', KEYS[k + BUSY], id) end
  if spent >= reserved and #op.terms.retention == 1 then return end
  local log = open_terms(k, op)
  if spent < reserved then
    lighten_entry(log, id, reserved, spent)
    expire(log)
  end
  merge_days(log, op.merge_age or 0)
end

-- As `local/correct.rs` has it.
function ops.correct(k, op, data)
  local id, excess_id, reserved, cost, ceiling = unpack_bytes('<c36c36ddd', data)
  local client, time = read_client(k, op.terms), time_of_id(id)
  local log, settled_id = open_log(k, op.terms, client.retention), settled(id)
  local lease_end = call('ZSCORE', KEYS[k + BUSY], id)
  if lease_end then call('ZREM', KEYS[k + BUSY], id) end
  -- After an outage, the take's replica restores its lease without knowing that another has settled it.
  local present = time > log.start and weight_of_id(log, id, time)
  if not present and (not lease_end or tonumber(lease_end) <= now or weight_of_id(log, settled_id, time)) then return 0 end
  reserved = present or reserved
  if reserved == 0 then return 1 end
  for _, limit in ipairs(client.overridden_until > 0 and client.limits or NONE) do ceiling = max(ceiling, limit.count) end
  local kept, excess = min(cost, reserved), min(cost, ceiling) - reserved
  if present then
    if kept > 0 then add_member(log, member_of(settled_id, kept), time, kept) end
    remove_member(log, member_of(id, reserved), time, reserved)
    add_to_share(log, time, kept - reserved)
  end
  if excess > 0 then add_entry(log, excess_id, time_of_id(excess_id), excess) end
  expire(log)
  merge_days(log, 0)
  return 1
end

local members_by_id_tail = memo(function(range)
  local found, key, from, to = {}, range:match('(.*) (.*) (.*)')
  for _, member in ipairs(call('ZREVRANGEBYSCORE', key, to, from, 'LIMIT', '0', '2000')) do
    found[member:sub(14, 36)] = member
  end
  return found
end)

function ops.undo(k, op, id_tail)
  local member = members_by_id_tail[format('%s %d %d', KEYS[k], op.from, op.to)][id_tail]
  if member and op.cost > 0 then lighten_entry(open_terms(k, op), member:sub(1, 36), op.cost, 0) end
  local slot = members_by_id_tail[KEYS[k + BUSY] .. ' -inf +inf'][id_tail]
  if slot then call('ZREM', KEYS[k + BUSY], slot) end
end

function ops.hold(k, op, ids)
  for at = 1, #ids, 36 do
    local id = ids:sub(at, at + 35)
    if op.even_if_gone or call('ZSCORE', KEYS[k + BUSY], id) then take_slot(KEYS[k + BUSY], id, max(now, time_of_id(id))) end
  end
end

local COMPANIONS = { log = 0, [':ban'] = BAN, [':override'] = OVERRIDE, sums = SUMS }

function ops.set_companion(k, op, member)
  any_ban_or_override = true
  set_companion(KEYS[k + COMPANIONS[op.companion]], member, now + op.length)
end

function ops.restore_companion(k, op, member)
  local key = KEYS[k + COMPANIONS[op.companion]]
  any_ban_or_override = true
  if op.ends > now and call('EXISTS', key) == 0 then set_companion(key, member, op.ends) end
end

function ops.delete(k, op)
  local deleted = 0
  for _, name in ipairs(op.keys) do deleted = deleted + call('UNLINK', KEYS[k + COMPANIONS[name]]) end
  return deleted
end

function ops.edited(k, op)
  local log = open_log(k, op.terms, read_client(k, op.terms).retention)
  if op.edit == 'weights' or (op.edit == 'entries' and log.sums) then forget_sums(log) end
  if op.edit ~= 'key' then expire(log, 'GT') end
end

function ops.trim(k, op)
  local log = open_log(k, op.terms, read_client(k, op.terms).retention)
  trim(log)
  expire(log, 'GT')
  return log.size
end

function ops.count(k, op)
  local log, most_extra = open_terms(k, op), 0
  for _, sum in ipairs(log.sums or NONE) do most_extra = max(most_extra, sum.extra) end
  return min(call('ZCOUNT', log.key, '(' .. digits[log.start], '+inf') + most_extra, MAX_WEIGHT)
end

function ops.inspect(k, op)
  local client = read_client(k, op.terms)
  local share = #client.retention > 1 and (tonumber(call('ZSCORE', KEYS[k + SUMS], share_of(now))) or 0)
  return { time_at(KEYS[k], '0') or false, share, client.banned_until, client.overridden_until, client.override }
end

function ops.status(k, op)
  local client, usages = read_client(k, op.terms), {}
  local log = open_log(k, op.terms, client.retention)
  recount(log)
  catch_up(log, client.limits)
  for i, limit in ipairs(client.limits) do
    local used, frees_at = usage(log, limit, now)
    usages[2 * i - 1], usages[2 * i] = min(used, 2 ^ 62), frees_at
  end
  return { now, usages, count_in_flight(k), client.banned_until, client.overridden_until, client.override }
end

function ops.note_edit(k, op, log)
  call('ZADD', KEYS[k], digits[now], log)
  call('ZREMRANGEBYRANK', KEYS[k], '0', digits[-op.most - 1])
  expire_at(KEYS[k], now + op.lasts)
  return now
end

function ops.edits(k, op)
  return { now, call('ZRANGEBYSCORE', KEYS[k], digits[op.since], '+inf', 'WITHSCORES') }
end

function ops.clock(k, op)
  if op.seen > 0 then call('ZADD', KEYS[k], 'GT', digits[op.seen], 'seen') end
  if op.new_offset then call('ZADD', KEYS[k], digits[op.new_offset], 'offset', digits[op.seen], 'seen') end
  local stored = call('ZMSCORE', KEYS[k], 'offset', 'seen')
  local its_offset = tonumber(stored[1]) or 0
  if its_offset == 0 then call('PEXPIRE', KEYS[k], digits[DAY_LENGTH]) else call('PERSIST', KEYS[k]) end
  return { now - offset + its_offset, its_offset, tonumber(stored[2]) or false }
end
