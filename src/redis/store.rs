//! The keys on the server, and the verbs that both limiters are made of.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode, utf8_percent_encode};
use redis::RedisResult;
use tokio::time::Instant;

use super::batch::Batching;
use super::fallback::{StandIn, unavailable};
use super::grant::Grant;
use super::key_cache::{CachedKey, KeyCache};
use super::link::{Deadline, Link, Message};
use super::script::{Reply, Request, Standing, Verb};
use super::terms::Terms;
use crate::error::{Denied, Reason};
use crate::quota::{CENTURY, Quota};
use crate::sync::lock;

const DEFAULT_DEADLINE: Duration = Duration::from_millis(500);
const MAX_KEY_BYTES: usize = 1024;
/// Braces would choose a cluster's slot, and the percent sign must not be mistaken for an escape.
const ESCAPED_IN_KEY: &AsciiSet = &CONTROLS.add(b'{').add(b'}').add(b'%');
/// The first colon after the name must be the one that ends it.
const ESCAPED_IN_NAME: &AsciiSet = &ESCAPED_IN_KEY.add(b':');

pub(super) struct Store {
    link: Link,
    /// What every key's name on the server starts with.
    prefix: String,
    pub(super) deadline: Duration,
    pub(super) batching: Batching,
    pub(super) stand_in: StandIn,
    key_cache: Mutex<KeyCache>,
    /// Relaxed: only a count.
    failures: AtomicU64,
    last_failure: Mutex<Option<redis::RedisError>>,
}

/// What a request came to, and each quota's standing after it, as in a [`Reply`].
pub(super) type Answer = (Result<Grant, Denied>, Vec<Option<Standing>>);

impl Store {
    pub(super) fn new(link: Link, name: &str) -> Self {
        Self {
            link,
            prefix: format!("tickbucket:{}:", utf8_percent_encode(name, ESCAPED_IN_NAME)),
            deadline: DEFAULT_DEADLINE,
            batching: Batching::default(),
            stand_in: StandIn::default(),
            key_cache: Mutex::default(),
            failures: AtomicU64::new(0),
            last_failure: Mutex::default(),
        }
    }

    pub(super) fn set_deadline(&mut self, deadline: Duration) {
        self.deadline = deadline.min(CENTURY);
    }

    pub(super) async fn acquire(
        &self,
        key: &[u8],
        terms: &Terms,
        permits: u64,
        max_wait: Duration,
    ) -> Answer {
        let answer = |reply: Reply| (Grant::from_reply(&reply), reply.standings);
        if let Err(denied) = begin(key).await.and_then(|()| terms.admit(permits)) {
            return answer(Reply::refusal(denied));
        }
        if permits == 0 || !terms.keeps_count() {
            return answer(Reply::GRANT);
        }
        let request = Request { max_wait, ..Request::new(Verb::Take, permits) };
        let (deadline, batch_permits) = (self.start_deadline(), self.batching.permits(terms));
        let cached = match batch_permits {
            0 => self.cached(key),
            _ => lock(&self.key_cache).get_or_add(key, deadline.started),
        };
        if let Some(reply) =
            cached.as_ref().and_then(|cached| cached.answer(terms, request, deadline.started, None))
        {
            return answer(reply);
        }
        // Boxed, so that the answers above do not pay for the size of this future.
        Box::pin(async {
            let reply = match cached.filter(|_| permits <= batch_permits && max_wait.is_zero()) {
                Some(cached) => self.take_in_batch(key, &cached, terms, request, deadline).await,
                None => self.take(key, terms, request, deadline).await,
            };
            let Some(reply) = reply else {
                return (self.fall_back().acquire(key, request).await, Vec::new());
            };
            if let Ok(wait) = reply.outcome
                && !wait.is_zero()
            {
                tokio::time::sleep(wait).await;
            }
            answer(reply)
        })
        .await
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
        let paid = self.cached(key).map_or(0, |cached| cached.spend_spare(permits, Instant::now()));
        match permits - paid {
            0 => Ok(()),
            owed => match self.change(key, terms, Request::new(Verb::Charge, owed)).await {
                Some(reply) => reply.outcome.map(drop),
                None => self.fall_back().charge(key, owed),
            },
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
        match self.change(key, terms, Request::new(Verb::Refund, permits)).await {
            Some(reply) => reply.outcome.map(drop),
            None => self.fall_back().refund(key, permits),
        }
    }

    pub(super) async fn available(&self, key: &[u8], terms: &Terms) -> Result<u64, Denied> {
        begin(key).await?;
        if terms.plan.quotas().iter().any(Quota::is_closed) {
            return Ok(0);
        }
        if !terms.keeps_count() {
            return Ok(u64::MAX);
        }
        let look = Request::new(Verb::Look, 0);
        let Some(reply) = self.ask(key, terms, look, self.start_deadline()).await else {
            return self.fall_back().available(key);
        };
        reply.outcome?;
        let held = self.cached(key).map_or(0, |cached| cached.spare_permits(Instant::now()));
        Ok((reply.standing().map_or(0, |(left, _)| left) + held).min(terms.least_burst()))
    }

    pub(super) async fn reset(&self, key: &[u8]) -> Result<(), Denied> {
        begin(key).await?;
        self.stand_in.reset(key);
        let (name, mut command) = (self.name_of(key), redis::cmd("DEL"));
        command.arg(&name);
        let message =
            Message { command: &command, may_repeat: true, deadline: self.start_deadline() };
        if self.note(self.link.send(&name, message).await).is_none() {
            self.fall_back();
            return Err(unavailable());
        }
        if let Some(cached) = self.cached(key) {
            cached.forget_refusal();
            cached.spend_spare(u64::MAX, Instant::now());
        }
        Ok(())
    }

    pub(super) fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    pub(super) fn last_failure(&self) -> Option<String> {
        lock(&self.last_failure).as_ref().map(ToString::to_string)
    }

    pub(super) fn start_deadline(&self) -> Deadline {
        Deadline::from_now(self.deadline)
    }

    /// Asks the server for permits, and remembers a refusal. `None` if it does not answer.
    pub(super) async fn take(
        &self,
        key: &[u8],
        terms: &Terms,
        request: Request,
        deadline: Deadline,
    ) -> Option<Reply> {
        let reply = self.ask(key, terms, request, deadline).await?;
        let cached = match reply.outcome {
            Err(denied) if denied.retry_after().is_some() => {
                lock(&self.key_cache).get_or_add(key, Instant::now())
            }
            _ => self.cached(key),
        };
        if let Some(cached) = cached {
            cached.remember(terms, request.permits, &reply, Instant::now());
        }
        Some(reply)
    }

    /// Sends a charge or a refund, after which a remembered wait is wrong.
    async fn change(&self, key: &[u8], terms: &Terms, request: Request) -> Option<Reply> {
        let forget_refusal = || self.cached(key).inspect(|cached| cached.forget_refusal());
        // Also before: the layer does not wait for a refund, and the key's next try must follow it.
        forget_refusal();
        let reply = self.ask(key, terms, request, self.start_deadline()).await;
        forget_refusal();
        reply
    }

    async fn ask(
        &self,
        key: &[u8],
        terms: &Terms,
        request: Request,
        deadline: Deadline,
    ) -> Option<Reply> {
        self.note(request.send(&self.link, &self.name_of(key), terms, deadline).await)
    }

    fn note<T>(&self, reply: RedisResult<T>) -> Option<T> {
        match reply {
            Ok(reply) => {
                self.stand_in.server_answered();
                Some(reply)
            }
            Err(error) => {
                *lock(&self.last_failure) = Some(error);
                None
            }
        }
    }

    /// Counts a call that the server did not answer.
    fn fall_back(&self) -> &StandIn {
        self.failures.fetch_add(1, Relaxed);
        &self.stand_in
    }

    fn cached(&self, key: &[u8]) -> Option<Arc<CachedKey>> {
        lock(&self.key_cache).get(key)
    }

    fn name_of(&self, key: &[u8]) -> String {
        let mut name = String::with_capacity(self.prefix.len() + key.len());
        name.push_str(&self.prefix);
        name.extend(percent_encode(key, ESCAPED_IN_KEY));
        name
    }

    /// A limiter's `Debug` form so far. It leaves the URL out, since that may hold a password.
    pub(super) fn describe<'a, 'b>(
        &self,
        f: &'a mut fmt::Formatter<'b>,
        type_name: &str,
    ) -> fmt::DebugStruct<'a, 'b> {
        let mut form = f.debug_struct(type_name);
        form.field("prefix", &self.prefix).field("deadline", &self.deadline);
        form.field("failures", &self.failures());
        form
    }
}

/// What every verb starts with.
async fn begin(key: &[u8]) -> Result<(), Denied> {
    // Answers that need no trip must not let a loop of calls starve the runtime.
    tokio::task::coop::consume_budget().await;
    if key.len() > MAX_KEY_BYTES { Err(Denied::new(Reason::KeyTooLong, None)) } else { Ok(()) }
}
