-- Windows, as `policy/window.rs` has them. A sliding window is its length, and a period of the calendar is one of these.
local CALENDAR_DAY, CALENDAR_WEEK, CALENDAR_MONTH = -1, -2, -3
local DAY_LENGTH = 86400000

-- The calendar is doubles: the number of its first day, then four times the start of each day, plus 1 if it starts a
-- week, plus 2 if it starts a month.
local last_day = #ARGV[2] / 8 - 2

local function day_start(day)
  local packed = unpack_bytes('<d', ARGV[2], 9 + 8 * day)
  return floor(packed / 4), packed % 4
end

-- The place in the calendar of the day that holds a time. Beyond either end it is an estimate.
local days = memo(function(time)
  if last_day < 0 then error(AGAIN) end
  local day = floor((time - day_start(0)) / DAY_LENGTH)
  if day < 1 or day >= last_day then return day end
  return time < day_start(day) and day - 1 or time >= day_start(day + 1) and day + 1 or day
end)

local function day_number(time) return days[time] + unpack_bytes('<d', ARGV[2]) end

-- For each period, the nearest time at which one starts, from a day on in one direction.
local function boundaries(direction)
  return memo(function(period)
    return memo(function(from)
      for day = from, direction > 0 and last_day or 0, direction do
        if day < 0 or day > last_day then break end
        local start, flags = day_start(day)
        if period == CALENDAR_DAY or (period == CALENDAR_WEEK and flags % 2 == 1)
          or (period == CALENDAR_MONTH and flags >= 2) then return start end
      end
      return day_start(0) + (from + direction * 32) * DAY_LENGTH
    end)
  end)
end
local period_starts, period_ends

-- Entries up to this time are outside the window at `time`.
local function window_start(window, time)
  if window >= 0 then return time - window end
  period_starts = period_starts or boundaries(-1)
  return period_starts[window][days[time]] - 1
end

-- When an entry of this time leaves the window.
local function window_end(window, time)
  if window >= 0 then return time + window end
  period_ends = period_ends or boundaries(1)
  return period_ends[window][days[time] + 1]
end

-- A retention is a list of windows: the longest sliding one, then any periods.
local function retention_start(retention)
  local start = now
  for i = 1, #retention do start = min(start, window_start(retention[i], now)) end
  return start
end

local function retention_end(retention, time)
  local last = time
  for i = 1, #retention do last = max(last, window_end(retention[i], time)) end
  return last
end

local function retention_with(retention, limits)
  local longer = { unpack(retention) }
  for _, limit in ipairs(limits) do
    if limit.window >= 0 then longer[1] = max(longer[1], limit.window) else longer[#longer + 1] = limit.window end
  end
  return longer
end
