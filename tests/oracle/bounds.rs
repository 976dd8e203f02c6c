//! Never early: rules 1, 7 and 8 of the contract, and pauses.

use super::fault::{ensure, excuse};
use super::history::{Event, History, Manner, Moment, What};
use super::limit::{Limit, Policy};
use super::script::{Door, Kind};
use super::subject::START_MS;

/// A waiter that a timer serves may be charged as of this long before its release.
pub const BACKDATING_MS: u64 = 3;
/// A line on Redis reserves for a waiter up to this long before the one ahead is due.
const LOOK_AHEAD_MS: u64 = 20;

pub fn check(history: &History<'_>) {
    let History { script, plans, events } = history;
    let is_used = |plan: &usize| *plan == 0 || events.iter().any(|event| event.plan == *plan);
    let used_plans: Vec<usize> = (0..plans.len()).filter(is_used).collect();
    let used: Vec<&Limit> = used_plans.iter().flat_map(|&plan| &plans[plan]).collect();
    let is_reset = |event: &Event| event.what == What::Reset;

    // Rule 1: each quota holds for as long as the key stays on it.
    for &plan in &used_plans {
        let leaves = |event: &Event| match script.kind {
            Kind::Single | Kind::Keyed => event.what == What::SetQuota,
            _ => event.names_plan() && event.plan != plan,
        };
        for limit in &plans[plan] {
            let excess = excess(
                history,
                &[limit],
                |of| of == plan,
                |event| is_reset(event) || leaves(event),
            );
            ensure!(excess.is_none(), "rule 1: never early", "{}: {}", limit.text, excess.unwrap());
        }
    }

    // Rule 7: quotas between which use carries over have one bound, through any changes.
    let are_buckets = used.iter().all(|limit| limit.policy == Policy::TokenBucket);
    let is_shared = |a: &Limit, b: &Limit| match script.kind {
        // `set_quota` keeps the share of the burst, and on Redis the permits.
        Kind::Single | Kind::Keyed => {
            are_buckets && used.iter().all(|limit| limit.burst == a.burst)
        }
        Kind::Redis => are_buckets,
        _ => a.shares_use_with(b),
    };
    for (index, limit) in used.iter().enumerate() {
        let group: Vec<&Limit> =
            used.iter().copied().filter(|other| is_shared(limit, other)).collect();
        let is_first = !used[..index].iter().any(|other| is_shared(limit, other));
        if is_first && !group.is_empty() && used_plans.len() > 1 {
            let counts = |plan: usize| plans[plan].iter().any(|other| is_shared(limit, other));
            let breaks = |event: &Event| is_reset(event) || reprices_a_reservation(history, event);
            if events.iter().any(|event| reprices_a_reservation(history, event)) {
                excuse("rule 7: a change mints nothing");
            }
            let excess = excess(history, &group, counts, breaks);
            ensure!(
                excess.is_none(),
                "rule 7: a change mints nothing",
                "with {}: {}",
                limit.text,
                excess.unwrap()
            );
        }
    }

    for event in events {
        if let What::Pause { until_ms } = event.what {
            check_pause(history, event, until_ms);
            check_resumption(history, event, until_ms);
        }
    }
}

/// A `RedisLimiter`'s refund prices a reservation at its own rate, which may not be the rate that the
/// reservation was made at. docs/redis.md states this exception.
fn reprices_a_reservation(history: &History<'_>, event: &Event) -> bool {
    let is_of_another_quota = |other: &Event| {
        other.plan != event.plan
            && other.began < event.began
            && other.wait().is_some()
            && (other.ended > event.ended || other.granted().is_none())
    };
    history.script.kind == Kind::Redis
        && matches!(event.what, What::Refund(_))
        && history.events.iter().any(is_of_another_quota)
}

fn check_pause(history: &History<'_>, pause: &Event, until_ms: u64) {
    let History { script, plans, events } = history;
    // On Redis only the first waiter in a line has reserved, with those due just after it.
    let is_far_back = |event: &Event| {
        // A reset lets later waiters reserve, and go, before a first waiter whose time stands.
        let is_reset = history.during(event.began, pause.ended).any(|it| it.what == What::Reset);
        !is_reset
            && events.iter().any(|ahead| {
                ahead.polled_wait().and(ahead.granted()).and(event.wait()).is_some()
                    && ahead.plan == event.plan
                    && ahead.began < event.began
                    && ahead.ended.ms > pause.ended.ms + LOOK_AHEAD_MS
            })
    };
    let later = events.iter().filter(|event| event.ended > pause.ended);
    for event in later.take_while(|event| event.ended.ms < until_ms && event.what != What::Reset) {
        // Its permits may have been taken before the pause began.
        let may_be_older = (history.is_reserved(event) && !is_far_back(event))
            || event.wait() != event.polled_wait()
            || event.ended.ms == pause.ended.ms;
        let stands = event.began < pause.began && may_be_older;
        let at_ms = event.ended.ms - START_MS;
        // A call to Redis that no quota limits makes no trip, and so does not hear of the pause.
        let is_unlimited = plans[event.plan].iter().all(|limit| limit.policy == Policy::Unlimited);
        let is_unaware = script.kind.is_on_redis() && is_unlimited;
        ensure!(
            unless event.granted().is_some() && (stands || is_unaware),
            event.granted().is_none(),
            "a pause holds",
            "a grant at {at_ms} ms"
        );
    }
}

/// A token bucket comes back from a pause with at most one permit, whatever is dropped meanwhile.
fn check_resumption(history: &History<'_>, pause: &Event, until_ms: u64) {
    let end = Moment { ms: until_ms, order: 0 };
    // A key that makes no call during the pause may be on no plan, and then comes back full.
    // A waiter on Redis that reserved before the pause makes no more calls.
    let is_a_call = |event: &&Event| {
        let has_reserved = history.script.kind.is_on_redis() && event.began < pause.ended;
        // Nor does Redis hear of a request that could never pass, or that an instance which did not
        // make the pause refuses from memory.
        let may_be_remembered = history.script.instances > 1 && event.granted().is_none();
        let is_unsent =
            history.script.kind.is_on_redis() && (event.is_refused_for_good() || may_be_remembered);
        event.request().is_some() && event.began < end && !has_reserved && !is_unsent
    };
    let call = history.during(pause.ended, end).find(is_a_call);
    let Some(call) = call.filter(|_| until_ms > pause.ended.ms) else {
        return excuse("a pause ends with one permit");
    };
    let changes = |event: &Event| {
        matches!(event.what, What::SetQuota | What::Reset | What::Restart)
            || (event.names_plan() && event.plan != call.plan)
            || event.manner() == Some(Manner::Try(Door::Handle))
    };
    let later = history.events.iter().filter(|event| event.ended > pause.ended);
    let first_change = later.clone().filter(|event| changes(event)).map(|event| event.began).min();
    let later = later.take_while(|event| first_change.is_none_or(|change| event.ended < change));
    for limit in history.plans[call.plan].iter().filter(|limit| limit.policy == Policy::TokenBucket)
    {
        let (mut released, mut refunded) = (0, 0);
        for event in later.clone() {
            match (event.what, event.granted()) {
                (What::Refund(permits) | What::GiveBack { permits, .. }, _) => refunded += permits,
                (_, Some(grant))
                    if event.began > pause.ended && !history.may_inherit(event, pause.ended) =>
                {
                    released += limit.count(grant.permits, 1)
                }
                _ => {}
            }
            let after_ms = event.ended.ms.saturating_sub(until_ms);
            ensure!(
                released as f64 <= (1 + refunded) as f64 + limit.per_ms * after_ms as f64 + 1e-4,
                "a pause ends with one permit",
                "{}: {released} by {after_ms} ms after it",
                limit.text
            );
        }
    }
}

/// Looks for a stretch of time in which the plans that `count` released more than `limits` allow.
/// No stretch runs through an event that `breaks` it.
///
/// Nothing is allowed for a dropped waiter, or for a give-back to a later window. That is rule 8.
fn excess(
    history: &History<'_>,
    limits: &[&Limit],
    counts: impl Fn(usize) -> bool,
    breaks: impl Fn(&Event) -> bool,
) -> Option<String> {
    if limits.iter().any(|limit| limit.policy == Policy::Unlimited) {
        return None;
    }
    let (fixed, steady): (Vec<&Limit>, Vec<&Limit>) =
        limits.iter().partition(|limit| limit.policy == Policy::Fixed);
    let most = |limits: &[&Limit], of: fn(&Limit) -> f64| {
        limits.iter().map(|limit| of(limit)).fold(0.0, f64::max)
    };
    let (burst, per_ms) = (most(&steady, |limit| limit.burst), most(&steady, |limit| limit.per_ms));
    let allowance = most(&fixed, |limit| limit.burst);
    let pays_later = steady.iter().any(|limit| limit.pays_later());

    // The first moment at which a grant's permits can count. The last is its end.
    let earliest = |event: &Event| {
        let back_ms = match event.manner() {
            Some(Manner::Wait { was_neglected: true, .. }) => return event.began,
            Some(Manner::Wait { .. }) if !steady.is_empty() => BACKDATING_MS,
            // It may have been served during another call of the same millisecond.
            Some(Manner::Wait { .. }) => 0,
            // Its due time was rounded up.
            Some(Manner::Reserve) if !steady.is_empty() => 1,
            _ => return event.ended,
        };
        event.began.max(Moment { ms: event.ended.ms - back_ms, order: 0 })
    };
    // The limits all count the same thing.
    let counted = |cost, calls| limits[0].count(cost, calls);
    let given_back = |event: &Event| match event.what {
        What::Refund(permits) => counted(permits, 0),
        What::GiveBack { permits, calls, paid_ms } => {
            let is_same_window = |limit: &&Limit| event.ended.ms < limit.window_end_ms(paid_ms);
            let may_gain = !steady.is_empty() || fixed.iter().any(is_same_window);
            if may_gain { counted(permits, calls) } else { 0 }
        }
        _ => 0,
    };
    let next_boundary_ms = |ms| fixed.iter().map(|limit| limit.window_end_ms(ms)).min();
    // The window that pays for a grant holds to its end, wherever other plans put their boundaries,
    // unless the permits go back.
    let has_give_backs = history.events.iter().any(|event| given_back(event) > 0);
    let first_boundary_ms = |grant: &Event| {
        let own = history.plans[grant.plan]
            .iter()
            .filter(|own| fixed.iter().any(|limit| limit.text == own.text));
        let start = earliest(grant);
        let own_ms = own.map(|own| own.window_end_ms(start.ms)).max();
        own_ms
            .filter(|_| steady.is_empty() && !has_give_backs && start.ms == grant.ended.ms)
            .or_else(|| next_boundary_ms(start.ms))
    };

    let events = &history.events;
    let breaks: Vec<&Event> = events.iter().filter(|event| breaks(event)).collect();
    let is_counted = |event: &Event| event.granted().is_some() && counts(event.plan);
    let total: u64 = events.iter().filter_map(Event::granted).map(|grant| grant.permits).sum();
    for first in events.iter().filter(|event| is_counted(event)) {
        let start = earliest(first);
        let (before, after) = events.split_at(events.partition_point(|event| event.ended < start));
        let last_break =
            breaks.iter().map(|event| event.ended).filter(|ended| *ended < start).max();
        let next_break =
            breaks.iter().filter(|event| event.ended >= start).map(|event| event.began).min();
        // A refund may pay off the debt of a reservation, or of a waiter's claim, that is still to be
        // released. A give-back may not, where that would move permits to a later window.
        let may_be_charged = |event: &&Event| {
            history.is_reserved(event)
                || (event.wait().is_some() && !history.script.kind.takes_plans())
        };
        let oldest_reservation = after.iter().filter(may_be_charged).map(|event| event.began).min();
        let pays_it_off = |event: &&Event| {
            let is_inherited = || after.iter().any(|heir| history.may_inherit(heir, event.ended));
            given_back(event) > 0
                && (oldest_reservation.is_some_and(|began| began < event.ended) || is_inherited())
                && (!steady.is_empty() || matches!(event.what, What::Refund(_)))
        };
        let mut refunded: u64 = before.iter().filter(pays_it_off).map(given_back).sum();
        let (mut released, mut largest, mut windows) = (0, 0, 1);
        let mut window_end_ms = first_boundary_ms(first);

        for event in
            after.iter().take_while(|event| next_break.is_none_or(|began| event.ended < began))
        {
            refunded += given_back(event);
            let is_from_before = last_break.is_some_and(|at| {
                let is_own = event.began < at
                    && (history.is_reserved(event) || history.may_be_pinned(event, at));
                // An instance does not hand on a reservation that its own reset has wiped.
                let is_reset = |other: &&Event| other.ended == at && other.what == What::Reset;
                let is_wiped = history.script.instances == 1 && breaks.iter().any(is_reset);
                is_own || (!is_wiped && history.may_inherit(event, at))
            });
            if !is_counted(event) || earliest(event) < start || is_from_before {
                continue;
            }
            while let Some(end_ms) = window_end_ms.filter(|end_ms| *end_ms <= event.ended.ms) {
                windows += 1;
                // Once the bound is above all that the script was granted, there is no need to count on.
                window_end_ms = next_boundary_ms(end_ms)
                    .filter(|_| allowance * f64::from(windows) < total as f64);
            }
            let permits = counted(event.granted().unwrap().permits, 1);
            (released, largest) = (released + permits, largest.max(permits));
            let bound = burst
                + per_ms * (event.ended.ms - start.ms) as f64
                + allowance * f64::from(windows)
                + (refunded + if pays_later { largest } else { 0 }) as f64;
            if released as f64 > bound + 1e-4 {
                let (from_ms, to_ms) = (start.ms - START_MS, event.ended.ms - START_MS);
                return Some(format!(
                    "{released} from {from_ms} to {to_ms} ms, where {bound} may pass"
                ));
            }
        }
    }
    None
}
