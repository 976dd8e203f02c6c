//! The verbs that both limiters are made of. Each chooses among this instance's memory, the server,
//! the line of waiters and the fallback.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::task::coop::consume_budget;
use tokio::time::Instant;

use super::batch::{BatchTry, Batching};
use super::fallback::{StandIn, unavailable};
use super::key_state::KeyState;
use super::keyspace::Keyspace;
use super::line::{Joined, KeyLines};
use super::link::{Deadline, Link};
use super::reply::Reply;
use super::script::ScriptCall;
use super::terms::Terms;
use crate::error::{Denied, Reason};
use crate::plan::{Balances, Receipt};
use crate::quota::{CENTURY, Quota};

const DEFAULT_DEADLINE: Duration = Duration::from_millis(500);
const MAX_KEY_BYTES: usize = 1024;

pub(super) struct RedisStore {
    keyspace: Arc<Keyspace>,
    lines: Arc<KeyLines>,
    deadline: Duration,
    pub(super) batching: Batching,
    pub(super) stand_in: StandIn,
    /// Relaxed: only a count.
    failures: AtomicU64,
}

impl RedisStore {
    pub(super) fn new(link: Link, name: &str) -> Self {
        let keyspace = Arc::new(Keyspace::new(link, name));
        Self {
            lines: Arc::new(KeyLines::new(Arc::clone(&keyspace))),
            keyspace,
            deadline: DEFAULT_DEADLINE,
            batching: Batching::default(),
            stand_in: StandIn::default(),
            failures: AtomicU64::new(0),
        }
    }

    pub(super) fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline.min(CENTURY);
    }

    /// Takes `permits` if they are due within `max_wait`, and returns when they are due.
    pub(super) async fn acquire(
        &self,
        key: &[u8],
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
    ) -> Reply {
        let uncounted = answer_without_counting(key, terms, permits);
        // The futures are boxed, so that an answer from memory does not pay for their size.
        if uncounted.is_none() && !max_wait.is_zero() {
            return Box::pin(self.wait(key, terms, permits, max_wait.min(CENTURY))).await;
        }
        consume_budget().await;
        if let Some(reply) = uncounted {
            return reply;
        }
        // From here on the request is a try.
        let (deadline, batch_permits) = (self.start_deadline(), self.batching.permits(terms));
        let cached = match batch_permits {
            0 => self.keyspace.cached(key),
            _ => self.keyspace.cached_or_new(key, deadline.started),
        };
        let known = cached.as_ref().and_then(|cached| {
            cached.answer(terms, permits, Duration::ZERO, deadline.started, None)
        });
        // A batch's permits are paid for already, so a try may have them. It may not have permits
        // that the waiters in the key's line are due.
        let known = match known {
            from_batch @ Some(Reply { outcome: Ok(_), .. }) => from_batch,
            remembered => self.lines.refuse_try(key, terms, permits).or(remembered),
        };
        if let Some(reply) = known {
            return reply;
        }
        Box::pin(async {
            let (keyspace, batching) = (&*self.keyspace, self.batching);
            let reply = match cached.as_deref().filter(|_| permits <= batch_permits) {
                Some(cached) => {
                    BatchTry { keyspace, batching, key, cached, terms, permits, deadline }
                        .take()
                        .await
                }
                None => {
                    keyspace
                        .take(key, terms, ScriptCall::take(permits, Duration::ZERO), deadline)
                        .await
                }
            };
            match self.record(key, terms, reply) {
                Some(reply) => reply,
                None => self.stand_in.acquire(key, permits, Duration::ZERO).await,
            }
        })
        .await
    }

    /// [`acquire`](Self::acquire) for a caller that may wait. With no line to join, the caller tries
    /// first, so that callers of a key which has permits do not wait for each other's round trips.
    async fn wait(&self, key: &[u8], terms: &Terms, permits: u64, max_wait: Duration) -> Reply {
        let (mut fresh_state, mut joined_at) = (None, Instant::now());
        let reply = loop {
            let state = fresh_state.take();
            let joined = self.lines.join(key, terms, permits, max_wait, state, self.deadline);
            if let Joined::Waiting(place) = joined {
                break self.count_failure(place.served().await);
            }
            // This comes after `join`, because it may yield and so let a later caller join first.
            consume_budget().await;
            if let Joined::Refused(reply) = joined {
                return reply;
            }
            if let Some(reply) = self.answer_from_memory(key, terms, permits, max_wait) {
                return reply;
            }
            if let Joined::NeedsState = joined {
                match self
                    .count_failure(self.keyspace.look(key, terms, self.start_deadline()).await)
                {
                    Some(Reply { state: state @ Some(_), .. }) => fresh_state = state,
                    reply => break reply,
                }
                continue;
            }
            let call = ScriptCall::take(permits, Duration::ZERO);
            let tried = self.keyspace.take(key, terms, call, self.start_deadline()).await;
            joined_at = Instant::now();
            match self.record(key, terms, tried) {
                Some(Reply { outcome: Err(denied), state: Some(state), .. })
                    if denied.reason() == Reason::NotYet =>
                {
                    fresh_state = Some(state);
                }
                reply => break reply,
            }
        };
        if let Some(reply) = reply {
            return reply;
        }
        let waited = Duration::from_millis(joined_at.elapsed().as_millis() as u64);
        let reply = self.stand_in.acquire(key, permits, max_wait.saturating_sub(waited)).await;
        Reply { outcome: reply.outcome.map(|wait| waited + wait), ..reply }
    }

    /// For a dry run: reserves `permits` if they are due within `max_wait`, and returns at once with
    /// the wait that a real caller would have had.
    #[cfg(feature = "tower")]
    pub(super) async fn rehearse(
        &self,
        key: &[u8],
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
    ) -> Reply {
        if max_wait.is_zero() {
            return self.acquire(key, terms, permits, max_wait).await;
        }
        consume_budget().await;
        let known = answer_without_counting(key, terms, permits);
        if let Some(reply) =
            known.or_else(|| self.answer_from_memory(key, terms, permits, max_wait))
        {
            return reply;
        }
        let call = ScriptCall::take(permits, max_wait);
        let reply = self.keyspace.take(key, terms, call, self.start_deadline()).await;
        match self.record(key, terms, reply) {
            Some(reply) => reply.when_due(),
            None => self.stand_in.rehearse(key, permits, max_wait).await,
        }
    }

    /// A try that reports balances, even for a request that needs no server to be answered.
    pub(super) async fn spend(&self, key: &[u8], terms: &Terms, permits: u64) -> Receipt {
        let Some(reply) = answer_without_counting(key, terms, permits) else {
            return self
                .acquire(key, terms, permits, Duration::ZERO)
                .await
                .into_receipt(terms, permits)
                .0;
        };
        let balances = self.balances(key, terms).await.unwrap_or(Balances::UNKNOWN);
        Receipt { balances, ..reply.into_receipt(terms, permits).0 }
    }

    pub(super) async fn charge(
        &self,
        key: &[u8],
        terms: &Terms,
        permits: u64,
    ) -> Result<(), Denied> {
        begin(key).await?;
        terms.admit_charge(permits)?;
        if !terms.keeps_count() {
            return Ok(());
        }
        // A batch is spent first, or it would go on granting while the key is in debt.
        match permits - self.spend_batch(key, permits) {
            0 => Ok(()),
            owed => (self.change(key, terms, ScriptCall::Charge { permits: owed }).await)
                .unwrap_or_else(|| self.stand_in.charge(key, owed)),
        }
    }

    pub(super) async fn refund(
        &self,
        key: &[u8],
        terms: &Terms,
        permits: u64,
    ) -> Result<(), Denied> {
        begin(key).await?;
        if permits == 0 || !terms.keeps_count() {
            return Ok(());
        }
        (self.change(key, terms, ScriptCall::Refund { permits }).await)
            .unwrap_or_else(|| self.stand_in.refund(key, permits))
    }

    /// Gives `permits` of a receipt, and `calls`, back to whoever granted them: the server or the fallback.
    pub(super) async fn give_back(
        &self,
        key: &[u8],
        terms: &Terms,
        receipt: &Receipt,
        permits: u64,
        calls: u64,
    ) -> Result<(), Denied> {
        if receipt.result.is_err() || permits == 0 || !terms.keeps_count() {
            return Ok(());
        }
        begin(key).await?;
        if receipt.is_fallback {
            self.stand_in.give_back(key, permits, receipt.paid_at);
            return Ok(());
        }
        let call = ScriptCall::Return { permits, calls, paid_at: receipt.paid_at };
        self.change(key, terms, call).await.unwrap_or(Err(unavailable()))
    }

    /// Without `terms`, the key stays on the plan that it has.
    pub(super) async fn pause(
        &self,
        key: &[u8],
        terms: Option<&Terms>,
        length: Duration,
    ) -> Result<(), Denied> {
        begin(key).await?;
        if length > CENTURY {
            return Err(Denied::new(Reason::BeyondHorizon, None));
        }
        if length.is_zero() {
            return Ok(());
        }
        let (terms, call) =
            (terms.filter(|terms| terms.keeps_count()), ScriptCall::Pause { length });
        let reply = self.keyspace.change(key, terms, call, self.start_deadline()).await;
        self.spend_batch(key, u64::MAX);
        let Some(reply) = self.count_failure(reply) else {
            self.stand_in.pause(key, length);
            return Err(unavailable());
        };
        self.lines.note_pause(key);
        reply.outcome.map(drop)
    }

    pub(super) async fn available(&self, key: &[u8], terms: &Terms) -> Result<u64, Denied> {
        begin(key).await?;
        if terms.plan.quotas().iter().any(Quota::is_closed) {
            return Ok(0);
        }
        if !terms.keeps_count() {
            return Ok(u64::MAX);
        }
        let Some(state) = self.look(key, terms).await? else { return self.stand_in.available(key) };
        let held =
            self.keyspace.cached(key).map_or(0, |cached| cached.spare_permits(Instant::now()));
        Ok((state.remaining() + held).min(terms.least_burst()))
    }

    pub(super) async fn balances(&self, key: &[u8], terms: &Terms) -> Result<Balances, Denied> {
        begin(key).await?;
        let state = match terms.keeps_count() {
            true => self.look(key, terms).await?.ok_or_else(unavailable)?,
            false => KeyState::default(),
        };
        Ok(state.balances(terms))
    }

    pub(super) async fn reset(&self, key: &[u8]) -> Result<(), Denied> {
        begin(key).await?;
        self.stand_in.reset(key);
        self.count_failure(self.keyspace.delete(key, self.start_deadline()).await)
            .ok_or_else(unavailable)?;
        self.spend_batch(key, u64::MAX);
        self.lines.note_reset(key);
        Ok(())
    }

    pub(super) fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    pub(super) fn last_failure(&self) -> Option<String> {
        self.keyspace.last_failure()
    }

    /// The fields that both limiters show in `Debug`. The URL is left out, since it may hold a password.
    pub(super) fn describe<'a, 'b>(
        &self,
        f: &'a mut fmt::Formatter<'b>,
        type_name: &str,
    ) -> fmt::DebugStruct<'a, 'b> {
        let mut form = f.debug_struct(type_name);
        form.field("prefix", &self.keyspace.prefix).field("deadline", &self.deadline);
        form.field("failures", &self.failures());
        form
    }

    fn start_deadline(&self) -> Deadline {
        Deadline::from_now(self.deadline)
    }

    fn answer_from_memory(
        &self,
        key: &[u8],
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
    ) -> Option<Reply> {
        self.keyspace.cached(key)?.answer(terms, permits, max_wait, Instant::now(), None)
    }

    /// Takes as many of `permits` as the key's batch can spare, and says how many that is.
    fn spend_batch(&self, key: &[u8], permits: u64) -> u64 {
        self.keyspace.cached(key).map_or(0, |cached| cached.spend_spare(permits, Instant::now()))
    }

    /// `Ok(None)` if the server does not answer.
    async fn look(&self, key: &[u8], terms: &Terms) -> Result<Option<KeyState>, Denied> {
        let reply = self.count_failure(self.keyspace.look(key, terms, self.start_deadline()).await);
        reply.map_or(Ok(None), |reply| reply.outcome.map(|_| reply.state))
    }

    /// `None` if the server does not answer.
    async fn change(
        &self,
        key: &[u8],
        terms: &Terms,
        call: ScriptCall,
    ) -> Option<Result<(), Denied>> {
        let reply = self.keyspace.change(key, Some(terms), call, self.start_deadline()).await;
        Some(self.record(key, terms, reply)?.outcome.map(drop))
    }

    /// Does what [`count_failure`](Self::count_failure) does. If the call changed the key, it also
    /// gives the key's new state to the key's waiters.
    fn record(&self, key: &[u8], terms: &Terms, reply: Option<Reply>) -> Option<Reply> {
        if let Some(Reply { outcome: Ok(_), state: Some(state), .. }) = &reply {
            self.lines.note_state(key, terms, state);
        }
        self.count_failure(reply)
    }

    /// Counts a call that the server did not answer, or tells the fallback that the server is back.
    fn count_failure<T>(&self, reply: Option<T>) -> Option<T> {
        match reply {
            Some(_) => self.stand_in.server_answered(),
            None => _ = self.failures.fetch_add(1, Relaxed),
        }
        reply
    }
}

/// The answer to a request, if that does not depend on what the key has used: the request is free,
/// has no limit, or could never be granted.
fn answer_without_counting(key: &[u8], terms: &Terms, permits: u64) -> Option<Reply> {
    let admitted = check_length(key).and_then(|()| terms.admit(permits));
    (admitted.is_err() || permits == 0 || !terms.keeps_count())
        .then(|| Reply::new(admitted.map(|()| Duration::ZERO)))
}

/// Lets other tasks run now and then, and refuses a key that is too long. Every verb starts so.
async fn begin(key: &[u8]) -> Result<(), Denied> {
    // Answers that need no trip must not let a loop of calls starve the runtime.
    consume_budget().await;
    check_length(key)
}

fn check_length(key: &[u8]) -> Result<(), Denied> {
    if key.len() > MAX_KEY_BYTES { Err(Denied::new(Reason::KeyTooLong, None)) } else { Ok(()) }
}
