//! The checks that need a second call: a retry, a second look, or a look before and after.

use std::rc::Rc;
use std::time::Duration;

use tickbucket::{Balance, Reason, Timestamp, Usage};

use super::fault::{ensure, excuse};
use super::history::What;
use super::limit::Policy;
use super::run::{Run, whole_ms};
use super::script::{Door, KEYS, Kind};
use super::subject::{Answer, Call, Verb};

impl Run<'_> {
    /// Whether nothing but the next call can change the key, or the answers about it.
    fn is_quiet(&self) -> bool {
        // An instance may remember a refusal that the other has since made untrue.
        self.waiters.is_empty() && self.script.instances == 1
    }

    /// Whether `available` also shows all that a key has. It leaves out a lease and a batch, and shows
    /// nothing to a new key at the cap.
    fn is_exact(&self) -> bool {
        self.is_quiet()
            && self.limits.iter().flatten().all(|limit| limit.slack_ms == 0)
            && !self.script.may_empty_new_keys()
            && self.script.max_keys.is_none()
    }

    /// What `key` has of each quota of a plan.
    pub async fn remaining_under(&self, key: u8, plan: usize) -> Vec<u64> {
        let call = |verb| Call { key, plan: self.plans[plan].clone(), ..self.call(verb) };
        match Rc::clone(&self.subject).call(call(Verb::Balances)).await {
            Ok(Answer::Balances(balances)) => balances.iter().map(Balance::remaining).collect(),
            _ => vec![self.count(call(Verb::Available)).await],
        }
    }

    /// The same, for each plan that it could come with.
    async fn remaining(&self, key: u8) -> Vec<Vec<u64>> {
        let mut counts = Vec::new();
        for plan in 0..self.plans.len() {
            counts.push(self.remaining_under(key, plan).await);
        }
        counts
    }

    async fn remaining_of_each_key(&self) -> Vec<Vec<Vec<u64>>> {
        let mut counts = Vec::new();
        for key in 0..KEYS {
            counts.push(self.remaining(key).await);
        }
        counts
    }

    async fn balances(&mut self) -> Vec<Balance> {
        match self.ask(Verb::Balances).await {
            Ok(Answer::Balances(balances)) => balances,
            other => panic!("{other:?} are not balances"),
        }
    }

    pub async fn probe(&mut self, permits: u64) {
        let (verb, is_quiet) = (Verb::Try(permits, Door::Plain), self.is_quiet());
        let available = self.count(self.call(Verb::Available)).await;
        let remaining = self.remaining_under(self.key, self.plan).await;
        let answer = self.request(verb).await;
        if !is_quiet {
            if answer.is_err_and(|denied| denied.reason() == Reason::NotYet) {
                excuse("`retry_after` is true");
            }
            return excuse("`available` is true");
        }
        let mut quotas = self.limits[self.plan].iter().zip(&remaining);
        let agrees = match answer {
            Ok(()) => quotas.all(|(limit, left)| {
                *left >= limit.count(permits, 1) || limit.pays_later() || limit.slack_ms > 0
            }),
            Err(_) => quotas.any(|(limit, left)| *left < limit.count(permits, 1)),
        };
        ensure!(
            agrees && remaining.iter().min() == Some(&available),
            "`available` is true",
            "it said {available} of {remaining:?}, and {permits} got {answer:?}"
        );
        if let Err(denied) = answer
            && denied.reason() == Reason::NotYet
        {
            self.sleep(whole_ms(denied.retry_after().unwrap())).await;
            // A key that has become full may have lost its place.
            let retry = self.request(verb).await.err();
            let retry = retry.filter(|denied| denied.reason() != Reason::TooManyKeys);
            // On Redis, use that `set_quota` has carried over is rounded, by up to a microsecond's worth.
            let may_round = self.script.kind == Kind::Redis && self.plans.len() > 1;
            let retry = retry.filter(|denied| {
                !(may_round && denied.retry_after() == Some(Duration::from_micros(1)))
            });
            ensure!(retry.is_none(), "`retry_after` is true", "{denied:?}, and then {retry:?}");
        }
    }

    /// Holds the balance of the plan's quota at `index` to the times that it names.
    pub async fn look(&mut self, index: usize) {
        // A look does not move the key, so under another plan its times hold only after a call.
        let (limit, has_moved) =
            (&self.limits[self.plan][index], self.request(Verb::Try(1, Door::Plain)).await);
        let has_moved = has_moved.err().is_none_or(|denied| denied.reason() == Reason::NotYet);
        let first = self.balances().await[index];
        let owes_and_has = first.debt() > 0 && first.remaining() > 0;
        ensure!(!owes_and_has, "balances are true", "{first:?}");
        if !self.is_exact() || !has_moved || limit.policy == Policy::Unlimited {
            return excuse("balances are true");
        }
        let (start_ms, burst) = (self.clock.now_ms(), limit.burst as u64);
        let more = burst.min(first.remaining() + 1);
        for (after, expected) in [(first.next_after(), more), (first.full_after(), burst)] {
            let due_ms = start_ms + whole_ms(after);
            // A leaky bucket stores nothing, so it is no different a moment before.
            if due_ms > self.clock.now_ms() + 1 && burst > 0 {
                self.sleep(due_ms - 2 - self.clock.now_ms()).await;
                let early = self.balances().await[index];
                ensure!(early.remaining() < expected, "balances are true", "{first:?}, {early:?}");
            }
            self.sleep(due_ms.saturating_sub(self.clock.now_ms())).await;
            let then = self.balances().await[index];
            let is_there = then.remaining() >= expected && then.debt() == 0;
            ensure!(is_there, "balances are true", "{first:?}, and then {then:?}");
        }
    }

    /// A receipt's balances are those that a look just after the spend finds.
    pub async fn compare_with_balances(&mut self, of_receipt: &[Balance]) {
        if self.script.kind.takes_plans() {
            let found = self.balances().await;
            ensure!(are_same(of_receipt, &found), "a receipt is true", "{of_receipt:?}, {found:?}");
        } else if self.is_exact() {
            let found = self.count(self.call(Verb::Available)).await;
            let is_same = of_receipt.iter().map(Balance::remaining).eq([found]);
            ensure!(is_same, "a receipt is true", "{of_receipt:?}, but {found} are available");
        } else {
            excuse("a receipt is true");
        }
    }

    pub async fn take_and_refund(&mut self, permits: u64) {
        let before = self.remaining(self.key).await;
        if self.request(Verb::Try(permits, Door::Plain)).await.is_ok() {
            self.act(Verb::Refund(permits), What::Refund(permits)).await;
            let after = self.ensure_no_gain(self.key, &before).await;
            self.ensure_all_is_back(&before, &after, 0);
        } else {
            self.ensure_no_gain(self.key, &before).await;
        }
    }

    pub async fn spend_and_cancel(&mut self, permits: u64) {
        let (before, receipts) = (self.remaining(self.key).await, self.undos.len());
        _ = self.request(Verb::Spend(permits)).await;
        if self.undos.len() > receipts {
            self.cancel(receipts, None).await;
            // The layer does not wait for a refund on Redis.
            self.sleep(0).await;
            let after = self.ensure_no_gain(self.key, &before).await;
            self.ensure_all_is_back(&before, &after, 1);
        } else {
            self.ensure_no_gain(self.key, &before).await;
        }
    }

    /// A request's whole cost was given back at once, with that many `calls`.
    fn ensure_all_is_back(&self, before: &[Vec<u64>], after: &[Vec<u64>], calls: u64) {
        let (before, after) = (&before[self.plan], &after[self.plan]);
        let mut quotas = self.limits[self.plan].iter().zip(before.iter().zip(after));
        let is_back =
            quotas.all(|(limit, (before, after))| *after == before - limit.count(0, 1 - calls));
        // A give-back serves the waiters under other plans, and use carries over as the key moves to those.
        let now_ms = self.events.last().map_or(0, |event| event.ended.ms);
        let is_moved = self.events.iter().enumerate().any(|(index, event)| {
            let is_live = self.waiters.iter().any(|waiter| waiter.event == index);
            event.wait().is_some()
                && event.plan != self.plan
                && (is_live || event.ended.ms == now_ms)
        });
        ensure!(
            unless is_moved || !self.is_exact(),
            is_back,
            "what is given back arrives",
            "{before:?}, {after:?}"
        );
    }

    pub async fn restore(&mut self, permits: u64) {
        let before = self.remaining(self.key).await;
        // Rows of the same moment are taken for one export, and do not carry over to each other.
        let now = self.now();
        let at = Timestamp::from_nanos(now.ms * 1_000_000 + u64::from(now.order));
        if let Ok(usage) = Usage::new(self.limits[self.plan][0].quota, permits, at) {
            self.act(Verb::Restore(usage), What::Restore).await;
        }
        self.ensure_no_gain(self.key, &before).await;
    }

    /// No time has passed, and no more was refunded than taken, so no quota may have more to give.
    async fn ensure_no_gain(&self, key: u8, before: &[Vec<u64>]) -> Vec<Vec<u64>> {
        let after = self.remaining(key).await;
        ensure!(
            unless !self.is_exact(),
            pairs(before, &after).all(|(before, after)| after <= before),
            "nothing is gained in no time",
            "key {key} had {before:?}, and has {after:?}"
        );
        after
    }

    async fn count_keys(&self) -> Option<u64> {
        let answer = Rc::clone(&self.subject).call(self.call(Verb::CountKeys)).await;
        if let Ok(Answer::Count(count)) = answer { Some(count) } else { None }
    }

    async fn export(&mut self) -> Vec<(u8, Usage)> {
        let Ok(Answer::Rows(mut rows)) = self.ask(Verb::Export).await else { panic!("no usage") };
        // Keys come in the order of their random hashes, and a seed must play the same each time.
        rows.sort_by_key(|(key, _)| *key);
        rows
    }

    /// How many keys are short of full or paused. `None` if others may be held too.
    async fn keys_in_use(&mut self) -> Option<u64> {
        // A `KeyedLimiter` counts a window's time in whole windows, so a pause holds a key to its end.
        let has_paused_window = self.script.kind == Kind::Keyed
            && self.limits.iter().flatten().any(|limit| limit.policy == Policy::Fixed)
            && self.events.iter().any(|event| matches!(event.what, What::Pause { .. }));
        // It also holds a key for one unit of time past the end of a pause.
        let ends_now = What::Pause { until_ms: self.clock.now_ms() };
        let has_just_resumed = self.script.kind == Kind::Keyed
            && self.events.iter().any(|event| event.what == ends_now);
        if has_paused_window || has_just_resumed || !self.waiters.is_empty() {
            return None;
        }
        Some(self.export().await.chunk_by(|a, b| a.0 == b.0).count() as u64)
    }

    pub async fn ensure_cap_is_reached(&mut self) {
        if let Some((in_use, max_keys)) = self.keys_in_use().await.zip(self.script.max_keys) {
            ensure!(in_use == max_keys as u64, "a full key gives up its place", "{in_use} in use");
        } else {
            excuse("a full key gives up its place");
        }
    }

    pub async fn sweep(&mut self) {
        let Some(held) = self.count_keys().await else { return };
        let in_use = self.keys_in_use().await;
        let swept = self.count(self.call(Verb::Sweep)).await;
        let left = self.count_keys().await.unwrap();
        self.note(self.key, format_args!("sweeps {swept} of {held} keys"));
        if in_use.is_none() {
            excuse("a sweep forgets the full keys");
        }
        ensure!(
            held - swept == left && in_use.is_none_or(|in_use| in_use == left),
            "a sweep forgets the full keys",
            "{swept} of {held} went, {left} are left, and {in_use:?} were in use"
        );
    }

    pub async fn restart(&mut self) {
        if self.count_keys().await.is_none() {
            return;
        }
        self.drop_waiters();
        self.undos.clear();
        let (before, rows) = (self.remaining_of_each_key().await, self.export().await);
        self.subject = (self.make)(self.script, &self.call(Verb::SetQuota), &self.clock);
        for (key, row) in rows {
            let (quota, permits) = (row.quota().to_string(), row.permits());
            self.note(key, format_args!("imports {permits} of {quota}"));
            let usage = Usage::new(quota.parse().unwrap(), permits, row.at()).unwrap();
            let call = Call { key, ..self.call(Verb::Restore(usage)) };
            Rc::clone(&self.subject).call(call).await.unwrap();
        }
        for (key, before) in (0..KEYS).zip(before) {
            let after = self.ensure_no_gain(key, &before).await;
            // Counts are rounded up, which may cost one permit.
            ensure!(
                pairs(&before, &after).all(|(before, after)| before.saturating_sub(after) <= 1),
                "a restart loses nothing",
                "key {key} had {before:?}, and has {after:?}"
            );
            self.record(key, self.plan, What::Restart);
        }
    }
}

fn pairs(before: &[Vec<u64>], after: &[Vec<u64>]) -> impl Iterator<Item = (u64, u64)> {
    before.concat().into_iter().zip(after.concat())
}

pub fn are_same(a: &[Balance], b: &[Balance]) -> bool {
    let is_same = |(a, b): (&Balance, &Balance)| {
        (a.remaining(), a.debt()) == (b.remaining(), b.debt())
            && is_same_time(a.next_after(), b.next_after())
            && is_same_time(a.full_after(), b.full_after())
    };
    a.len() == b.len() && a.iter().zip(b).all(is_same)
}

/// Redis counts in microseconds, and may round one up.
pub fn is_same_time(a: Duration, b: Duration) -> bool {
    a.abs_diff(b).as_micros() <= 2
}
