-- Part of the plan script, which begin.lua describes: turning the stored value into buckets, and
-- bringing them up to the server's time. docs/redis.md has the stored formats.

-- Each bucket's deficit is as of `at_us`, before which nothing more is released. That time is later
-- than now while a waiter holds a reservation. The first `stored_planned` buckets belong to the plan
-- that the key is on, and the rest are remembered from earlier plans.
local at_us, buckets, stored_planned, paused_until_us = now_us, {}, 0, 0
-- Whether the key is on another plan than the caller's.
local is_moved = true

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

if stored then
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
      if bucket.flags >= CALENDAR then
        bucket.starts = sub(stored, read_bytes + 1, read_bytes + LISTED_STARTS * 8)
        read_bytes = read_bytes + LISTED_STARTS * 8
      end
      buckets[index] = bucket
    end
    if read_bytes ~= #stored then
      return pack('<d', version == 'tb3 ' and UNKNOWN_FORMAT or DAMAGED)
    end
    stored_planned = stored_planned < count and stored_planned or #buckets
    is_moved = stored_planned ~= planned or sub(stored, header_bytes + 1, header_bytes + #plan_terms) ~= plan_terms
  end

  -- Written so that NaN fails too.
  local is_sound = at_us >= 0 and at_us < MAX_EXACT and paused_until_us >= 0 and paused_until_us < MAX_EXACT
  for index = 1, #buckets do
    local b = buckets[index]
    is_sound = is_sound and b.flags < 2 * MONTHS and b.policy <= WINDOW and b.period_us > 0
      and b.cost > 0 and b.rate > 0 and b.period_us + b.cost + b.rate + b.burst < 1 / 0
      and (b.burst > 0 or b.burst == 0 and b.policy == PAY_LATER)
      and b.deficit >= 0 and b.deficit / b.rate < MAX_SPAN_US
    if b.starts and is_sound then
      for window = 0, LISTED_STARTS - 1 do
        is_sound = is_sound and math.abs(start_of(b, window) - at_us) <= (LISTED_STARTS + 1) * b.period_us
      end
      local starts = sent_starts and sent_starts[b.terms]
      if starts then
        -- The caller's list may not reach back to `at_us`, and the starts before the list are only
        -- estimates. The middle of the stored window is far enough from both its ends to be placed rightly.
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

-- A pause that has ended leaves its mark on the plan that the key was on at the time.
local has_pause_ended = paused_until_us > 0 and paused_until_us <= now_us
if has_pause_ended then
  buckets, paused_until_us = after_pause(buckets, stored_planned, at_us, paused_until_us), 0
end

