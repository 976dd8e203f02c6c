-- Any verb on all the buckets in KEYS[1], on the server's clock. docs/redis.md has the formats.
-- decide.lua is the short way for the commonest case: taking from one bucket in the first format.
-- It says what a script's time goes on, which is why this one has few functions.
--
-- Amounts are in units: a permit costs `cost` of them, and `rate` are earned each microsecond.
local plan_terms, verb, permits = ARGV[1], ARGV[2], ARGV[3] + 0
-- A lone quota, which is not a plan's, may wait, and may take more for a batch.
local is_lone, max_wait_us, batch = ARGV[4] ~= nil, (ARGV[4] or 0) + 0, (ARGV[5] or 0) + 0

local GRANTED, NOT_YET, NO_ROOM, UNKNOWN_FORMAT, DAMAGED = 0, 1, 2, 3, 4
local PAY_FIRST, PAY_LATER, WINDOW = 0, 1, 2
local MAX_EXACT, MAX_SPAN_US, MAX_LONG, INFINITY = 2 ^ 53, 2 ^ 52, 2 ^ 31, 1 / 0
local CENTURY_US, TERMS, TERMS_BYTES, HEADER_BYTES = 36525 * 86400e6, '<Bddddd', 41, 13
local floor, ceil, min, max = math.floor, math.ceil, math.min, math.max
local pack, unpack, sub = struct.pack, struct.unpack, string.sub

local function bucket_of(terms, deficit)
  local kind, period_us, cost, rate, burst, horizon = unpack(TERMS, terms)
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

local function whole_permits(bucket)
  return bucket.burst > bucket.deficit and floor((bucket.burst - bucket.deficit) / bucket.cost) or 0
end

local function move_time(buckets, from_us, to_us)
  for index = 1, #buckets do
    local bucket = buckets[index]
    local deficit = bucket.deficit - earned(bucket, from_us, to_us)
    bucket.deficit = deficit > 0 and deficit or 0
  end
  return to_us
end

local time = redis.call('TIME')
local now_us = time[1] * 1000000 + time[2]

-- Each bucket is its `deficit` short of full at `at_us`, before which nothing more is released.
-- The first `planned` are the plan's, and the rest are left over from earlier plans.
local at_us, buckets, planned, is_moved = now_us, {}, #plan_terms / TERMS_BYTES, true

-- Reading

local stored = redis.pcall('GET', KEYS[1])
if type(stored) == 'table' then
  -- Any other error, such as a missing permission, says nothing about the value.
  return string.find(stored.err, 'WRONGTYPE') and { DAMAGED, 0, 0 } or stored
elseif stored then
  local version, count = string.match(stored, '^tb(%d+) '), (#stored - HEADER_BYTES) / (TERMS_BYTES + 8)
  if version == '2' and count >= 1 and count % 1 == 0 then
    local its_planned
    at_us, its_planned = unpack('<dB', stored, 5)
    for index = 1, count do
      local last = HEADER_BYTES + index * TERMS_BYTES
      local deficit = unpack('<d', stored, HEADER_BYTES + count * TERMS_BYTES + index * 8 - 7)
      buckets[index] = bucket_of(sub(stored, last - TERMS_BYTES + 1, last), deficit)
    end
    is_moved = its_planned ~= planned or count < planned
      or sub(stored, HEADER_BYTES + 1, HEADER_BYTES + #plan_terms) ~= plan_terms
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
      local _, its_period_us, its_cost = unpack(TERMS, plan_terms, first)
      period_us = its_cost == cost and its_period_us or period_us
    end
    local terms = pack(TERMS, PAY_FIRST, period_us, cost, rate, rate * cost, rate * CENTURY_US)
    at_us, buckets[1], is_moved = at, bucket_of(terms, owed), terms ~= plan_terms
  else
    return { version and UNKNOWN_FORMAT or DAMAGED, 0, 0 }
  end
  for index = 1, #buckets do
    local b = buckets[index]
    -- Written so that NaN fails too.
    if not (at_us >= 0 and at_us < MAX_EXACT and b.kind <= WINDOW and b.period_us > 0
        and b.cost > 0 and b.rate > 0 and b.period_us + b.cost + b.rate + b.burst < INFINITY
        and (b.burst > 0 or b.burst == 0 and b.kind == PAY_LATER)
        and b.deficit >= 0 and b.deficit / b.rate < MAX_SPAN_US) then
      return { DAMAGED, 0, 0 }
    end
  end
  -- The past is priced at the rates of whoever wrote last.
  at_us = at_us < now_us and move_time(buckets, at_us, now_us) or at_us
end

-- Moving to the caller's plan, by the rule of `move_to` in src/keyed/account.rs

-- Moving to the same plan drops the leftovers that are full again.
for index = planned + 1, #buckets do
  is_moved = is_moved or buckets[index].deficit == 0
end
if is_moved then
  local old_buckets = buckets

  -- The permits that `old` has used, in the units of `new`. A window counts only whole ones.
  local function used_in(old, new)
    local used = old.cost == new.cost and old.deficit or old.deficit / old.cost * new.cost
    return new.kind == WINDOW and ceil(used) or used
  end

  -- Gives `new` what it takes over, and marks the old buckets that it takes over whole.
  local function take_over(new)
    local kept
    for _, old in ipairs(old_buckets) do
      -- A lone quota takes over a lone bucket whatever its period, as in decide.lua.
      if old.terms == new.terms or is_lone and #old_buckets == 1 then
        kept, old.is_taken_over = kept or old, true
      end
    end
    if kept then
      new.deficit = used_in(kept, new)
      return
    end
    for _, old in ipairs(old_buckets) do
      if old.period_us == new.period_us then
        local paid_us = at_us + time_to_earn(old, at_us, old.deficit - old.burst)
        new.deficit = max(new.deficit, min(used_in(old, new), new.burst + earned(new, at_us, paid_us)))
      end
    end
    for _, old in ipairs(old_buckets) do
      if old.period_us == new.period_us and used_in(old, new) <= new.deficit
          and (old.kind ~= WINDOW or new.kind == WINDOW) then
        old.is_taken_over = true
      end
    end
  end

  buckets = {}
  for index = 1, planned do
    local new = bucket_of(sub(plan_terms, (index - 1) * TERMS_BYTES + 1, index * TERMS_BYTES), 0)
    take_over(new)
    new.deficit = min(new.deficit, (MAX_SPAN_US - 1) * new.rate)
    buckets[index] = new
  end
  for _, old in ipairs(old_buckets) do
    if not old.is_taken_over and old.deficit > 0 then
      buckets[#buckets + 1] = old
    end
  end
end

-- Deciding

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
if verdict == GRANTED and (verb == 'take' or verb == 'charge') then
  local retry_us = 0
  for index = 1, planned do
    local bucket = buckets[index]
    -- Work that is already done does not stop at a leaky bucket's queue.
    local horizon = verb == 'take' and bucket.horizon or max(bucket.horizon, bucket.rate * CENTURY_US)
    local reserved = at_us > now_us and earned(bucket, now_us, at_us) or 0
    local excess = reserved + bucket.deficit + permits * bucket.cost - horizon
    if excess > 0 and time_to_earn(bucket, now_us, excess) > retry_us then
      retry_us = time_to_earn(bucket, now_us, excess)
      verdict, wait_us, slowest = NO_ROOM, retry_us, index - 1
    end
  end
end

-- Counting

local is_counted = verdict == GRANTED and verb ~= 'look'
if is_counted then
  if verb == 'refund' then
    -- What waiting callers have reserved becomes debt again, so that the refund can pay it off.
    at_us, permits = move_time(buckets, at_us, now_us), -permits
  elseif wait_us > 0 then
    -- What is left of a window that the request does not fit in is forfeited here.
    at_us = move_time(buckets, at_us, now_us + wait_us)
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
    local deficit = bucket.deficit + counted * bucket.cost
    bucket.deficit = deficit > 0 and deficit or 0
  end
end

-- Writing

-- A refused try moves the key too, or one drained under a slower quota would refill at that pace.
if is_counted or is_moved and stored and verb == 'take' then
  local terms, deficits, full_in_us = plan_terms, '', 0
  for index = 1, #buckets do
    local bucket = buckets[index]
    local its_full_in_us = time_to_earn(bucket, at_us, bucket.deficit)
    terms = index > planned and terms .. bucket.terms or terms
    deficits = deficits .. pack('<d', bucket.deficit)
    full_in_us = its_full_in_us > full_in_us and its_full_in_us or full_in_us
  end
  local first, value = buckets[1], nil
  -- A plan needs more of a quota than the first format holds, unless it is the one that it reads as.
  if #buckets == 1 and (is_lone and first.kind ~= WINDOW or first.kind == PAY_FIRST
      and first.period_us == first.cost and first.burst == first.rate * first.cost) then
    value = string.format('tb1 %.0f %.17g %.17g %.17g', at_us, first.deficit, first.cost, first.rate)
  else
    value = 'tb2 ' .. pack('<dB', at_us, planned) .. terms .. deficits
  end
  local full_in_ms = max(1, ceil((at_us - now_us + full_in_us) / 1000))
  redis.call('SET', KEYS[1], value, 'PX', string.format(full_in_ms < MAX_LONG and '%d' or '%.0f', full_in_ms))
end

-- Answering: three numbers, and then what each quota has left and how long it is until it has more

-- A caller who is granted a wait is told how things will stand at its end.
local reply, held_us = { verdict, wait_us, is_counted and batch or slowest, 0, 0 }, is_counted and 0 or at_us - now_us
for index = 1, planned do
  local bucket = buckets[index]
  local left = at_us > now_us and 0 or whole_permits(bucket)
  local more = (bucket.kind == PAY_LATER and left or left + 1) * bucket.cost
  reply[2 * index + 2], reply[2 * index + 3] = left, more > bucket.burst and 0
    or held_us + time_to_earn(bucket, at_us, bucket.deficit + more - bucket.burst)
end
return reply
