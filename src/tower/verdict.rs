//! What a limiter has said about one request.

use std::time::Duration;

use super::policy::HeaderPolicyRef;
use crate::arithmetic::Version;
use crate::error::{Denied, Reason};
use crate::plan::{Balance, Balances};
use crate::waiting::Turn;

/// The answer to one request, with all that the headers and a later refund need.
#[derive(Debug)]
pub struct Verdict {
    /// How long the request waited, or why it was refused.
    pub(super) answer: Result<Duration, Denied>,
    /// What the key had left just after the answer.
    pub(super) balances: Balances,
    /// The version of the quota that answered. Only a `RateLimiter` or a `KeyedLimiter` sets it.
    pub(super) version: Version,
    pub(super) payment: Payment,
}

/// What a limiter needs to know in order to give a request's permits back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Payment {
    /// When the permits were paid, by the limiter's clock. A later fixed window gets nothing back.
    pub(super) tick: u64,
    /// Whether a fallback answered for Redis, so that the server was paid nothing.
    pub(super) is_fallback: bool,
}

/// A verdict, with the quotas under which it was reached.
pub(super) struct Report {
    pub(super) policy: HeaderPolicyRef,
    pub(super) verdict: Verdict,
}

impl Verdict {
    /// Keeps this verdict's balances, and takes the answer and the payment from a waiter's `turn`.
    pub(super) fn after(self, turn: Result<Turn, Denied>) -> Self {
        let payment = Payment { tick: turn.map_or(0, |turn| turn.paid_tick), is_fallback: false };
        Self { answer: turn.map(|turn| turn.wait), payment, ..self }
    }

    /// Whether the request was refused only because it needs a wait.
    pub(super) fn needs_wait(&self) -> bool {
        self.answer.is_err_and(|denied| denied.reason() == Reason::NotYet)
    }
}

impl Report {
    /// A key that was refused a place has no buckets, so it is shown as having nothing left of any quota.
    #[inline]
    pub(super) fn new(policy: HeaderPolicyRef, mut verdict: Verdict) -> Self {
        if let Err(denied) = verdict.answer
            && denied.reason() == Reason::TooManyKeys
            && !denied.is_fallback()
        {
            let wait = denied.retry_after().unwrap_or_default();
            verdict.balances =
                policy.quotas.iter().map(|_| Balance::new(0, 0, wait, wait)).collect();
        }
        Self { policy, verdict }
    }
}

/// Whether the limiter is at fault, and not the client.
pub(super) fn is_fault(denied: &Denied) -> bool {
    matches!(denied.reason(), Reason::Unavailable | Reason::UnknownFormat | Reason::DamagedState)
}
