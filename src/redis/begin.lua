-- The start of the plan script, which does any verb on all the buckets of the key KEYS[1], on the
-- server's clock. script.rs joins the script's parts, and each uses the names of those before it:
--
--   begin.lua     reads the call and fetches the key, and answers the commonest call by itself
--   buckets.lua   has the sums on a bucket
--   read_key.lua  turns the stored value into buckets
--   plan.lua      moves the key to the caller's plan, decides, writes and answers
--
-- Amounts are in units: a permit costs `cost` units, and `rate` units are earned each microsecond.
-- A bucket's `deficit` is how many units it is short of full. A fixed window's unit is a permit.
--
-- ARGV[1]  the `terms` of each of the caller's quotas: the 41 bytes that `pack` in terms.rs writes
-- ARGV[2]  the call: the fields that are unpacked below
-- ARGV[3]  and onwards: for each calendar quota, the times at which some consecutive windows start
--
-- The reply is a string of doubles, which `read_plan_reply` in script.rs reads.
local floor, ceil, pack, unpack, sub = math.floor, math.ceil, struct.pack, struct.unpack, string.sub

local TAKE, CHARGE, REFUND, RETURN, LOOK, PAUSE = 0, 1, 2, 3, 4, 5
local GRANTED, NOT_YET, NO_ROOM, UNKNOWN_FORMAT, DAMAGED, NEEDS_WINDOWS = 0, 1, 2, 3, 4, 5
-- The first byte of the terms is the quota's `flags`: its policy, plus any of the last three of these.
local PAY_FIRST, PAY_LATER, WINDOW, COUNTS_CALLS, CALENDAR, MONTHS = 0, 1, 2, 4, 8, 16
local TERMS, TERMS_BYTES, LISTED_STARTS = '<Bddddd', 41, 8
local MAX_EXACT, MAX_SPAN_US, MAX_LONG, CENTURY_US = 2 ^ 53, 2 ^ 52, 2 ^ 31, 36525 * 86400e6

local plan_terms = ARGV[1]
-- How many quotas the caller's plan has.
local planned = floor(#plan_terms / TERMS_BYTES)
-- `permits` go to or from the quotas that count cost, and `calls` to or from those that count calls.
-- `verb_us` is a take's longest wait, a pause's length, or when the permits of a return were paid.
-- `is_lone` is 1 for the one quota of a RedisLimiter. `batch` is how many more to take if they are stored.
local verb, is_lone, permits, calls, verb_us, batch = unpack('<BBdddd', ARGV[2])

local time = redis.call('TIME')
local now_us = time[1] * 1e6 + time[2]

local stored = redis.pcall('GET', KEYS[1])
if type(stored) == 'table' then
  -- Any other error, such as a missing permission, says nothing about the value.
  return string.find(stored.err, 'WRONGTYPE') and pack('<d', DAMAGED) or stored
end

-- The commonest call takes permits that are stored, from a key that has the caller's plan in the
-- format `tb2`, and no other buckets. Much of the script's time would go on making functions and
-- tables, so that call is answered here with neither. In any doubt it is left to the other parts.
local terms_end = 13 + #plan_terms
if verb == TAKE and batch == 0 and stored and #stored == terms_end + planned * 8
  and sub(stored, 14, terms_end) == plan_terms then
  local version, at_us, stored_planned = unpack('<c4dB', stored)
  local is_granted = version == 'tb2 ' and stored_planned == planned and at_us >= 0 and at_us <= now_us
  local deficits, full_in_us = '', 0
  for index = 0, is_granted and planned - 1 or -1 do
    local flags, period_us, cost, rate, burst, horizon = unpack(TERMS, plan_terms, index * TERMS_BYTES + 1)
    local deficit = unpack('<d', stored, terms_end + index * 8 + 1)
    local window = flags == WINDOW and floor(now_us / period_us)
    -- A lone steady quota belongs in the format `tb1`, which plan.lua will write.
    is_granted = is_granted and (window or is_lone == 0) and deficit >= 0 and deficit <= horizon
    deficit = deficit - (window and (window - floor(at_us / period_us)) * burst or (now_us - at_us) * rate)
    deficit = (deficit > 0 and deficit or 0) + permits * cost
    is_granted = is_granted and deficit <= burst and deficit <= horizon
    local its_full_in_us = window and ceil((window + 1) * period_us) - now_us or deficit / rate
    deficits, full_in_us = deficits .. pack('<d', deficit), its_full_in_us > full_in_us and its_full_in_us or full_in_us
  end
  if is_granted and full_in_us < MAX_LONG * 999 then
    local value = pack('<c4dB', version, now_us, planned) .. plan_terms .. deficits
    redis.call('SET', KEYS[1], value, 'PX', string.format('%d', ceil(full_in_us / 1000)))
    return pack('<dddddd', GRANTED, 0, 0, now_us, now_us, 0) .. deficits
  end
end

