//! Making a [`RedisLimiter`].

use std::sync::Mutex;
use std::time::Duration;

use percent_encoding::{AsciiSet, utf8_percent_encode};

use super::link::{Link, Servers};
use super::script::Terms;
use super::{ESCAPED_IN_KEY, RedisLimiter, WhenUnreachable};
use crate::error::SetupError;
use crate::keyed::KeyedLimiter;
use crate::quota::{CENTURY, Quota};

const DEFAULT_DEADLINE: Duration = Duration::from_millis(500);
/// The first colon after the name must be the one that ends it.
const ESCAPED_IN_NAME: &AsciiSet = &ESCAPED_IN_KEY.add(b':');

/// What answers a call when the server fails, or does not answer by the deadline.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fallback {
    /// Refuse, with [`Reason::Unavailable`](crate::Reason::Unavailable).
    #[default]
    Refuse,
    /// Grant.
    Allow,
    /// Give each key this quota, in this process.
    Local(Quota),
}

impl RedisLimiter {
    /// A limiter on the server at `url`, such as `redis://user:password@host:6379/0`. It does not
    /// connect yet. Limiters with the same `name` share their keys' buckets.
    ///
    /// # Errors
    /// The URL cannot be read. Or the quota is a warm-up, does not start full, or has a burst over
    /// 2³² permits or a century's worth.
    pub fn new(url: &str, name: &str, quota: Quota) -> Result<Self, SetupError> {
        Self::on(Servers::single(url)?, name, quota)
    }

    /// [`new`](Self::new) for a cluster, given the URLs of some of its nodes.
    ///
    /// # Errors
    /// There is no URL, or as for `new`.
    pub fn cluster(urls: &[impl AsRef<str>], name: &str, quota: Quota) -> Result<Self, SetupError> {
        Self::on(Servers::cluster(urls.iter().map(AsRef::as_ref))?, name, quota)
    }

    /// Gives the server this long to answer a call, connecting included. The default is 500 ms.
    /// A call that runs out of time may still have been charged.
    #[must_use]
    pub fn with_deadline(self, deadline: Duration) -> Self {
        Self { deadline: deadline.min(CENTURY), ..self }
    }

    /// Chooses what answers when the server does not. The default is to refuse.
    ///
    /// # Errors
    /// The local quota is one that [`KeyedLimiter::new`] refuses.
    pub fn with_fallback(self, fallback: Fallback) -> Result<Self, SetupError> {
        let when_unreachable = match fallback {
            Fallback::Refuse => WhenUnreachable::Refuse,
            Fallback::Allow => WhenUnreachable::Allow,
            Fallback::Local(quota) => WhenUnreachable::Ask(Box::new(KeyedLimiter::new(quota)?)),
        };
        Ok(Self { when_unreachable, ..self })
    }

    /// Has each try that goes to the server fetch up to `permits` more, and at most half the burst,
    /// for later calls in this process to spend within `life` of the last fetch.
    ///
    /// Every permit is still charged before it is used. But it is used later, so a key can get
    /// `burst + rate * t + batch * instances` in a stretch of `t`. Permits that lapse are lost, and
    /// while the server has less than a batch, tries are refused for up to `life` without asking.
    #[must_use]
    pub fn with_batch(self, permits: u64, life: Duration) -> Self {
        let most = if life.is_zero() { 0 } else { (self.terms.quota.burst() / 2.0) as u64 };
        Self { batch_permits: permits.min(most), batch_life: life.min(CENTURY), ..self }
    }

    fn on(servers: Servers, name: &str, quota: Quota) -> Result<Self, SetupError> {
        Ok(Self {
            link: Link::new(servers),
            terms: Terms::new(quota)?,
            prefix: format!("tickbucket:{}:", utf8_percent_encode(name, ESCAPED_IN_NAME)),
            deadline: DEFAULT_DEADLINE,
            batch_permits: 0,
            batch_life: Duration::ZERO,
            when_unreachable: WhenUnreachable::Refuse,
            key_cache: Mutex::default(),
        })
    }
}
