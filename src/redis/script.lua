-- Does one verb on the key KEYS[1], on the server's clock. It follows the rules of src/account, and only
-- decides and writes: the caller works balances and waits out from the value that it is sent back.
--
-- ARGV[1] is the call, which script.rs writes. With ARGV[2] and ARGV[3], a value that equals the first is read
-- as the second, which is how an old format is converted. docs/redis.md lays out the value.
--
-- Times are in microseconds. A steady count is in units: a permit is `period` of them, rounded up, so that a
-- quota of 10 a period earns 10 units each microsecond. A window's count is in permits. A `kind` of 32 or more
-- is a window's.
--
-- A table or a string costs more here than all the arithmetic, so the value stays one string throughout.
local pack, unpack, sub = struct.pack, struct.unpack, string.sub

local TAKE, LOOK, CHARGE, REFUND, RETURN, PAUSE, RESUME, REPLACE, PLAIN_TRY = 0, 1, 2, 3, 4, 5, 6, 7, 8
local DONE, REFUSED, NEEDS_CONVERSION, WRONG_WINDOW = 0, 1, 2, 3
local REPLY, COUNT, COUNT_BYTES, CALL_BYTES, QUOTA_BYTES = '<Bdd', '<BdI4ddddI4I4d', 61, 46, 57

local call, clock = ARGV[1], redis.call('TIME')
local now, stored = clock[1] * 1e6 + clock[2], redis.call('GET', KEYS[1]) or 'tb4 \0'
local head = sub(stored, 1, 5)

-- A shortcut, which changes no answer and can be skipped in reading. A busy key mostly gets plain tries that only
-- add to counts which the same plan has just paid, within the key's expiry. Any doubt leaves it to steps 1 to 4.
local quotas = (#call - CALL_BYTES) / QUOTA_BYTES
if string.byte(call) == PLAIN_TRY and head == 'tb4 \0' and #stored == 5 + quotas * COUNT_BYTES then
  local value, expiry, old_expiry, has_steady = head, 0, 0, false
  for index = 0, quotas - 1 do
    local kind, period, rate, amount, limit, burst = unpack('<Bddddd', call, CALL_BYTES + 1 + index * QUOTA_BYTES)
    -- With no calendar, the two numbers of four bytes are zero, and are quicker to pass as one double.
    local its_kind, its_period, serial, used, time, its_rate, its_burst, _, check =
      unpack('<BdI4dddddd', stored, 6 + index * COUNT_BYTES)
    local id = (kind + 1) * period * (period % 1 + 1) * serial * (burst + 1)
    local left, new_time, old_end, new_end = used, time, time, time
    if kind < 32 then
      left, new_time, has_steady = used - (now - time) * rate, now, true
      old_end, new_end = time + used / rate + 3e3, now + (left + amount) / rate + 3e3
    end
    if its_kind ~= kind or its_period ~= period or its_rate ~= rate or its_burst ~= burst
      or check ~= id * (used + 1) * time * rate or (now < time) == (kind < 32) or left <= 0 or left > limit then
      expiry = -1
      break
    end
    used = left + amount
    check = id * (used + 1) * new_time * rate
    value = value .. pack('<BdI4dddddd', kind, period, serial, used, new_time, rate, burst, 0, check)
    expiry, old_expiry = new_end > expiry and new_end or expiry, old_end > old_expiry and old_end or old_expiry
  end
  if expiry > 0 and expiry - expiry % 1e6 == old_expiry - old_expiry % 1e6 then
    redis.call('SET', KEYS[1], value, 'KEEPTTL')
    -- Steady counts come first. One tells the time, and then the value alone is the reply.
    return has_steady and value or pack(REPLY, DONE, now, 0) .. value
  end
end

local floor, ceil, HOLD, FOREVER = math.floor, math.ceil, '<dI4ddddd', 2 ^ 53
local MAX_COUNTS, MAX_CALENDARS, MAX_VALUE_BYTES = 72, 8, 2 ^ 20
local MAX_DATING, PAUSE_MEMORY, MARK_GRACE, MAX_MARK_LIFE = 3e3, 60e6, 20e3, 3.1e6

-- Gives a count's check, and the time until which the count must be kept. The check is a product, so that a
-- change to any one field shows, however small that field is beside the others.
local function seal(kind, period, serial, used, time, rate, burst, calendar, length)
  local id = (kind + 1) * period * (period % 1 + 1) * serial * (burst + 1)
  local check = id * (used + 1) * time * rate * (calendar + length + 1)
  if kind < 32 then
    return check, time + used / rate + 3e3
  end
  -- A calendar's window is kept a day longer, since instances may disagree on when it ends. Under a debt
  -- it is kept a window longer, since the months that will pay are not of average length.
  local owed_windows = used > rate and math.ceil(used / rate) - 1 or 0
  return check, time + owed_windows * period + (calendar == 0 and 0 or 86400e6 + (used > rate and period or 0))
end

-- 1. Read the call and the key. -------------------------------------------------------------------------------

-- `extra` is a pause's length, or how many permits a take would like for a batch. A waiter gives the time as
-- of which it pays, and its `age`. It gives its `claim`, which is its cost, if it may mark the key. `pace` is
-- the sum of the plan's steady rates.
local verb, is_lone, instance, extra, paid_at, age, claim, pace, next_quota = unpack('<BBI4ddddd', call)
verb = verb == PLAIN_TRY and TAKE or verb

local value = stored
if stored == ARGV[2] then
  value, head = ARGV[3], sub(ARGV[3], 1, 5)
end
if #stored > MAX_VALUE_BYTES then
  error('DAMAGED')
elseif head ~= 'tb4 \0' and head ~= 'tb4 \1' or verb == REPLACE and stored ~= ARGV[2] then
  return pack(REPLY, NEEDS_CONVERSION, now, 0) .. stored
elseif verb == LOOK and claim == 0 then
  return pack(REPLY, DONE, now, 0) .. value
end

-- The hold is a pause, a mark, or both. A mark keeps a waiter's cost from the younger callers of other instances,
-- if they have its pace. Under another plan that cost could be out of their reach for hours.
local first, old_expiry, held_cost = 6, 0, 0
local pause_end, marker, mark_cost, mark_pace, mark_since, mark_end = 0, 0, 0, 0, 0, 0
local function hold_check()
  return (pause_end + 1) * (marker + 1) * (mark_cost + 1) * (mark_pace + 1) * (mark_since + 1) * (mark_end + 1)
end
if head == 'tb4 \1' then
  local check
  pause_end, marker, mark_cost, mark_pace, mark_since, mark_end, check, first =
    unpack(HOLD, value .. string.rep('\0', 52), 6)
  if check ~= hold_check() then
    error('DAMAGED')
  end
  old_expiry = math.max(pause_end + PAUSE_MEMORY, mark_end)
  pause_end = now < pause_end + PAUSE_MEMORY and pause_end or 0
  held_cost = now < mark_end and marker ~= instance and mark_pace == pace and mark_since <= now - age and mark_cost or 0
end
if first > #value + 1 or (#value + 1 - first) % COUNT_BYTES ~= 0 then
  error('DAMAGED')
end

if verb == PAUSE then
  pause_end = math.max(pause_end, math.min(now + extra, FOREVER))
elseif verb == RESUME then
  pause_end = math.min(pause_end, now)
end
paid_at = paid_at < now and math.min(math.max(paid_at, now - MAX_DATING, pause_end), now) or now

-- 2. Hold each quota against its count. -----------------------------------------------------------------------

-- Each quota takes its count out of `rest`, and adds the new one to `counts`. Only step 4 writes, so one
-- refusal undoes all. A refusal by a pause or a window is final: no mark is made for it.
local rest, rest_first, counts, expiry, batch = value, first, '', 0, 0
local is_final, is_refused, wait = verb <= LOOK and now < pause_end, false, 0
while next_quota < #call do
  -- `rate` is a window's allowance, whose `burst` is 0. `amount` is what to pay or give back, which may
  -- be paid only if the count is at most `limit`. `least` is what a pause leaves used. `serial` is that of a new
  -- count, or of a receipt.
  local kind, period, rate, amount, limit, burst, least, serial, calendar
  kind, period, rate, amount, limit, burst, least, serial, calendar, next_quota =
    unpack('<BddddddI4I4', call, next_quota)

  -- The present window. The caller knows a calendar's, if it has guessed the time well. `length` is that of
  -- the window after it, in seconds.
  local window_end, length = kind >= 32 and now - now % period + period, 0
  if calendar > 0 then
    local start
    start, window_end, length, next_quota = unpack('<ddI4', call, next_quota)
    if now < start or now >= window_end then
      return pack(REPLY, WRONG_WINDOW, now, 0)
    end
  end

  -- Take the counts of this period out of `rest`: the quota's own, and any `foreign` windows, which are those of
  -- other calendars.
  local used, time, own_rate, own_burst, own_serial, own_length = 0, window_end or paid_at, rate, burst, 0, 0
  local foreign, foreign_used, has_others = nil, 0, false
  local at = rest_first
  while at < #rest do
    local its_kind, its_period, its_serial, its_used, its_time, its_rate, its_burst, its_calendar, its_length,
      check, after = unpack(COUNT, rest, at)
    local right_check, kept_until =
      seal(its_kind, its_period, its_serial, its_used, its_time, its_rate, its_burst, its_calendar, its_length)
    if check ~= right_check then
      error('DAMAGED')
    end
    old_expiry = kept_until > old_expiry and kept_until or old_expiry

    -- A lone steady quota takes over the key's only count, whatever its period.
    if its_period ~= period and is_lone == 1 and kind + its_kind == 0 and #rest - rest_first < COUNT_BYTES then
      its_used, its_rate = its_used * ceil(period) / ceil(its_period), its_rate * ceil(period) / ceil(its_period)
      -- A fraction is rounded down, so that a caller who comes back on time is not refused for it.
      its_used = its_used % 1 == 0 and its_used or its_used * (1 - 2 ^ -48)
      its_burst = its_burst * ceil(period) / ceil(its_period)
      its_period, its_rate = period, its_rate % 1 == 0 and its_rate or its_rate * (1 + 2 ^ -40)
    end

    local is_found = its_kind == kind and its_period == period
    if not is_found then
      has_others = has_others or now < kept_until
    elseif its_calendar == calendar then
      used, time, own_rate, own_burst = its_used, its_time, its_rate, its_burst
      own_serial, own_length = its_serial, its_length
    else
      local passed = math.max(floor((now - its_time) / (its_length > 0 and its_length * 1e6 or period)) + 1, 0)
      local left = its_used - passed * its_rate
      is_found = left > 0
      if is_found then
        foreign, foreign_used = foreign or {}, foreign_used + left
        foreign[#foreign + 1] = { left = left, serial = its_serial, used = its_used, time = its_time,
          rate = its_rate, calendar = its_calendar, length = its_length }
      end
    end

    if not is_found then
      at = after
    elseif at == rest_first then
      rest_first, at = after, after
    else
      rest = sub(rest, 1, at - 1) .. sub(rest, after)
    end
    if is_found and not window_end then
      break
    end
  end
  -- Any other takeover is rare, and left to the caller.
  if has_others and is_lone == 1 and own_serial == 0 and not foreign then
    return pack(REPLY, NEEDS_CONVERSION, now, 0) .. stored
  end

  -- How many windows have ended since the count's. It is rounded, so a boundary that two instances place
  -- an hour apart is passed once. Each of those windows has paid off one allowance.
  local passed = window_end and window_end > time and floor((window_end - time) / period + 0.5) or 0
  local left = used - passed * own_rate
  left = left > 0 and left or 0

  if verb == REFUND or verb == RETURN then
    -- A receipt gives back only to the count that it paid into. A refund is taken at its word.
    if verb == REFUND or own_serial == serial and passed == 0 then
      used, amount = used - math.min(amount, left), amount - left
    end
    rate, burst, serial, length = own_rate, own_burst, own_serial, passed > 0 and own_length or length
  elseif window_end then
    local room = limit - left - (verb == CHARGE and 0 or foreign_used)
    is_final = is_final or room < 0
    batch = verb == TAKE and extra > 0 and math.min(extra, room) or 0
    -- The larger allowance stays for the rest of the window, and for a debt that the caller's could not pay.
    rate = own_rate > rate and left > (passed == 0 and 0 or rate) and own_rate or rate
    local new_serial = serial
    serial = left > 0 and passed == 0 and own_serial or serial
    used, time = left + amount + batch, left > 0 and time > window_end and time or window_end
    -- So that a key's counts stay few, too many calendars are merged into the caller's.
    if foreign and #foreign >= MAX_CALENDARS then
      for _, its in ipairs(foreign) do
        used, rate = used + its.left, math.max(rate, its.rate, left > 0 and own_rate or 0)
      end
      foreign, serial = nil, new_serial
    end
  else
    -- The count drains at the higher of its own rate and the caller's. After a pause it is at least `least`.
    local drain, unit = own_rate > rate and own_rate or rate, period + -period % 1
    local seen, least_now = used - (now - time) * drain, now >= pause_end and least - (now - pause_end) * rate or 0
    seen = seen > least_now and seen or least_now
    local room = limit - (seen > 0 and seen or 0)
    if held_cost > 0 and verb <= LOOK then
      room = room - (kind % 2 == 1 and 1 or held_cost) * unit
    end
    if room < 0 then
      is_refused, wait = true, math.max(wait, -room / drain)
    end
    batch = verb == TAKE and extra > 0 and math.min(extra, floor(room / unit)) or 0

    -- The payment gives the count the caller's rate and burst, unless the count is above that burst. It is dated,
    -- unless it lowers the rate, and never before the last one.
    local dated = own_rate > rate and used > (paid_at - time) * own_rate and now or paid_at
    dated = dated > time and dated or time
    seen, least_now = used - (dated - time) * drain, dated >= pause_end and least - (dated - pause_end) * rate or 0
    serial = used > (now - time) * drain and own_serial or serial
    if seen > burst and own_rate > rate then
      rate, burst = own_rate, own_burst
    end
    seen = seen > least_now and seen or least_now
    used, time = (seen > 0 and seen or 0) + amount + batch * unit, dated
  end

  -- The foreign windows go back. They take what is left of a refund, beginning with the one that ends last.
  if foreign then
    table.sort(foreign, function(a, b) return a.time > b.time end)
    for _, its in ipairs(foreign) do
      local given = verb == REFUND and math.max(math.min(amount, its.left), 0) or 0
      its.used, amount = its.used - given, amount - given
      local check = seal(kind, period, its.serial, its.used, its.time, its.rate, 0, its.calendar, its.length)
      rest = rest
        .. pack(COUNT, kind, period, its.serial, its.used, its.time, its.rate, 0, its.calendar, its.length, check)
    end
  end
  -- An empty steady count is kept for a moment, so that no waiter is dated before its last payment.
  if used > 0 or own_serial > 0 and not window_end then
    -- Under another calendar, a debt is paid by windows of this `length`. A long debt gets the average.
    length = used > 2 * rate and 0 or length
    local check, kept_until = seal(kind, period, serial, used, time, rate, burst, calendar, length)
    counts = counts .. pack(COUNT, kind, period, serial, used, time, rate, burst, calendar, length, check)
    expiry = kept_until > expiry and kept_until or expiry
  end
end

-- 3. Decide. ---------------------------------------------------------------------------------------------------

-- A call that pays nothing writes nothing, except that a waiter may mark a key that has no older mark.
local is_unpaid = is_final or is_refused or verb == LOOK
if is_unpaid then
  if claim == 0 or is_final or not is_refused or held_cost > 0 then
    return pack(REPLY, REFUSED, now, 0) .. value
  end
  marker, mark_cost, mark_pace, mark_since = instance, claim, pace, now - age
  mark_end = now + math.min(ceil(wait) + MARK_GRACE, MAX_MARK_LIFE)
  rest, rest_first, counts, expiry, batch = value, first, '', 0, 0
elseif verb == TAKE and marker == instance then
  mark_end = 0
end

-- 4. Write. ----------------------------------------------------------------------------------------------------

-- The key's other counts stay until they are empty. If there are too many, those that last longest stay.
if rest_first < #rest then
  local others = {}
  for at = rest_first, #rest, COUNT_BYTES do
    local kind, period, serial, used, time, rate, burst, calendar, length, check = unpack(COUNT, rest, at)
    local right_check, kept_until = seal(kind, period, serial, used, time, rate, burst, calendar, length)
    if check ~= right_check then
      error('DAMAGED')
    end
    old_expiry = math.max(old_expiry, kept_until)
    if (used > 0 or kind < 32) and now < kept_until then
      others[#others + 1], expiry = { at = at, kept_until = kept_until }, math.max(expiry, kept_until)
    end
  end
  local most = MAX_COUNTS - #counts / COUNT_BYTES
  if #others > most then
    table.sort(others, function(a, b) return a.kept_until > b.kept_until end)
  end
  for index = 1, math.min(#others, most) do
    counts = counts .. sub(rest, others[index].at, others[index].at + COUNT_BYTES - 1)
  end
end

head = 'tb4 \0'
if pause_end > 0 or now < mark_end then
  head = 'tb4 \1' .. pack(HOLD, pause_end, marker, mark_cost, mark_pace, mark_since, mark_end, hold_check())
  expiry = math.max(expiry, pause_end + PAUSE_MEMORY, mark_end)
end

-- A key expires on a whole second, so a busy key's expiry seldom has to be set. A server that is out of memory
-- must still refuse, so the write of a mark may fail.
local new_value, write = head .. counts, is_unpaid and redis.pcall or redis.call
expiry, old_expiry = expiry - expiry % 1e6 + 1e6, old_expiry - old_expiry % 1e6 + 1e6
if expiry ~= old_expiry or value ~= stored then
  write('SET', KEYS[1], new_value, 'PX', string.format('%.0f', math.max(ceil((expiry - now) / 1000), 1)))
elseif new_value ~= stored then
  write('SET', KEYS[1], new_value, 'KEEPTTL')
end
return pack(REPLY, is_unpaid and REFUSED or DONE, now, batch) .. new_value
