//! Never too late: what a caller is owed, and the order of waiters.
//!
//! These checks are why a limiter that refuses everything does not pass.

use tickbucket::{Denied, Reason};

use super::bounds::BACKDATING_MS;
use super::fault::{ensure, excuse};
use super::history::{Event, History, Manner, Moment, Outcome, Request, What};
use super::limit::{Limit, Policy};
use super::run::whole_ms;
use super::script::{Door, Kind, Wait};
use super::subject::START_MS;

/// Timers count in milliseconds, so a time may be rounded up, and then its sleep.
const ROUNDING_MS: u64 = 2;

pub fn check(history: &History<'_>) {
    for event in &history.events {
        if let Some(request @ Request { outcome: Outcome::Refused(denied), .. }) = event.request() {
            check_refusal(history, event, request, denied);
        }
        if let Some(wait) = event.polled_wait() {
            check_order(history, event, wait);
            check_waiting_time(history, event, wait);
        }
    }
}

fn check_refusal(history: &History<'_>, event: &Event, request: Request, denied: Denied) {
    let at_ms = event.ended.ms - START_MS;
    let is_in_force = |plan: &usize| *plan == event.plan || event.wait().is_some();
    let mut limits =
        (0..history.plans.len()).filter(is_in_force).flat_map(|plan| &history.plans[plan]);
    let has_cause = match denied.reason() {
        Reason::NotYet => match request.manner {
            Manner::Wait { wait, .. } => wait.max_wait_ms.is_some(),
            manner => manner != Manner::Reserve,
        },
        Reason::ExceedsBurst => {
            // Handles may hold a quarter of the burst.
            let has_handle = history
                .events
                .iter()
                .any(|other| other.manner() == Some(Manner::Try(Door::Handle)));
            let share = if has_handle { 0.75 } else { 1.0 };
            limits.any(|limit| limit.count(request.permits, 1) as f64 > limit.burst * share)
        }
        Reason::QueueFull => limits.any(|limit| limit.text.contains("leaky")),
        Reason::TooManyKeys => history.script.max_keys.is_some(),
        _ => false,
    };
    ensure!(has_cause, "a refusal has a cause", "{denied:?} at {at_ms} ms");
    if denied.reason() != Reason::NotYet {
        return;
    }

    if event.ended.ms > event.began.ms && event.polled_wait().is_some() {
        // Waiters in its own line cannot make a forecast later, unless they pass it.
        let is_harmless = |other: &Event| is_in_line(other, event) && !passes(other, event);
        let is_disturbed = !history.during(event.began, event.ended).all(is_harmless);
        // A forecast asks each quota alone, and counts a window's forfeits in the order of arrival.
        let limits = &history.plans[event.plan];
        let has_priorities = history
            .during(event.began, event.ended)
            .any(|other| other.wait().is_some_and(|wait| wait.priority != 0));
        // On Redis it does not know at once of calls by another instance, or under another plan.
        let is_elsewhere = |other: &Event| other.plan != event.plan && other.began < event.began;
        let may_be_stale =
            history.script.kind.is_on_redis() && history.events.iter().any(is_elsewhere);
        let may_be_early = limits.len() > 1
            || may_be_stale
            || (limits[0].policy == Policy::Fixed && has_priorities);
        ensure!(
            unless is_disturbed || may_be_early,
            false,
            "a waiter that is queued is served",
            "{denied:?} at {at_ms} ms"
        );
    } else if event.ended.ms == event.began.ms
        && history.during(event.began, event.ended).count() == 1
        && !matches!(request.manner, Manner::Try(Door::All | Door::Handle))
        && let Some(due_ms) = latest_due_ms(history, event, event.began, |_| false)
    {
        let told_ms = event.ended.ms + whole_ms(denied.retry_after().unwrap());
        ensure!(
            event.ended.ms < due_ms && told_ms <= due_ms + ROUNDING_MS,
            "a caller gets what it is owed",
            "{denied:?} at {at_ms} ms, but it is due by {} ms",
            due_ms - START_MS
        );
    } else {
        excuse("a caller gets what it is owed");
    }
}

/// Whether `other` is a plain wait on the plan of `event`.
fn is_in_line(other: &Event, event: &Event) -> bool {
    other.plan == event.plan && other.wait().is_some_and(|wait| wait.door == Door::Plain)
}

/// Whether `other` is a wait that came after `event`, with a higher priority.
fn passes(other: &Event, event: &Event) -> bool {
    other.wait().is_some() && other.began > event.began && other.goes_before(event)
}

/// Whether the two stand in one line.
fn share_a_line(history: &History<'_>, a: &Event, b: &Event) -> bool {
    let kind = history.script.kind;
    a.plan == b.plan || !(kind.takes_plans() || kind.is_on_redis())
}

fn check_order(history: &History<'_>, first: &Event, wait: Wait) {
    // Synchronous calls can keep a wait for several limiters from its turn, and others then go first.
    if wait.door == Door::All {
        return excuse("waiters are served in order");
    }
    for second in history.during(first.began, first.ended) {
        let is_behind = second.wait().is_some()
            && first.goes_before(second)
            && share_a_line(history, first, second);
        // A reservation's time stands, so a refund or another quota lets a later caller pass it.
        let is_excused = || {
            let is_a_wait = |other: &Event| other.wait().is_some() && other.plan == first.plan;
            history.is_reserved(first) && !history.during(first.began, second.ended).all(is_a_wait)
        };
        // A dropped waiter's reservation goes to the first waiter that it is enough for.
        let may_inherit = || {
            second.wait().unwrap().permits < wait.permits
                && history.may_inherit(second, second.ended)
        };
        // One that was there before may have been served already, and only be collecting its answer.
        let was_unserved = second.began > first.began
            || (second.polled_wait().is_some() && second.ended.ms > first.began.ms);
        let has_passed = is_behind
            && was_unserved
            && second.granted().is_some()
            && second.ended.ms < first.ended.ms;
        let [first_ms, second_ms] = [first, second].map(|event| event.began.ms - START_MS);
        if !is_behind {
            continue;
        }
        ensure!(
            unless has_passed
                && (is_excused() || may_inherit() || history.may_be_pinned(second, first.began)),
            !has_passed,
            "waiters are served in order",
            "one of {second_ms} ms passed one of {first_ms} ms"
        );
    }
}

fn check_waiting_time(history: &History<'_>, event: &Event, wait: Wait) {
    let (began_ms, waited_ms) = (event.began.ms - START_MS, event.ended.ms - event.began.ms);
    let is_passed = history.during(event.began, event.ended).any(|other| {
        passes(other, event) && share_a_line(history, other, event) && other.granted().is_some()
    });
    let grace_ms = if is_passed { 0 } else { BACKDATING_MS };
    let is_in_time = wait.max_wait_ms.is_none_or(|max_ms| waited_ms <= max_ms + grace_ms);
    ensure!(is_in_time, "`max_wait` holds", "the waiter of {began_ms} ms waited {waited_ms} ms");
    if waited_ms == 0 {
        return;
    }
    if wait.door == Door::All {
        return excuse("the first waiter gets its turn");
    }

    let is_in_line = |other: &Event| is_in_line(other, event);
    let is_behind = |other: &Event| {
        let was_unserved = other.began > event.began
            || (other.polled_wait().is_some() && other.ended.ms > event.began.ms);
        is_in_line(other) && event.goes_before(other) && was_unserved
    };
    let is_a_try = |other: &Event| {
        other.plan == event.plan && other.manner() == Some(Manner::Try(Door::Plain))
    };
    let ahead = history
        .during(event.began, event.ended)
        .filter(|other| is_in_line(other) && other.goes_before(event));
    let first_from = ahead.map(|other| other.ended).max().unwrap_or(event.began);
    let is_pinned_ahead =
        |other: &Event| is_behind(other) && history.may_be_pinned(other, event.began);
    let is_harmless =
        |other: &Event| (is_in_line(other) && !is_pinned_ahead(other)) || is_a_try(other);
    if first_from > event.ended || !history.during(event.began, event.ended).all(is_harmless) {
        return excuse("the first waiter gets its turn");
    }
    let Some(due_ms) = latest_due_ms(history, event, first_from, is_behind) else {
        return excuse("the first waiter gets its turn");
    };
    let due_ms = due_ms + ROUNDING_MS + BACKDATING_MS;
    let last_try = history
        .during(event.began, event.ended)
        .filter(|other| is_a_try(other) && other.granted().is_some())
        .max_by_key(|other| other.ended);
    // Tries may pass the first waiter, but only until the time that it was promised.
    let late_ms = last_try.unwrap_or(event).ended.ms.saturating_sub(due_ms);
    ensure!(
        late_ms == 0,
        "the first waiter gets its turn",
        "that of {began_ms} ms is kept over {late_ms} ms"
    );
}

/// The time by which the key must have the permits of `request`, going by what happened before `at`.
/// `None` where the contract names no time.
///
/// It plays the history on textbook buckets, and takes the worst wherever a limiter has a choice.
/// So another plan leaves every bucket empty, and a downgrade shuts a key out for no longer than that.
fn latest_due_ms(
    history: &History<'_>,
    request: &Event,
    at: Moment,
    is_ignored: impl Fn(&Event) -> bool,
) -> Option<u64> {
    let (script, limits) = (history.script, &history.plans[request.plan]);
    if script.instances > 1 || limits.iter().any(|limit| limit.policy == Policy::WarmUp) {
        return None;
    }
    let new_buckets = || limits.iter().map(WorstBucket::new).collect::<Vec<_>>();
    let (mut buckets, mut may_owe, mut is_elsewhere, mut is_known) =
        (new_buckets(), false, false, true);
    let mut paused_until_ms = 0;
    let earlier =
        history.events.iter().filter(|event| event.began <= at && event.began != request.began);
    for event in earlier.filter(|event| !is_ignored(event)) {
        if event.ended > at || event.manner() == Some(Manner::Try(Door::Handle)) {
            return None;
        }
        let is_here = event.names_plan() && event.plan == request.plan;
        is_elsewhere |= (event.names_plan() && !is_here)
            || matches!(event.what, What::SetQuota | What::Restore | What::Restart);
        if is_elsewhere {
            // A debt is kept through a change, and `set_quota` on Redis can make one.
            is_known &= !may_owe && script.kind != Kind::Redis;
            buckets.iter_mut().for_each(|bucket| bucket.move_here(event.ended.ms, history));
            // A waiter on Redis that has reserved makes no more calls, so it does not bring the key back.
            let has_reserved = event.wait().is_some()
                && history.is_reserved(event)
                && event.ended.ms > event.began.ms;
            is_elsewhere = !is_here
                || event.is_refused_for_good()
                || event.request().is_none()
                || has_reserved;
        }
        let (cost, calls) = match event.what {
            What::Request(Request { permits, outcome, manner }) => {
                // A dropped waiter's permits stay spent on Redis, however soon it is dropped.
                let stays_spent = outcome == Outcome::Dropped && script.kind.is_on_redis();
                let is_reserved =
                    history.is_reserved(event) && (event.ended.ms > event.began.ms || stays_spent);
                let was_neglected = matches!(manner, Manner::Wait { was_neglected: true, .. });
                let pays_later = history.plans[event.plan].iter().any(Limit::pays_later);
                is_known &=
                    !(is_reserved && limits.iter().any(|limit| limit.policy == Policy::Fixed));
                may_owe |= is_reserved || pays_later;
                let is_free = matches!(outcome, Outcome::Refused(_))
                    || (outcome == Outcome::Dropped && !was_neglected && !may_owe);
                if is_free { (0, 0) } else { (permits, 1) }
            }
            What::Charge(permits) => {
                may_owe = true;
                // A remembered window with other boundaries holds the debt to the end of a window of its own.
                let is_other_plan =
                    |other: &Event| other.plan != request.plan && other.began < event.began;
                is_known &= !(limits.iter().any(|limit| limit.policy == Policy::Fixed)
                    && history.events.iter().any(is_other_plan));
                (permits, 0)
            }
            What::Restore => {
                (may_owe, is_known) = (true, false);
                (0, 0)
            }
            // A pause is saved as a debt too, which is rounded up.
            What::Restart => {
                is_known &= event.ended.ms >= paused_until_ms;
                (0, 0)
            }
            What::Pause { until_ms } => {
                paused_until_ms = paused_until_ms.max(until_ms);
                buckets.iter_mut().for_each(|bucket| bucket.pause(event.ended.ms, until_ms));
                (0, 0)
            }

            What::Reset => {
                (buckets, may_owe, is_known) = (new_buckets(), false, true);
                is_elsewhere = script.may_empty_new_keys();
                (0, 0)
            }
            _ => (0, 0),
        };
        if is_here {
            buckets
                .iter_mut()
                .for_each(|bucket| bucket.take(event.ended.ms, bucket.limit.count(cost, calls)));
        }
    }
    if is_elsewhere {
        is_known &= !may_owe;
        buckets.iter_mut().for_each(|bucket| bucket.move_here(at.ms, history));
    }
    let permits = request.request()?.permits;
    let fits = limits
        .iter()
        .all(|limit| limit.pays_later() || limit.count(permits, 1) as f64 <= limit.burst);
    (is_known && fits)
        .then(|| buckets.into_iter().map(|bucket| bucket.due_ms(at.ms, permits)).max())?
}

/// The most that a key can be short of full under one quota.
struct WorstBucket<'a> {
    limit: &'a Limit,
    deficit: f64,
    /// Nothing is earned or released before this.
    at_ms: u64,
    /// Until when another plan's window may refuse.
    bound_until_ms: u64,
}

impl<'a> WorstBucket<'a> {
    fn new(limit: &'a Limit) -> Self {
        // Pay-later may start empty.
        Self {
            limit,
            deficit: if limit.pays_later() { limit.burst } else { 0.0 },
            at_ms: START_MS,
            bound_until_ms: 0,
        }
    }

    fn take(&mut self, now_ms: u64, permits: u64) {
        let Self { limit, deficit, at_ms, .. } = self;
        while limit.policy == Policy::Fixed
            && *deficit > 0.0
            && limit.window_end_ms(*at_ms) <= now_ms
        {
            (*deficit, *at_ms) = (*deficit - limit.burst, limit.window_end_ms(*at_ms));
        }
        if limit.policy != Policy::Fixed && now_ms > *at_ms {
            *deficit -= limit.per_ms * (now_ms - *at_ms) as f64;
        }
        (*deficit, *at_ms) = (deficit.max(0.0) + permits as f64, now_ms.max(*at_ms));
    }

    /// Leaves it empty. A window is also held to the alike windows of other plans, until they end.
    fn move_here(&mut self, now_ms: u64, history: &History<'_>) {
        (self.deficit, self.at_ms) = (self.limit.burst, self.at_ms.max(now_ms));
        let is_window = |limit: &Limit| limit.policy == Policy::Fixed;
        let binds = |other: &&Limit| {
            is_window(self.limit) && is_window(other) && other.shares_use_with(self.limit)
        };
        let ends = history
            .plans
            .iter()
            .flatten()
            .filter(binds)
            .map(|other| other.window_end_ms(self.at_ms));
        self.bound_until_ms = ends.max().unwrap_or(0);
    }

    fn pause(&mut self, now_ms: u64, until_ms: u64) {
        self.take(now_ms, 0);
        (self.deficit, self.at_ms) = (self.deficit.max(self.limit.burst), self.at_ms.max(until_ms));
    }

    fn due_ms(mut self, now_ms: u64, permits: u64) -> u64 {
        self.take(now_ms, if self.limit.pays_later() { 0 } else { self.limit.count(permits, 1) });
        let Self { limit, deficit, mut at_ms, bound_until_ms } = self;
        let short = deficit - limit.burst;
        match limit.policy {
            Policy::Unlimited => {}
            Policy::Fixed => {
                (0..(short / limit.burst).ceil() as u64)
                    .for_each(|_| at_ms = limit.window_end_ms(at_ms));
            }
            // A limiter may round a hair against the caller.
            _ => at_ms += ((short + 1e-6) / limit.per_ms).ceil() as u64 + limit.slack_ms,
        }
        at_ms.max(bound_until_ms)
    }
}
