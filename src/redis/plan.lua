-- Any verb on all the buckets in KEYS[1], on the server's clock. docs/redis.md has the formats.
-- decide.lua is the short way for the commonest case: taking from one bucket in the first format.
--
-- Amounts are in units: a permit costs `cost` of them, and `rate` are earned each microsecond.
local plan_terms, verb, permits = ARGV[1], ARGV[2], tonumber(ARGV[3])
-- A request may wait, and may take more for a batch. A lone quota is not a plan's.
local max_wait_us, batch, is_lone = tonumber(ARGV[4]) or 0, tonumber(ARGV[5]) or 0, ARGV[4] ~= nil

local GRANTED, NOT_YET, NO_ROOM, UNKNOWN_FORMAT, DAMAGED = 0, 1, 2, 3, 4
local PAY_FIRST, PAY_LATER, WINDOW = 0, 1, 2
local MAX_EXACT, MAX_SPAN_US, CENTURY_US = 2 ^ 53, 2 ^ 52, 36525 * 86400e6
local TERMS, TERMS_BYTES, HEADER_BYTES, MAX_BUCKETS = '<Bddddd', 41, 13, 32
local floor, ceil, min, max, huge = math.floor, math.ceil, math.min, math.max, math.huge

local function bucket_of(terms, deficit)
  local kind, period_us, cost, rate, burst, horizon = struct.unpack(TERMS, terms)
  return { terms = terms, deficit = deficit, kind = kind, period_us = period_us, cost = cost,
    rate = rate, burst = burst, horizon = horizon }
end

local function earned(bucket, from_us, to_us)
  if bucket.kind == WINDOW then
    return (floor(to_us / bucket.period_us) - floor(from_us / bucket.period_us)) * bucket.burst
  end
  return (to_us - from_us) * bucket.rate
end

local function time_to_earn(bucket, from_us, units)
  if units <= 0 then
    return 0
  elseif bucket.kind == WINDOW then
    local window = floor(from_us / bucket.period_us) + ceil(units / bucket.burst)
    return ceil(window * bucket.period_us) - from_us
  end
  return ceil(units / bucket.rate)
end

local time = redis.call('TIME')
local now_us = time[1] * 1000000 + time[2]

-- Each bucket is its `deficit` short of full at `at_us`, before which nothing more is released.
-- The first `planned` are the plan's, and the rest are left over from earlier plans.
local at_us, buckets, planned, is_moved = now_us, {}, #plan_terms / TERMS_BYTES, true

local function move_time(to_us)
  for index = 1, #buckets do
    local bucket = buckets[index]
    bucket.deficit = max(0, bucket.deficit - earned(bucket, at_us, to_us))
  end
  at_us = to_us
end

-- Reading

local stored = redis.pcall('GET', KEYS[1])
if type(stored) == 'table' then
  -- Any other error, such as a missing permission, says nothing about the value.
  return string.find(stored.err, 'WRONGTYPE') and { DAMAGED, 0, 0 } or stored
elseif stored then
  local version, count = string.match(stored, '^tb(%d+) '), (#stored - HEADER_BYTES) / (TERMS_BYTES + 8)
  if version == '2' and count >= 1 and count % 1 == 0 then
    local its_planned
    at_us, its_planned = struct.unpack('<dB', stored, 5)
    for index = 1, count do
      local last = HEADER_BYTES + index * TERMS_BYTES
      local deficit = struct.unpack('<d', stored, HEADER_BYTES + count * TERMS_BYTES + index * 8 - 7)
      buckets[index] = bucket_of(string.sub(stored, last - TERMS_BYTES + 1, last), deficit)
    end
    is_moved = its_planned ~= planned or count < planned
      or string.sub(stored, HEADER_BYTES + 1, HEADER_BYTES + #plan_terms) ~= plan_terms
  elseif version == '1' then
    local at, owed, cost, rate = string.match(stored, '^tb1 (%d+) (%S+) (%S+) (%S+)$')
    if at then
      at, owed, cost, rate = tonumber(at), tonumber(owed), tonumber(cost), tonumber(rate)
    end
    if not (at and owed and cost and rate) then
      return { DAMAGED, 0, 0 }
    end
    -- This format has no burst, so it reads as a token bucket that stores one period's permits.
    -- Nor can it say that `at_most` stretched its period, which a quota of that cost can.
    local period_us = cost
    for first = 1, #plan_terms, TERMS_BYTES do
      local _, its_period_us, its_cost = struct.unpack(TERMS, plan_terms, first)
      period_us = its_cost == cost and its_period_us or period_us
    end
    local terms = struct.pack(TERMS, PAY_FIRST, period_us, cost, rate, rate * cost, rate * CENTURY_US)
    at_us, buckets[1], is_moved = at, bucket_of(terms, owed), terms ~= plan_terms
  else
    return { version and UNKNOWN_FORMAT or DAMAGED, 0, 0 }
  end
  for index = 1, #buckets do
    local b = buckets[index]
    -- Written so that NaN fails too.
    if not (at_us >= 0 and at_us < MAX_EXACT and b.kind <= WINDOW and b.period_us > 0
        and b.cost > 0 and b.rate > 0 and b.period_us + b.cost + b.rate + b.burst < huge
        and (b.burst > 0 or b.burst == 0 and b.kind == PAY_LATER)
        and b.deficit >= 0 and b.deficit / b.rate < MAX_SPAN_US) then
      return { DAMAGED, 0, 0 }
    end
  end
  -- The past is priced at the rates of whoever wrote last.
  move_time(max(at_us, now_us))
end

-- Moving to the caller's plan

-- The permits that `old` has used, in the units of `new`. A window counts only whole ones.
local function used_in(old, new)
  local used = old.cost == new.cost and old.deficit or old.deficit / old.cost * new.cost
  return new.kind == WINDOW and ceil(used) or used
end

-- Gives `new` what it takes over from `old_buckets`, and marks those that it takes over whole.
local function take_over(new, old_buckets)
  for _, old in ipairs(old_buckets) do
    -- A lone quota takes over a lone bucket whatever its period, as in decide.lua.
    if old.terms == new.terms or is_lone and #old_buckets == 1 then
      new.deficit, old.is_taken_over = used_in(old, new), true
      return
    end
  end
  for _, old in ipairs(old_buckets) do
    if old.period_us == new.period_us then
      local paid_us = at_us + time_to_earn(old, at_us, old.deficit - old.burst)
      new.deficit = max(new.deficit, min(used_in(old, new), new.burst + earned(new, at_us, paid_us)))
    end
  end
  for _, old in ipairs(old_buckets) do
    if old.period_us == new.period_us and used_in(old, new) <= new.deficit then
      old.is_taken_over = true
    end
  end
end

if is_moved then
  local old_buckets = buckets
  buckets = {}
  for index = 1, planned do
    local new = bucket_of(string.sub(plan_terms, (index - 1) * TERMS_BYTES + 1, index * TERMS_BYTES), 0)
    take_over(new, old_buckets)
    new.deficit = min(new.deficit, (MAX_SPAN_US - 1) * new.rate)
    buckets[index] = new
  end
  for _, old in ipairs(old_buckets) do
    if not old.is_taken_over and old.deficit > 0 and #buckets < MAX_BUCKETS then
      buckets[#buckets + 1] = old
    end
  end
end

-- Writing and answering

local function store()
  local terms, deficits, full_in_us, count = '', '', 0, 0
  for index = 1, #buckets do
    local bucket = buckets[index]
    if index <= planned or bucket.deficit > 0 then
      terms, deficits = terms .. bucket.terms, deficits .. struct.pack('<d', bucket.deficit)
      full_in_us, count = max(full_in_us, time_to_earn(bucket, at_us, bucket.deficit)), count + 1
    end
  end
  local first, value = buckets[1], nil
  -- A plan needs more of a quota than the first format holds, unless it is the one that it reads as.
  if count == 1 and (is_lone and first.kind ~= WINDOW or first.kind == PAY_FIRST
      and first.period_us == first.cost and first.burst == first.rate * first.cost) then
    value = string.format('tb1 %.0f %.17g %.17g %.17g', at_us, first.deficit, first.cost, first.rate)
  else
    value = 'tb2 ' .. struct.pack('<dB', at_us, planned) .. terms .. deficits
  end
  local full_in_ms = max(1, ceil((at_us - now_us + full_in_us) / 1000))
  redis.call('SET', KEYS[1], value, 'PX', string.format(full_in_ms < 2 ^ 31 and '%d' or '%.0f', full_in_ms))
end

local function whole_permits(bucket)
  return max(0, floor((bucket.burst - bucket.deficit) / bucket.cost))
end

-- After the three numbers, what each quota has left, and how long after `from_us` it has more.
local function answer(verdict, wait_us, detail, from_us)
  local reply = { verdict, wait_us, detail, 0, 0 }
  for index = 1, planned do
    local bucket = buckets[index]
    local left = at_us > now_us and 0 or whole_permits(bucket)
    local more = (bucket.kind == PAY_LATER and left or left + 1) * bucket.cost
    reply[2 * index + 2], reply[2 * index + 3] = left, more > bucket.burst and 0
      or at_us - from_us + time_to_earn(bucket, at_us, bucket.deficit + more - bucket.burst)
  end
  return reply
end

-- The verbs

if verb == 'look' then
  return answer(GRANTED, 0, 0, now_us)
end

local verdict, wait_us, slowest = GRANTED, 0, 0
if verb == 'take' then
  for index = 1, planned do
    local bucket = buckets[index]
    local upfront = bucket.kind == PAY_LATER and 0 or permits * bucket.cost
    local its_wait_us = at_us - now_us + time_to_earn(bucket, at_us, bucket.deficit + upfront - bucket.burst)
    if its_wait_us > wait_us then
      wait_us, slowest = its_wait_us, index - 1
    end
  end
  verdict = wait_us > max_wait_us and NOT_YET or GRANTED
end
if verdict == GRANTED and verb ~= 'refund' then
  local retry_us = 0
  for index = 1, planned do
    local bucket = buckets[index]
    -- Work that is already done does not stop at a leaky bucket's queue.
    local horizon = verb == 'take' and bucket.horizon or max(bucket.horizon, bucket.rate * CENTURY_US)
    local excess = earned(bucket, now_us, at_us) + bucket.deficit + permits * bucket.cost - horizon
    if excess > 0 and time_to_earn(bucket, now_us, excess) > retry_us then
      retry_us = time_to_earn(bucket, now_us, excess)
      verdict, wait_us, slowest = NO_ROOM, retry_us, index - 1
    end
  end
end
if verdict ~= GRANTED then
  -- Otherwise a key drained under a slower quota would go on refilling at that pace.
  if is_moved and stored and verb == 'take' then
    store()
  end
  return answer(verdict, wait_us, slowest, now_us)
end

if verb == 'refund' then
  -- What waiting callers have reserved becomes debt again, so that the refund can pay it off.
  move_time(now_us)
  permits = -permits
elseif verb == 'take' and wait_us > 0 then
  -- What is left of a window that the request does not fit in is forfeited here.
  move_time(now_us + wait_us)
end
if batch > 0 then
  batch = min(batch, max(0, whole_permits(buckets[1]) - permits))
end
for index = 1, #buckets do
  local bucket, counted = buckets[index], permits + batch
  if index > planned then
    -- A leftover counts along while its period is counted, so that going back mints nothing.
    local is_alike = false
    for other = 1, planned do
      is_alike = is_alike or buckets[other].period_us == bucket.period_us
    end
    counted = is_alike and min(counted, whole_permits(bucket)) or 0
  end
  bucket.deficit = max(0, bucket.deficit + counted * bucket.cost)
end
store()
return answer(GRANTED, wait_us, batch, at_us)
