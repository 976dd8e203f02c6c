//! One quota across many machines, on Redis or Valkey. Needs the `redis` feature.
//!
//! ```no_run
//! use tickbucket::redis::{Fallback, RedisLimiter};
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = RedisLimiter::new("redis://127.0.0.1:6379", "api", "100/s burst 20".parse()?)?
//!     .with_fallback(Fallback::Local("25/s".parse()?))?;
//!
//! match limiter.try_acquire("user-7").await {
//!     Ok(grant) if grant.is_fallback() => println!("go, though Redis did not answer"),
//!     Ok(_) => println!("go"),
//!     Err(denied) => println!("{denied}"),
//! }
//! # Ok(())
//! # }
//! ```

mod grant;
mod key_cache;
mod link;
mod script;
mod settings;

use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tokio::time::Instant;

use crate::error::{Denied, Reason};
use crate::keyed::KeyedLimiter;
use crate::quota::Quota;
use crate::sync::lock;
pub use grant::Grant;
use key_cache::{CachedKey, KeyCache};
use link::Link;
use script::{Reply, Request, Terms};
pub use settings::Fallback;

const MAX_KEY_BYTES: usize = 1024;
/// Braces would choose a cluster's slot, and the percent sign must not be mistaken for an escape.
const ESCAPED_IN_KEY: &AsciiSet = &CONTROLS.add(b'{').add(b'}').add(b'%');

/// One quota for each key, shared by every process that uses the same server and name.
///
/// Each decision is one atomic script on the server's clock. A refusal is remembered until its
/// `retry_after`, so a flood does not reach the server. Keys are any bytes, up to 1,024.
///
/// It connects at the first call, and again after a failure. Its calls need a tokio runtime with
/// I/O and time enabled, and panic outside one. Share it in an [`Arc`](std::sync::Arc).
pub struct RedisLimiter {
    link: Link,
    terms: Terms,
    /// What every key's name on the server starts with.
    prefix: String,
    deadline: Duration,
    batch_permits: u64,
    batch_life: Duration,
    when_unreachable: WhenUnreachable,
    key_cache: Mutex<KeyCache>,
}

enum WhenUnreachable {
    Refuse,
    Allow,
    Ask(Box<KeyedLimiter<Vec<u8>>>),
}

impl RedisLimiter {
    /// Takes one of `key`'s permits if that needs no wait.
    ///
    /// # Errors
    /// It would need a wait, or the quota can never grant it. Or: [`Reason::KeyTooLong`],
    /// [`Reason::UnknownFormat`], [`Reason::DamagedState`], or [`Reason::Unavailable`] by the
    /// default [`Fallback`].
    pub async fn try_acquire(&self, key: impl AsRef<[u8]>) -> Result<Grant, Denied> {
        self.try_acquire_n(key, 1).await
    }

    /// Takes all of `permits` from `key` if that needs no wait, or else none.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire).
    pub async fn try_acquire_n(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
    ) -> Result<Grant, Denied> {
        self.acquire_async_within(key, permits, Duration::ZERO).await
    }

    /// Waits until `permits` are due for `key`.
    ///
    /// The permits are reserved on the server in one round trip, so callers on all machines are
    /// served in order. They stay spent if the future is dropped: to bound the wait, use
    /// [`acquire_async_within`](Self::acquire_async_within) rather than a time-out.
    ///
    /// # Errors
    /// As for [`try_acquire`](Self::try_acquire), but not for needing a wait.
    pub async fn acquire_async(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
    ) -> Result<Grant, Denied> {
        self.acquire_async_within(key, permits, Duration::MAX).await
    }

    /// [`acquire_async`](Self::acquire_async), if the wait would be no more than `max_wait`.
    ///
    /// # Errors
    /// The wait would be longer, or as for `acquire_async`. Nothing is taken then.
    pub async fn acquire_async_within(
        &self,
        key: impl AsRef<[u8]>,
        permits: u64,
        max_wait: Duration,
    ) -> Result<Grant, Denied> {
        // Answers given from memory must not let a loop of calls starve the runtime.
        tokio::task::coop::consume_budget().await;
        let key = key.as_ref();
        if key.len() > MAX_KEY_BYTES {
            return Err(Denied::new(Reason::KeyTooLong, None));
        }
        if !self.terms.admit(permits)? {
            return Ok(Grant::LOCAL);
        }
        let (request, started) = (Request { permits, max_wait, batch_permits: 0 }, Instant::now());
        let cached = match self.batch_permits {
            0 => lock(&self.key_cache).get(key),
            _ => lock(&self.key_cache).get_or_add(key, started),
        };
        if let Some(answer) =
            cached.as_ref().and_then(|cached| cached.answer(&self.terms, request, started, None))
        {
            return answer.map(|()| Grant::LOCAL);
        }
        // Boxed, so that the answers above do not pay for the size of this future.
        Box::pin(async {
            let answer =
                match cached.filter(|_| permits <= self.batch_permits && max_wait.is_zero()) {
                    Some(cached) => self.fetch_batch(key, &cached, request, started).await,
                    None => self
                        .ask(key, request, started)
                        .await
                        .map(|reply| reply.map(|reply| Grant::from_reply(&reply))),
                };
            let Some(answer) = answer else { return self.fall_back(key, request).await };
            let grant = answer?;
            if !grant.waited().is_zero() {
                tokio::time::sleep(grant.waited()).await;
            }
            Ok(grant)
        })
        .await
    }

    /// The quota that each key has.
    pub fn quota(&self) -> Quota {
        self.terms.quota
    }

    /// How many calls the [`Fallback`] has answered, because the server did not.
    #[must_use]
    pub fn failures(&self) -> u64 {
        self.link.failures()
    }

    /// Why the server last failed to answer, if it ever has.
    #[must_use]
    pub fn last_failure(&self) -> Option<String> {
        self.link.last_failure()
    }

    /// `None` if the server does not answer.
    async fn ask(
        &self,
        key: &[u8],
        request: Request,
        started: Instant,
    ) -> Option<Result<Reply, Denied>> {
        let name = format!("{}{}", self.prefix, percent_encode(key, ESCAPED_IN_KEY));
        let decide = |connection| self.terms.decide(connection, &name, request);
        let answer = self.link.call(started, self.deadline, decide).await?;
        if let Err(denied) = answer
            && let (Some(wait), now) = (denied.retry_after(), Instant::now())
            && let Some(cached) = lock(&self.key_cache).get_or_add(key, now)
        {
            cached.refused(request.permits, denied.reason(), now + wait);
        }
        Some(answer)
    }

    async fn fetch_batch(
        &self,
        key: &[u8],
        cached: &CachedKey,
        request: Request,
        started: Instant,
    ) -> Option<Result<Grant, Denied>> {
        let claim = cached.claim(request.permits, self.batch_permits);
        let _fetching =
            tokio::time::timeout_at(started + self.deadline, cached.fetching.lock()).await.ok()?;
        if let Some(answer) = cached.answer(&self.terms, request, Instant::now(), Some(started)) {
            return Some(answer.map(|()| Grant::LOCAL));
        }
        // Also for those waiting behind us, so that none of them waits for more than two trips.
        let (batch_permits, was_scarce) = claim.permits_to_fetch(Instant::now());
        let answer = self.ask(key, Request { batch_permits, ..request }, started).await?;
        let (fetched, left, is_scarce) = match &answer {
            Ok(Reply { batch_permits: fetched, left_permits: left, .. }) => (
                *fetched,
                *left,
                *fetched < batch_permits || (was_scarce && *left < self.batch_permits),
            ),
            Err(denied) => {
                (0, 0, denied.reason() == Reason::NotYet && request.permits <= self.batch_permits)
            }
        };
        // Going back before the server has a whole batch would make a trip for every few permits.
        let until_batch =
            self.terms.earning_time(self.batch_permits.saturating_sub(left)).min(self.batch_life);
        let now = Instant::now();
        cached.fetched(fetched, now + self.batch_life, is_scarce.then(|| now + until_batch), now);
        Some(match answer {
            Ok(_) => Ok(Grant::LOCAL),
            Err(denied) if is_scarce => {
                Err(Denied::new(Reason::NotYet, denied.retry_after().max(Some(until_batch))))
            }
            Err(denied) => Err(denied),
        })
    }

    async fn fall_back(&self, key: &[u8], request: Request) -> Result<Grant, Denied> {
        self.link.count_failure();
        match &self.when_unreachable {
            WhenUnreachable::Refuse => Err(Denied::new(Reason::Unavailable, Some(link::REST))),
            WhenUnreachable::Allow => Ok(Grant::fallback(Duration::ZERO)),
            WhenUnreachable::Ask(local) => local
                .acquire_async_within(key, request.permits, request.max_wait)
                .await
                .map(Grant::fallback),
        }
    }
}

/// Leaves the URL out, since it may hold a password.
impl fmt::Debug for RedisLimiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLimiter")
            .field("prefix", &self.prefix)
            .field("quota", &self.quota())
            .field("deadline", &self.deadline)
            .field("batch", &self.batch_permits)
            .field("failures", &self.failures())
            .finish_non_exhaustive()
    }
}
