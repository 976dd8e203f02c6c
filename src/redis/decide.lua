-- Takes permits from the one bucket of the key KEYS[1], on the server's clock. It reads and writes
-- only the format `tb1` of docs/redis.md, and leaves any other format to the plan script.
--
-- Amounts are in units: a permit costs `cost` of them, and `rate` are earned each microsecond. The
-- bucket's deficit is how many units it is short of full. For a quota of whole permits in whole
-- microseconds, every amount is a whole number.
--
-- A granted try is answered with one integer, the deficit, if that is whole. Any other reply is five
-- integers: the verdict; the wait in microseconds; the permits taken for a batch, or for a refusal the
-- microseconds until earlier reservations are due; and the deficit once all reservations are due, as
-- whole permits and a rest in 1,024ths of a unit.
--
-- A script's time goes on arguments, calls, closures, and turning numbers into text and back. So the
-- usual path compares in place of `math.max`, reads a number by `+ 0.0`, and reuses the text that it
-- has. Adding 0.0, and not 0, keeps Lua 5.4 from making integers, whose products would overflow.
local arguments, format, ceil = ARGV, string.format, math.ceil
local cost_text, rate_text = arguments[1], arguments[2]
local cost, rate, burst = cost_text + 0.0, rate_text + 0.0, arguments[3] + 0.0
-- A try for one permit of a token bucket sends no more. Otherwise there follow what must be stored
-- for each permit (0 when paying later), the most that may be owed, and the permits. A request that
-- is more than a try then adds its longest wait, and how many permits to take for a batch.
local upfront, horizon_text = (arguments[4] or cost) + 0.0, arguments[5]
local permits, max_wait_us, batch = (arguments[6] or 1) + 0.0, (arguments[7] or 0) + 0.0, (arguments[8] or 0) + 0.0

local GRANTED, NOT_YET, NO_ROOM, UNKNOWN_FORMAT, DAMAGED = 0, 1, 2, 3, 4
local MAX_EXACT, MAX_SPAN_US, MAX_LONG, INFINITY = 2 ^ 53, 2 ^ 52, 2 ^ 31, 1 / 0

local time = redis.call('TIME')
local micros = time[2] + 0.0
local now_us = time[1] * 1e6 + micros

-- The bucket is `deficit` short of full at `at_us`, before which nothing more is released.
local at_us, deficit, is_repriced = now_us, 0, false
local stored = redis.pcall('GET', KEYS[1])
if type(stored) == 'table' then
  -- Any other error, such as a missing permission, says nothing about the value.
  return string.find(stored.err, 'WRONGTYPE') and { DAMAGED, 0, 0, 0, 0 } or stored
elseif stored then
  local at, owed, fraction, its_cost, its_rate = string.match(stored, '^tb1 (%d+) (%d+)(%S*) (%S+) (%S+)$')
  if not at then
    local version = string.match(stored, '^tb(%d+) ')
    return { version and version ~= '1' and UNKNOWN_FORMAT or DAMAGED, 0, 0, 0, 0 }
  end
  at, owed = at + 0.0, fraction == '' and owed + 0.0 or tonumber(owed .. fraction)
  its_cost = its_cost == cost_text and cost or tonumber(its_cost)
  its_rate = its_rate == rate_text and rate or tonumber(its_rate)
  -- Written so that NaN fails too.
  if not (owed and its_cost and its_rate and at < MAX_EXACT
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
local verdict, wait_us = GRANTED, at_us - now_us + refill_us
if wait_us > max_wait_us then
  verdict = NOT_YET
elseif wait_us > 0 or upfront == 0 then
  -- Only here can a request go past the burst, and so past the horizon.
  local excess = (at_us - now_us) * rate + deficit + permits * cost - horizon_text
  if excess > 0 then
    verdict, wait_us = NO_ROOM, ceil(excess / rate)
  end
end

if verdict == GRANTED then
  at_us, deficit = at_us + refill_us, deficit + permits * cost - refill_us * rate
  deficit = deficit > 0 and deficit or 0
  if batch > 0 then
    local left = wait_us == 0 and burst > deficit and math.floor((burst - deficit) / cost) or 0
    batch = batch < left and batch or left
    deficit = deficit + batch * cost
  end
end

local is_whole = deficit % 1 == 0 and deficit < MAX_EXACT

-- A refusal writes a new price too, or a key drained under a slower quota would refill at that pace.
if verdict == GRANTED or is_repriced then
  local at_start, at_end = time[1], time[2]
  if at_us ~= now_us or micros < 1e5 then
    at_start, at_end = format('%.0f', at_us), ''
  end
  -- `%d` is much the quickest, but a 32-bit server holds no more than MAX_LONG in it.
  local last_digits = deficit % 1e9
  local deficit_text = deficit == cost and cost_text
    or not is_whole and format('%.17g', deficit)
    or deficit == last_digits and format('%d', deficit)
    or format('%d%09d', (deficit - last_digits) / 1e9, last_digits)
  local value = 'tb1 ' .. at_start .. at_end .. ' ' .. deficit_text .. ' ' .. cost_text .. ' ' .. rate_text
  local full_in_ms = ceil((at_us - now_us + deficit / rate) / 1000)
  full_in_ms = full_in_ms <= 1 and '1' or format(full_in_ms < MAX_LONG and '%d' or '%.0f', full_in_ms)
  if verdict == GRANTED then
    redis.call('SET', KEYS[1], value, 'PX', full_in_ms)
  else
    -- A refusal stands even if the server is full and takes no write.
    pcall(redis.call, 'SET', KEYS[1], value, 'PX', full_in_ms)
  end
end

if verdict == GRANTED and is_whole and not arguments[7] then
  return deficit
end
local used = deficit / cost
used = used - used % 1
local rest = deficit - used * cost
return { verdict, wait_us, verdict == GRANTED and batch or at_us - now_us, used, rest > 0 and rest * 1024 or 0 }
