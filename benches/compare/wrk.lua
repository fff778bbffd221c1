-- Sends one request for each API key in turn, and prints a line of JSON at the end.
local threads = {}
statuses = {}

function setup(thread)
  table.insert(threads, thread)
end

function init(args)
  local head = assert(io.open(args[1], "rb")):read("*a")
  local keys = tonumber(args[2])
  local tail = "\r\n\r\n" .. string.rep("x", tonumber(args[3]))
  local built = {}
  -- A proxy may bring keys of its own, one to a line.
  local own, number = io.open(args[5]), 0
  if own then
    for line in own:lines() do built[number], number = head .. line .. tail, number + 1 end
  end
  math.randomseed(os.time())
  local key = math.random(keys)
  request = function()
    -- A prime stride visits every key, out of order.
    key = (key + 7919) % keys
    local text = built[key] or head .. "key-" .. key .. tail
    if keys * #text < 32e6 and keys <= 10000 then built[key] = text end
    return text
  end
  if args[4] == "tally" then
    response = function(status) statuses[status] = (statuses[status] or 0) + 1 end
  end
end

function done(summary, latency)
  local errors, counts = summary.errors, {}
  local tally = threads[1]:get("statuses")
  if next(tally) == nil then tally = { [200] = summary.requests - errors.status, [500] = errors.status } end
  for status, count in pairs(tally) do table.insert(counts, string.format('"%d":%d', status, count)) end
  print(string.format('{"statuses":{%s},"socket_errors":%d,"seconds":%f,"p50_ms":%f,"p99_ms":%f}',
    table.concat(counts, ","), errors.connect + errors.read + errors.write + errors.timeout,
    summary.duration / 1e6, latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
