-- One decision for the bucket in KEYS[1], on the server's clock. docs/redis.md has the format.
--
-- Amounts are in units: a permit costs `cost` of them, and `rate` are earned each microsecond.
-- For a quota of whole permits in whole microseconds, every amount is a whole number.
--
-- A script's time goes on calls, closures, and turning numbers into text and back. So the usual
-- path compares in place of `math.max`, reads a number by `+ 0`, and reuses the text that it has.
local arguments, format, ceil = ARGV, string.format, math.ceil
local cost_text, rate_text = arguments[1], arguments[2]
local cost, rate, burst = cost_text + 0, rate_text + 0, arguments[3] + 0
-- What must be stored for each permit (0 when paying later), and the most that may be owed.
local upfront, horizon_text = arguments[4] == cost_text and cost or arguments[4] + 0, arguments[5]
-- The request. It may wait, and may take more permits for a batch if they are stored.
local permits, max_wait_us, batch = arguments[6] + 0, (arguments[7] or 0) + 0, (arguments[8] or 0) + 0

local GRANTED, NOT_YET, NO_ROOM, UNKNOWN_FORMAT, DAMAGED = 0, 1, 2, 3, 4
local MAX_EXACT, MAX_SPAN_US, MAX_LONG, INFINITY = 2 ^ 53, 2 ^ 52, 2 ^ 31, 1 / 0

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
  at, owed = at + 0, tonumber(owed)
  its_cost = its_cost == cost_text and cost or tonumber(its_cost)
  its_rate = its_rate == rate_text and rate or tonumber(its_rate)
  -- Written so that NaN fails too.
  if not (owed and its_cost and its_rate and at < MAX_EXACT and owed >= 0
      and its_cost > 0 and its_cost < INFINITY and its_rate > 0 and its_rate < INFINITY
      and owed / its_rate < MAX_SPAN_US) then
    return { DAMAGED, 0, 0, 0, 0 }
  end
  -- The past is priced at the rate of whoever wrote last, and the deficit carries over in permits.
  at_us = at > now_us and at or now_us
  local earned = (at_us - at) * its_rate
  deficit, is_repriced = owed > earned and owed - earned or 0, its_cost ~= cost or its_rate ~= rate
  if is_repriced then
    deficit = its_cost == cost and deficit or deficit / its_cost * cost
    deficit = math.min(deficit, (MAX_SPAN_US - 1) * rate)
  end
end

local lacking = deficit + permits * upfront - burst
local refill_us = lacking > 0 and ceil(lacking / rate) or 0
local wait_us, reply = at_us - now_us + refill_us, nil
if wait_us > max_wait_us then
  reply = { NOT_YET, wait_us, 0, 0, 0 }
elseif wait_us > 0 or upfront == 0 then
  -- Only here can a request go past the burst, and so past the horizon.
  local excess = (at_us - now_us) * rate + deficit + permits * cost - horizon_text
  reply = excess > 0 and { NO_ROOM, ceil(excess / rate), 0, 0, 0 }
end

if not reply then
  at_us, deficit = at_us + refill_us, deficit + permits * cost - refill_us * rate
  deficit = deficit > 0 and deficit or 0
  local left = wait_us == 0 and burst > deficit and (burst - deficit) / cost or 0
  left = left - left % 1
  batch = batch < left and batch or left
  deficit, left = deficit + batch * cost, left - batch
  lacking = deficit + left * cost + upfront - burst
  reply = { GRANTED, wait_us, batch, left, lacking > 0 and ceil(lacking / rate) or 0 }
elseif not is_repriced then
  -- A refusal does write a new price, or a key drained under a slower quota would refill at that pace.
  return reply
end

-- `%d` is much the quickest, but a 32-bit server holds no more than MAX_LONG in it.
local at_text = at_us == now_us and format('%s%06d', time[1], time[2]) or format('%.0f', at_us)
local deficit_text = deficit == cost and cost_text
  or format(deficit < MAX_LONG and deficit % 1 == 0 and '%d' or '%.17g', deficit)
local full_in_ms = ceil((at_us - now_us + deficit / rate) / 1000)
redis.call('SET', KEYS[1], 'tb1 ' .. at_text .. ' ' .. deficit_text .. ' ' .. cost_text .. ' ' .. rate_text,
  'PX', full_in_ms <= 1 and '1' or format(full_in_ms < MAX_LONG and '%d' or '%.0f', full_in_ms))
return reply
