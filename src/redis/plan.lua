-- Any verb on all the buckets of the key KEYS[1], on the server's clock. docs/redis.md has the
-- stored formats. decide.lua is a quicker script for the commonest case, and says why both scripts
-- avoid function calls on their usual path.
--
-- Amounts are in units: a permit costs `cost` units, and `rate` units are earned each microsecond.
-- A bucket's `deficit` is how many units it is short of full. A fixed window's unit is a permit.
--
-- ARGV[1]  the terms of each of the caller's quotas, 41 bytes each
-- ARGV[2]  the call: the fields that are unpacked below
-- ARGV[3]  and onwards: for each calendar quota, the times at which some consecutive windows start
--
-- The reply is a string of doubles, which `Reply::of_plan_script` in script.rs reads.
local floor, ceil, pack, unpack, sub = math.floor, math.ceil, struct.pack, struct.unpack, string.sub
local plan_terms = ARGV[1]
-- `permits` go to or from the quotas that count cost, and `calls` to or from those that count calls.
-- `verb_us` is a take's longest wait, a pause's length, or when the permits of a return were paid.
-- A lone quota is that of a RedisLimiter. `batch` is how many more to take if they are stored.
local verb, is_lone, permits, calls, verb_us, batch = unpack('<BBdddd', ARGV[2])

local TAKE, CHARGE, REFUND, RETURN, LOOK, PAUSE = 0, 1, 2, 3, 4, 5
local GRANTED, NOT_YET, NO_ROOM, UNKNOWN_FORMAT, DAMAGED, NEEDS_WINDOWS = 0, 1, 2, 3, 4, 5
-- The first byte of a quota's terms is its policy plus any of the three flags.
local PAY_FIRST, PAY_LATER, WINDOW, COUNTS_CALLS, CALENDAR, MONTHS = 0, 1, 2, 4, 8, 16
local TERMS, TERMS_BYTES, LISTED_STARTS, MAX_REMEMBERED = '<Bddddd', 41, 8, 64
local MAX_EXACT, MAX_SPAN_US, MAX_LONG, CENTURY_US = 2 ^ 53, 2 ^ 52, 2 ^ 31, 36525 * 86400e6

-- Buckets

local function bucket_of(terms, deficit)
  local kind, period_us, cost, rate, burst, horizon = unpack(TERMS, terms)
  -- A cost with a fraction makes sums round, so that 4 permits could seem not to fit a burst of 4.
  -- Requests are therefore held to `capacity`, as `rounding_allowance` in terms.rs explains.
  local capacity = cost % 1 == 0 and burst or burst + math.min(burst * 2 ^ -40, cost * 2 ^ -20)
  return { terms = terms, deficit = deficit, kind = kind, policy = kind % 4, period_us = period_us,
    cost = cost, rate = rate, burst = burst, capacity = capacity, horizon = horizon }
end

-- A calendar bucket numbers its windows by their place in its list `starts`. Outside the list,
-- windows are taken to have the average length.
local function start_of(bucket, window)
  local starts = bucket.starts
  if not starts then
    return ceil(window * bucket.period_us)
  end
  local listed = math.max(0, math.min(window, #starts / 8 - 1))
  return unpack('<d', starts, listed * 8 + 1) + (window - listed) * bucket.period_us
end

local function window_at(bucket, time_us)
  if not bucket.starts then
    return floor(time_us / bucket.period_us)
  end
  -- No calendar strays from its average by more than a window or two.
  local window = floor((time_us - start_of(bucket, 0)) / bucket.period_us) + 2
  for _ = 1, 4 do
    window = start_of(bucket, window) > time_us and window - 1 or window
  end
  return window
end

local function earned(bucket, from_us, to_us)
  if bucket.policy == WINDOW then
    return (window_at(bucket, to_us) - window_at(bucket, from_us)) * bucket.burst
  end
  return (to_us - from_us) * bucket.rate
end

local function time_to_earn(bucket, from_us, units)
  if units <= 0 then
    return 0
  elseif bucket.policy == WINDOW then
    return start_of(bucket, window_at(bucket, from_us) + ceil(units / bucket.burst)) - from_us
  end
  return ceil(units / bucket.rate)
end

-- Moving time back turns what was earned in between into debt.
local function move_time(buckets, from_us, to_us)
  for index = 1, #buckets do
    local bucket = buckets[index]
    local deficit = bucket.deficit - earned(bucket, bucket.counted_from_us or from_us, to_us)
    bucket.deficit, bucket.counted_from_us = deficit > 0 and deficit or 0, nil
  end
  return to_us
end

local time = redis.call('TIME')
local now_us = time[1] * 1e6 + time[2]

-- Each bucket's deficit is as of `at_us`, before which nothing more is released. That is later than
-- now while a waiter holds a reservation or the key is paused. The first `planned` buckets are the
-- plan's, and the rest are remembered from earlier plans.
local at_us, paused_until_us, buckets, planned = now_us, 0, {}, floor(#plan_terms / TERMS_BYTES)
local stored_planned, is_moved = 0, true

-- The window starts that the caller sent, by the terms of their quota.
local sent_starts
if ARGV[3] then
  local next_argument = 3
  sent_starts = {}
  for first = 1, #plan_terms, TERMS_BYTES do
    if string.byte(plan_terms, first) >= CALENDAR then
      sent_starts[sub(plan_terms, first, first + TERMS_BYTES - 1)] = ARGV[next_argument]
      next_argument = next_argument + 1
    end
  end
end

-- Reading

local stored = redis.pcall('GET', KEYS[1])
if type(stored) == 'table' then
  -- Any other error, such as a missing permission, says nothing about the value.
  return string.find(stored.err, 'WRONGTYPE') and pack('<d', DAMAGED) or stored
elseif stored then
  local version = sub(stored, 1, 4)
  if version == 'tb1 ' then
    local at, owed, cost, rate = string.match(stored, '^tb1 (%d+) (%S+) (%S+) (%S+)$')
    if at then
      at, owed, cost, rate = tonumber(at), tonumber(owed), tonumber(cost), tonumber(rate)
    end
    if not (at and owed and cost and rate) then
      return pack('<d', DAMAGED)
    end
    -- This format has no burst, so it reads as a token bucket that stores one period's permits. Its
    -- period is its cost, unless a quota of the caller's with that cost shows that `at most`
    -- stretched the period.
    local period_us = cost
    for first = 1, #plan_terms, TERMS_BYTES do
      local _, its_period_us, its_cost = unpack(TERMS, plan_terms, first)
      period_us = its_cost == cost and its_period_us or period_us
    end
    local terms = pack(TERMS, PAY_FIRST, period_us, cost, rate, (rate + 0.0) * cost, rate * CENTURY_US)
    at_us, buckets[1], stored_planned, is_moved = at + 0.0, bucket_of(terms, owed + 0.0), 1, terms ~= plan_terms
  else
    local header_bytes, count = 13, (#stored - 13) / (TERMS_BYTES + 8)
    if version == 'tb2 ' and count >= 1 and count % 1 == 0 then
      at_us, stored_planned = unpack('<dB', stored, 5)
    elseif version == 'tb3 ' and #stored >= 22 then
      header_bytes, at_us, stored_planned, paused_until_us, count = 22, unpack('<dBdB', stored, 5)
    else
      return pack('<d', string.find(stored, '^tb%d+ ') and UNKNOWN_FORMAT or DAMAGED)
    end
    local read_bytes = header_bytes + count * (TERMS_BYTES + 8)
    for index = 1, read_bytes <= #stored and count or 0 do
      local last = header_bytes + index * TERMS_BYTES
      local deficit = unpack('<d', stored, header_bytes + count * TERMS_BYTES + index * 8 - 7)
      local bucket = bucket_of(sub(stored, last - TERMS_BYTES + 1, last), deficit)
      if bucket.kind >= CALENDAR then
        bucket.starts = sub(stored, read_bytes + 1, read_bytes + LISTED_STARTS * 8)
        read_bytes = read_bytes + LISTED_STARTS * 8
      end
      buckets[index] = bucket
    end
    if read_bytes ~= #stored then
      return pack('<d', version == 'tb3 ' and UNKNOWN_FORMAT or DAMAGED)
    end
    is_moved = stored_planned ~= planned or count < planned
      or sub(stored, header_bytes + 1, header_bytes + #plan_terms) ~= plan_terms
  end

  -- Written so that NaN fails too.
  local is_sound = at_us >= 0 and at_us < MAX_EXACT and paused_until_us >= 0 and paused_until_us <= at_us
  for index = 1, #buckets do
    local b = buckets[index]
    is_sound = is_sound and b.kind < 2 * MONTHS and b.policy <= WINDOW and b.period_us > 0
      and b.cost > 0 and b.rate > 0 and b.period_us + b.cost + b.rate + b.burst < 1 / 0
      and (b.burst > 0 or b.burst == 0 and b.policy == PAY_LATER)
      and b.deficit >= 0 and b.deficit / b.rate < MAX_SPAN_US
    if b.starts and is_sound then
      for window = 0, LISTED_STARTS - 1 do
        is_sound = is_sound and math.abs(start_of(b, window) - at_us) <= (LISTED_STARTS + 1) * b.period_us
      end
      local starts = sent_starts and sent_starts[b.terms]
      if starts then
        -- The caller's list may not reach back to `at_us`. Counting from the middle of that window
        -- gives the right number of windows even so.
        b.counted_from_us = at_us < now_us and (start_of(b, 0) + start_of(b, 1)) / 2 or nil
        b.starts = starts
      end
    end
  end
  if not is_sound then
    return pack('<d', DAMAGED)
  end
  -- The past is priced at the rates of whoever wrote last.
  at_us = at_us < now_us and move_time(buckets, at_us, now_us) or at_us
end

-- A pause that names no quota leaves the key on the plan that it has.
if planned == 0 then
  planned, is_moved = math.min(stored_planned, #buckets), false
end

-- Moving to the caller's plan. src/keyed/account.rs has the same rule, and explains it.

if is_moved or #buckets > planned and plan_terms ~= '' then
  local old_buckets, min, max = buckets, math.min, math.max

  -- Whether two quotas count the same thing over the same period.
  local function are_alike(a, b)
    return a.period_us == b.period_us and (a.kind >= MONTHS) == (b.kind >= MONTHS)
      and (a.kind % CALENDAR >= COUNTS_CALLS) == (b.kind % CALENDAR >= COUNTS_CALLS)
  end

  -- The permits that `old` has used, in the units of `new`. A window counts only whole permits.
  local function used_in(old, new)
    local used = old.deficit
    if old.cost ~= new.cost then
      used = used / old.cost
      local whole = floor(used + 0.5)
      used = (math.abs(used - whole) <= min(used * 2 ^ -40, 2 ^ -20) and whole or used) * new.cost
    end
    return new.policy == WINDOW and ceil(used) or used
  end

  -- `used_in`, but at worst an empty bucket, plus a debt that lasts as long as the debt of `old`.
  local function carried(old, new)
    local paid_us = at_us + time_to_earn(old, at_us, old.deficit - old.capacity)
    return min(used_in(old, new), new.burst + earned(new, at_us, paid_us), (MAX_SPAN_US - 1) * new.rate)
  end

  -- When the bucket's current window ends; false for a steady bucket.
  local function window_end(bucket)
    return bucket.policy == WINDOW and start_of(bucket, window_at(bucket, at_us) + 1)
  end

  buckets = {}
  for index = 1, planned do
    local new = bucket_of(sub(plan_terms, (index - 1) * TERMS_BYTES + 1, index * TERMS_BYTES), 0)
    local kept
    new.starts = sent_starts and sent_starts[new.terms]
    for _, old in ipairs(old_buckets) do
      -- A lone quota takes over a lone bucket whatever its period, as in decide.lua.
      if old.terms == new.terms or is_lone == 1 and #old_buckets == 1 then
        kept, old.is_kept = kept or old, true
      elseif are_alike(old, new) then
        new.deficit = max(new.deficit, carried(old, new))
      end
    end
    new.deficit = kept and min(used_in(kept, new), (MAX_SPAN_US - 1) * new.rate) or new.deficit
    buckets[index] = new
  end

  -- Old buckets that are alike to one of the plan's form groups: one for each meter and window end.
  local groups = {}
  for _, old in ipairs(old_buckets) do
    if not old.is_kept and old.deficit > 0 then
      local group
      for index = 1, planned do
        old.is_charged = old.is_charged or are_alike(old, buckets[index])
      end
      for index = 1, old.is_charged and #groups or 0 do
        local first = groups[index][1]
        group = are_alike(first, old) and window_end(first) == window_end(old) and groups[index] or group
      end
      if group then
        group[#group + 1] = old
      else
        groups[#groups + 1] = { old }
      end
    end
  end

  for _, group in ipairs(groups) do
    local largest, deficit = group[1], 0
    for _, old in ipairs(group) do
      largest = old.burst / old.cost > largest.burst / largest.cost and old or largest
    end
    for _, old in ipairs(group) do
      deficit = max(deficit, old == largest and old.deficit or carried(old, largest))
    end
    largest.deficit = deficit

    local end_us, allowance, has_successor, has_used_more = window_end(largest), largest.burst, false, false
    for index = 1, planned do
      local new = buckets[index]
      if are_alike(largest, new) and (new.policy == WINDOW) == (largest.policy == WINDOW) then
        if not end_us or window_end(new) >= end_us then
          has_successor, has_used_more = true, has_used_more or used_in(largest, new) > new.deficit
        end
        if end_us then
          allowance, largest.binds = max(allowance, new.burst), largest.binds or {}
          largest.binds[#largest.binds + 1] = index
        end
      end
    end
    if allowance > largest.burst then
      local rate = allowance / largest.period_us
      largest.burst, largest.capacity, largest.rate = allowance, allowance, rate
      largest.terms = pack(TERMS, largest.kind, largest.period_us, 1, rate, allowance,
        largest.starts and largest.horizon or rate * CENTURY_US)
    end
    if has_used_more or not has_successor then
      buckets[#buckets + 1] = largest
    end
  end

  if #buckets > planned + MAX_REMEMBERED then
    local full_in = {}
    for index = planned + 1, #buckets do
      buckets[index].full_in_us = time_to_earn(buckets[index], at_us, buckets[index].deficit)
      full_in[index - planned] = buckets[index].full_in_us
    end
    table.sort(full_in)
    local excess = #full_in - MAX_REMEMBERED
    for rank = 1, excess do
      for index = planned + 1, #buckets do
        if buckets[index].full_in_us == full_in[rank] then
          table.remove(buckets, index)
          break
        end
      end
    end
  end
end

-- Pausing

if verb == PAUSE then
  paused_until_us = math.max(paused_until_us, now_us + verb_us)
  at_us = at_us < paused_until_us and move_time(buckets, at_us, paused_until_us) or at_us
end
if paused_until_us > 0 then
  -- At the end of the pause a token bucket holds at most one permit, and a pay-later bucket none.
  for index = 1, planned do
    local bucket = buckets[index]
    if bucket.policy ~= WINDOW then
      local least = bucket.burst - (bucket.policy == PAY_FIRST and bucket.cost or 0)
      bucket.deficit = math.max(bucket.deficit, least - earned(bucket, paused_until_us, at_us))
    end
  end
end

-- Deciding

local verdict, wait_us, detail = GRANTED, 0, 0
if verb == TAKE then
  for index = 1, #buckets do
    local bucket = buckets[index]
    local capacity = index <= planned and bucket.capacity
    -- A remembered window that binds is held to the allowance of the plan's window.
    for bound = 1, bucket.binds and #bucket.binds or 0 do
      capacity = math.min(capacity or 1 / 0, buckets[bucket.binds[bound]].burst)
    end
    if capacity then
      local counted = bucket.kind % CALENDAR >= COUNTS_CALLS and calls or permits
      local lacking = bucket.deficit + (bucket.policy == PAY_LATER and 0 or counted * bucket.cost) - capacity
      local refill_us = lacking > 0 and time_to_earn(bucket, at_us, lacking) or 0
      wait_us = refill_us > wait_us and refill_us or wait_us
    end
  end
  wait_us = wait_us + at_us - now_us
  verdict = wait_us > verb_us and NOT_YET or GRANTED
end

if sent_starts then
  -- Every window that this call moves through must be in the caller's lists, and not estimated.
  local from_us = paused_until_us > now_us and paused_until_us or now_us
  local to_us = verdict == GRANTED and wait_us > 0 and now_us + wait_us or at_us
  for _, starts in pairs(sent_starts) do
    if unpack('<d', starts) > from_us or unpack('<d', starts, #starts - 7) <= to_us then
      return pack('<ddd', NEEDS_WINDOWS, from_us, to_us)
    end
  end
end

if verdict == GRANTED and verb <= CHARGE then
  for index = 1, planned do
    local bucket = buckets[index]
    local counted = bucket.kind % CALENDAR >= COUNTS_CALLS and calls or permits
    -- Work that is already done does not stop at a leaky bucket's queue.
    local horizon = verb == TAKE and bucket.policy ~= WINDOW and bucket.horizon or bucket.rate * CENTURY_US
    local reserved = at_us > now_us and earned(bucket, now_us, at_us) or 0
    local excess = reserved + bucket.deficit + counted * bucket.cost - horizon
    if excess > 0 and counted > 0 then
      local retry_us = time_to_earn(bucket, now_us, excess)
      if verdict == GRANTED or retry_us > wait_us then
        verdict, wait_us, detail = NO_ROOM, retry_us, index - 1
      end
    end
  end
end

-- Counting

if verdict == GRANTED and verb <= CHARGE then
  -- What is left of a window that the request does not fit in is forfeited here.
  at_us = wait_us > 0 and move_time(buckets, at_us, now_us + wait_us) or at_us
  if batch > 0 then
    local stored_permits = floor((buckets[1].capacity - buckets[1].deficit) / buckets[1].cost)
    for index = 2, #buckets do
      local bucket = buckets[index]
      stored_permits = bucket.binds and math.min(stored_permits, buckets[1].burst - bucket.deficit) or stored_permits
    end
    detail = math.min(batch, math.max(0, stored_permits - permits))
  end
  for index = 1, #buckets do
    local bucket = buckets[index]
    local counted = bucket.kind % CALENDAR >= COUNTS_CALLS and calls or permits + detail
    local deficit = bucket.deficit + counted * bucket.cost
    if index <= planned then
      bucket.deficit = deficit
    elseif bucket.is_charged and bucket.deficit > 0 then
      -- Charged along, so that going back to its plan mints nothing, but never into debt.
      bucket.deficit = math.max(bucket.deficit, math.min(deficit, bucket.burst))
    end
  end
elseif verb == REFUND or verb == RETURN then
  for index = 1, #buckets do
    local bucket = buckets[index]
    -- A return gives nothing to a window that began after the permits were paid.
    bucket.is_refunded = (index <= planned or bucket.binds) and not (verb == RETURN
      and bucket.policy == WINDOW and start_of(bucket, window_at(bucket, at_us)) > verb_us)
  end
  -- What waiters have reserved becomes debt, so that the refund can pay it off. A pause stays.
  at_us = move_time(buckets, at_us, math.max(now_us, paused_until_us))
  for _, bucket in ipairs(buckets) do
    local counted = bucket.kind % CALENDAR >= COUNTS_CALLS and calls or permits
    bucket.deficit = math.max(0, bucket.deficit - (bucket.is_refunded and counted * bucket.cost or 0))
  end
end

-- Writing

local deficits = ''
for index = 1, #buckets do
  deficits = deficits .. pack('<d', buckets[index].deficit)
end

local function listed_starts(bucket)
  local starts, first = '', window_at(bucket, at_us)
  for window = first, first + LISTED_STARTS - 1 do
    starts = starts .. pack('<d', start_of(bucket, window))
  end
  return starts
end

-- A refused try moves the key too, or a key drained under a slower quota would refill at that pace.
local is_changed = verdict == GRANTED and verb ~= LOOK
local is_pause_over = paused_until_us > 0 and paused_until_us <= now_us
if is_changed or stored and verb == TAKE and (is_moved or is_pause_over) then
  local terms, starts, full_in_us, is_third_format = plan_terms, '', 0, paused_until_us > now_us
  for index = 1, #buckets do
    local bucket = buckets[index]
    local its_full_in_us = time_to_earn(bucket, at_us, bucket.deficit)
    if bucket.starts then
      starts = starts .. listed_starts(bucket)
      -- A time past the end of the list is an estimate, and the key must not expire early.
      if at_us + its_full_in_us > start_of(bucket, #bucket.starts / 8 - 1) then
        its_full_in_us = its_full_in_us + bucket.period_us
      end
    end
    terms = index * TERMS_BYTES > #plan_terms and terms .. bucket.terms or terms
    full_in_us = its_full_in_us > full_in_us and its_full_in_us or full_in_us
    is_third_format = is_third_format or bucket.kind > WINDOW
  end
  local first, value = buckets[1], nil
  if is_third_format then
    value = 'tb3 ' .. pack('<dBdB', at_us, planned, is_pause_over and 0 or paused_until_us, #buckets)
      .. terms .. deficits .. starts
  elseif #buckets == 1 and (is_lone == 1 and first.policy ~= WINDOW or first.policy == PAY_FIRST
      and first.period_us == first.cost and first.burst == first.rate * first.cost) then
    -- A plan's quota fits the first format only if it is the token bucket that the format reads as.
    value = string.format('tb1 %.0f %.17g %.17g %.17g', at_us, first.deficit, first.cost, first.rate)
  else
    value = 'tb2 ' .. pack('<dB', at_us, planned) .. terms .. deficits
  end
  local full_in_ms = ceil((at_us - now_us + full_in_us) / 1000)
  full_in_ms = full_in_ms <= 1 and '1' or string.format(full_in_ms < MAX_LONG and '%d' or '%.0f', full_in_ms)
  if is_changed then
    redis.call('SET', KEYS[1], value, 'PX', full_in_ms)
  else
    -- A refusal stands even if the server is full and takes no write.
    pcall(redis.call, 'SET', KEYS[1], value, 'PX', full_in_ms)
  end
end

-- Answering

local reply = pack('<dddddd', verdict, wait_us, detail, now_us, at_us, paused_until_us)
if #buckets == planned then
  return reply .. deficits
end
reply = reply .. sub(deficits, 1, planned * 8)
for index = planned + 1, #buckets do
  local bucket = buckets[index]
  for _, bound in ipairs(bucket.deficit > 0 and bucket.binds or {}) do
    reply = reply .. pack('<ddd', bound - 1, bucket.deficit, bucket.burst) .. listed_starts(bucket)
  end
end
return reply
