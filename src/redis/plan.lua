-- The last part of the plan script, which begin.lua describes: moving the key to the caller's plan,
-- and then deciding, counting, writing and answering.

local MAX_REMEMBERED = 64

-- A pause that names no quota leaves the key on the plan that it has.
if planned == 0 then
  planned, is_moved = stored_planned, false
end

-- Moving to the caller's plan. src/keyed/plan_change.rs explains the rule and its words, "alike" and
-- "kind", and has most of these functions under the same names.

if is_moved or #buckets > planned then
  local min, max = math.min, math.max

  -- Two buckets are alike if they have the same meter: they count the same thing over the same period.
  local function with_meter(bucket)
    bucket.meter = pack('<dBB', bucket.period_us, bucket.counts_calls and 1 or 0, bucket.flags >= MONTHS and 1 or 0)
    return bucket
  end

  -- When the bucket's current window ends; false for a steady bucket.
  local function window_end(bucket)
    return bucket.policy == WINDOW and start_of(bucket, window_at(bucket, at_us) + 1)
  end

  local function is_same_kind(a, b)
    return a.meter == b.meter and window_end(a) == window_end(b)
  end

  -- Forgets each bucket after the first `kept_count` that is full, if all that are alike to it are too.
  local function forget_rested(kept_count)
    local is_in_use, kept = {}, {}
    for _, bucket in ipairs(buckets) do
      is_in_use[bucket.meter] = is_in_use[bucket.meter] or bucket.deficit > 0
    end
    for index, bucket in ipairs(buckets) do
      kept[#kept + 1] = (index <= kept_count or is_in_use[bucket.meter]) and bucket or nil
    end
    buckets = kept
  end

  -- The permits that `old` has used, in the units of `new`. A window counts only whole permits.
  local function used_in(old, new)
    local used = old.deficit
    if old.cost ~= new.cost then
      used = used / old.cost
      local whole = floor(used + 0.5)
      used = (math.abs(used - whole) <= min(used * 2 ^ -40, 2 ^ -20) and whole or used) * new.cost
    end
    return min(new.policy == WINDOW and ceil(used) or used, (MAX_SPAN_US - 1) * new.rate)
  end

  -- `used_in`, but at worst an empty bucket: only real debt carries over as debt.
  local function carried(old, new)
    return min(used_in(old, new), emptied_like(new, old, at_us))
  end

  -- The bucket that the quota with `terms` starts with. An old bucket that it keeps is marked.
  local function start(terms, old_buckets)
    local new, kept, used, is_earned_back = with_meter(bucket_of(terms, 0)), nil, 0, nil
    new.starts = sent_starts and sent_starts[terms]
    for _, old in ipairs(old_buckets) do
      -- A lone quota keeps a lone bucket whatever its period, as in decide.lua. But a count of calls
      -- is not a cost, and a calendar's window must go on binding after a move to another zone.
      local is_lone_heir = is_lone == 1 and #old_buckets == 1 and not old.counts_calls
        and not ((old.starts or new.starts) and old.meter == new.meter)
      if old.terms == terms or is_lone_heir then
        kept, old.is_kept = kept or old, true
      elseif old.meter == new.meter then
        used = max(used, carried(old, new))
        if is_same_kind(old, new) then
          is_earned_back = is_earned_back ~= false and old.deficit == 0
        end
      end
    end
    new.deficit = kept and used_in(kept, new) or is_earned_back and 0 or used
    return new
  end

  -- The indexes of the plan's buckets that are alike to `old`.
  local function alike_in_plan(old)
    local indexes = {}
    for index = 1, planned do
      indexes[#indexes + 1] = old.meter == buckets[index].meter and index or nil
    end
    return indexes
  end

  -- Whether the plan has buckets of this kind, and each holds all of its use.
  local function is_taken_over(old)
    local has_heir = false
    for index = 1, planned do
      local own = buckets[index]
      if is_same_kind(old, own) then
        -- A merge may have rounded the use a little differently on its way into `old`.
        if used_in(old, own) > own.deficit * (1 + 2 ^ -50) then
          return false
        end
        has_heir = true
      end
    end
    return has_heir
  end

  -- A remembered window binds the plan's alike windows, so it must be able to count as high as they do.
  local function widen_window(old)
    for _, index in ipairs(old.policy == WINDOW and alike_in_plan(old) or {}) do
      local allowance = buckets[index].policy == WINDOW and buckets[index].burst or 0
      if allowance > old.burst then
        old.burst, old.capacity, old.rate = allowance, allowance, allowance / old.period_us
        old.horizon = old.starts and old.horizon or old.rate * CENTURY_US
        old.terms = pack(TERMS, old.flags, old.period_us, 1, old.rate, allowance, old.horizon)
      end
    end
  end

  -- Adds what is to be remembered of the old buckets to those of the plan.
  local function remember(old_buckets)
    local remembered = {}
    for _, old in ipairs(old_buckets) do
      if not old.is_kept then
        -- Where the plan has an alike quota, buckets of one kind merge into the largest of them.
        local place = #remembered + 1
        for index = 1, alike_in_plan(old)[1] and #remembered or 0 do
          local other = remembered[index]
          if is_same_kind(old, other) then
            if old.burst / old.cost <= other.burst / other.cost then
              old, other = other, old
            end
            place, old.deficit = index, max(old.deficit, carried(other, old))
            break
          end
        end
        remembered[place] = old
      end
    end
    for _, old in ipairs(remembered) do
      if not is_taken_over(old) then
        widen_window(old)
        buckets[#buckets + 1] = old
      end
    end
  end

  local function keep_the_last_to_fill()
    local by_time = {}
    for index = planned + 1, #buckets do
      local full_in_us = time_to_earn(buckets[index], at_us, buckets[index].deficit)
      by_time[index - planned] = { index = index, full_in_us = full_in_us }
    end
    table.sort(by_time, function(a, b)
      return a.full_in_us < b.full_in_us or a.full_in_us == b.full_in_us and a.index < b.index
    end)
    for rank = 1, #by_time - MAX_REMEMBERED do
      buckets[by_time[rank].index] = false
    end
    local kept = {}
    for index = 1, #buckets do
      kept[#kept + 1] = buckets[index] or nil
    end
    buckets = kept
  end

  for _, bucket in ipairs(buckets) do
    with_meter(bucket)
  end
  forget_rested(stored_planned)
  if is_moved then
    local old_buckets = buckets
    buckets = {}
    for index = 1, planned do
      buckets[index] = start(sub(plan_terms, (index - 1) * TERMS_BYTES + 1, index * TERMS_BYTES), old_buckets)
    end
    remember(old_buckets)
  end
  -- Release 0.1.1 had no such limit, so a key may be over it without having moved.
  if #buckets > planned + MAX_REMEMBERED then
    keep_the_last_to_fill()
  end
  if is_moved then
    forget_rested(planned)
  end

  -- A remembered bucket is charged along with the plan's `alike` buckets. A remembered window also
  -- `binds` the alike windows: until it ends, what it has counted is held to their allowance.
  for index = planned + 1, #buckets do
    local old = buckets[index]
    old.alike = alike_in_plan(old)
    for _, own in ipairs(old.alike) do
      if old.policy == WINDOW and buckets[own].policy == WINDOW then
        old.binds = old.binds or {}
        old.binds[#old.binds + 1] = own
      end
    end
  end
end

-- Pausing. A lone quota's time stands still until the pause ends, as in a KeyedLimiter. A key on a
-- plan may move to another during the pause, so its buckets are stored without the pause's mark, as
-- in a PlanLimiter. They get the mark when the pause ends, or when a waiter reserves beyond that end.

if verb == PAUSE then
  paused_until_us = math.max(paused_until_us, now_us + verb_us)
end
local is_paused, unpaused_buckets, unpaused_at_us = paused_until_us > 0, buckets, at_us
-- `at_us` without what waiters have reserved.
local unreserved_us = paused_until_us < now_us and now_us or paused_until_us < at_us and paused_until_us or at_us
if is_paused and (verb == TAKE or is_lone == 1) then
  buckets, at_us = after_pause(buckets, planned, at_us, paused_until_us)
end

-- Deciding

-- `detail` is the size of a grant's batch, or the index of the quota that has no room for more debt.
local verdict, wait_us, detail = GRANTED, 0, 0
if verb == TAKE then
  for index = 1, #buckets do
    local bucket = buckets[index]
    local capacity = index <= planned and bucket.capacity
    for bound = 1, bucket.binds and #bucket.binds or 0 do
      capacity = math.min(capacity or 1 / 0, buckets[bucket.binds[bound]].burst)
    end
    if capacity then
      local upfront = bucket.policy == PAY_LATER and 0 or (bucket.counts_calls and calls or permits) * bucket.cost
      local lacking = bucket.deficit + upfront - capacity
      local refill_us = lacking > 0 and time_to_earn(bucket, at_us, lacking) or 0
      wait_us = refill_us > wait_us and refill_us or wait_us
    end
  end
  wait_us = wait_us + at_us - now_us
  verdict = wait_us > verb_us and NOT_YET or GRANTED
end

if sent_starts then
  -- The caller's lists must have every window that the buckets move through, and the later ones whose
  -- starts are stored with them. An estimated start would make equal windows look different.
  local to_us = verdict ~= GRANTED and unpaused_at_us or wait_us > 0 and now_us + wait_us or at_us
  for _, starts in pairs(sent_starts) do
    if unpack('<d', starts) > unreserved_us or unpack('<d', starts, #starts - (LISTED_STARTS - 1) * 8 + 1) <= to_us then
      return pack('<ddd', NEEDS_WINDOWS, unreserved_us, to_us)
    end
  end
end

if verdict == GRANTED and verb <= CHARGE then
  for index = 1, planned do
    local bucket = buckets[index]
    local counted = bucket.counts_calls and calls or permits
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

if verdict ~= GRANTED then
  buckets, at_us = unpaused_buckets, unpaused_at_us
elseif verb <= CHARGE then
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
  for index = 1, planned do
    local bucket = buckets[index]
    bucket.deficit = bucket.deficit + (bucket.counts_calls and calls or permits + detail) * bucket.cost
  end
  for index = #buckets, planned + 1, -1 do
    local bucket = buckets[index]
    local counted = bucket.counts_calls and calls or permits + detail
    local in_full = bucket.deficit + counted * bucket.cost
    if bucket.deficit > 0 then
      -- A remembered bucket goes past empty only by a debt that ends when the plan's own debt does.
      for _, alike in ipairs(bucket.alike) do
        local most = emptied_like(bucket, buckets[alike], at_us)
        bucket.deficit = math.max(bucket.deficit, math.min(in_full, most))
      end
    elseif counted > 0 and bucket.alike[1] then
      -- A full one is forgotten instead, or a busy key would remember it for ever.
      table.remove(buckets, index)
    end
  end
elseif verb == REFUND or verb == RETURN then
  -- Permits come back as of `at_us`, so nobody passes a waiter's reservation. Under a plan, time must not
  -- move back from there: buckets of earlier plans that are full by `at_us` have been forgotten.
  --
  -- A lone quota has no such buckets, so for the caller's own refund its reservations become debt, which
  -- the refund can pay off. That debt must hold callers back as the reservation did: a steady bucket is empty
  -- at `at_us`, or a window ends before then. A calendar is left out, since it remembers windows as a plan does.
  local reserved_us, first = at_us, buckets[1]
  if verb == REFUND and is_lone == 1 and #buckets == 1 and not first.starts then
    local is_held_back = first.policy == WINDOW and earned(first, unreserved_us, at_us) > 0
      or first.policy ~= WINDOW and first.deficit + first.rate >= first.burst
    at_us = is_held_back and move_time(buckets, at_us, unreserved_us) or at_us
  end
  for index, bucket in ipairs(buckets) do
    -- A return gives nothing to a window that began after the permits were paid.
    local is_too_late = verb == RETURN and bucket.policy == WINDOW and start_of(bucket, window_at(bucket, at_us)) > verb_us
    if (index <= planned or bucket.binds) and not is_too_late then
      bucket.deficit = math.max(0, bucket.deficit - (bucket.counts_calls and calls or permits) * bucket.cost)
    end
  end
  -- What is still owed to a later window becomes a reservation again. Left as debt, it could be paid
  -- off by the next return, which would move that return's permits into the later window.
  if at_us < reserved_us and first.policy == WINDOW then
    local owed_until_us = at_us + time_to_earn(first, at_us, first.deficit - first.burst)
    at_us = move_time(buckets, at_us, math.min(owed_until_us, reserved_us))
  end
end

-- Writing

local function packed_deficits(buckets)
  local deficits = ''
  for index = 1, #buckets do
    deficits = deficits .. pack('<d', buckets[index].deficit)
  end
  return deficits
end

local function listed_starts(bucket, at_us)
  local starts, first = '', window_at(bucket, at_us)
  for window = first, first + LISTED_STARTS - 1 do
    starts = starts .. pack('<d', start_of(bucket, window))
  end
  return starts
end

local deficits, value = packed_deficits(buckets), nil
local is_changed = verdict == GRANTED and verb ~= LOOK
-- A refused try moves the key too, or a key drained under a slower quota would refill at that pace.
if is_changed or stored and verb == TAKE and (is_moved or has_pause_ended) then
  local first, terms, starts, is_third_format = buckets[1], plan_terms, '', is_paused
  for index = 1, #buckets do
    local bucket = buckets[index]
    terms = index * TERMS_BYTES > #plan_terms and terms .. bucket.terms or terms
    starts = bucket.starts and starts .. listed_starts(bucket, at_us) or starts
    is_third_format = is_third_format or bucket.flags > WINDOW
  end
  if is_third_format then
    value = 'tb3 ' .. pack('<dBdB', at_us, planned, paused_until_us, #buckets) .. terms .. deficits .. starts
  elseif #buckets == 1 and (is_lone == 1 and first.policy ~= WINDOW or first.policy == PAY_FIRST
      and first.period_us == first.cost and first.burst == first.rate * first.cost) then
    -- A plan's quota fits the first format only if it is the token bucket that the format reads as.
    value = string.format('tb1 %.0f %.17g %.17g %.17g', at_us, first.deficit, first.cost, first.rate)
  else
    value = 'tb2 ' .. pack('<dB', at_us, planned) .. terms .. deficits
  end
end

-- The key's lifetime and the reply both count the pause in.
if is_paused then
  buckets, at_us = after_pause(buckets, planned, at_us, paused_until_us)
  deficits = packed_deficits(buckets)
end

if value then
  local full_in_us = 0
  for index = 1, #buckets do
    local bucket = buckets[index]
    local its_full_in_us = time_to_earn(bucket, at_us, bucket.deficit)
    -- A time past the end of the list is an estimate, and the key must not expire early.
    if bucket.starts and at_us + its_full_in_us > start_of(bucket, #bucket.starts / 8 - 1) then
      its_full_in_us = its_full_in_us + bucket.period_us
    end
    full_in_us = its_full_in_us > full_in_us and its_full_in_us or full_in_us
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
  for bound = 1, bucket.binds and bucket.deficit > 0 and #bucket.binds or 0 do
    reply = reply .. pack('<ddd', bucket.binds[bound] - 1, bucket.deficit, bucket.burst) .. listed_starts(bucket, at_us)
  end
end
return reply
