//! The oracle's own books: what a key has used, counted by the manual's rules and with none of the
//! library's arithmetic.
//!
//! The contract leaves a limiter a few choices, such as how far back to date a waiter's grant. So each
//! amount is kept twice, as the least and the most that it can be. Nearly always the two are equal.

use super::limit::{Limit, MS, NEVER, Nanos, PERMIT, Parts, Policy};

/// An index into a pair of amounts: the one that leaves a key the least used, or the most.
pub type Side = usize;
pub const LEAST: Side = 0;
pub const MOST: Side = 1;
pub const BOTH: [Side; 2] = [LEAST, MOST];

/// A key keeps its pause for this long after the end. A quota that refills in this time has a floor.
const MINUTE: Nanos = 60_000 * MS;
/// No script waits for this many years, and calendars do not reach much further.
const CALENDARS_END: Nanos = 1000 * 365 * 1440 * MINUTE;
/// A warm-up's permits cost up to this many times as much.
const COLD_FACTOR: Parts = 3;

#[derive(Clone, Default)]
pub struct Books {
    counts: Vec<Count>,
    pub pause_end: Nanos,
    /// Until then a warm-up's debt may be held as a pause, which a refund does not shorten.
    held_until: Nanos,
    /// Until then a reservation may be part of what a pause has taken, which no refund gives back.
    floored_until: Nanos,
}

#[derive(Clone)]
struct Count {
    /// The quota that paid last. It has the count's id, and a window's boundaries.
    payer: Limit,
    used: [Parts; 2],
    /// When `used` was true.
    at: [Nanos; 2],
    /// What pays it off: a steady rate, or an allowance for each window.
    rate: [Parts; 2],
    /// The burst of the quota that has that steady rate.
    burst: [Parts; 2],
    /// The number of the last payment that may have found it empty, and of the last that surely did.
    began: [usize; 2],
}

/// A grant or a charge.
#[derive(Clone, Copy)]
pub struct Payment {
    /// Payments are numbered in their order.
    pub number: usize,
    pub permits: u64,
    pub calls: u64,
    /// The earliest and the latest time as of which a steady quota may be paid.
    pub at: [Nanos; 2],
}

impl Count {
    fn new(payer: &Limit) -> Self {
        let (payer, burst) = (payer.clone(), [payer.burst; 2]);
        Self { payer, used: [0; 2], at: [0; 2], rate: [0; 2], burst, began: [0; 2] }
    }

    /// What is still used at `now`, for a caller with that rate.
    fn left(&self, side: Side, now: Nanos, callers_rate: Parts) -> Parts {
        let (mut used, mut at) = (self.used[side], self.at[side]);
        if !self.payer.id.is_window {
            return (used - (now - at).max(0) * self.rate[side].max(callers_rate)).max(0);
        }
        while used > 0 {
            at = self.payer.window_end(at);
            if at > now {
                return used;
            }
            used -= self.rate[side];
        }
        0
    }

    fn is_paid_by(&self, limit: &Limit) -> bool {
        self.payer.id == limit.id && self.payer.boundaries() == limit.boundaries()
    }

    /// Takes up to `amount` off the count, and says how much that was.
    fn lower(&mut self, side: Side, now: Nanos, amount: Parts) -> Parts {
        let taken = amount.min(self.left(side, now, 0));
        // A steady count is then empty from an earlier time, to which a waiter may be dated.
        let most = if self.payer.id.is_window { taken } else { self.used[side] };
        self.used[side] -= amount.min(most);
        taken
    }
}

impl Books {
    /// A new `RateLimiter`'s, which is empty if it pays later.
    pub fn starting(limit: &Limit, now: Nanos) -> Self {
        let mut books = Self::default();
        if limit.pays_later() && !limit.text.contains("initial") {
            books.replace(limit, [limit.burst; 2], now);
        }
        books
    }

    fn of(&self, limit: &Limit) -> impl Iterator<Item = &Count> {
        self.counts.iter().filter(move |count| count.payer.id == limit.id)
    }

    fn own(&mut self, limit: &Limit) -> &mut Count {
        if !self.counts.iter().any(|count| count.is_paid_by(limit)) {
            self.counts.push(Count::new(limit));
        }
        self.counts.iter_mut().find(|count| count.is_paid_by(limit)).unwrap()
    }

    /// The whole count that `limit` is held to.
    pub fn used(&self, side: Side, limit: &Limit, now: Nanos) -> Parts {
        self.of(limit).map(|count| count.left(side, now, limit.rate)).sum()
    }

    /// What is used beyond the burst. A window owes only what its end will not pay.
    pub fn owed(&self, side: Side, limit: &Limit, now: Nanos) -> Parts {
        (self.used(side, limit, now) - limit.burst).clamp(0, self.carried(side, limit, now))
    }

    /// The debt that a change of quota carries over. Each window's is beyond its own allowance.
    fn carried(&self, side: Side, limit: &Limit, now: Nanos) -> Parts {
        let unpaid = |count: &Count| (count.left(side, now, 0) - count.rate[side]).max(0);
        let beyond = (self.used(side, limit, now) - limit.burst).max(0);
        if limit.id.is_window { self.of(limit).map(unpaid).sum() } else { beyond }
    }

    /// What a pause leaves used at the least, so that no burst follows it.
    fn floor(&self, limit: &Limit, now: Nanos) -> Parts {
        if limit.id.is_window || limit.burst > MINUTE * limit.rate || now < self.pause_end {
            return 0;
        }
        (limit.burst - limit.upfront(1) - (now - self.pause_end) * limit.rate).max(0)
    }

    /// What `limit` is short of full.
    fn deficit(&self, side: Side, limit: &Limit, now: Nanos) -> Parts {
        self.used(side, limit, now).max(self.floor(limit, now))
    }

    /// What a change of quota takes as used. That may include what a pause has just taken.
    fn kept(&self, side: Side, limit: &Limit, now: Nanos) -> Parts {
        if side == MOST { self.deficit(side, limit, now) } else { self.used(side, limit, now) }
    }

    fn free_at(&self, side: Side) -> Nanos {
        self.pause_end.max(if side == MOST { self.held_until } else { 0 })
    }

    /// The whole permits that are stored.
    pub fn remaining(&self, side: Side, limit: &Limit, now: Nanos) -> u64 {
        match limit.policy {
            _ if now < self.free_at(side) => 0,
            Policy::Unlimited => u64::MAX,
            Policy::ZeroRate => 0,
            _ => ((limit.burst - self.deficit(side, limit, now)).max(0) / PERMIT) as u64,
        }
    }

    /// When `limit` has stored that much, with any pause over.
    pub fn stores_at(&self, side: Side, limit: &Limit, stored: Parts, now: Nanos) -> Nanos {
        let (mut time, room) = (now.max(self.free_at(side)), limit.burst - stored);
        if time == NEVER || !limit.counts() {
            return time;
        }
        if limit.id.is_window {
            let mut windows: Vec<Count> = self.of(limit).cloned().collect();
            loop {
                for count in &mut windows {
                    (count.used[side], count.at[side]) = (count.left(side, time, 0), time);
                }
                if windows.iter().map(|count| count.used[side]).sum::<Parts>() <= room.max(0) {
                    return time;
                }
                time = windows.iter().map(|count| count.payer.window_end(time)).min().unwrap();
                if time > now + CALENDARS_END {
                    return NEVER;
                }
            }
        }
        let rate = self.of(limit).map(|count| count.rate[side]).fold(limit.rate, Parts::max);
        let earned = |short: Parts, rate| ((short - room).max(0) + rate - 1) / rate;
        let (used, floor) = (self.used(side, limit, time), self.floor(limit, time));
        time + earned(used, rate).max(earned(floor, limit.rate))
    }

    /// When a request passes.
    pub fn due(&self, side: Side, limits: &[Limit], permits: u64, now: Nanos) -> Nanos {
        let due = |limit| self.stores_at(side, limit, limit.upfront(permits), now);
        limits.iter().map(due).max().unwrap()
    }

    pub fn pay(&mut self, limits: &[Limit], payment: Payment) {
        let now = payment.at[MOST];
        for limit in limits.iter().filter(|limit| limit.counts()) {
            let price = limit.price(payment.permits, payment.calls);
            if price == 0 {
                continue;
            }
            let (old, pause_end) = (self.own(limit).clone(), self.pause_end);
            let mut new = Count { payer: limit.clone(), ..old.clone() };
            for side in BOTH {
                // An earlier date would end a higher rate sooner, and take back what that has earned.
                let lowers_rate =
                    old.rate[side] > limit.rate && old.left(side, payment.at[side], 0) > 0;
                let is_dated = !limit.id.is_window && !lowers_rate;
                let paid_last = if old.used[side] > 0 { old.at[side] } else { 0 };
                let earliest = payment.at[side].max(paid_last).max(pause_end).min(now);
                let at = if is_dated { earliest } else { now };
                let left = old.left(side, at, limit.rate);
                // Where the sides differ, the rate that is kept must not make them cross.
                let others = old.left(1 - side, now, limit.rate);
                let keeps_rate = if limit.id.is_window {
                    left > 0 && (now < limit.window_end(old.at[side]) || others > limit.burst)
                } else {
                    others > limit.burst
                };
                let is_new_window = limit.id.is_window && limit.window_end(old.at[side]) <= now;
                let tested_at =
                    if side == LEAST || limit.id.is_window { now } else { payment.at[LEAST] };
                if old.left(side, tested_at, limit.rate) == 0 || is_new_window {
                    new.began[side] = payment.number;
                }
                let is_cold = side == MOST && limit.policy == Policy::WarmUp;
                // A debt that is held as a pause puts the floor off until its own end.
                let is_held = side == LEAST && now < self.held_until;
                let floor = if is_held { 0 } else { self.floor(limit, at) };
                new.used[side] = left.max(floor) + price * if is_cold { COLD_FACTOR } else { 1 };
                new.at[side] = at;
                new.rate[side] = limit.rate.max(if keeps_rate { old.rate[side] } else { 0 });
                new.burst[side] =
                    if new.rate[side] > limit.rate { old.burst[side] } else { limit.burst };
            }
            *self.own(limit) = new;
        }
    }

    /// A reservation is paid at once. It may also forfeit what it waits past: the rest of a window,
    /// or what a pause would have earned.
    pub fn reserve(&mut self, limit: &Limit, payment: Payment, due: Nanos) {
        let (limits, now) = (std::slice::from_ref(limit), payment.at[MOST]);
        let mut later = self.clone();
        self.pay(limits, payment);
        if limit.counts() && (now < self.pause_end || (limit.id.is_window && now < due)) {
            later.pay(limits, Payment { at: [due; 2], ..payment });
            let (count, later) = (self.own(limit), later.own(limit));
            let mut time = now;
            count.used[MOST] = later.used[MOST];
            while limit.id.is_window && limit.window_end(time) <= due {
                (count.used[MOST], time) = (count.used[MOST] + limit.burst, limit.window_end(time));
            }
            if !limit.id.is_window {
                count.used[MOST] += (due - now) * limit.rate;
                self.floored_until = now + count.used[MOST] / limit.rate;
            } else if now < self.pause_end {
                self.floored_until = limit.window_end(due);
            }
        }
    }

    /// A row raises a count to the row's permits. A window's allowance changes as at a payment. A steady count
    /// keeps the slower rate, unless the faster one's use is more, and is above the slower one's burst.
    pub fn restore(&mut self, limit: &Limit, permits: u64, number: usize, now: Nanos) {
        let count = self.own(limit);
        // The rate and the burst of the steady count that stands.
        let kept = BOTH.map(|side| {
            let held = ((count.rate[side], count.burst[side]), count.left(side, now, 0));
            let row = ((limit.rate, limit.burst), Parts::from(permits) * PERMIT);
            let ((slow, slow_use), (fast, fast_use)) = (held.min(row), held.max(row));
            match held.1 {
                0 => row.0,
                _ if fast_use > slow_use.max(slow.1) => fast,
                _ => slow,
            }
        });
        let was_known = count.rate[LEAST] == count.rate[MOST];
        let is_rate_known = !limit.id.is_window && was_known && kept[LEAST] == kept[MOST];
        for side in BOTH {
            let (left, old) = (count.left(side, now, 0), count.rate[side]);
            let is_small_debt = limit.id.is_window
                && limit.window_end(count.at[side]) <= now
                && left <= limit.burst;
            let is_changed = left < Parts::from(permits) * PERMIT || kept[side].0 != old;
            if side == MOST || limit.id.is_window || is_changed {
                (count.used[side], count.at[side]) = (left.max(Parts::from(permits) * PERMIT), now);
            }
            let either = if side == LEAST { Parts::max } else { Parts::min };
            count.burst[side] =
                if left == 0 { limit.burst } else { either(count.burst[side], limit.burst) };
            if left == 0 {
                // The least use may be nothing while the true count stands with a higher rate.
                let is_in_doubt = side == LEAST && !limit.id.is_window && kept[LEAST] != kept[MOST];
                let rate = if is_in_doubt { old.max(limit.rate) } else { limit.rate };
                (count.began[side], count.rate[side]) = (number, rate);
            } else if is_rate_known {
                (count.rate[side], count.burst[side]) = kept[side];
            } else if is_small_debt {
                count.rate[side] = limit.rate;
            } else if side == LEAST || limit.id.is_window {
                count.rate[side] = old.max(limit.rate);
            } else {
                count.rate[side] = old.min(limit.rate);
            }
        }
    }

    /// A refund goes to the quota's own count, and then to the key's other windows.
    pub fn refund(&mut self, side: Side, limits: &[Limit], permits: u64, calls: u64, now: Nanos) {
        if side == MOST && now < self.held_until.max(self.floored_until) {
            return;
        }
        for limit in limits.iter().filter(|limit| limit.counts()) {
            let mut amount = limit.price(permits, calls);
            let alike = self.counts.iter_mut().filter(|count| count.payer.id == limit.id);
            let (mut own, others): (Vec<_>, Vec<_>) =
                alike.partition(|count| count.is_paid_by(limit));
            // A debt goes first, and then what a `RateLimiter` has used beyond its allowance.
            if let [count, _] = &mut own[..] {
                let debt = (count.left(side, now, 0) - limit.burst).max(0);
                amount -= count.lower(side, now, amount.min(debt));
            }
            own.into_iter().rev().for_each(|count| amount -= count.lower(side, now, amount));
            // Which of several goes first is not promised.
            let live = others.iter().filter(|count| count.left(side, now, 0) > 0).count();
            for count in others.into_iter().filter(|_| side == LEAST || live == 1) {
                count.lower(side, now, amount);
            }
        }
    }

    /// Takes `permits` off the count of `limit` alone, and not off other calendars' windows.
    pub fn lower_own(&mut self, side: Side, limit: &Limit, permits: u64, now: Nanos) {
        self.own(limit).lower(side, now, limit.price(permits, 0));
    }

    /// Gives some of a payment back, to the counts that it paid into and to no later ones. The least use
    /// gets it unless a later count surely began, and the most use unless one may have.
    pub fn give_back(&mut self, limits: &[Limit], paid: Payment, now: Nanos) {
        for limit in limits.iter().filter(|limit| limit.counts()) {
            let is_over = limit.id.is_window && limit.window_end(paid.at[MOST]) <= now;
            let count = self.own(limit);
            for side in BOTH {
                if !is_over && count.began[1 - side] <= paid.number {
                    count.lower(side, now, limit.price(paid.permits, paid.calls));
                }
            }
        }
    }

    /// Whether a window of another calendar than `limit`'s has a debt that will outlast the next window.
    pub fn owes_long_elsewhere(&self, limit: &Limit, now: Nanos) -> bool {
        let is_long =
            |count: &Count| count.used[MOST] > 2 * count.rate[MOST] && count.left(MOST, now, 0) > 0;
        self.counts.iter().any(|count| {
            count.payer.id.is_window
                && !count.is_paid_by(limit)
                && count.payer.has_calendar()
                && is_long(count)
        })
    }

    pub fn has_windows(&self) -> bool {
        self.counts.iter().any(|count| count.payer.id.is_window)
    }

    /// Whether a limiter has a reason to hold the key.
    pub fn is_in_use(&self, side: Side, now: Nanos) -> bool {
        let is_paused = now < self.pause_end + if side == MOST { MINUTE + MS } else { 0 };
        is_paused || self.counts.iter().any(|count| count.left(side, now, 0) > 0)
    }

    /// Makes this the key's only count.
    pub fn replace(&mut self, limit: &Limit, used: [Parts; 2], now: Nanos) {
        let count = Count { used, at: [now; 2], rate: [limit.rate; 2], ..Count::new(limit) };
        self.counts = vec![count];
    }

    /// `set_quota` in process. `old` is the last quota that counted, and `last` the one in force.
    pub fn change_quota(&mut self, old: &Limit, last: &Limit, new: &Limit, now: Nanos) {
        if [old, new].iter().any(|limit| limit.policy == Policy::WarmUp) {
            // A warm-up's store is not in the books.
            let unpaused = Self { pause_end: 0, ..self.clone() };
            let debt_time = unpaused.stores_at(MOST, old, 0, now) - now + 1000;
            let used = whole(self.kept(MOST, old, now)) * PERMIT;
            // To or from a token bucket the debt is permits, which a lower rate takes longer to earn.
            let is_permits = !(new.id.is_window || old.pays_later() && new.pays_later());
            let earning_time = if is_permits { used / new.rate + 1000 } else { 0 };
            self.held_until = self.held_until.max(now + debt_time.max(earning_time));
            let most =
                new.burst + used.max(if new.id.is_window { 0 } else { debt_time * new.rate });
            return self.replace(new, [0, most], now);
        }
        if old.id.is_window || new.id.is_window {
            let owed = BOTH.map(|side| self.carried(side, old, now));
            return self.keep_permits(old, owed, new, now);
        }
        let used = BOTH.map(|side| {
            let used = self.kept(side, old, now);
            let debt = (used - old.burst).max(0);
            let share = match last.burst {
                _ if last.policy == Policy::Unlimited => return 0,
                0 => new.burst,
                burst => (used - debt) * (new.burst / PERMIT) / (burst / PERMIT),
            };
            // A debt is permits, but between quotas that pay later it is time.
            let debt = if old.pays_later() && new.pays_later() {
                debt / old.rate * new.rate
            } else {
                debt
            };
            // Each quota rounds to its unit of time, and a larger burst scales that up.
            let scale = new.burst / old.burst.max(PERMIT) + 1;
            let rounding = if used > 0 { 2 * (old.rate * scale + new.rate) } else { 0 };
            // Nothing is earned while a warm-up's debt is held.
            let held = (self.held_until - now).max(0) * new.rate;
            (share + debt + if side == MOST { rounding + held } else { -rounding }).max(0)
        });
        self.replace(new, used, now);
    }

    /// A `RateLimiter` has one window. What it has used beyond a new allowance lapses when that window ends.
    pub fn keep_one_window(&mut self, new: &Limit) {
        let count = &mut self.counts[0];
        let excess = count.rate.map(|allowance| allowance - new.burst);
        (count.used, count.rate) =
            (BOTH.map(|side| count.used[side] - excess[side]), [new.burst; 2]);
        let lapsing = Count { used: excess, rate: excess, ..count.clone() };
        self.counts.push(lapsing);
    }

    /// Takes off what the key lacks only because `unused` keys do, since a window takes over only use.
    pub fn leave_out(&mut self, unused: &Self, limit: &Limit, now: Nanos) {
        for side in BOTH {
            let lack = whole(unused.used(1 - side, limit, now)) * PERMIT;
            self.own(limit).lower(side, now, lack);
        }
    }

    /// After a change to a window, makes the side with the least use also pay a debt soonest.
    pub fn order_allowances(&mut self) {
        self.counts[0].rate.sort_by(|a, b| b.cmp(a));
    }

    /// A key keeps its windows through a change to another of the same period.
    pub fn keep_windows(&mut self, new: &Limit, now: Nanos) {
        self.counts.retain(|count| count.left(MOST, now, 0) > 0);
        if let [count] = &mut self.counts[..]
            && count.is_paid_by(new)
            && count.left(MOST, now, 0) <= new.burst
        {
            let used = BOTH.map(|side| count.left(side, now, 0));
            self.replace(new, used, now);
        } else if let [count] = &mut self.counts[..]
            && count.is_paid_by(new)
            && count.left(LEAST, now, 0) <= new.burst
        {
            // The new allowance holds only the least use.
            (count.used[LEAST], count.at[LEAST]) = (count.left(LEAST, now, 0), now);
            count.rate[LEAST] = count.rate[LEAST].max(new.burst);
        }
    }

    /// What the old quota allowed is not owed, so a new window's end pays all of that.
    fn keep_permits(&mut self, old: &Limit, owed: [Parts; 2], new: &Limit, now: Nanos) {
        let used = BOTH.map(|side| whole(self.kept(side, old, now)) * PERMIT);
        let owed = owed.map(|owed| whole(owed) * PERMIT);
        self.replace(new, used, now);
        if new.id.is_window {
            self.counts[0].rate = BOTH.map(|side| new.burst.max(used[side] - owed[side]));
        }
    }

    /// A `RedisLimiter`'s quota takes over the key's count, whatever its period.
    pub fn take_over(&mut self, new: &Limit, now: Nanos) {
        if !new.counts() {
            return;
        }
        self.counts.retain(|count| count.payer.id == new.id || count.left(MOST, now, 0) > 0);
        let Some(index) = self.counts.iter().position(|count| count.payer.id != new.id) else {
            return;
        };
        // A refused call has not given the count its rate and its burst.
        let Count { payer, rate, burst, .. } = &self.counts[index];
        let old = Limit { rate: rate[LEAST].min(rate[MOST]), ..payer.clone() };
        if old.id.is_window || new.id.is_window {
            let owed = BOTH.map(|side| match old.id.is_window {
                true => self.carried(side, &old, now),
                false => self.used(side, &old, now) - burst[side],
            });
            self.keep_permits(&old, owed, new, now);
            return self.order_allowances();
        }
        self.counts = vec![Count { payer: new.clone(), ..self.counts[index].clone() }];
    }
}

/// Whole permits, rounded up.
pub fn whole(amount: Parts) -> Parts {
    (amount.max(0) + PERMIT - 1) / PERMIT
}
