//! One key of either keyed limiter, and the verbs on it that do not wait.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use super::AsKey;
use super::ledger::{Ledger, OpenKey, out_of_line};
use super::map::Map;
use crate::account::{Account, Count, Now};
use crate::clock::Clock;
use crate::demand::{Attempt, Claim};
use crate::error::Denied;
use crate::plan::{Balance, Balances, Plan, Receipt, ReceiptPlan, Serials};

pub(crate) struct Key<'a, K, L: Ledger, S, Q: ?Sized> {
    pub(super) map: &'a Map<K, L, S>,
    pub(super) key: &'a Q,
    pub(super) hash: u64,
    pub(super) terms: &'a L::Terms,
}

impl<'a, K: Hash + Eq, L: Ledger<Clock: Clock>, S: BuildHasher, Q: AsKey<K> + ?Sized>
    Key<'a, K, L, S, Q>
{
    #[inline(always)]
    pub(super) fn new(map: &'a Map<K, L, S>, key: &'a Q, terms: &'a L::Terms) -> Self {
        Self { map, key, hash: map.hash(key), terms }
    }

    #[inline(always)]
    pub(super) fn try_acquire(
        map: &Map<K, L, S>,
        key: &Q,
        terms: &L::Terms,
        cost: u64,
    ) -> Result<(), Denied> {
        if cost == 0 {
            return Ok(());
        }
        if let Some(refusal) = map.refuse_last_flooder(
            key,
            Result::is_ok,
            #[inline(always)]
            move |view, entry, time| L::check(view, entry, terms, cost, time),
        ) {
            return refusal;
        }
        let key = Key::new(map, key, terms);
        match key.check(cost) {
            Some(answer) => answer,
            None => out_of_line(move || key.spend_in_full(cost, Attempt::TRY).result.err())
                .map_or(Ok(()), Err),
        }
    }

    /// The common try, which passes no waiter. `None` if the key has to be opened.
    #[inline(always)]
    pub(super) fn check(&self, cost: u64) -> Option<Result<(), Denied>> {
        let terms = self.terms;
        self.map.check(
            self.key,
            self.hash,
            Result::is_ok,
            #[inline(always)]
            move |view, entry, time| L::check(view, entry, terms, cost, time),
        )
    }

    /// [`Self::check`], with a receipt.
    #[inline]
    pub(super) fn spend_quickly(&self, cost: u64) -> Option<Receipt> {
        let is_grant = |receipt: &Receipt| receipt.result.is_ok();
        let request = Some((cost, self.hash as u32)).filter(|_| cost > 0)?;
        self.map.check(self.key, self.hash, is_grant, |view, entry, time| {
            L::spend(view, entry, self.terms, request, time)
        })
    }

    #[inline]
    pub(super) fn spend(&self, cost: u64) -> Receipt {
        self.spend_quickly(cost).unwrap_or_else(|| self.spend_in_full(cost, Attempt::TRY))
    }

    /// A waiter's turn is taken under the plan that the key's waiters follow. Any other attempt brings its
    /// own plan, and the waiters follow that from then on.
    #[inline(never)]
    pub(super) fn spend_in_full(&self, cost: u64, attempt: Attempt) -> Receipt {
        if cost == 0 {
            return self.look();
        }
        self.pay_with(cost, !attempt.is_turn, |key, plan, now| {
            let waiting = key.waiting.as_ref().filter(|_| !attempt.is_turn);
            match waiting.and_then(|(queue, _)| queue.claim.refusal(now.steady)) {
                Some(mut claimed) => {
                    // A try that brings another plan wakes the waiter, whose due time is then not known.
                    if key.plan.as_ref() != Some(plan) {
                        claimed = claimed.with_retry_after(Claim::LEAST_WAIT);
                    }
                    let own = key.account.forecast(plan, Default::default(), cost, now)?.not_yet;
                    Err(own.map_or(claimed, |own| own.longer(claimed)))
                }
                None => key.account.take(plan, cost, attempt.dated_back, now),
            }
        })
    }

    /// Runs `pay` on the key, under this call's plan if it `leads` the key's waiters, or else under theirs.
    pub(super) fn pay_with(
        &self,
        cost: u64,
        leads: bool,
        pay: impl Fn(&mut OpenKey<L::Clock>, &Plan, Now) -> Result<Serials, Denied>,
    ) -> Receipt {
        let updated = self.map.update(self.key, self.hash, |key, now| {
            let plan =
                if leads { self.plan(key) } else { key.plan.as_ref().unwrap_or(self.plan(key)) }
                    .clone();
            let answer = pay(key, &plan, now);
            let receipt = self.receipt(&key.account, &plan, cost, answer, now);
            let is_moved = (answer.is_ok() || key.waiting.is_some())
                && key.plan.replace(plan.clone()) != Some(plan);
            (receipt, key.waiting.as_ref().filter(|_| is_moved).map(|(queue, _)| Arc::clone(queue)))
        });
        let (receipt, queue) = updated.unwrap_or_else(|denied| (self.shut_out(cost, denied), None));
        queue.inspect(|queue| queue.wake_first(1));
        receipt
    }

    /// The receipt of a request for nothing. A new key that the cap shuts out has nothing left.
    pub(super) fn look(&self) -> Receipt {
        let receipt = self.empty_receipt();
        let needs_place =
            receipt.quotas().iter().any(|quota| !quota.is_unlimited() && !quota.is_closed());
        match needs_place.then(|| self.map.find_place(self.key, self.hash)) {
            Some(Err(denied)) => Receipt { balances: nothing_left(&receipt, denied), ..receipt },
            _ => receipt,
        }
    }

    fn empty_receipt(&self) -> Receipt {
        self.map.look(self.key, self.hash, |key, now| {
            self.receipt(&key.account, self.plan(key), 0, Ok(Serials::default()), now)
        })
    }

    /// The least that any quota has stored.
    pub(super) fn available(&self) -> u64 {
        self.look().balances.iter().map(Balance::remaining).min().unwrap_or(0)
    }

    pub(super) fn charge(&self, cost: u64) -> Result<(), Denied> {
        if cost == 0 {
            return Ok(());
        }
        // A charge may give the count a higher rate, and so bring a waiter nearer.
        self.map.change(self.key, self.hash, |key, now| {
            let plan = self.plan(key).clone();
            key.account.charge(&plan, cost, now)?;
            if key.waiting.is_none() {
                key.plan = Some(plan);
            }
            Ok(())
        })?
    }

    pub(super) fn refund(&self, permits: u64) {
        let _adds_no_debt =
            self.change(|account, plan, now| account.subtract(plan, permits, 0, now, |_, _| true));
    }

    /// Charges or gives back the difference between `cost` and what `receipt` paid, and gives back `calls`.
    pub(crate) fn settle(&self, receipt: &Receipt, cost: u64, calls: u64) -> Result<(), Denied> {
        let paid = match (&receipt.plan, L::plan_of(self.terms)) {
            (ReceiptPlan::Plan(_), Some(_)) => receipt.result.ok().map(|()| receipt.permits),
            _ => receipt.paid_by(self.hash as u32),
        };
        let Some(paid) = paid else { return Ok(()) };
        if cost >= paid {
            return self.charge(cost - paid);
        }
        self.change(|account, plan, now| match plan.is_lone() {
            true => account.subtract(plan, paid - cost, 0, now, |_, count: &Count| {
                count.holds(receipt.paid_at, now) && !receipt.has_lapsed(now.wall)
            }),
            false => account.give_back(plan, paid - cost, calls, &receipt.serials, now),
        })
    }

    /// Runs `work` on the key's account, and has the key's waiters follow.
    fn change(&self, work: impl Fn(&mut Account, &Plan, Now)) -> Result<(), Denied> {
        self.map.change(self.key, self.hash, |key, now| {
            let plan = self.plan(key).clone();
            work(&mut key.account, &plan, now);
        })
    }

    pub(super) fn plan<'k>(&'k self, key: &'k OpenKey<L::Clock>) -> &'k Plan {
        L::plan_of(self.terms)
            .or(key.plan.as_ref())
            .expect("a ledger that takes no plan has its own")
    }

    pub(super) fn receipt(
        &self,
        account: &Account,
        plan: &Plan,
        cost: u64,
        answer: Result<Serials, Denied>,
        now: Now,
    ) -> Receipt {
        let balances = account.balances(plan, now);
        match plan.is_lone() {
            true => Receipt::lone(
                plan.quotas()[0],
                self.hash as u32,
                cost,
                answer.map(drop),
                (balances[0], now.wall),
            ),
            false => Receipt::of_plan(plan, cost, answer, balances),
        }
    }

    /// The receipt of a new key for which the cap has no place.
    fn shut_out(&self, cost: u64, denied: Denied) -> Receipt {
        let look = self.empty_receipt();
        Receipt {
            result: Err(denied),
            permits: cost,
            balances: nothing_left(&look, denied),
            ..look
        }
    }
}

fn nothing_left(receipt: &Receipt, denied: Denied) -> Balances {
    let wait = denied.retry_after().unwrap_or(Duration::ZERO);
    receipt.quotas().iter().map(|_| Balance::new(0, 0, wait, wait)).collect()
}
