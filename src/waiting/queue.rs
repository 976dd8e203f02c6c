//! The queue of async waiters in front of a bucket: a list, and plain functions to run under its lock.
//!
//! Whoever holds the lock *serves* the list: it takes the permits of those at the front that are
//! due, and leaves their answers for them to collect. Each waiter sleeps until its own forecast, and is
//! woken if that comes nearer. If those ahead are no longer polled, it serves them itself when its
//! timer ends. So no waiter depends on another being polled.
//!
//! A *caller* is a waiter in `acquire_all_async`. It must take from several limiters at one moment, so
//! the list takes nothing for it. The list only keeps its place until it comes back to help itself.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::Duration;

use super::claim::{Claim, Progress, Request};
use super::entry::{Entry, Timing};
use super::reservation::roll_back;
use super::{SharedBucket, Wakers};
use crate::arithmetic::Debit;
use crate::error::{Denied, Reason};
use crate::units::TickLength;

/// After a drop or a refund, this many waiters at the front get a new forecast at once. So does the
/// last waiter, which is often the very task that has stopped polling the others.
const FRONT_WAITERS: usize = 16;
/// Each arrival, drop or refund allows this many new forecasts. The whole list gets them when
/// the allowance covers it, so the work stays linear. Until then a waiter keeps the timer that it had,
/// and each answer that is collected counts as such an event, for those that it brings to the front.
const FORECASTS_PER_EVENT: usize = 2;
/// On a clock that a sleep moves, every timer ends at each step. In a longer list than this, only
/// the first and the last waiter keep one.
const MAX_STEPPING_WAITERS: usize = 64;

/// A waiter's place in the order of arrival, which is one order for all queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

pub(crate) struct Queue {
    waiting: BTreeMap<Ticket, Entry>,
    /// Not yet collected: the wait and what can still be given back, or the refusal.
    answers: BTreeMap<Ticket, Result<(Duration, Option<Debit>), Denied>>,
    claim: Claim,
    /// Whose claim it is, or who has passed a starved caller. It is first, whatever tickets are older.
    claimant: Option<Ticket>,
    /// When the first waiter next needs serving.
    first_due_tick: u64,
    /// Until when the list was held up by a first waiter that went without a grant. No grant is
    /// dated before this, or all that the bucket could not store meanwhile would be released at once.
    held_up_until_tick: u64,
    queued_permits: u128,
    forecast_allowance: usize,
    /// Whether some waiter's timer was set before the last drop or refund.
    has_old_timers: bool,
    timing: Timing,
    /// Waking or dropping a waker runs foreign code, so both are left until the lock is released.
    wakers: Wakers,
}

/// What a waiter finds when it looks.
pub(crate) enum Status {
    Answered(Result<Duration, Denied>),
    /// It is to look again at `wake_tick`, if any, or when it is woken.
    Waiting {
        tick: u64,
        wake_tick: Option<u64>,
    },
}

/// Where a caller of several limiters stands with one of them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Standing {
    pub(crate) tick: u64,
    /// When its permits should be there. Not after `tick` if it is first, and they are.
    pub(crate) due_tick: u64,
    pub(crate) wake_tick: Option<u64>,
    /// The time that its permits take to earn.
    pub(crate) earning_ticks: u64,
    /// Whether twice its permits are stored, beyond those of the waiters ahead of it.
    pub(crate) has_plenty: bool,
}

impl Ticket {
    pub(crate) fn next() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        // Relaxed: calls that anything else orders get their tickets in that order.
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

impl Queue {
    pub(crate) fn new(tick_length: TickLength, sleep_moves_time: bool) -> Self {
        Self {
            waiting: BTreeMap::new(),
            answers: BTreeMap::new(),
            claim: Claim::default(),
            claimant: None,
            first_due_tick: 0,
            held_up_until_tick: 0,
            queued_permits: 0,
            forecast_allowance: 0,
            has_old_timers: false,
            timing: Timing { tick_length, sleep_moves_time },
            wakers: Wakers::default(),
        }
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether no ticket leads here.
    pub(crate) fn is_unused(&self) -> bool {
        self.waiting.is_empty() && self.answers.is_empty()
    }

    pub(crate) fn take_wakers(&mut self) -> Wakers {
        std::mem::take(&mut self.wakers)
    }

    /// Adds a waiter for at least one permit, unless its wait behind the others would be too long.
    pub(crate) fn join(
        &mut self,
        bucket: &impl SharedBucket,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Ticket, Denied> {
        self.serve(bucket);
        let (request, ticket) = (self.admit(bucket, permits, max_wait)?, Ticket::next());
        self.insert(ticket, request);
        Ok(ticket)
    }

    /// Serves the list, and gives `ticket` its answer or its next time to look.
    pub(crate) fn poll(
        &mut self,
        bucket: &impl SharedBucket,
        ticket: Ticket,
        waker: &Waker,
    ) -> Status {
        self.serve_for(bucket, ticket);
        self.pass_starved_callers(bucket, ticket);
        if let Some(answer) = self.answers.remove(&ticket) {
            if self.has_old_timers {
                self.forecast_within_allowance(bucket);
            }
            return Status::Answered(answer.map(|(wait, _)| wait));
        }
        let deadline_tick = self.waiting[&ticket].request.deadline_tick;
        let standing = self.standing(bucket, ticket).and_then(|standing| {
            let is_overdue = standing.tick > deadline_tick
                && standing.tick - deadline_tick >= self.timing.lateness_ticks();
            let wait = self.timing.tick_length.between(standing.tick, standing.due_tick);
            if is_overdue { Err(Denied::new(Reason::NotYet, Some(wait))) } else { Ok(standing) }
        });
        match standing {
            Ok(Standing { tick, wake_tick, .. }) => {
                self.set_waker(ticket, waker, wake_tick);
                Status::Waiting { tick, wake_tick }
            }
            Err(denied) => {
                self.leave(bucket, ticket);
                Status::Answered(Err(denied))
            }
        }
    }

    /// [`Self::join`] and [`Self::poll`] for a caller that takes its own permits. It may have left,
    /// or been passed over, and then gets its old place back.
    pub(crate) fn stand(
        &mut self,
        bucket: &impl SharedBucket,
        (ticket, permits): (Ticket, u64),
        is_arrival: bool,
        waker: &Waker,
    ) -> Result<Standing, Denied> {
        let tick = bucket.look(|reading| Ok(reading.tick))?;
        if is_arrival {
            self.serve(bucket);
            self.admit(bucket, permits, Duration::MAX)?;
        }
        if !self.waiting.contains_key(&ticket) {
            self.insert(
                ticket,
                Request {
                    permits,
                    arrival_tick: tick,
                    deadline_tick: u64::MAX,
                    promised_tick: u64::MAX,
                },
            );
        }
        // It is here now, so serving must not pass it over as late.
        self.expect_back(ticket, u64::MAX);
        self.serve_for(bucket, ticket);
        self.expect_back(ticket, tick);
        let standing = self.standing(bucket, ticket)?;
        self.set_waker(ticket, waker, standing.wake_tick);
        Ok(standing)
    }

    /// Keeps the place of a caller of several limiters until `tick`.
    pub(crate) fn expect_back(&mut self, ticket: Ticket, tick: u64) {
        if let Some(entry) = self.waiting.get_mut(&ticket) {
            entry.caller_back_tick = Some(tick);
        }
    }

    /// Takes a waiter out, and gives back what it has not collected.
    pub(crate) fn leave(&mut self, bucket: &impl SharedBucket, ticket: Ticket) {
        if self.claimant == Some(ticket) {
            // A claim can be released only while it is not yet due.
            self.serve(bucket);
        }
        if let Some(Ok((_, Some(debit)))) = self.answers.remove(&ticket) {
            self.claim.lift(bucket);
            roll_back(bucket, &debit);
        }
        self.end_hold_up(bucket, ticket);
        let waker = self.remove(bucket, ticket).and_then(|entry| entry.waker);
        self.wakers.to_drop.extend(waker);
        self.follow_gain(bucket);
    }

    /// Call this before a change of quota, and [`Self::after_change`] after it, under one lock.
    pub(crate) fn before_change(&mut self, bucket: &impl SharedBucket) {
        self.serve(bucket);
        self.claim.lift(bucket);
    }

    /// A pause empties the bucket, so the first waiter does not keep what it has been earned, and
    /// a grant that is dropped later gives nothing back.
    pub(crate) fn before_pause(&mut self, bucket: &impl SharedBucket) {
        self.serve(bucket);
        self.claim.release(bucket);
        self.answers.values_mut().flatten().for_each(|(_, debit)| *debit = None);
    }

    /// A reset forgets every charge, even that of a claim which cannot be released.
    #[cfg(feature = "keyed")]
    pub(crate) fn before_reset(&mut self, bucket: &impl SharedBucket) {
        self.before_pause(bucket);
        self.claim = Claim::default();
    }

    pub(crate) fn after_change(&mut self, bucket: &impl SharedBucket) {
        self.serve(bucket);
        self.forecast_again(bucket, usize::MAX);
    }

    /// Has the waiters follow a refund, or anything else that brings their permits nearer.
    pub(crate) fn follow_gain(&mut self, bucket: &impl SharedBucket) {
        self.serve(bucket);
        self.forecast_within_allowance(bucket);
    }

    fn forecast_within_allowance(&mut self, bucket: &impl SharedBucket) {
        self.forecast_allowance += FORECASTS_PER_EVENT;
        let count = if self.forecast_allowance >= self.waiting.len() {
            std::mem::take(&mut self.forecast_allowance)
        } else {
            FRONT_WAITERS
        };
        self.forecast_again(bucket, count);
    }

    fn serve(&mut self, bucket: &impl SharedBucket) {
        self.serve_as_of(bucket, self.timing.lateness_ticks());
    }

    /// [`Self::serve`], by a waiter that is being polled.
    ///
    /// Those ahead of it may be long overdue, for one of two reasons. If the executor has stalled, this
    /// waiter is late too, and the lost time is not made up: that would release a burst. If this waiter
    /// is on time, then nobody polls the others. They are charged as of their due times, however long
    /// ago, since the bucket may be too small to have stored their permits meanwhile.
    fn serve_for(&mut self, bucket: &impl SharedBucket, ticket: Ticket) {
        let is_first = self.first() == Some(ticket);
        let Some(entry) = self.waiting.get_mut(&ticket) else { return };
        // It is awake, so serving need not wake it.
        self.wakers.to_drop.extend(entry.waker.take());
        let (wake_tick, lateness_ticks) = (entry.wake_tick, self.timing.lateness_ticks());
        let is_on_time = !is_first
            && bucket
                .look(|reading| Ok(reading.tick.checked_sub(wake_tick)))
                .is_ok_and(|late| late.is_some_and(|late| late <= lateness_ticks));
        self.serve_as_of(bucket, if is_on_time { u64::MAX } else { lateness_ticks });
    }

    fn serve_as_of(&mut self, bucket: &impl SharedBucket, backdate_ticks: u64) {
        while let Some(ticket) = self.first()
            && let Some(entry) = self.waiting.get_mut(&ticket)
        {
            let answer = if entry.caller_back_tick.is_some() {
                match entry.wait_for_caller(bucket, self.timing, &mut self.wakers) {
                    Some(next_tick) => {
                        self.first_due_tick = next_tick;
                        return;
                    }
                    None => None,
                }
            } else {
                match self.claim.advance(
                    bucket,
                    &mut entry.request,
                    backdate_ticks,
                    self.held_up_until_tick,
                ) {
                    Ok(Progress::DueAt(due_tick)) => {
                        self.claimant = (self.claim.charged_permits() > 0).then_some(ticket);
                        entry.wake_by(due_tick, &mut self.wakers);
                        self.first_due_tick = due_tick;
                        return;
                    }
                    Ok(Progress::Granted { tick, debit }) => Some(Ok((
                        self.timing.tick_length.between(entry.request.arrival_tick, tick),
                        Some(debit),
                    ))),
                    Err(denied) => Some(Err(denied)),
                }
            };
            if !matches!(answer, Some(Ok(_))) {
                self.end_hold_up(bucket, ticket);
            }
            self.answers.extend(answer.map(|answer| (ticket, answer)));
            let waker = self.remove(bucket, ticket).and_then(|entry| entry.waker);
            self.wakers.to_wake.extend(waker);
        }
    }

    /// A caller makes no claim, so tries can keep it waiting for ever, and with it those behind it.
    /// They go first once `ticket` is late by as long as the first caller's permits take to earn.
    fn pass_starved_callers(&mut self, bucket: &impl SharedBucket, ticket: Ticket) {
        while let Some(caller) = self.first().map(|first| &self.waiting[&first])
            && caller.caller_back_tick.is_some()
            && self
                .waiting
                .get(&ticket)
                .is_some_and(|entry| entry.is_starved_behind(caller, bucket))
        {
            let next = self.waiting.iter().find(|(_, entry)| entry.caller_back_tick.is_none());
            let next = next.map_or(ticket, |(next, _)| *next);
            self.claimant = Some(next);
            self.serve(bucket);
            if self.waiting.contains_key(&next) {
                return;
            }
        }
    }

    /// Call this before removing a waiter that the queue has not granted anything.
    fn end_hold_up(&mut self, bucket: &impl SharedBucket, ticket: Ticket) {
        if self.first() == Some(ticket)
            && let Some(entry) = self.waiting.get(&ticket)
            && let Ok(tick) = bucket.look(|reading| Ok(reading.tick))
        {
            self.held_up_until_tick = match entry.caller_back_tick {
                Some(_) => tick,
                None => tick.min(self.first_due_tick),
            };
        }
    }

    /// Wakes those of the first `count` waiters, and the last, whose timers would now end too late.
    fn forecast_again(&mut self, bucket: &impl SharedBucket, count: usize) {
        self.has_old_timers = self.waiting.len() > count;
        let Some(start_position) = self.start_position() else { return };
        let (first, charged_permits, first_due_tick, timing) =
            (self.first(), self.claim.charged_permits(), self.first_due_tick, self.timing);
        let _never_refused = bucket.look(|reading| {
            let mut wake_if_late = |ticket: Ticket, entry: &mut Entry, ahead_permits: u128| {
                if first != Some(ticket) {
                    let ahead_permits = ahead_permits.saturating_sub(charged_permits.into());
                    let forecast =
                        entry.forecast_behind(reading, ahead_permits, first_due_tick, timing);
                    entry.wake_by(forecast.map_or(0, |(_, wake_tick)| wake_tick), &mut self.wakers);
                }
            };
            let (mut entries, mut ahead_permits) = (self.waiting.iter_mut(), 0);
            for (ticket, entry) in entries.by_ref().take(count) {
                entry.position = start_position + ahead_permits;
                wake_if_late(*ticket, entry, ahead_permits);
                ahead_permits += u128::from(entry.request.permits);
            }
            if let Some((ticket, last)) = entries.next_back() {
                wake_if_late(*ticket, last, self.queued_permits - u128::from(last.request.permits));
            }
            Ok(())
        });
    }

    /// The request of a newcomer, unless it would have to wait longer than `max_wait`.
    fn admit(
        &self,
        bucket: &impl SharedBucket,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Request, Denied> {
        let ahead_permits = self.queued_permits - u128::from(self.claim.charged_permits());
        bucket.look(|reading| {
            let behind = reading.behind(ahead_permits);
            behind.take(permits, max_wait)?;
            Ok(Request {
                permits,
                arrival_tick: reading.tick,
                deadline_tick: reading.tick.saturating_add(self.timing.tick_length.ticks(max_wait)),
                promised_tick: behind.due_tick(permits),
            })
        })
    }

    /// The forecast for a waiter, just after the list has been served.
    fn standing(&self, bucket: &impl SharedBucket, ticket: Ticket) -> Result<Standing, Denied> {
        let (entry, is_first) = (&self.waiting[&ticket], self.first() == Some(ticket));
        let ahead_permits = (entry.position.saturating_sub(self.start_position().unwrap_or(0)))
            .min(self.queued_permits - u128::from(entry.request.permits))
            .saturating_sub(self.claim.charged_permits().into());
        bucket.look(|reading| {
            let (due_tick, wake_tick) = match (is_first, entry.caller_back_tick) {
                (true, None) => (self.first_due_tick, Some(self.first_due_tick)),
                (true, Some(_)) => {
                    entry.forecast(reading, 0).map(|due_tick| (due_tick, Some(due_tick)))?
                }
                (false, _) => {
                    let (due_tick, wake_tick) = entry.forecast_behind(
                        reading,
                        ahead_permits,
                        self.first_due_tick,
                        self.timing,
                    )?;
                    let wake_tick = if self.timing.sleep_moves_time {
                        self.step_tick(ticket)
                    } else {
                        Some(wake_tick)
                    };
                    let overdue_tick =
                        entry.request.deadline_tick.saturating_add(self.timing.lateness_ticks());
                    (due_tick, wake_tick.map(|tick| tick.min(overdue_tick)))
                }
            };
            let earning_ticks = entry
                .caller_back_tick
                .map_or(0, |_| reading.rules.ticks_to_earn(entry.request.permits));
            let has_plenty = entry.caller_back_tick.is_some()
                && reading.behind(ahead_permits).available() / 2 >= entry.request.permits;
            Ok(Standing { tick: reading.tick, due_tick, wake_tick, earning_ticks, has_plenty })
        })
    }

    /// Where a sleep moves the time, a waiter that is not first sleeps no further than the first does.
    fn step_tick(&self, ticket: Ticket) -> Option<u64> {
        let is_last = self.waiting.last_key_value().is_some_and(|(last, _)| *last == ticket);
        (is_last || self.waiting.len() <= MAX_STEPPING_WAITERS).then_some(self.first_due_tick)
    }

    fn first(&self) -> Option<Ticket> {
        self.claimant.or_else(|| self.waiting.keys().next().copied())
    }

    fn start_position(&self) -> Option<u128> {
        self.waiting.values().next().map(|entry| entry.position)
    }

    fn set_waker(&mut self, ticket: Ticket, waker: &Waker, wake_tick: Option<u64>) {
        if let Some(entry) = self.waiting.get_mut(&ticket) {
            (entry.waker, entry.wake_tick) = (Some(waker.clone()), wake_tick.unwrap_or(u64::MAX));
        }
    }

    fn insert(&mut self, ticket: Ticket, request: Request) {
        // One that comes back goes in before later tickets, whose forecasts then err on the early side.
        let position = match self.waiting.range(ticket..).next() {
            Some((_, later)) => later.position,
            None => self
                .waiting
                .last_key_value()
                .map_or(0, |(_, last)| last.position + u128::from(last.request.permits)),
        };
        self.queued_permits += u128::from(request.permits);
        self.forecast_allowance += FORECASTS_PER_EVENT;
        self.waiting.insert(
            ticket,
            Entry { request, position, wake_tick: u64::MAX, waker: None, caller_back_tick: None },
        );
    }

    fn remove(&mut self, bucket: &impl SharedBucket, ticket: Ticket) -> Option<Entry> {
        if self.claimant.take_if(|claimant| *claimant == ticket).is_some() {
            std::mem::take(&mut self.claim).release(bucket);
        }
        let entry = self.waiting.remove(&ticket)?;
        self.queued_permits -= u128::from(entry.request.permits);
        Some(entry)
    }
}
