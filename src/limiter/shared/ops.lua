
-- What else is done to logs. `op.rs` describes each operation.

local function time_of(id) return tonumber(id:sub(1, 8) .. id:sub(10, 13), 16) end

local function expire_no_sooner(log, retention)
  local newest = time_at(log, '-1')
  if newest and call('PEXPIRETIME', log) < newest + retention then call('PEXPIREAT', log, digits[newest + retention]) end
end

function ops.add(k, ids, retention)
  for at = 1, #ids, 36 do
    local id = ids:sub(at, at + 35)
    call('ZADD', KEYS[k], digits[time_of(id)], id)
  end
  expire_no_sooner(KEYS[k], retention)
end

function ops.remove(k, id, from, count, retention, lands)
  for step = from, from + count - 1 do call('ZREM', KEYS[k], id_plus(id, step)) end
  if count > 0 then expire_after_newest(KEYS[k], retention) end
  if lands then call('ZREM', KEYS[k + 3], id) end
end

local ids_by_tail = memo(function(range)
  local found, key, from, to = {}, range:match('(.*) (.*) (.*)')
  for _, id in ipairs(call('ZRANGEBYSCORE', key, from, to)) do found[id:sub(14)] = id end
  return found
end)

function ops.undo(k, tail, count, from, to)
  local id = ids_by_tail[format('%s %d %d', KEYS[k], from, to)][tail]
  for step = 0, id and count - 1 or -1 do call('ZREM', KEYS[k], id_plus(id, step)) end
  local slot = ids_by_tail[KEYS[k + 3] .. ' -inf +inf'][tail]
  if slot then call('ZREM', KEYS[k + 3], slot) end
end

function ops.hold(k, ids, even_if_gone)
  for at = 1, #ids, 36 do
    local id = ids:sub(at, at + 35)
    if even_if_gone or call('ZSCORE', KEYS[k + 3], id) then take_slot(KEYS[k + 3], id, max(now, time_of(id))) end
  end
end

function ops.mark(k, member, offset, length, window)
  any_marks = true
  mark(KEYS[k + offset], member, now + length)
  expire_no_sooner(KEYS[k], window)
end

function ops.restore(k, member, offset, ends)
  any_marks = true
  if ends > now and call('EXISTS', KEYS[k + offset]) == 0 then mark(KEYS[k + offset], member, ends) end
end

function ops.delete(k, _, offsets)
  local deleted = 0
  for _, offset in ipairs(offsets) do deleted = deleted + call('DEL', KEYS[k + offset]) end
  return deleted
end

function ops.count(k, _, window)
  return call('ZCOUNT', KEYS[k], '(' .. digits[now - window], '+inf')
end

function ops.inspect(k)
  local _, banned_until, overridden_until, override = terms(k)
  return { time_at(KEYS[k], '0') or 2 ^ 48, banned_until, overridden_until, override }
end

function ops.status(k, _, own_limits)
  local limits, banned_until, overridden_until, override = terms(k, own_limits)
  local size, oldest, usages = call('ZCARD', KEYS[k]), time_at(KEYS[k], '0'), {}
  for i = 1, #limits, 2 do usages[i], usages[i + 1] = usage(KEYS[k], size, oldest, limits[i], limits[i + 1], now) end
  local in_flight = call('ZCOUNT', KEYS[k + 3], '(' .. digits[now], '+inf')
  return { now, usages, in_flight, banned_until, overridden_until, override }
end

function ops.note_edit(k, log, most, retention)
  call('ZADD', KEYS[k], digits[now], log)
  call('ZREMRANGEBYRANK', KEYS[k], '0', digits[-most - 1])
  expire_no_sooner(KEYS[k], retention)
  return now
end

function ops.edits(k, _, since)
  return { now, call('ZRANGEBYSCORE', KEYS[k], digits[since], '+inf', 'WITHSCORES') }
end
