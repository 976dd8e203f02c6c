-- Part of the plan script, which begin.lua describes: the sums on a bucket.

local function bucket_of(terms, deficit)
  local flags, period_us, cost, rate, burst, horizon = unpack(TERMS, terms)
  -- A cost with a fraction makes sums round, so that 4 permits could seem not to fit a burst of 4.
  -- Requests are therefore held to `capacity`, as `rounding_allowance` in terms.rs explains.
  local capacity = cost % 1 == 0 and burst or burst + math.min(burst * 2 ^ -40, cost * 2 ^ -20)
  return { terms = terms, deficit = deficit, flags = flags, policy = flags % 4, period_us = period_us,
    counts_calls = flags % CALENDAR >= COUNTS_CALLS,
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

-- The deficit that leaves `bucket` empty, with a debt that lasts as long as any debt of `other`.
local function emptied_like(bucket, other, at_us)
  local paid_us = at_us + time_to_earn(other, at_us, other.deficit - other.capacity)
  return bucket.burst + earned(bucket, at_us, paid_us)
end

-- Restates the deficits as of `to_us`, and returns that time. Moving time back turns what was earned
-- in between into debt.
local function move_time(buckets, from_us, to_us)
  for index = 1, #buckets do
    local bucket = buckets[index]
    local deficit = bucket.deficit - earned(bucket, bucket.counted_from_us or from_us, to_us)
    bucket.deficit, bucket.counted_from_us = deficit > 0 and deficit or 0, nil
  end
  return to_us
end

-- Copies of the buckets as a pause leaves them, and the time as of which those copies hold. When the
-- pause ends, each of the first `planned` holds at most one permit, or none if it pays later. A fixed
-- window keeps what is left.
local function after_pause(buckets, planned, at_us, paused_until_us)
  local copies = {}
  for index, bucket in ipairs(buckets) do
    copies[index] = {}
    for field, value in pairs(bucket) do
      copies[index][field] = value
    end
  end
  at_us = at_us < paused_until_us and move_time(copies, at_us, paused_until_us) or at_us
  for index = 1, planned do
    local bucket = copies[index]
    if bucket.policy ~= WINDOW then
      local least = bucket.burst - (bucket.policy == PAY_FIRST and bucket.cost or 0)
      bucket.deficit = math.max(bucket.deficit, least - earned(bucket, paused_until_us, at_us))
    end
  end
  return copies, at_us
end

