//! What this instance remembers of a key: a copy of the server's last reply, its waiters, and its batch.
//!
//! The copy is an account like any in process, and goes on earning permits by this machine's clock. It refuses
//! tries that the server would refuse too, and it is the limit behind the key's queue. It is charged for each
//! waiter's trip as that sets out, so that the next waiter is paced behind it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::batch::Batch;
use super::script::{COPY_LIFE, Call, MICROSECOND, Reply, Verb, bare_receipt, refusal};
use crate::account::{Account, Now};
use crate::clock::{Clock, TokioClock};
use crate::demand::{Attempt, Forecast, Load};
use crate::error::{Denied, Reason};
use crate::plan::{Plan, Receipt};
use crate::queue::{Limit, Queue};
use crate::sync::lock;
use crate::units::Timestamp;

/// Keys past this many are remembered only while they have waiters.
const MAX_KEYS: usize = 16_384;
/// The least time between two searches for memories that have run out.
const TIDYING_INTERVAL: Duration = Duration::from_millis(250);
/// A reply that is older than the copy by up to this much has been overtaken. If it is older still, the
/// server's clock has stepped back.
const MAX_OVERTAKING: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Memories {
    pub(super) by_name: HashMap<Box<str>, Arc<KeyMemory>>,
    tidy_at: Timestamp,
}

pub(super) struct KeyMemory {
    pub(super) queue: Arc<Queue<TokioClock>>,
    pub(super) batch: Batch,
    /// Grants whose waiters have gone, each with the time until which another waiter may have it.
    pub(super) orphans: Mutex<Vec<(Timestamp, Receipt)>>,
    clock: TokioClock,
    instance: u32,
    /// The plan is that of the latest try or wait. All the key's waiters follow it.
    copy: Mutex<(Plan, KeyCopy)>,
}

#[derive(Default)]
struct KeyCopy {
    /// The last reply, which is an empty key until `has_reply`, and when it came.
    reply: Reply,
    heard_at: Timestamp,
    has_reply: bool,
    /// The reply under the plan, less the trips that have set out since.
    account: Account,
    /// All that waiters' trips have asked for, and how much of that the replies so far take into account.
    sent: Load,
    answered: Load,
    /// Until when tries are refused from the copy, and when the first waiter asks for a new one.
    trusted_until: Timestamp,
    look_at: Timestamp,
    /// When a waiter last had a grant.
    granted_at: Timestamp,
    /// The earliest due time that a waiter has been told since the first reply. No claim holds before it, since
    /// the queue's earlier promises rested on an empty key.
    claims_from: Timestamp,
}

impl Memories {
    pub(super) fn get_or_add(
        &mut self,
        name: &str,
        now: Timestamp,
        is_needed: bool,
        new: impl FnOnce() -> KeyMemory,
    ) -> Option<Arc<KeyMemory>> {
        if now >= self.tidy_at {
            let mut room = 0..MAX_KEYS;
            let mut is_kept = |it: &KeyMemory| {
                (now < lock(&it.copy).1.look_at || it.batch.spare(now) > 0) && room.next().is_some()
            };
            self.by_name.retain(|_, memory| Arc::strong_count(memory) > 1 || is_kept(memory));
            self.by_name.shrink_to(2 * self.by_name.len());
            self.tidy_at = now.after(TIDYING_INTERVAL);
        }
        if !self.by_name.contains_key(name) && (is_needed || self.by_name.len() < MAX_KEYS) {
            self.by_name.insert(name.into(), new().into());
        }
        self.by_name.get(name).cloned()
    }
}

impl KeyMemory {
    pub(super) fn new(
        plan: &Plan,
        clock: &TokioClock,
        server_time: Timestamp,
        instance: u32,
    ) -> Self {
        let mut copy = KeyCopy::default();
        copy.start_afresh(server_time, clock.now());
        let (queue, copy) = (Queue::new(clock.clone()), Mutex::new((plan.clone(), copy)));
        let (batch, orphans) = Default::default();
        Self { queue, batch, orphans, clock: clock.clone(), instance, copy }
    }

    pub(super) fn plan(&self) -> Plan {
        lock(&self.copy).0.clone()
    }

    pub(super) fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Puts the key's waiters under `plan`. A copy that no waiter has kept up to date is dropped. So is one that a
    /// lone quota has yet to take over, since what that gives depends on when a call has it written.
    pub(super) fn follow(&self, plan: &Plan) {
        let (mut guard, now) = (lock(&self.copy), self.now());
        let (old_plan, copy) = &mut *guard;
        let is_stale = now >= copy.look_at && self.queue.waiters() == 0;
        if is_stale || old_plan != plan && copy.reply.value.awaits_takeover(plan) {
            copy.start_afresh(copy.server_time(now).wall, now);
        }
        if old_plan != plan {
            *old_plan = plan.clone();
            copy.read_reply(plan, self.instance);
            drop(guard);
            lock(&self.batch.stock).next_fetch_at = None;
            self.queue.wake_first(1);
        }
    }

    /// Takes a reply as the new copy. `sent` is what the trips up to that call had asked for, if it was a waiter's.
    /// Calls reach the server in about their order, so the reply takes all those into account. A trip that has
    /// had no reply stays charged until the next.
    pub(super) fn hear(&self, reply: Option<&Reply>, sent: Load) {
        let (mut guard, now) = (lock(&self.copy), self.now());
        let (plan, copy) = &mut *guard;
        if (copy.answered.calls..=copy.sent.calls).contains(&sent.calls) {
            copy.answered = sent;
        }
        let Some(reply) = reply else { return };
        let age = reply.now.until(copy.reply.now);
        if !reply.is_refused && reply.value.awaits_takeover(plan) {
            copy.start_afresh(reply.now, now);
        } else if !copy.has_reply || age.is_zero() || age > MAX_OVERTAKING {
            (copy.reply, copy.heard_at, copy.has_reply) = (reply.clone(), now, true);
            [copy.trusted_until, copy.look_at] = [now.after(COPY_LIFE); 2];
        }
        if sent.calls > 0 && !reply.is_refused {
            copy.granted_at = now;
        }
        copy.read_reply(plan, self.instance);
        drop(guard);
        self.queue.wake_first(1);
    }

    /// For a key that has been deleted.
    pub(super) fn forget(&self) {
        self.distrust();
        let now = lock(&self.copy).1.server_time(self.now()).wall;
        self.hear(Some(&Reply { now, ..Reply::default() }), Load::default());
    }

    /// For when this instance is about to change the key: until the reply, tries go to the server behind that call.
    pub(super) fn distrust(&self) {
        lock(&self.copy).1.trusted_until = Timestamp::default();
        lock(&self.batch.stock).next_fetch_at = None;
    }

    /// The answer to a try that need not go to the server. It is granted from the batch, whose permits are paid
    /// for. Or it is refused, because the copy is short, a waiter has a claim, or it is too soon for a fetch.
    ///
    /// A caller that has had a share `since` some time may take what was fetched for the shares. If that was too
    /// little, it is refused even if the next fetch is due by now, or all such callers would make a trip in turn.
    pub(super) fn answer_try(
        &self,
        plan: &Plan,
        cost: u64,
        since: Option<Timestamp>,
    ) -> Option<Receipt> {
        let (mut stock, now) = (lock(&self.batch.stock), self.now());
        if cost <= if since.is_some() { stock.held(now) } else { stock.spare(now) } {
            stock.permits -= cost;
            return Some(Receipt { serials: stock.serials, ..bare_receipt(plan, cost, Ok(())) });
        }
        let next_fetch = stock.next_fetch_at.filter(|next| since.unwrap_or(now) < *next);
        drop(stock);

        let scarce =
            next_fetch.map(|at| Denied::new(Reason::NotYet, Some(now.until(at).max(MICROSECOND))));
        let (_, copy) = &*lock(&self.copy);
        let is_trusted = now < copy.trusted_until;
        let short = is_trusted.then(|| refusal(&copy.account, plan, cost, copy.server_time(now)));
        let refusals = [short.flatten(), self.claim(copy, now), scarce];
        Some(copy.receipt(plan, cost, refusals.into_iter().flatten().reduce(Denied::longer)?, now))
    }

    /// The receipt of a waiter that the queue has refused.
    pub(super) fn refuse_waiter(&self, cost: u64, denied: Denied) -> Receipt {
        let (plan, copy) = &*lock(&self.copy);
        copy.receipt(plan, cost, denied, self.now())
    }

    /// The call of a waiter whose `turn` has come, for which the copy is charged. It is `None` if another has just
    /// taken the permits. Without a turn it is the first waiter's look.
    ///
    /// The server may mark the key for a waiter that others have kept from its permits: one that a reply had
    /// promised them to, or that has a claim on this instance.
    pub(super) fn start_call(
        &self,
        cost: u64,
        turn: Option<Attempt>,
        arrival: Timestamp,
    ) -> Option<(Plan, Call)> {
        let ((plan, copy), now) = (&mut *lock(&self.copy), self.now());
        let age = arrival.max(copy.granted_at).until(now);
        let Some(Attempt { dated_back, .. }) = turn else {
            (copy.look_at, copy.answered) = (now.after(COPY_LIFE), copy.sent);
            let claims = self.claim(copy, now).is_some();
            return Some((plan.clone(), Call { age, claims, ..Call::new(Verb::Look, cost, 1) }));
        };

        let Now { wall: server_time, .. } = copy.server_time(now);
        copy.account.take(plan, cost, dated_back, Now::at(server_time)).ok()?;
        copy.sent = copy.sent.plus(Load::of(cost));
        // The server dates the payment as the account does, but needs to be told when the windows began.
        let windows = plan.prepared().iter().filter_map(|quota| quota.rules.window);
        let starts = windows.map(|window| window.start_of(window.number_at(server_time)));
        let since = Timestamp::from_nanos(server_time.as_nanos() - dated_back.as_nanos() as u64);
        let paid_at =
            (copy.has_reply && !dated_back.is_zero()).then(|| starts.fold(since, Ord::max));
        let (claims, sent) = (copy.has_reply, copy.sent);
        Some((plan.clone(), Call { paid_at, age, claims, sent, ..Call::new(Verb::Take, cost, 1) }))
    }

    /// Notes that a trip which set out with no reply to go by was refused for `wait`. Fails if the waiter would
    /// not have been let into the queue.
    pub(super) fn note_first_refusal(&self, cost: u64, wait: Duration) -> Result<(), Denied> {
        lock(&self.copy).1.claims_from = self.now().after(wait);
        self.forecast(Load::default(), cost)?.no_room.map_or(Ok(()), Err)
    }

    pub(super) fn adopt_orphan(&self, cost: u64) -> Option<Receipt> {
        let ((plan, copy), mut orphans) = (&*lock(&self.copy), lock(&self.orphans));
        let index = orphans.iter().position(|it| copy.can_use(it, plan, cost, self.now()))?;
        Some(orphans.remove(index).1)
    }

    fn claim(&self, copy: &KeyCopy, now: Timestamp) -> Option<Denied> {
        self.queue.claim.refusal(now).filter(|_| now >= copy.claims_from)
    }
}

impl Limit for KeyMemory {
    fn forecast(&self, ahead: Load, cost: u64) -> Result<Forecast, Denied> {
        let ((plan, copy), now) = (&mut *lock(&self.copy), self.now());
        if ahead.calls == 0
            && lock(&self.orphans).iter().any(|it| copy.can_use(it, plan, cost, now))
        {
            return Ok(Forecast::default());
        }
        let forecast = copy.account.forecast(plan, ahead, cost, copy.server_time(now))?;
        copy.claims_from = copy.claims_from.min(now.after(forecast.wait()));
        Ok(Forecast { stale_after: Some(now.until(copy.look_at)), ..forecast })
    }
}

impl KeyCopy {
    /// It is behind by the time that the reply took to come, so no trip is early.
    fn server_time(&self, now: Timestamp) -> Now {
        let micros = self.heard_at.until(now).as_micros() as u64;
        Now::at(self.reply.now.after(Duration::from_micros(micros)))
    }

    fn can_use(
        &self,
        (until, grant): &(Timestamp, Receipt),
        plan: &Plan,
        cost: u64,
        now: Timestamp,
    ) -> bool {
        let is_paused = !self.account.pause_left(self.server_time(now)).is_zero();
        now < *until && !is_paused && (grant.permits, grant.quotas()) == (cost, plan.quotas())
    }

    fn read_reply(&mut self, plan: &Plan, instance: u32) {
        let (Load { permits, calls }, now) = (self.sent.less(self.answered), self.reply.now);
        self.account = self.reply.expected_account(plan, instance);
        self.account.pay(plan, permits.try_into().unwrap_or(u64::MAX), calls, now, Now::at(now));
    }

    fn start_afresh(&mut self, server_time: Timestamp, now: Timestamp) {
        *self = Self { sent: self.sent, answered: self.sent, heard_at: now, ..Self::default() };
        (self.reply.now, self.look_at) = (server_time, now.after(COPY_LIFE));
    }

    fn receipt(&self, plan: &Plan, cost: u64, denied: Denied, now: Timestamp) -> Receipt {
        let mut receipt = bare_receipt(plan, cost, Err(denied));
        if self.has_reply {
            receipt.balances = self.account.balances(plan, self.server_time(now));
        }
        receipt
    }
}
