//! Getting a request both its permits and a ready inner service.
//!
//! A bill is borrowed mutably here only because its key need not be `Sync`.

use std::future::poll_fn;
use std::mem;
use std::task::Poll;
use std::time::Duration;

use tower_service::Service;

use super::any_limiter::Bill;
use super::verdict::Verdict;

/// The inner service that was polled. A clone of it need not be ready.
pub(super) fn take_ready<S: Clone>(inner: &mut S) -> S {
    let clone = inner.clone();
    mem::replace(inner, clone)
}

/// Waits up to `max_wait` for the bill's permits. `inner` is ready now, and is so again on a grant.
///
/// Readiness may be a place under a concurrency limit, which other keys need, so the request gives
/// it up while it waits. If `inner` is busy when the permits are granted, the request gives them back
/// and starts over. Otherwise all the permits that were granted during a stall would be used at once
/// at its end. A request starts over only once, or two could hand one permit to and fro for ever.
pub(super) async fn admit<S: Service<Request> + Clone, Request>(
    bill: &mut dyn Bill,
    inner: &mut S,
    max_wait: Duration,
) -> Result<Verdict, S::Error> {
    if max_wait.is_zero() {
        return Ok(match bill.check() {
            Some(verdict) => verdict,
            None => bill.acquire(max_wait).await,
        });
    }
    let (mut waited, mut may_start_over) = (Duration::ZERO, true);
    loop {
        let mut verdict = bill.acquire(Duration::ZERO).await;
        let must_wait = verdict.needs_wait();
        if must_wait {
            drop(take_ready(inner));
            verdict = bill.acquire(max_wait.saturating_sub(waited)).await;
        }
        let Ok(wait) = verdict.answer else { return Ok(verdict) };
        waited = waited.saturating_add(wait);
        verdict.answer = Ok(waited);
        if !must_wait || poll_fn(|context| Poll::Ready(inner.poll_ready(context))).await?.is_ready()
        {
            return Ok(verdict);
        }
        let starts_over = mem::take(&mut may_start_over);
        if starts_over {
            bill.give_back(verdict.payment).await;
        }
        poll_fn(|context| inner.poll_ready(context)).await?;
        if !starts_over {
            return Ok(verdict);
        }
    }
}
