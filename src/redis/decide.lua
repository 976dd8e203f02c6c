-- One decision for the bucket in KEYS[1], on the server's clock. docs/redis.md has the format.
--
-- Amounts are in units: a permit costs `cost` of them, and `rate` are earned each microsecond.
-- For a quota of whole permits in whole microseconds, every amount is a whole number.
local cost, rate, burst = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
-- What must be stored for each permit (0 when paying later), and the most that may be owed.
local upfront, horizon = tonumber(ARGV[4]), tonumber(ARGV[5])
-- The request, and how many more permits to take for a batch if they are stored.
local permits, max_wait_us, batch = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])

local GRANTED, NOT_YET, NO_ROOM, UNKNOWN_FORMAT, DAMAGED = 0, 1, 2, 3, 4
local MAX_EXACT, MAX_SPAN_US = 2 ^ 53, 2 ^ 52

local time = redis.call('TIME')
local now_us = time[1] * 1000000 + time[2]

-- The bucket is `deficit` short of full at `at_us`, before which nothing more is released.
local at_us, deficit, is_repriced = now_us, 0, false
local stored = redis.pcall('GET', KEYS[1])
if type(stored) == 'table' then
  -- Any other error, such as a missing permission, says nothing about the value.
  return string.find(stored.err, 'WRONGTYPE') and { DAMAGED, 0, 0, 0, 0 } or stored
elseif stored then
  local at, owed, its_cost, its_rate = string.match(stored, '^tb1 (%d+) (%S+) (%S+) (%S+)$')
  if not at then
    local version = string.match(stored, '^tb(%d+) ')
    return { version and version ~= '1' and UNKNOWN_FORMAT or DAMAGED, 0, 0, 0, 0 }
  end
  at, owed, its_cost, its_rate = tonumber(at), tonumber(owed), tonumber(its_cost), tonumber(its_rate)
  -- Written so that NaN fails too.
  if not (owed and its_cost and its_rate and at < MAX_EXACT and owed >= 0
      and its_cost > 0 and its_cost < math.huge and its_rate > 0 and its_rate < math.huge
      and owed / its_rate < MAX_SPAN_US) then
    return { DAMAGED, 0, 0, 0, 0 }
  end
  -- The past is priced at the rate of whoever wrote last, and the deficit carries over in permits.
  at_us = math.max(at, now_us)
  deficit = math.max(0, owed - (at_us - at) * its_rate)
  is_repriced = its_cost ~= cost or its_rate ~= rate
  if its_cost ~= cost then
    deficit = deficit / its_cost * cost
  end
  deficit = math.min(deficit, (MAX_SPAN_US - 1) * rate)
end

local function store()
  local full_in_ms = math.max(1, math.ceil((at_us - now_us + deficit / rate) / 1000))
  local value = string.format('tb1 %.0f %.17g %.17g %.17g', at_us, deficit, cost, rate)
  redis.call('SET', KEYS[1], value, 'PX', string.format('%.0f', full_in_ms))
end

local function refuse(verdict, retry_us)
  -- Otherwise a key drained under a slower quota would go on refilling at that pace.
  if is_repriced then
    store()
  end
  return { verdict, math.ceil(retry_us), 0, 0, 0 }
end

local refill_us = math.ceil(math.max(0, deficit + permits * upfront - burst) / rate)
local wait_us = at_us - now_us + refill_us
if wait_us > max_wait_us then
  return refuse(NOT_YET, wait_us)
end
local excess = (at_us - now_us) * rate + deficit + permits * cost - horizon
if excess > 0 then
  return refuse(NO_ROOM, excess / rate)
end

at_us, deficit = at_us + refill_us, math.max(0, deficit + permits * cost - refill_us * rate)
local left = wait_us == 0 and math.max(0, math.floor((burst - deficit) / cost)) or 0
batch = math.min(batch, left)
deficit, left = deficit + batch * cost, left - batch
store()
local next_permit_us = math.ceil(math.max(0, deficit + left * cost + upfront - burst) / rate)
return { GRANTED, wait_us, batch, left, next_permit_us }
