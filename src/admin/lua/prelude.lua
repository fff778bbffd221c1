-- Builds the globals that scripts see, and the function that runs one.
--
-- Three rules shape it. A script reaches nothing outside. It leaves nothing behind for the next script. And it
-- cannot outlast its budget: no handler runs after the stop, and no library call loops for long in C, where the
-- instruction hook does not fire.
local host = ...
local find, sub, concat = host.find, string.sub, table.concat

local sealed = {}
local function refuse_write() error("Attempt to modify a readonly table", 2) end
local function seal(contents)
  local view = setmetatable({}, { __index = contents, __newindex = refuse_write, __metatable = false })
  sealed[view] = true
  return view
end
local function writable(target)
  if sealed[target] then error("Attempt to modify a readonly table", 3) end
  return target
end

-- Errors

local function after_pcall(succeeded, ...)
  if succeeded then return true, ... end
  local problem = host.caught((...))
  return false, type(problem) == "table" and rawget(problem, "err") or problem
end
local function checked_pcall(...) return after_pcall(pcall(...)) end

-- A real handler would run inside the hook that raised the stop, with hooks off.
local function checked_xpcall(action, handler)
  local function finish(succeeded, ...)
    if succeeded then return true, ... end
    return false, (select(2, checked_pcall(handler, host.caught((...)))))
  end
  return finish(pcall(action))
end

-- Strings. Methods of string values come from this same table.

local function captures(text, first, last, ...)
  if first == nil then return nil end
  if ... == nil then return sub(text, first, last) end
  return ...
end

local function expand(template, whole, ...)
  local parts, from = {}, 1
  while true do
    local at = find(template, "%", from, true)
    parts[#parts + 1] = sub(template, from, (at or 0) - 1)
    if not at then return concat(parts) end
    local mark = sub(template, at + 1, at + 1)
    local index = tonumber(mark)
    if index and index > select("#", ...) then error("invalid capture index", 0) end
    parts[#parts + 1] = index == 0 and whole or index and select(index, ...) or mark
    from = at + 2
  end
end

local function replacement_for(replacement, whole, ...)
  if type(replacement) == "function" then return replacement(...) or whole end
  if type(replacement) == "table" then return replacement[...] or whole end
  return expand(replacement, whole, ...)
end

string.find = find
string.dump, string.gfind = nil, nil

function string.match(text, pattern, from) return captures(text, find(text, pattern, from)) end

function string.gmatch(text, pattern)
  local from, length = 1, string.len(text)
  if sub(pattern, 1, 1) == "^" then pattern = "%" .. pattern end
  local function advance(first, last, ...)
    if first then from = math.max(first, last) + 1 end
    return captures(text, first, last, ...)
  end
  return function()
    if from <= length + 1 then return advance(find(text, pattern, from)) end
  end
end

function string.gsub(text, pattern, replacement, most)
  local parts, copied, from, count, length = {}, 0, 1, 0, string.len(text)
  local function replace(first, last, ...)
    if not first then return false end
    parts[#parts + 1] = sub(text, copied + 1, first - 1)
    parts[#parts + 1] = replacement_for(replacement, sub(text, first, last), captures(text, first, last, ...))
    copied, from, count = last, math.max(first, last) + 1, count + 1
    return sub(pattern, 1, 1) ~= "^"
  end
  while from <= length + 1 and count < (most or math.huge) and replace(find(text, pattern, from)) do end
  return concat(parts) .. sub(text, copied + 1), count
end

-- Doubling, so that the work is done in steps.
function string.rep(text, count)
  local result = ""
  text, count = sub(text, 1), math.floor(count)
  while count >= 1 and text ~= "" do
    if count % 2 == 1 then result = result .. text end
    count = math.floor(count / 2)
    if count >= 1 then text = text .. text end
  end
  return result
end

getmetatable("").__metatable = false

-- Tables

local sort, insert, remove = table.sort, table.insert, table.remove
local function ascending(a, b) return a < b end

function table.sort(list, before)
  sort(list, before and function(a, b) return before(a, b) end or ascending)
end

-- A sparse table can claim a length of billions, so a long shift is done here, under the hook.
local function is_far(list, position) return math.abs(#list - position) > 1000 end

function table.insert(list, ...)
  local position, item = ...
  if select("#", ...) ~= 2 or not is_far(list, position) then return insert(writable(list), ...) end
  for at = #list, position, -1 do rawset(writable(list), at + 1, rawget(list, at)) end
  rawset(writable(list), position, item)
end

function table.remove(list, position)
  if not position or position < 1 or position > #list or not is_far(list, position) then return remove(list, position) end
  local item = rawget(list, position)
  for at = position, #list do rawset(list, at, rawget(list, at + 1)) end
  return item
end

-- These would call a C function once for each item.
table.foreach, table.foreachi, table.setn = nil, nil, nil

-- Redis's own libraries

local function error_reply(text)
  return { err = find(text, " ", 1, true) and (string.match(text, "^%-(.*)") or text) or "ERR " .. text }
end

-- Each run brings its own `call`, `pcall` and `setresp`.
local redis = {
  error_reply = error_reply,
  status_reply = function(text) return { ok = text } end,
  sha1hex = host.sha1hex,
  log = function(_, ...) host.log(concat({ ... }, " ")) end,
  LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3,
  -- Older scripts open with this.
  replicate_commands = function() return true end,
}

local function bitwise(operator)
  return function(result, ...)
    for _, operand in ipairs { ... } do result = host.bits(operator, result, operand) end
    return host.bits(1, result, 0)
  end
end

local bit = seal {
  band = bitwise(0), bor = bitwise(1), bxor = bitwise(2), lshift = bitwise(3), rshift = bitwise(4), arshift = bitwise(5),
  tobit = bitwise(1), bnot = function(value) return host.bits(2, value, -1) end,
}

local globals = setmetatable({
  assert = assert, error = error, getmetatable = getmetatable, ipairs = ipairs, next = next, pairs = pairs,
  rawequal = rawequal, rawget = rawget, select = select, setmetatable = setmetatable, tonumber = tonumber,
  tostring = tostring, type = type, unpack = unpack, _VERSION = _VERSION,
  rawset = function(target, key, value) return rawset(writable(target), key, value) end,
  pcall = checked_pcall, xpcall = checked_xpcall,
  math = seal(math), string = seal(string), table = seal(table), redis = seal(redis), bit = bit,
  cjson = seal { encode = host.encode, decode = host.decode, null = host.null },
}, {
  __index = function(_, name)
    error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
  end,
})
globals._G = seal(globals)

local line
local function note_line(problem)
  line = host.current_line()
  return problem
end

-- Gives true and the script's result, or false, an error's text and its line.
local function run(script, keys, arguments, ...)
  line, globals.KEYS, globals.ARGV, redis.call, redis.pcall, redis.setresp = nil, keys, arguments, ...
  local succeeded, result = xpcall(script, note_line)
  globals.KEYS, globals.ARGV = nil, nil
  if succeeded then return true, result end
  result = host.caught(result)
  local text = type(result) == "table" and rawget(result, "err")
  return false, type(text) == "string" and text or "ERR " .. tostring(result), line
end

return globals._G, run
